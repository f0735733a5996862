"""The user's feeds: carried over a change of interface, and shared out between choosing and judging."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np
import onnx

from ... import protos
from ...inputs.batches import fixed_batch, in_fixed_batches, row_count, with_rows
from ...inputs.fitting import accepts
from ...promise import Values
from ...runtime.process import RunFailure
from ...signature.roles import Input, Role, describe_inputs, token_input
from ..judges.compare import arrays_in
from ..program import Program


def for_interface(
    feeds: Sequence[Values], mappings: Sequence[Callable[[Values], Values]], model: onnx.ModelProto
) -> list[Values]:
    """Those that suit the model, after the `mappings` of the passes that made it."""
    inputs = describe_inputs(model) if feeds else []
    names = {info.name for info in protos.feedable_inputs(model)}
    required = {port.name for port in inputs if not port.type.HasField("optional_type")}
    suited = []
    for feed in feeds:
        for mapping in mappings:
            feed = mapping(dict(feed))
        feed = {name: _as_array(value) for name, value in feed.items() if name in names}
        feed = _completed(feed, inputs)
        if required <= feed.keys():
            suited += [part for part in in_fixed_batches(feed, inputs) if accepts(model, part)]
    return suited


def _as_array(value: object) -> object:
    return np.asarray(value) if isinstance(value, np.generic) else value


def _completed(feed: Values, inputs: list[Input]) -> Values:
    """With the mask, positions and empty cache that a pass may have added."""
    tokens = token_input(inputs)
    if tokens is None or np.ndim(feed.get(tokens.name, 0)) != 2:
        return feed
    ones = np.ones_like(feed[tokens.name])
    for port in (port for port in inputs if port.name not in feed):
        if port.role is Role.CACHE:
            shape = [len(ones) if axis == port.batch_axis else size or 0 for axis, size in enumerate(port.sizes)]
            feed[port.name] = np.zeros(shape, port.dtype)
        elif port.role is Role.MASK:
            feed[port.name] = ones.astype(port.dtype)
        elif port.role is Role.POSITIONS:
            feed[port.name] = (ones.cumsum(axis=1) - 1).astype(port.dtype)
    return feed


def distinct(feeds: list[Values]) -> list[Values]:
    """Without a warm-up's, and each once: a timing loop repeats one feed, which would then both choose and judge."""
    real = [feed for feed in feeds if not are_dummies([feed])] or feeds
    return each_once(real)


def each_once(feeds: list[Values]) -> list[Values]:
    return list({_fingerprint(feed): feed for feed in feeds}.values())


def _fingerprint(feed: Values) -> bytes:
    digest = hashlib.blake2b()
    for array in arrays_in([feed[name] for name in sorted(feed)]):
        digest.update(repr(array.tolist()).encode() if array.dtype.kind == "O" else array.tobytes())
        digest.update(repr(array.shape).encode())
    return digest.digest()


def are_dummies(feeds: list[Values]) -> bool:
    """Whether each input holds one and the same value throughout, as in a warm-up."""
    for name in {name for feed in feeds for name in feed}:
        arrays = [array for array in arrays_in([feed.get(name) for feed in feeds]) if array.size]
        if any((array != arrays[0].flat[0]).any() for array in arrays):
            return False
    return True


def halves(feeds: list[Values], program: Program, inputs: list[Input]) -> tuple[list[Values], list[Values]]:
    """To choose by, and to judge on. A single feed is split by rows; if it cannot be, the first half is empty."""
    if len(feeds) != 1:
        counts = Counter(map(_switches, feeds))
        # Then each half has its share of a rare branch, and begins with it.
        ordered = sorted(feeds, key=lambda feed: (counts[_switches(feed)], _switches(feed)))
        return ordered[::2], ordered[1::2]
    [feed] = feeds
    batched = [port for port in inputs if row_count(feed, port) > 1 and fixed_batch(port) is None]
    if batched:
        first, second = (with_rows(feed, batched, slice(start, None, 2)) for start in (0, 1))
        with suppress(RunFailure):
            program.run(first)
            program.run(second)
            return [first], [second]
    return [], feeds


def _switches(feed: Values) -> tuple[bool, ...]:
    arrays = (value for value in feed.values() if isinstance(value, np.ndarray))
    return tuple(bool(array.item()) for array in arrays if array.dtype == bool and array.size == 1)
