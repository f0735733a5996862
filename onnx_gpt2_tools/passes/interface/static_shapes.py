"""Fixed sizes for dynamic dims."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import onnx_ir as ir

from ...errors import InputError
from ...graph.shapes import Shapes
from ...graph.values import walk
from ...promise import NewInputDims
from ...rewriting.base import Log, Pass
from ...text import listing, suggestion


@dataclass(frozen=True)
class StaticShapes(Pass):
    """Pin input dims by name, so that `cleanup` can fold all shape arithmetic.

    A dim named as a sum of pinned dims, such as `past + sequence`, is pinned too. INPUT.AXIS, as in input_ids.0=1, pins
    one dim alone, whether it has no name or shares one such as `?`. Outputs get the sizes that follow from the inputs.
    A model that runs only at the sizes given is verified at those.

        static-shapes:batch=1:sequence=64    input_ids[batch, sequence]  ->  input_ids[1, 64]
    """

    sizes: dict[str, int] = field(default_factory=dict)
    pins_sizes = True

    def __post_init__(self) -> None:
        if not self.sizes or not all(0 <= size < 2**31 for size in self.sizes.values()):
            raise InputError("static-shapes needs sizes from 0 to 2^31, as in static-shapes:batch=1:sequence=64.")

    def apply(self, model: ir.Model, log: Log) -> NewInputDims:
        dynamic = list(_dynamic_dims(model.graph))
        self._check_all_are_known(dynamic)
        still_dynamic = []
        for dim in dynamic:
            terms = [dim.by_axis] if dim.by_axis in self.sizes else dim.terms
            unpinned = [term for term in terms if term not in self.sizes and not term.isdecimal()]
            if unpinned:
                still_dynamic += unpinned
                continue
            size = sum(self.sizes[term] if term in self.sizes else int(term) for term in terms)
            _pin(dim.input, dim.axis, size)
            log.changed("input dim pinned")
        if still_dynamic:
            log.note(f"still dynamic: {listing(dict.fromkeys(still_dynamic))}")
        _pin_derived_dims(model)
        return NewInputDims()

    def _check_all_are_known(self, dynamic: list[_DynamicDim]) -> None:
        names = list(dict.fromkeys(term for dim in dynamic for term in dim.terms if not term.isdecimal()))
        by_axis = [dim.by_axis for dim in dynamic]
        known = names + by_axis
        for name in self.sizes:
            if name not in known:
                offered = f"The dynamic dims are {listing(names, 12)}; by place, {listing(by_axis, 12)}."
                raise InputError(
                    f"static-shapes: no input has a dim {name!r}.{suggestion(name, known)} "
                    f"{offered if names else 'No dim is dynamic.'}"
                )


class _DynamicDim(NamedTuple):
    input: ir.Value
    axis: int
    by_axis: str  # as in input_ids.0
    terms: list[str]  # of the sum that is its name, such as "past + 1"; most names are a single term


def _dynamic_dims(graph: ir.Graph) -> Iterator[_DynamicDim]:
    for value in graph.inputs:
        for axis, dim in enumerate(value.shape or ()):
            if not isinstance(dim, int):
                by_axis = f"{value.name}.{axis}"
                name = getattr(dim, "value", None) or by_axis
                yield _DynamicDim(value, axis, by_axis, [term.strip() for term in name.split("+")])


def _pin_derived_dims(model: ir.Model) -> None:
    """Other tensors get the sizes that follow from the inputs. The names of their dims may be wrong."""
    shapes = Shapes(model)
    for value in (value for node in walk(model.graph) for value in node.outputs):
        if value.shape is not None and shapes.rank(value) == len(value.shape):
            for axis, dim in enumerate(shapes.dims(value) or ()):
                if isinstance(dim, int):
                    _pin(value, axis, dim)


def _pin(value: ir.Value, axis: int, size: int) -> None:
    assert value.shape is not None
    value.shape = value.shape.copy(frozen=False)
    value.shape[axis] = size
