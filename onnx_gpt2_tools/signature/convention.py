"""How a language model wants to be called: which inputs it has, and which of their sizes are fixed.

Its cache holds the keys and values of the tokens read so far. A run takes it as the past, and gives it back, longer, as
the present. A cache of fixed size has slots instead, which fill from the right while the mask hides the empty ones.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx

from .. import protos
from ..errors import RefusedError
from ..text import listing
from . import names
from .feeds import counted_positions, empty_cache
from .roles import Input, Role, language_model_inputs, with_role

# Of a cache: [batch, heads, tokens, width], after an axis of 2 if it holds both keys and values.
_HEAD_AXIS = -3
_TOKEN_AXIS = -2


class Cache(NamedTuple):
    """The keys and values of the tokens read so far."""

    length: int
    tensors: list[np.ndarray]


class Convention:
    def __init__(self, inputs: Sequence[Input], outputs: Sequence[str], where: object) -> None:
        """Refuses a model that tokens alone cannot feed. `where` names it in the message."""
        _check_fillable(inputs, where)
        self._inputs = inputs
        [self.tokens] = with_role(inputs, Role.TOKENS)
        self._positions = with_role(inputs, Role.POSITIONS)
        self._past = with_role(inputs, Role.CACHE)
        self._present, self.results = _present_and_results(self._past, outputs)
        switches = with_role(inputs, Role.OTHER)
        self.has_training_switch = any(names.suggests_training_switch(switch.name) for switch in switches)

        # The fixed sizes, each None if it is free. Without a cache, there are 0 slots.
        masks = with_role(inputs, Role.MASK)
        self._mask_length = masks[0].sizes[-1] if masks else None
        self.slots = self._past[0].sizes[_TOKEN_AXIS] if self._past else 0
        self.batch = self._fixed_batch()
        self.length = self._fixed_length()
        if self.slots and not (masks and self._positions):
            raise RefusedError(f"{where} has a cache of fixed size, but no mask and positions to hide its empty part.")

    @classmethod
    def of_onnx(cls, model: onnx.ModelProto, where: object) -> Convention:
        inputs = language_model_inputs(model)
        for port in inputs:
            if port.type.tensor_type.elem_type not in protos.BIT_WIDTHS:
                raise RefusedError(f"{where} is not a language model: its input {port.name!r} is not a tensor.")
        return cls(inputs, [info.name for info in model.graph.output], where)

    def _fixed_batch(self) -> int | None:
        if len(self.tokens.sizes) == 1:
            return 1
        batches = [port.sizes[port.batch_axis] for port in self._inputs if len(port.sizes) > 1]
        return max(filter(None, batches), default=None)

    def _fixed_length(self) -> int | None:
        for ids in (self.tokens, *self._positions):
            if ids.sizes[-1]:
                return ids.sizes[-1]
        return self._mask_length - (self.slots or 0) if self._mask_length else None

    @property
    def caches(self) -> bool:
        """Whether the cache that one run gives can be fed to the next."""
        if len(self._present) != len(self._past):
            return False
        if self.slots is None:  # the mask must grow with it, and padding must never get into it
            return not self._mask_length and self.length in (None, 1)
        return self.slots > 0 and self.length == 1

    @property
    def cache_heads(self) -> int:
        return self._past[0].sizes[_HEAD_AXIS] or 1

    @property
    def capacity(self) -> int | None:
        """The most tokens that its fixed sizes have room for."""
        if not self.caches:
            return self.length
        return self.slots + 1 if self.slots else None

    def feed(self, tokens: np.ndarray, cache: Cache | None = None) -> dict[str, np.ndarray]:
        """For `tokens` [rows, count], padded on the right, where they cannot change an earlier token's logits."""
        rows = self.batch or len(tokens)
        count = tokens.shape[1]
        seen = cache.length if cache else 0
        padding = (self.length or count) - count
        empty_slots = self.slots - seen if self.slots else 0
        by_role = {
            Role.TOKENS: np.pad(tokens, ((0, 0), (0, padding))),
            Role.POSITIONS: np.pad(counted_positions((count,), first=seen), (0, padding))[None],
            Role.MASK: np.pad(np.ones(seen + count), (empty_slots, padding))[None],
        }
        feed = {}
        for port in self._inputs:
            if port.role in by_role:
                feed[port.name] = _shaped(by_role[port.role], port, rows)
            elif port.role is Role.OTHER:  # a switch: training is off, and the cache is on once it holds something
                is_on = names.suggests_cache_switch(port.name) and seen > 0
                feed[port.name] = np.full([1] * len(port.sizes), is_on)
        for index, past in enumerate(self._past):
            feed[past.name] = _repeated(cache.tensors[index], past, rows) if cache else empty_cache(past, rows)
        return feed

    def cache(self, outputs: Mapping[str, np.ndarray], length: int) -> Cache:
        """The one for the next run, from the outputs of a run that has read `length` tokens in all."""
        kept = slice(-self.slots, None) if self.slots else slice(None)
        return Cache(length, [outputs[name][..., kept, :] for name in self._present])


def _shaped(value: np.ndarray, port: Input, rows: int) -> np.ndarray:
    """[1 or more rows, length] in the input's rank and type. Rows are repeated to fill a fixed batch."""
    rank = len(port.sizes)
    if rank == 1:
        return value[0].astype(port.dtype)
    batch = np.resize(value, (port.sizes[0] or rows, value.shape[1])).astype(port.dtype)
    return batch if rank == 2 else batch[:, None, :]


def _repeated(tensor: np.ndarray, past: Input, rows: int) -> np.ndarray:
    """A cache tensor, repeated to fill the batch."""
    copies = rows // tensor.shape[past.batch_axis]
    return tensor if copies == 1 else tensor.repeat(copies, past.batch_axis)


def _check_fillable(inputs: Sequence[Input], where: object) -> None:
    tokens = with_role(inputs, Role.TOKENS)
    if not tokens:
        found = listing(repr(port.name) for port in inputs) or "none"
        raise RefusedError(f"{where} is not a language model: no input takes token ids. Its inputs: {found}.")
    unknown = [repr(port.name) for port in inputs if port in tokens[1:] or not _can_fill(port)]
    if unknown:
        raise RefusedError(
            f"{where} needs the input {listing(unknown)}, which is not token ids, a 2-D mask, positions, "
            "or a cache with a declared head count and width."
        )


def _can_fill(port: Input) -> bool:
    rank = len(port.sizes)
    if port.role is Role.CACHE:
        if rank not in (4, 5):
            return False
        *stacked, _batch, heads, _tokens, width = port.sizes
        return all([*stacked, heads, width])
    if port.role is Role.OTHER:
        is_named_switch = names.suggests_cache_switch(port.name) or names.suggests_training_switch(port.name)
        return is_named_switch and port.dtype == bool and rank <= 1
    if port.role is Role.TOKENS:
        return rank in (1, 2, 3)  # the last is [batch, 1, tokens]
    return rank in (1, 2)


def _present_and_results(past: Sequence[Input], outputs: Sequence[str]) -> tuple[list[str], list[str]]:
    """The outputs that continue the cache, in the order of `past`, and all others, logits first."""
    by_slot = {names.cache_slot(name): name for name in outputs if names.suggests_cache_output(name)}
    slots = [names.cache_slot(port.name) for port in past]
    present = [by_slot[slot] for slot in slots if slot in by_slot]
    others = [name for name in outputs if name not in by_slot.values()]
    return present, sorted(others, key=lambda name: not names.suggests_logits(name))
