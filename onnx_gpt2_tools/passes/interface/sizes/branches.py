"""Finds the dims by which a model chooses a branch. At a fixed size such an If looks settled, and would be inlined."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from ....errors import RefusedError
from ....graph.inferred import Inferred
from ....graph.shapes import Shapes
from ....graph.values import describe, is_op

Branching = dict[tuple[str, int], str]  # by an input and one of its axes, an If that depends on it


def branching_dims(model: ir.Model) -> Branching:
    candidates = [node for node in model.graph if is_op(node, "If")]
    as_declared = Shapes(model)
    settled = [node for node in candidates if _is_settled(node, as_declared)]
    found: Branching = {}
    for value in model.graph.inputs if settled else ():
        dims = as_declared.dims(value) or ()
        for axis in range(0 if value.is_initializer() else len(dims)):
            shapes = Shapes(model)
            own = shapes.dims(value) or ()
            shapes.assume(value, Inferred(value.dtype, (*own[:axis], shapes.symbols.of("freed"), *own[axis + 1 :])))
            if unsettled := [node for node in settled if not _is_settled(node, shapes)]:
                found[str(value.name), axis] = describe(unsettled[0])
    return found


def _is_settled(node: ir.Node, shapes: Shapes) -> bool:
    return shapes[node.inputs[0]].as_array() is not None


def check_no_branch_is_lost(branching: Branching, freed: Mapping[str, Mapping[int, str]]) -> None:
    for name, dims in freed.items():
        for axis, dim in dims.items():
            if node := branching.get((name, axis)):
                raise RefusedError(f"{node} chooses its branch by the {dim}, and only one branch can be followed.")
