"""Says why a model's rows are not independent, so that `dynamic-batch` cannot give it another number of them."""

from __future__ import annotations

from collections.abc import Collection

import onnx_ir as ir

from .... import ops
from ....errors import RefusedError
from ....graph.values import describe, full_op_type, is_op
from ..flow.lanes import Lane


def not_independent(node: ir.Node, because: str) -> RefusedError:
    return RefusedError(f"its rows are not independent: {describe(node)} {because}.")


def told_apart(node: ir.Node, value: ir.Value | None = None) -> RefusedError:
    """For a node that treats a row by its number, as by adding a constant that has an entry for each row."""
    what = "other numbers" if value is None else f"its own part of {value.name!r}"
    return RefusedError(
        f"its rows are not independent of their place in the batch: {describe(node)} gives each {what}."
    )


def no_route(node: ir.Node, lanes: list[Lane] | None, batched: Collection[int]) -> RefusedError:
    """For a node that the rows cannot get through. They come in by the `batched` inputs; `lanes` is None if unknown."""
    if full_op_type(node) in ops.SCALED_AS_A_WHOLE:
        return not_independent(node, "takes one scale from all of them. Start from the float model")
    if is_op(node, *ops.SIZED_BY_DATA):
        return not_independent(node, "puts what it finds in all of them into one list")
    if lanes is None and not is_op(node, "Range", "ConstantOfShape", *ops.RESHAPES):
        return RefusedError(f"it is not known whether the rows stay independent in {describe(node)}.")
    data_inputs = set() if lanes is None else {0}.union(*(lane.inputs for lane in lanes))
    if not data_inputs.issuperset(batched):
        return not_independent(node, "takes one size or setting from all of them")
    return not_independent(node, "works across them")
