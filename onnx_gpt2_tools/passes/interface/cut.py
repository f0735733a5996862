"""A piece of a graph as a model of its own."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from ...errors import InputError, RefusedError
from ...graph.dims import Dim
from ...graph.editor import require_ir_version
from ...graph.shapes import Shapes
from ...graph.values import is_used
from ...promise import SameTensors
from ...rewriting.base import Log, Pass
from ...text import suggestion
from ..cleanup.dead_code import RemoveDeadCode


@dataclass(frozen=True)
class Cut(Pass):
    """Keep the part of the graph between named tensors. Old inputs that the part still needs stay.

    Without `outputs`, the model's own are kept. Join several names with +.

        cut:inputs=b:outputs=c    b = Relu(a); c = Tanh(b); d = Neg(c)  ->  c = Tanh(b)
    """

    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not (self.inputs or self.outputs):
            raise InputError("cut needs inputs, outputs or both, as in cut:inputs=hidden_3:outputs=hidden_4+mask.")
        if both := set(self.inputs) & set(self.outputs):
            raise InputError(f"cut: {min(both)!r} cannot be both an input and an output.")

    def apply(self, model: ir.Model, log: Log) -> SameTensors:
        graph = model.graph
        require_ir_version(model, 4)  # before it, every weight is listed as an input
        starts = _look_up(self.inputs, graph)
        ends = _look_up(self.outputs, graph)
        inner = [value for value in (*starts, *ends) if not (value.is_graph_input() or value.is_graph_output())]
        _declare(inner, model)

        outputs = ends or [value for value in graph.outputs if value not in starts]
        if not outputs:
            raise InputError("cut: no output would be left.")
        graph.outputs.clear()
        graph.outputs.extend(outputs)
        starts = [value if value.is_graph_input() else _as_input(value, graph) for value in starts]
        RemoveDeadCode().apply(model, log)

        if idle := [value.name for value in starts if not is_used(value)]:
            raise InputError(f"cut: none of the outputs depends on {idle[0]!r}.")
        for value in [value for value in graph.inputs if not is_used(value)]:
            graph.inputs.remove(value)
            graph.initializers.pop(value.name or "", None)
        log.changed(f"{len(graph.inputs)} inputs and {len(graph.outputs)} outputs kept")
        return SameTensors()


def _look_up(names: tuple[str, ...], graph: ir.Graph) -> list[ir.Value]:
    values = (*graph.inputs, *(value for node in graph for value in node.outputs))
    named = {value.name: value for value in values if value.name}
    for name in names:
        if name not in named:
            raise InputError(
                f"cut: no input or node of the main graph gives a tensor {name!r}.{suggestion(name, named)}"
            )
    return [named[name] for name in dict.fromkeys(names)]


def _as_input(old: ir.Value, graph: ir.Graph) -> ir.Value:
    """A new input takes over the tensor's name and its readers."""
    new = ir.Value(name=old.name, type=old.type, shape=old.shape, doc_string=old.doc_string)
    new.metadata_props.update(old.metadata_props)
    old.replace_all_uses_with(new)
    old.name = f"{old.name}_before_cut"  # its node may stay, for the sake of another output
    graph.inputs.append(new)
    return new


def _declare(values: list[ir.Value], model: ir.Model) -> None:
    """An input or an output needs a type and a rank. A dim that is one of the old inputs' keeps its name."""
    shapes = Shapes(model)
    names: dict[Dim, int | ir.SymbolicDim] = {}  # by a dim of the analysis, what an input declares for it
    for value in model.graph.inputs:
        names.update(zip(shapes.dims(value) or (), value.shape or ()))
    for value in values:
        value.type = shapes.type(value)
        if (dims := shapes.dims(value)) is not None:
            value.shape = ir.Shape([dim if isinstance(dim, int) else names.get(dim) for dim in dims])
        elif value.shape is not None:
            value.shape = ir.Shape([None] * len(value.shape))
        lacks_rank = isinstance(value.type, ir.TensorType) and value.shape is None
        if value.type is None or lacks_rank:
            raise RefusedError(f"the type or rank of {value.name!r} cannot be inferred, and ONNX needs both at a cut.")
