"""Finds the dims by which a model chooses a branch. At a fixed size such an If looks settled, and would be inlined."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import onnx_ir as ir

from .... import ops
from ....errors import RefusedError
from ....graph.inferred import Inferred
from ....graph.shapes import Shapes
from ....graph.values import describe, is_op

Branching = dict[tuple[str, int], str]  # by an input and one of its axes, an If that depends on it


def branching_dims(model: ir.Model) -> Branching:
    as_declared = Shapes(model)
    deciding = {
        value: node for node in model.graph if is_op(node, "If") for value in _numbers_behind(node, as_declared)
    }
    found: Branching = {}
    if not deciding:
        return found
    for fed in (value for value in model.graph.inputs if not value.is_initializer()):
        for axis in range(as_declared.rank(fed) or 0):
            shapes = Shapes(model)
            dims = list(shapes.dims(fed) or ())
            dims[axis] = shapes.symbols.of("freed")
            shapes.assume(fed, Inferred(fed.dtype, tuple(dims)))
            for value, node in deciding.items():
                if shapes[value].as_array() is None:
                    found.setdefault((str(fed.name), axis), describe(node))
    return found


def _numbers_behind(branch: ir.Node, shapes: Shapes) -> Iterator[ir.Value]:
    """The nearest values that its condition is computed from, and whose contents the declared dims settle."""
    pending = list(branch.inputs)
    seen = set()
    while pending:
        value = pending.pop()
        if value is None or value in seen:
            continue
        seen.add(value)
        if shapes[value].as_array() is not None:
            yield value
        elif (maker := value.producer()) and not is_op(maker, *ops.MEASURES):
            pending += maker.inputs


def check_no_branch_is_lost(branching: Branching, freed: Mapping[str, Mapping[int, str]]) -> None:
    for name, dims in freed.items():
        for axis, dim in dims.items():
            if node := branching.get((name, axis)):
                raise RefusedError(f"{node} chooses its branch by the {dim}, and only one branch can be followed.")
