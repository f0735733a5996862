"""Reads the sizes and positions inside one graph's part of a region, as it runs.

A region is a place where two graphs differ. To bring it to a limit, such as the end of a table, one must know how a
size in there follows the feed's dims, through any stride or offset. That is measured: a *meter* is one such number, and
a *reading* is what all the meters show on one feed.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from onnx import helper

from ...runtime.process import RunFailure
from ...runtime.session import Runtime
from .parts import RegionInputs, feed_of, part_program
from .regions import Side

_MAX_RANK = 8  # a vector this short may be a shape, in which a fixed dim would hide one that grows


class Meter(NamedTuple):
    """One of a value's dims, or the magnitude of one of its entries, or with no `place` that of the largest."""

    subject: str
    is_dim: bool
    place: int | None = None


Reading = dict[Meter, float]


class Meters:
    def __init__(
        self,
        side: Side,
        dims_of: Iterable[str],
        contents_of: Iterable[str],
        usual_inputs: list[RegionInputs],
        runtime: Runtime,
    ) -> None:
        """On the dims of some of the side's values, and on the contents of others."""
        self._side = side
        self._outputs = {f"{name}/dims": Meter(name, is_dim=True) for name in dims_of}
        self._outputs |= {f"{name}/values": Meter(name, is_dim=False) for name in contents_of}
        nodes = [
            helper.make_node("Shape" if meter.is_dim else "Identity", [meter.subject], [output])
            for output, meter in self._outputs.items()
        ]
        self._program = part_program(side, list(self._outputs), usual_inputs, runtime, nodes)
        self._input_names = {info.name for info in self._program.source.proto.graph.input}
        self.usual = [reading for reading in map(self.read, usual_inputs) if reading]  # on the ordinary feeds

    def read(self, inputs: RegionInputs) -> Reading:
        """Empty if the side does not run on these."""
        feed = {name: value for name, value in feed_of(self._side, inputs).items() if name in self._input_names}
        try:
            outputs = self._program.run(feed)
        except RunFailure:
            return {}
        reading: Reading = {}
        for output, meter in self._outputs.items():
            reading.update(_shown_by(outputs[output], meter))
        return reading

    def seen(self, meter: Meter) -> set[float]:
        """On the ordinary feeds."""
        return {reading[meter] for reading in self.usual if meter in reading}

    def may_grow(self, meter: Meter) -> bool:
        """Whether other feeds could bring it higher."""
        seen = self.seen(meter)
        follows_contents = self.follows_contents(meter)
        # One feed alone, as a rare branch may have, does not show what is fixed. Nor do a few picked indices.
        is_picked_index = follows_contents and meter.subject in self._side.circuit.data
        if len(self.usual) == 1 or is_picked_index:
            return bool(seen)
        if len(seen) < 2:
            return False
        is_mask = follows_contents and max(seen) <= 1
        return not is_mask

    def follows_contents(self, meter: Meter) -> bool:
        """Whether it depends on what the feed holds, and not only on its dims. It may then go up by chance."""
        return not meter.is_dim and meter.subject in self._side.circuit.varying

    def on_dims(self, subject: str) -> list[Meter]:
        """One for each axis."""
        if not self.usual:
            return []
        return [meter for meter in self.usual[0] if meter.subject == subject and meter.is_dim]

    def on_contents(self, subject: str) -> list[Meter]:
        """One for each entry of what may be a shape, or else one for the largest."""
        entries = [_on_entries(reading, subject) for reading in self.usual]
        has_fixed_length = all(own == entries[0] for own in entries)
        if entries and entries[0] and has_fixed_length:
            return sorted(entries[0])
        return [Meter(subject, is_dim=False)]

    def has_fixed_dim(self, subjects: Iterable[str], size: int) -> bool:
        """Whether one of these values has a dim of this size on every ordinary feed."""
        return any(self.seen(meter) == {size} for subject in subjects for meter in self.on_dims(subject))


def _shown_by(values: object, meter: Meter) -> Reading:
    """The reading of one output, which holds the dims or the contents of the meter's subject."""
    if not isinstance(values, np.ndarray) or values.dtype.kind in "OUc":
        return {}
    magnitudes = np.nan_to_num(np.abs(values.astype(float)), posinf=0)
    reading = {}
    may_be_a_shape = magnitudes.ndim == 1 and 1 < magnitudes.size <= _MAX_RANK
    if meter.is_dim or may_be_a_shape:
        for place, magnitude in enumerate(magnitudes.tolist()):
            reading[meter._replace(place=place)] = magnitude
    if not meter.is_dim and magnitudes.size:
        reading[meter] = float(magnitudes.max())
    return reading


def _on_entries(reading: Reading, subject: str) -> set[Meter]:
    return {meter for meter in reading if meter.subject == subject and not meter.is_dim and meter.place is not None}
