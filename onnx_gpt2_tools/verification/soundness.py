"""What the verifier believes about ops, where a wrong belief would let a broken model pass.

General facts come from `ops/`, and ops go by their full names, as they do there. Each table here grants the ops in it
something: a bound, fewer tests, or more room for error. An op that is in none gets nothing, so a new op needs no line.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from .. import ops
from ..ops import named

# --- Bounds on results. Any other op may give any value. ---

Interval = tuple[float, float]  # the least and the greatest value

# Whatever their inputs hold. The three activations dip below zero, and their minima are rounded down.
FIXED_BOUNDS: dict[str, Interval] = {
    **dict.fromkeys(ops.PREDICATES | named("Hardmax HardSigmoid Softmax"), (0.0, 1.0)),
    **dict.fromkeys(named("Cos LpNormalization Sign Sin Softsign"), (-1.0, 1.0)),
    **dict.fromkeys(ops.MEASURES | named("NonMaxSuppression NonZero"), (0.0, math.inf)),
    **dict.fromkeys(named("ReduceL1 ReduceL2 ReduceSumSquare"), (0.0, math.inf)),
    "LogSoftmax": (-math.inf, 0.0),
    "Gelu": (-0.171, math.inf),
    "HardSwish": (-0.375, math.inf),
    "Mish": (-0.31, math.inf),
}

# Functions that never fall, so that they take the ends of an interval to the ends of the result's.
RISING: dict[str, Callable[[float], float]] = {
    "Ceil": np.ceil,
    "Erf": math.erf,
    "Exp": np.exp,
    "Floor": np.floor,
    "Log": lambda x: np.log(max(x, 0)),
    "Relu": lambda x: max(x, 0),
    "Round": np.round,
    "Sigmoid": lambda x: (1 + math.tanh(x / 2)) / 2,
    "Softplus": lambda x: np.logaddexp(0, x),
    "Sqrt": lambda x: math.sqrt(max(x, 0)),
    "Tanh": math.tanh,
}

# They pick or average entries of their first input.
WITHIN_FIRST_INPUT = ops.MOVES_OF_FIRST_INPUT | named("""
    Compress GlobalAveragePool GlobalMaxPool MaxPool ReduceMax ReduceMean ReduceMin TopK
""")

# --- When two nodes are identical. ---

# A node of these ops can mean something else in another opset, with the same inputs and attributes.
CHANGED_MEANING = named("""
    Attention AveragePool BatchNormalization BitShift Clip DFT Dropout GridSample GroupNormalization HammingWindow
    Hardmax LogSoftmax LpPool MaxPool MeanVarianceNormalization Mod Resize RoiAlign Scan Softmax Upsample
""")
LAST_KNOWN_OPSET = 29  # any version of an op that came later is taken to have changed its meaning

# --- How much evidence a changed node needs. ---

# They compute nothing from an input's values, so that one kind of values tests them as well as many.
ONLY_MOVING = ops.MOVES | ops.MEASURES | named("SequenceAt SequenceConstruct SplitToSequence")

# They only move, scale and add, so that ordinary and tiny values show all that any could.
LINEAR = ONLY_MOVING | named("Add BatchNormalization Conv ConvTranspose Dropout Gemm MatMul Neg Sub Sum")

# They have no gate that could stay shut on all the values tried, and so hide a difference. Any other op may, as Relu
# does on negative values, so its result is evidence only once it has been seen to vary.
HIDING_NOTHING = (
    LINEAR
    | ops.ARITHMETIC
    | ops.CASTS
    | ops.CUMULATIVE
    | ops.LAYERS
    | ops.NORMS
    | ops.POOLS
    | ops.REDUCTIONS
    | named("Abs Cos Exp Log LogSoftmax Mean Not Pow Reciprocal Sin Softmax Sqrt")
    | named("ConstantOfShape Range")  # their inputs set their dims, which are compared
)

# Their integers are a result's dims or are handed on, so a wrong one shows at any size. An If's are in its branches.
# Any other op may treat an integer as a limit, past which it acts otherwise.
WITHOUT_LIMITS = (
    ops.MEASURES | ops.REPEATS | named("Concat ConstantOfShape Identity If Reshape Squeeze Transpose Unsqueeze Where")
)

# Their weights fit the other operand at every size, or at only one. So the length of such a weight is no limit.
WITH_FITTED_WEIGHTS = ops.ARITHMETIC | named("Gemm LayerNormalization MatMul")

# --- What is put down to rounding. ---

# They round nothing beyond what their output type must, so no other way of rounding could move their results.
NOT_ROUNDING = (
    ops.MOVES
    | ops.MEASURES
    | ops.ARG_REDUCTIONS
    | ops.CASTS
    | ops.COMPARISONS
    | ops.ROUNDINGS
    | ops.SIZED_BY_DATA
    | named("Abs Clip GlobalMaxPool Hardmax Max MaxPool Min Neg ReduceMax ReduceMin Relu TopK Trilu Where")
    | named("Constant ConstantOfShape Dropout If IsInf IsNaN Loop OneHot Range Scan")
)

# ONNX Runtime's kernels for these err by a fixed amount, however small the result.
SATURATING = named("Erf Sigmoid Tanh")

# Near a result of zero, two right ways to compute these differ by an amount that does not shrink with it.
INEXACT_NEAR_ZERO = SATURATING | named("Cos Exp Log Softplus")

# Step functions: they can turn a change in the last bit of an input into a whole step of the result.
STEP_FUNCTIONS = (
    ops.ARG_REDUCTIONS
    | ops.COMPARISONS
    | ops.ROUNDINGS
    | ops.QUANTIZERS
    | named("Hardmax NonMaxSuppression TopK")
    | named("DynamicQuantizeLSTM DynamicQuantizeMatMul", ops.RUNTIME_DOMAIN)
    | named("TreeEnsemble TreeEnsembleClassifier TreeEnsembleRegressor", ops.ML_DOMAIN)
)
