"""Works round a fault of ONNX Runtime's optimiser, for the opset converter and for `cleanup`.

Behind an op that only moves dequantised int8 values, the optimiser adds a pair of QuantizeLinear and DequantizeLinear
if there is none. From opset 21 it then rejects its own work. So the pair is written out, which changes no value.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ... import ops
from ...graph.values import is_op, is_random
from ...rewriting.site import Replacement, Site
from .runtime import gap

FAULTY_FROM = 21  # the opset
PAIRED_OPS = ("MaxPool", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")  # the optimiser's own list


def repeat_int8_pairs(site: Site) -> Replacement:
    """From opset 21, quantise again behind an op that only moves int8 values, or a default session rejects the model.

    Per-axis scales are left.

        Transpose(Dequantize(q))  ->  Dequantize(Quantize(Transpose(Dequantize(q))))
    """
    if site.opset < FAULTY_FROM:
        return None
    source = site.producer(_behind_no_ops(site), "DequantizeLinear")
    if source is None or _is_only_quantized(site.node.outputs[0]):
        return None
    _, scale, zero = source.first_inputs(3)
    if not site.has_type(zero, ir.DataType.INT8) or site.dims(scale) not in ((), (1,)):
        return None
    if gap("QuantizeLinear", FAULTY_FROM, site.opset) or not _survives_requantizing(site, scale, zero):
        return None
    site.change = "int8 pair repeated for ONNX Runtime's optimiser"
    moved, *other_outputs = site.copy([source.node.outputs[0], *site.inputs[1:]])
    quantized = site.op.QuantizeLinear(moved, scale, zero)
    return site.op.DequantizeLinear(quantized, scale, zero), *other_outputs


def _behind_no_ops(site: Site) -> ir.Value | None:
    """The first input as the optimiser sees it, which removes the nodes that do nothing."""
    value = site.input(0)
    while maker := site.producer(value, "Identity", "Dropout", "Cast", "Expand", *ops.ARITHMETIC):
        handed_on = _handed_on(maker)
        if handed_on is None or site.type(handed_on) != site.type(value):
            break
        value = handed_on
    return value


def _handed_on(maker: Site) -> ir.Value | None:
    """The input whose values a node gives back, if it does."""
    op_type = maker.node.op_type
    first, second = maker.first_inputs(2)
    if op_type in ops.ARITHMETIC:
        neutral = ops.NEUTRAL_OPERAND[op_type]
        if maker.scalar(second) == neutral:
            return first
        return second if op_type in ops.COMMUTATIVE and maker.scalar(first) == neutral else None
    if op_type == "Expand":
        dims = maker.dims(first)
        return first if dims is not None and dims == maker.dims(maker.node.outputs[0]) else None
    return None if is_random(maker.node) else first


def _is_only_quantized(value: ir.Value) -> bool:
    return not value.is_graph_output() and all(is_op(reader, "QuantizeLinear") for reader in value.consumers())


def _survives_requantizing(site: Site, scale: ir.Value, zero: ir.Value) -> bool:
    """Whether every int8 value is known to come back as it was."""
    step_size = site.folded(scale)
    offset = site.folded(zero)
    if step_size is None or offset is None:
        return False
    steps = np.arange(-128, 128) - int(offset.item())
    with np.errstate(all="ignore"):
        dequantized = steps.astype(step_size.dtype) * step_size
        return bool((np.rint(dequantized / step_size) == steps).all())
