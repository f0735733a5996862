"""Reads the sizes and positions inside one side of a region, as it runs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from onnx import helper

from ...runtime.process import RunFailure
from ...runtime.session import Runtime
from .parts import Inputs, feed_of, part_program
from .regions import Side

_MAX_RANK = 8  # a vector this short may be a shape, in which a fixed dim would hide one that grows


class Meter(NamedTuple):
    """One of a value's dims, or the magnitude of one of its entries, or with no `place` of the largest."""

    subject: str
    is_dim: bool
    place: int | None = None


Reading = dict[Meter, float]


class Meters:
    def __init__(
        self, side: Side, dims_of: Iterable[str], values_of: Iterable[str], samples: list[Inputs], runtime: Runtime
    ) -> None:
        self._side = side
        self._outputs = {f"{name}/dims": Meter(name, True) for name in dims_of}
        self._outputs |= {f"{name}/values": Meter(name, False) for name in values_of}
        nodes = [
            helper.make_node("Shape" if meter.is_dim else "Identity", [meter.subject], [output])
            for output, meter in self._outputs.items()
        ]
        self._program = part_program(side, list(self._outputs), samples, runtime, nodes)
        self._inputs = {info.name for info in self._program.source.proto.graph.input}
        self.usual = list(filter(None, map(self.read, samples)))

    def read(self, inputs: Inputs) -> Reading:
        """Empty if the side does not run on these."""
        feed = {name: value for name, value in feed_of(self._side, inputs).items() if name in self._inputs}
        try:
            outputs = self._program.run(feed)
        except RunFailure:
            return {}
        reading: Reading = {}
        for output, meter in self._outputs.items():
            values = outputs[output]
            if not isinstance(values, np.ndarray) or values.dtype.kind in "OUc":
                continue
            sizes = np.nan_to_num(np.abs(values.astype(float)), posinf=0)
            if meter.is_dim or (sizes.ndim == 1 and 1 < sizes.size <= _MAX_RANK):
                reading |= {meter._replace(place=place): size for place, size in enumerate(sizes.tolist())}
            if not meter.is_dim and sizes.size:
                reading[meter] = float(sizes.max())
        return reading

    def seen(self, meter: Meter) -> set[float]:
        """On the usual feeds."""
        return {reading[meter] for reading in self.usual if meter in reading}

    def may_grow(self, meter: Meter) -> bool:
        """One feed alone, as a rare branch may have, does not show what is fixed. Nor do a few picked indices."""
        seen = self.seen(meter)
        is_index = self.follows_contents(meter) and meter.subject in self._side.circuit.data
        if len(self.usual) == 1 or is_index:
            return bool(seen)
        return len(seen) > 1 and not (self.follows_contents(meter) and max(seen) <= 1)  # as a mask does

    def follows_contents(self, meter: Meter) -> bool:
        """Such a reading may go up by chance."""
        return not meter.is_dim and meter.subject in self._side.circuit.varying

    def dims(self, subject: str) -> list[Meter]:
        first = self.usual[0] if self.usual else {}
        return [meter for meter in first if meter.subject == subject and meter.is_dim]

    def values(self, subject: str) -> list[Meter]:
        """Each entry of what may be a shape, or else the largest."""
        entries = [
            {meter for meter in reading if meter.subject == subject and not meter.is_dim and meter.place is not None}
            for reading in self.usual
        ]
        is_shape = entries and entries[0] and all(own == entries[0] for own in entries)
        return sorted(entries[0]) if is_shape else [Meter(subject, False)]

    def fixed_dims(self, subjects: Iterable[str]) -> Counter[float]:
        sizes = (self.seen(meter) for subject in subjects for meter in self.dims(subject))
        return Counter(min(seen) for seen in sizes if len(seen) == 1)
