"""Tensors that are generated at full size for a reader that does not need them to be."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ... import ops
from ...graph.values import attribute
from ...rewriting.site import Site
from .functions import cleanup_rule, settled_producer


@cleanup_rule(*ops.ARITHMETIC)
def remove_broadcasts(site: Site) -> None:
    """Leave it to arithmetic to broadcast a constant, where its other operand has the full size.

    Add(x, Expand(grid, Shape(x)))  ->  Add(x, grid)
    """
    if site.opset < ops.NUMPY_BROADCASTING_OPSET or len(site.inputs) != 2:
        return
    for position, operand in enumerate(site.inputs):
        maker = settled_producer(operand, "Expand", "ConstantOfShape")
        if maker is None or (maker.op_type == "Expand" and site.shapes.tensor(maker.inputs[0]) is None):
            continue
        full = site.dims(operand)
        other = site.dims(site.input(1 - position))
        if full is not None and other is not None and site.shapes.symbols.covers(other, full):
            site.change = "needless broadcast removed"
            small = maker.inputs[0] if maker.op_type == "Expand" else site.const(_fill(maker))
            site.node.replace_input_with(position, small)


def _fill(constant_of_shape: ir.Node) -> np.ndarray:
    given = attribute(constant_of_shape, "value")
    return np.zeros((), np.float32) if given is None else given.numpy().reshape(())


@cleanup_rule(*ops.INITIAL_STATE_INPUTS)
def remove_zero_states(site: Site) -> None:
    """Leave out a recurrent layer's initial state if it is all zeros, which is the default.

    GRU(x, w, r, b, "", Expand(0.0, shape))  ->  GRU(x, w, r, b)
    """
    states = [index for index in ops.INITIAL_STATE_INPUTS[site.node.op_type] if _is_zeros(site, site.input(index))]
    if states:
        site.change = "zero state left out"
        site.set_inputs(*(None if index in states else value for index, value in enumerate(site.inputs)))


def _is_zeros(site: Site, value: ir.Value | None) -> bool:
    while mover := settled_producer(value, *ops.MOVES_OF_FIRST_INPUT):
        value = mover.inputs[0]
    maker = settled_producer(value, "ConstantOfShape")
    array = site.constant(value) if maker is None else _fill(maker)
    return array is not None and not any(array.tobytes())
