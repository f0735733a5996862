"""Ops that combine the entries along some axes, and the axis that an op takes if its node names none."""

from __future__ import annotations

from functools import cache

import onnx

from .names import named

REDUCTIONS = named("""
    ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare
""")
ARG_REDUCTIONS = named("ArgMax ArgMin")
CUMULATIVE = named("CumProd CumSum LogCumSumExp")
SOFTMAXES = named("Hardmax LogSoftmax Softmax")  # along `axis`; before opset 13, over all axes from it on

WINDOW_POOLS = named("AveragePool LpPool MaxPool")
GLOBAL_POOLS = named("GlobalAveragePool GlobalLpPool GlobalMaxPool")
POOLS = WINDOW_POOLS | GLOBAL_POOLS

# Over all axes from `axis` on. ONNX Runtime keeps its SimplifiedLayerNormalization in the standard domain.
LAYER_NORMS = named("LayerNormalization RMSNormalization SimplifiedLayerNormalization")
NORMS = LAYER_NORMS | named("""
    BatchNormalization GroupNormalization InstanceNormalization LpNormalization LRN MeanVarianceNormalization
""")


@cache
def default_axis(op_type: str, opset: int) -> int | None:
    """What a standard op's `axis` attribute is when left out. None if it has no such attribute, or no default."""
    if op_type in LAYER_NORMS:  # ONNX Runtime runs them at opsets that have no schema for them
        return -1
    if not onnx.defs.has(op_type, opset):
        return None
    axis = onnx.defs.get_schema(op_type, opset).attributes.get("axis")
    if axis is None or not axis.default_value.type:
        return None
    return axis.default_value.i
