"""How a language model wants to be called: which inputs it has, and which of their sizes are fixed."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx

from .. import protos
from ..errors import RefusedError
from ..protos.roles import Role, describe_inputs, token_input
from ..text import listing


class Cache(NamedTuple):
    """The keys and values of the tokens read so far."""

    length: int
    tensors: list[np.ndarray]


@dataclass(frozen=True)
class Port:
    name: str
    role: Role
    dtype: np.dtype
    dims: tuple[int | None, ...]  # None where any size will do

    @property
    def batch_axis(self) -> int:
        return len(self.dims) - 4 if self.role is Role.CACHE else 0  # the older cache stacks keys on values


class Convention:
    def __init__(self, inputs: Sequence[Port], outputs: Sequence[str], where: object) -> None:
        self._inputs = inputs
        tokens, masks, positions, self._past = (
            [port for port in inputs if port.role is role]
            for role in (Role.TOKENS, Role.MASK, Role.POSITIONS, Role.CACHE)
        )
        if not tokens:
            found = listing(repr(port.name) for port in inputs) or "none"
            raise RefusedError(f"{where} is not a language model: no input takes token ids. Its inputs: {found}.")
        if unknown := [repr(port.name) for port in inputs if port in tokens[1:] or not _can_fill(port)]:
            raise RefusedError(
                f"{where} needs the input {listing(unknown)}, which is not token ids, a 2-D mask, positions, "
                "or a cache with a declared head count and width."
            )
        self.tokens = tokens[0]
        self.has_training_switch = any(port.role is Role.OTHER and "train" in port.name for port in inputs)
        present = {_cache_slot(name): name for name in outputs if re.search("present|past|cache", name)}
        self._present = [present[slot] for port in self._past if (slot := _cache_slot(port.name)) in present]
        others = (name for name in outputs if name not in present.values())
        self.results = sorted(others, key=lambda name: "logits" not in name.lower())
        self.batch = max((port.dims[port.batch_axis] or 0 for port in inputs if len(port.dims) > 1), default=0) or None
        self.batch = 1 if len(self.tokens.dims) == 1 else self.batch
        self.slots = self._past[0].dims[-2] if self._past else 0  # the cache's fixed size, or None if it grows
        self.length = next((port.dims[-1] for port in (*tokens, *positions) if port.dims[-1]), None)
        if not self.length and masks and (total := masks[0].dims[-1]):
            self.length = total - (self.slots or 0)
        if self.slots and not (masks and positions):
            raise RefusedError(f"{where} has a cache of fixed size, but no mask and positions to hide its empty part.")
        grows = self.slots is None and not (masks and masks[0].dims[-1])
        self.caches = len(self._present) == len(self._past) and (
            (grows and self.length in (None, 1)) or (bool(self.slots) and self.length == 1)
        )

    @classmethod
    def of_onnx(cls, model: onnx.ModelProto, where: object) -> Convention:
        inputs = describe_inputs(model)
        # Where the context is longer than the vocabulary, only the logits tell which table is the tokens'.
        widths = {shape[-1] for info in model.graph.output if (shape := protos.dims(info.type))}
        scored = [
            each
            for each in inputs
            if each.role is Role.TOKENS and each.limit in widths and len(each.dims or [0, 0]) > 1
        ]
        named = any(each.name == "input_ids" for each in inputs)
        text = scored[0] if len(scored) == 1 and not named else token_input(inputs)
        ports = []
        for each in inputs:
            role = each.role
            if role is Role.TOKENS and text and each is not text and "type" not in each.name:
                role = Role.POSITIONS  # it indexes the other table
            if (element := each.type.tensor_type.elem_type) not in protos.BIT_WIDTHS:
                raise RefusedError(f"{where} is not a language model: its input {each.name!r} is not a tensor.")
            dims = [None, None] if each.dims is None else [dim if isinstance(dim, int) else None for dim in each.dims]
            ports.append(Port(each.name, role, onnx.helper.tensor_dtype_to_np_dtype(element), tuple(dims)))
        return cls(ports, [info.name for info in model.graph.output], where)

    @property
    def cache_heads(self) -> int:
        return self._past[0].dims[-3] or 1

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
        for port in self._inputs:
            if port.role in values:
                value = values[port.role]
                batch = (port.dims[0] or self.batch or rows) if len(port.dims) > 1 else 1
                value = np.resize(value, (batch, value.shape[1]))  # repeats the rows, to fill a fixed batch
                value = value.reshape(*([batch] + [1] * (len(port.dims) - 2))[: len(port.dims) - 1], -1)
                feed[port.name] = value.astype(port.dtype)
            elif port.role is Role.OTHER:
                feed[port.name] = np.full([1] * len(port.dims), "cache" in port.name and seen > 0)
        for index, port in enumerate(self._past):
            shape = [dim or 0 for dim in port.dims]
            shape[port.batch_axis] = self.batch or rows
            past = cache.tensors[index] if cache else np.zeros(shape, port.dtype)
            copies = shape[port.batch_axis] // past.shape[port.batch_axis]
            feed[port.name] = past if copies == 1 else past.repeat(copies, port.batch_axis)
        return feed

    def cache(self, outputs: Mapping[str, np.ndarray], length: int) -> Cache:
        kept = slice(-self.slots if self.slots else None, None)
        return Cache(length, [outputs[name][..., kept, :] for name in self._present])


def _can_fill(port: Port) -> bool:
    rank = len(port.dims)
    if port.role is Role.CACHE:
        return rank in (4, 5) and all((port.dims[-3], port.dims[-1], *port.dims[:-4]))
    if port.role is Role.OTHER:
        return port.dtype == bool and rank <= 1 and bool(re.search("cache|train", port.name))
    return rank in ((1, 2, 3) if port.role is Role.TOKENS else (1, 2))


def _cache_slot(name: str) -> tuple[str, ...]:
    """past_key_values.3.key and present.3.key are one slot; so are past_3 and present_3."""
    return tuple(sorted(re.findall(r"\d+|key|value", name.replace("key_values", ""))))
