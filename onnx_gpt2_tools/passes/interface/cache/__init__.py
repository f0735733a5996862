"""The `add-cache` pass."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass

import onnx_ir as ir

from ....errors import RefusedError
from ....promise import WithCache
from ....rewriting.base import Log, Pass
from ....runtime.process import RunFailure
from ..flow.preparing import prepare
from ..flow.trace import Tracer, tracing
from .causality import NotCausal, check_masks, check_prefixes
from .rewriting import CacheRewriter
from .text import Measures, Text, readings
from .tokens import Tokens

_LEAST_OPSET = 9  # for Where and ConstantOfShape


@dataclass(frozen=True)
class AddCache(Pass):
    """Give a causal decoder a key/value cache, with Optimum's names, so that each step reads only its new tokens.

    The first step takes an empty cache, and an attention mask covers past and new tokens.

        logits = f(input_ids)  ->  logits, present.0.key, ... = f(input_ids, past_key_values.0.key, ...)
    """

    def apply(self, model: ir.Model, log: Log) -> WithCache:
        prepare(model, log, _LEAST_OPSET)
        with tracing(model) as tracer:
            try:
                tokens = _follow(tracer, tries_sizes=False)
            except NotCausal:
                raise
            except (RefusedError, RunFailure):  # which may be only because the model does not run at those sizes
                tokens = _follow(tracer, tries_sizes=True)
            return CacheRewriter(tokens, log).rewrite()


def _follow(tracer: Tracer, tries_sizes: bool) -> Tokens:
    """The usual reading of the graph is tried first, and it is the one that a refusal is about."""
    usual, *others = readings(tracer.inputs)
    refusals: list[tuple[RefusedError, Tokens]] = []
    tokens = _attending(tracer, usual, tries_sizes, refusals)
    for text in others if not (tokens or any(tried.attentions for _, tried in refusals)) else ():
        with suppress(RefusedError, RunFailure):
            tokens = _attending(tracer, text, tries_sizes, refusals)
    if tokens:
        check_masks(tokens)
        check_prefixes(tokens)
        return tokens
    if not refusals:
        raise RefusedError("it is not a causal decoder: no token attends to another, so there is nothing to cache.")
    error, tokens = max(refusals, key=lambda refusal: len(refusal[1].attentions))
    check_masks(tokens)  # an encoder's pooling is not the heart of the matter
    raise error


def _attending(
    tracer: Tracer, text: Text, tries_sizes: bool, refusals: list[tuple[RefusedError, Tokens]]
) -> Tokens | None:
    """None if this reading finds no attention, or ends in a refusal, which is added to the list."""
    if text.fixed_length == 1:
        return None
    measures = Measures(tracer, text, tries_sizes)
    for tokens in (Tokens(measures), Tokens(measures, keys_on_left=True)):
        try:
            tokens.follow()
        except RefusedError as refusal:
            refusals.append((refusal, tokens))
        else:
            return tokens if tokens.attentions else None
    return None
