"""The user's feeds: carried over a change of interface, sifted, and split between choosing and judging.

A lossy pass chooses its layers on one half, and its result is judged on the other.
"""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import onnx

from ... import protos
from ...inputs.batches import fixed_batch, in_fixed_batches, row_count, with_rows
from ...inputs.fitting import accepts
from ...promise import Values
from ...runtime.process import RunFailure
from ...signature.feeds import completed
from ...signature.roles import Input, describe_inputs
from ..interface import apply_mapping
from ..judges.compare import arrays_in
from ..program import Program


def for_interface(
    feeds: Sequence[Values], mappings: Sequence[Callable[[Values], Values]], model: onnx.ModelProto
) -> list[Values]:
    """Those that suit the model, after the `mappings` of the passes that changed its interface."""
    if not feeds:
        return []
    inputs = describe_inputs(model)
    names = {info.name for info in protos.feedable_inputs(model)}
    required = {port.name for port in inputs if not port.type.HasField("optional_type")}
    suited = []
    for feed in feeds:
        for mapping in mappings:
            feed = apply_mapping(mapping, feed)
        feed = {name: value for name, value in feed.items() if name in names}
        feed = completed(feed, inputs)  # a pass may have added a mask, positions or a cache
        if required <= feed.keys():
            suited += [part for part in in_fixed_batches(feed, inputs) if accepts(model, part)]
    return suited


def each_once(feeds: list[Values]) -> list[Values]:
    """A timing loop repeats one feed, which would otherwise both choose and judge."""
    return list({_fingerprint(feed): feed for feed in feeds}.values())


def _fingerprint(feed: Values) -> bytes:
    digest = hashlib.blake2b()
    for array in arrays_in([feed[name] for name in sorted(feed)]):
        holds_objects = array.dtype.kind == "O"  # such as strings, of which the array has only the addresses
        digest.update(repr(array.tolist()).encode() if holds_objects else array.tobytes())
        digest.update(repr(array.shape).encode())
    return digest.digest()


def without_dummies(feeds: list[Values]) -> list[Values]:
    return [feed for feed in feeds if not are_dummies([feed])]


def are_dummies(feeds: list[Values]) -> bool:
    """Whether each input holds one and the same value throughout, as in a warm-up."""
    names = {name for feed in feeds for name in feed}
    for name in names:
        arrays = [array for array in arrays_in([feed.get(name) for feed in feeds]) if array.size]
        if any((array != arrays[0].flat[0]).any() for array in arrays):
            return False
    return True


class Split(NamedTuple):
    choosing: list[Values]
    judging: list[Values]


def split(feeds: list[Values], program: Program, inputs: list[Input]) -> Split:
    """Every second feed. A single one is split by rows; if it cannot be, there is none to choose by."""
    if len(feeds) == 1:
        return _split_by_rows(feeds[0], program, inputs)
    counts = Counter(map(_switches, feeds))
    # Then each half has its share of a rare branch, and begins with it.
    rarest_first = sorted(feeds, key=lambda feed: (counts[_switches(feed)], _switches(feed)))
    return Split(rarest_first[::2], rarest_first[1::2])


def _split_by_rows(feed: Values, program: Program, inputs: list[Input]) -> Split:
    batched = [port for port in inputs if row_count(feed, port) > 1 and fixed_batch(port) is None]
    if batched:
        even = with_rows(feed, batched, slice(0, None, 2))
        odd = with_rows(feed, batched, slice(1, None, 2))
        with suppress(RunFailure):  # the first axis may be no batch after all
            program.run(even)
            program.run(odd)
            return Split([even], [odd])
    return Split([], [feed])


def _switches(feed: Values) -> tuple[bool, ...]:
    """Its lone booleans, such as use_cache_branch, by which a graph picks a branch."""
    arrays = (value for value in feed.values() if isinstance(value, np.ndarray))
    return tuple(bool(array.item()) for array in arrays if array.dtype == bool and array.size == 1)
