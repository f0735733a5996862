"""Only the names of dims change. A runtime takes dims of one name to be equal, so any that now share one must be."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property
from itertools import combinations
from typing import NamedTuple

import numpy as np
import onnx

from ... import protos
from ...errors import RefusedError
from ...promise import RenamedDims, Values
from .. import interface
from ..cases import Case
from ..check import where
from ..feeds.maker import FeedMaker
from .base import Contract


class _Place(NamedTuple):
    value: str
    axis: int

    def size_in(self, values: Values) -> int | None:
        array = values.get(self.value)
        return array.shape[self.axis] if isinstance(array, np.ndarray) and self.axis < array.ndim else None


class RenamedDimsContract(Contract, promise=RenamedDims):
    def interface_problem(self, declared: onnx.ModelProto, strict: bool) -> str | None:
        return interface.difference(_without_dim_names(self.baseline.model.proto), _without_dim_names(declared), strict)

    @cached_property
    def maker(self) -> FeedMaker:
        return FeedMaker(self.candidate.source)

    def cases(self) -> list[Case]:
        """A generated feed may give unequal sizes to inputs' dims that now are one. Others take its place."""
        cases = [case for case in self.baseline.cases if case in self.given_cases or not self._clash(case.feed)]
        if len(cases) < len(self.baseline.cases):
            further = self.finder.generated(self.maker, required=not cases, where=" with the new names")
            cases += [case for case in further if not self._clash(case.feed)]
        for case in cases:
            if clash := self._clash(case.feed | case.expected):
                raise RefusedError(f"{clash} on {where(case)}, so they cannot have one name.")
        return cases

    @cached_property
    def _merged(self) -> list[tuple[_Place, _Place]]:
        """The pairs of dims that have one name now, and had not before."""
        old = _names(self.baseline.model.proto)
        new = _names(self.candidate.source.proto)
        changed = {name for place, name in new.items() if old.get(place) != name}
        pairs = combinations([place for place, name in new.items() if name in changed], 2)
        return [(a, b) for a, b in pairs if new[a] == new[b] and (a not in old or old[a] != old.get(b))]

    def _clash(self, values: Values) -> str | None:
        for a, b in self._merged:
            sizes = (a.size_in(values), b.size_in(values))
            if None not in sizes and sizes[0] != sizes[1]:
                return f"axis {a.axis} of {a.value!r} is {sizes[0]} and axis {b.axis} of {b.value!r} is {sizes[1]}"
        return None


def _ends(model: onnx.ModelProto) -> Iterable[onnx.ValueInfoProto]:
    return [*model.graph.input, *model.graph.output]


def _names(model: onnx.ModelProto) -> dict[_Place, str]:
    dims = {
        _Place(info.name, axis): dim for info in _ends(model) for axis, dim in enumerate(protos.dims(info.type) or ())
    }
    return {place: dim for place, dim in dims.items() if isinstance(dim, str) and dim != "?"}


def _without_dim_names(model: onnx.ModelProto) -> onnx.ModelProto:
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    for info in _ends(copy):
        for dim in info.type.tensor_type.shape.dim:
            dim.ClearField("dim_param")
    return copy
