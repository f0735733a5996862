"""Fixed sizes for dynamic dims."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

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

    A dim named as a sum of pinned dims is pinned too. Any dim also goes by INPUT.AXIS, as in input_ids.0=1.

        static-shapes:batch=1:sequence=64    input_ids[batch, sequence]  ->  input_ids[1, 64]
    """

    sizes: dict[str, int] = field(default_factory=dict)
    pins_sizes = True

    def __post_init__(self) -> None:
        if not self.sizes or not all(0 <= size < 2**31 for size in self.sizes.values()):
            raise InputError("static-shapes needs sizes from 0 to 2^31, as in static-shapes:batch=1:sequence=64.")

    def apply(self, model: ir.Model, log: Log) -> NewInputDims:
        dynamic = list(_dynamic_dims(model.graph))
        names = list(dict.fromkeys(term for _, _, terms in dynamic for term in terms if not term.isdecimal()))
        places = [f"{value.name}.{axis}" for value, axis, _ in dynamic]
        if unknown := next((name for name in self.sizes if name not in names + places), None):
            offered = f"The dynamic dims are {listing(names, 12)}; by place, {listing(places, 12)}."
            raise InputError(
                f"static-shapes: no input has a dim {unknown!r}.{suggestion(unknown, names + places)} "
                f"{offered if names else 'No dim is dynamic.'}"
            )
        left: dict[str, None] = {}
        for place, (value, axis, named) in zip(places, dynamic):
            terms = [place] if place in self.sizes else named
            if free := [term for term in terms if term not in self.sizes and not term.isdecimal()]:
                left |= dict.fromkeys(free)
            else:
                _pin(value, axis, sum(self.sizes[term] if term in self.sizes else int(term) for term in terms))
                log.changed("input dim pinned")
        if left:
            log.note(f"still dynamic: {listing(left)}")
        _pin_derived_dims(model)
        return NewInputDims()


def _dynamic_dims(graph: ir.Graph) -> Iterator[tuple[ir.Value, int, list[str]]]:
    """The input, the axis, and the terms of the sum that names it."""
    for value in graph.inputs:
        for axis, dim in enumerate(value.shape or ()):
            if not isinstance(dim, int):
                name = getattr(dim, "value", None) or f"{value.name}.{axis}"
                yield value, axis, [term.strip() for term in name.split("+")]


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
