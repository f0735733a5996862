"""Changes to what a model declares about itself. They change no node, and yet decide whether some runtimes load it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

import onnx_ir as ir

from ...graph.dims import Dim
from ...graph.shapes import Shapes
from ...graph.values import all_graphs, defined_values, opset
from ...rewriting.base import Log
from ..opset import settle_ir_version


@dataclass(frozen=True)
class Declaration:
    """Call it with a model and a log. It returns whether it changed the model."""

    name: str  # for the report
    change: Callable[[ir.Model], int]  # returns how many things it changed

    def __call__(self, model: ir.Model, log: Log) -> bool:
        changed = self.change(model)
        log.changed(self.name, changed)
        return changed > 0


def _name_free_dims(model: ir.Model) -> int:
    """Each gets a name of its own, but for an output's dim that is proved to be one of an input."""
    graph = model.graph
    shapes = Shapes(model)
    declared = [value.shape for each in all_graphs(model) for value in defined_values(each) if value.shape]
    taken = {str(dim) for shape in declared for dim in shape}
    fresh_names = (name for number in count() if (name := f"dim_{number}") not in taken)
    names: dict[Dim, str] = {}
    changed = 0
    for value in (*graph.inputs, *graph.outputs):
        if value.shape is None:
            continue
        dims = list(value.shape)
        proved = shapes.dims(value)
        if proved is None or len(proved) != len(dims):
            proved = tuple(shapes.symbols.of(value, axis) for axis in range(len(dims)))
        for axis, dim in enumerate(dims):
            if _is_unnamed(dim):
                dims[axis] = ir.SymbolicDim(names.get(proved[axis]) or next(fresh_names))
                changed += 1
            if isinstance(dims[axis], ir.SymbolicDim):
                names.setdefault(proved[axis], str(dims[axis]))
        _declare(value, dims)
    return changed


def _is_unnamed(dim: int | ir.SymbolicDim) -> bool:
    """Some exporters write -1 or a question mark for a dim without a name."""
    if isinstance(dim, int):
        return dim < 0
    return dim.value in (None, "", "?")


def _declare(value: ir.Value, dims: list[int | ir.SymbolicDim]) -> None:
    assert value.shape is not None
    value.shape = ir.Shape(dims, denotations=[value.shape.get_denotation(axis) for axis in range(len(dims))])


def _drop_inner_shapes(model: ir.Model) -> int:
    computed = [value for graph in all_graphs(model) for node in graph for value in node.outputs]
    declared = [value for value in computed if value.shape is not None and not value.is_graph_output()]
    for value in declared:
        value.shape = None
        value.type = None
    return len(declared)


def _lower_ir_version(model: ir.Model) -> int:
    before = model.ir_version
    settle_ir_version(model, opset(model), Log(), keeps_functions=True)
    return int(model.ir_version < before)


DECLARATIONS = [
    Declaration("free dim given a name", _name_free_dims),
    Declaration("declared inner shape removed", _drop_inner_shapes),
    Declaration("IR version lowered", _lower_ir_version),
]
