"""How a language model wants to be called: which inputs it has, and which of their sizes are fixed."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx

from .. import protos
from ..errors import RefusedError
from ..text import listing
from .roles import Input, Role, language_model_inputs, with_role


class Cache(NamedTuple):
    """The keys and values of the tokens read so far."""

    length: int
    tensors: list[np.ndarray]


class Convention:
    def __init__(self, inputs: Sequence[Input], outputs: Sequence[str], where: object) -> None:
        _check_fillable(inputs, where)
        self._inputs, self._past = inputs, with_role(inputs, Role.CACHE)
        self._masks, self._positions = with_role(inputs, Role.MASK), with_role(inputs, Role.POSITIONS)
        [self.tokens] = with_role(inputs, Role.TOKENS)
        self.has_training_switch = any("train" in switch.name for switch in with_role(inputs, Role.OTHER))
        self._present, self.results = _present_and_results(self._past, outputs)
        self.slots = self._past[0].sizes[-2] if self._past else 0  # the cache's fixed size, or None if it grows
        if self.slots and not (self._masks and self._positions):
            raise RefusedError(f"{where} has a cache of fixed size, but no mask and positions to hide its empty part.")
        self._mask_length = self._masks[0].sizes[-1] if self._masks else None
        self.batch, self.length = self._fixed_batch(), self._fixed_length()

    @classmethod
    def of_onnx(cls, model: onnx.ModelProto, where: object) -> Convention:
        inputs = language_model_inputs(model)
        for input_ in inputs:
            if input_.type.tensor_type.elem_type not in protos.BIT_WIDTHS:
                raise RefusedError(f"{where} is not a language model: its input {input_.name!r} is not a tensor.")
        return cls(inputs, [info.name for info in model.graph.output], where)

    def _fixed_batch(self) -> int | None:
        if len(self.tokens.sizes) == 1:
            return 1
        return max(input_.sizes[input_.batch_axis] or 0 for input_ in self._inputs if len(input_.sizes) > 1) or None

    def _fixed_length(self) -> int | None:
        from_mask = self._mask_length - (self.slots or 0) if self._mask_length else None
        return next((ids.sizes[-1] for ids in (self.tokens, *self._positions) if ids.sizes[-1]), from_mask)

    @property
    def caches(self) -> bool:
        """Whether the cache that one run gives can be fed to the next."""
        if len(self._present) != len(self._past):
            return False
        if self.slots is None:
            return not self._mask_length and self.length in (None, 1)
        return self.slots > 0 and self.length == 1

    @property
    def cache_heads(self) -> int:
        return self._past[0].sizes[-3] or 1

    @property
    def capacity(self) -> int | None:
        """The most tokens that its fixed sizes have room for."""
        return (self.slots + 1 if self.slots else None) if self.caches else self.length

    def feed(self, tokens: np.ndarray, cache: Cache | None = None) -> dict[str, np.ndarray]:
        """For `tokens` [rows, count], padded on the right, where they cannot change an earlier token's logits."""
        rows, count = tokens.shape
        seen = cache.length if cache else 0
        padding = (self.length or count) - count
        empty = self.slots - seen if self.slots else 0
        values = {
            Role.TOKENS: np.pad(tokens, ((0, 0), (0, padding))),
            Role.POSITIONS: np.pad(np.arange(seen, seen + count), (0, padding))[None],
            Role.MASK: np.pad(np.ones(seen + count), (empty, padding))[None],
        }
        feed = {}
        for input_ in self._inputs:
            if input_.role in values:
                feed[input_.name] = _shaped(values[input_.role], input_, self.batch or rows)
            elif input_.role is Role.OTHER:
                feed[input_.name] = np.full([1] * len(input_.sizes), "cache" in input_.name and seen > 0)
        for index, past in enumerate(self._past):
            feed[past.name] = _cache_rows(cache.tensors[index] if cache else None, past, self.batch or rows)
        return feed

    def cache(self, outputs: Mapping[str, np.ndarray], length: int) -> Cache:
        kept = slice(-self.slots if self.slots else None, None)
        return Cache(length, [outputs[name][..., kept, :] for name in self._present])


def _shaped(value: np.ndarray, input_: Input, rows: int) -> np.ndarray:
    """[1 or more rows, length] in the input's rank and type. Rows are repeated to fill a fixed batch."""
    rank = len(input_.sizes)
    batch = (input_.sizes[0] or rows) if rank > 1 else 1
    value = np.resize(value, (batch, value.shape[1]))
    return value.reshape(*[batch, 1][: rank - 1], -1).astype(input_.dtype)


def _cache_rows(tensor: np.ndarray | None, past: Input, rows: int) -> np.ndarray:
    """A cache tensor, repeated to fill the batch, or else an empty one."""
    if tensor is None:
        return np.zeros(
            [rows if axis == past.batch_axis else size or 0 for axis, size in enumerate(past.sizes)], past.dtype
        )
    copies = rows // tensor.shape[past.batch_axis]
    return tensor if copies == 1 else tensor.repeat(copies, past.batch_axis)


def _check_fillable(inputs: Sequence[Input], where: object) -> None:
    if not (tokens := with_role(inputs, Role.TOKENS)):
        found = listing(repr(input_.name) for input_ in inputs) or "none"
        raise RefusedError(f"{where} is not a language model: no input takes token ids. Its inputs: {found}.")
    if unknown := [repr(input_.name) for input_ in inputs if input_ in tokens[1:] or not _can_fill(input_)]:
        raise RefusedError(
            f"{where} needs the input {listing(unknown)}, which is not token ids, a 2-D mask, positions, "
            "or a cache with a declared head count and width."
        )


def _can_fill(input_: Input) -> bool:
    sizes, rank = input_.sizes, len(input_.sizes)
    if input_.role is Role.CACHE:
        return rank in (4, 5) and all((sizes[-3], sizes[-1], *sizes[:-4]))
    if input_.role is Role.OTHER:
        return input_.dtype == bool and rank <= 1 and bool(re.search("cache|train", input_.name))
    return rank in ((1, 2, 3) if input_.role is Role.TOKENS else (1, 2))


def _present_and_results(past: Sequence[Input], outputs: Sequence[str]) -> tuple[list[str], list[str]]:
    """The outputs that continue the cache, in the order of `past`, and all others, logits first."""
    by_slot = {_cache_slot(name): name for name in outputs if re.search("present|past|cache", name)}
    present = [by_slot[slot] for input_ in past if (slot := _cache_slot(input_.name)) in by_slot]
    others = (name for name in outputs if name not in by_slot.values())
    return present, sorted(others, key=lambda name: "logits" not in name.lower())


def _cache_slot(name: str) -> tuple[str, ...]:
    """past_key_values.3.key and present.3.key are one slot; so are past_3 and present_3."""
    return tuple(sorted(re.findall(r"\d+|key|value", name.replace("key_values", ""))))
