"""The `add-cache` pass.

It finds the inputs that hold the text (`text.py`), traces the model at a few sizes (`measures.py`), and follows the
tokens through the graph to each attention (`tokens.py`). It shows that a token depends on no later one (`causality.py`,
`prefixes.py`), and then edits the graph (`rewriting.py`).
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from ....errors import RefusedError
from ....promise import WithCache
from ....rewriting.base import Log, Pass
from ....runtime.process import RunFailure
from ...fuse.groups import groups_unfolded
from ..flow.preparing import prepare
from ..flow.tracer import Tracer, require_tracer
from .causality import NotCausal, check_masks
from .measures import Measures
from .prefixes import check_prefixes
from .rewriting import rewrite
from .text import TextInputs, readings
from .tokens import Tokens

_LEAST_OPSET = 9  # for Where and ConstantOfShape


@dataclass(frozen=True)
class AddCache(Pass):
    """Give a causal decoder a key/value cache, with Optimum's names, so that each step reads only its new tokens.

    The first step takes an empty cache, and an attention mask covers past and new tokens.

    Attention may be spelt out with MatMul or Einsum, or be a standard Attention or a com.microsoft.MultiHeadAttention,
    which then takes the cache itself. Attention to an encoder's states stays as it is. Keys are kept after their
    rotation and before their heads are repeated, unless a fused Attention has a mask for each head. Positions, masks,
    windows and biases are worked out as for the whole text, but only for the rows of the new tokens. The cache keeps
    every token, also under a sliding window. The opset rises only from below 9.

    A model that gives logits for its last token alone does so for each piece. One that gives present.N.* but takes no
    past gives them for past and new tokens. One that builds its mask from position_ids, for packed texts, takes the
    past positions to count up to the first new one. It refuses:

    - a model that is not causal: an encoder, a 4-D mask input, DynamicQuantizeLinear, or a scale or bias that depends
      on the whole text's length or on a limit that is not a plain count of tokens;
    - tokens that mix outside attention: a token shift, a convolution or a recurrent layer along the text, or a mask or
      positions worked out from the ids;
    - a model that has a cache, an unknown op, a subgraph that reads the tokens, and routing with NonZero.

        logits = f(input_ids)  ->  logits, present.0.key, ... = f(input_ids, past_key_values.0.key, ...)
    """

    def apply(self, model: ir.Model, log: Log) -> WithCache:
        prepare(model, log, _LEAST_OPSET)
        with groups_unfolded(model), require_tracer(model) as tracer:
            try:
                tokens = _follow_tokens(tracer, tries_sizes=False)
            except NotCausal:
                raise
            except (RefusedError, RunFailure):  # which may be only because the model does not run at the usual sizes
                tokens = _follow_tokens(tracer, tries_sizes=True)
            return rewrite(tokens, log)


class _DeadEnd(NamedTuple):
    refusal: RefusedError
    tokens: Tokens  # as far as they were followed

    @property
    def attention_count(self) -> int:
        return len(self.tokens.attending.found)


def _follow_tokens(tracer: Tracer, tries_sizes: bool) -> Tokens:
    """The batch is taken to come before the tokens. The other order is tried only if that leads to no attention."""
    usual, *others = readings(tracer.inputs)
    dead_ends: list[_DeadEnd] = []
    tokens = _try_reading(tracer, usual, tries_sizes, dead_ends)
    if tokens is None and not any(dead_end.attention_count for dead_end in dead_ends):
        for text in others:
            with suppress(RefusedError, RunFailure):
                tokens = _try_reading(tracer, text, tries_sizes, dead_ends)
    if tokens is not None:
        check_masks(tokens)
        check_prefixes(tokens)
        return tokens
    if not dead_ends:
        raise RefusedError("it is not a causal decoder: no token attends to another, so there is nothing to cache.")
    furthest = max(dead_ends, key=lambda dead_end: dead_end.attention_count)
    check_masks(furthest.tokens)  # of an encoder, say that it is not causal, rather than that it pools its tokens
    raise furthest.refusal


def _try_reading(tracer: Tracer, text: TextInputs, tries_sizes: bool, dead_ends: list[_DeadEnd]) -> Tokens | None:
    """None if this reading finds no attention, or ends in a refusal, which is added to `dead_ends`."""
    if text.fixed_length == 1:
        return None
    measures = Measures(tracer, text, tries_sizes)
    for keys_on_left in (False, True):
        tokens = Tokens(measures, keys_on_left)
        try:
            tokens.follow()
        except RefusedError as refusal:
            dead_ends.append(_DeadEnd(refusal, tokens))
        else:
            return tokens if tokens.attending.found else None
    return None
