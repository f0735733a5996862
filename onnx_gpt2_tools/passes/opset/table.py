"""Every operator version from opset 8 on, laid out like ONNX's changelog so that it can be checked against it.

A version is in exactly one place:

- COMPATIBLE: an older node means the same there. It adds types, optional inputs or attributes with a neutral default.
- NEW: the operator's first version, with no exact expansion.
- RULES: `up` rewrites a node of the version before, and `down` a node of this version.

After each step down, with or without a rule, `narrow` fits the node to the older schema or refuses it.
"""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

from ...graph import schemas
from ...rewriting.driver import RuleFunction
from ...rewriting.site import Site, decline
from .rules import (
    attention,
    control,
    dropout,
    elementwise,
    experimental,
    layers,
    quantization,
    reductions,
    resizing,
    shapes,
)
from .rules import normalization as norm
from .rules.bodies import function_body
from .rules.forms import lacks, renamed, sets, to_inputs


class Change(NamedTuple):
    up: RuleFunction | None = None
    down: RuleFunction | None = None


_MORE_TYPES = "Constant Flatten Identity If Loop Pad Reshape Scan Shape Size"

COMPATIBLE = {
    8: "Max MaxPool Mean Min Sum",
    9: "Cast Constant Flatten Gemm Greater Less MatMul PRelu",
    10: "AveragePool MaxPool",
    11: """ArgMax ArgMin AveragePool Compress Concat Constant Conv ConvTranspose DepthToSpace Equal Flatten Gather Gemm
        Hardmax If LogSoftmax Loop LpPool MaxPool MaxUnpool NonMaxSuppression OneHot ReduceL1 ReduceL2 ReduceLogSum
        ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Scan Slice Softmax Split
        Squeeze TopK Unsqueeze""",
    12: "MaxPool ReduceMax ReduceMin",
    13: """Abs Add ArgMax ArgMin Cast Ceil Clip Concat Constant DepthToSpace Div Dropout Equal Exp Expand Flatten Floor
        Gather GatherElements GatherND Gemm Greater Identity If IsNaN LRN Less Log Loop MatMul Max Mean
        MeanVarianceNormalization Min Mod Mul Neg NegativeLogLikelihoodLoss NonZero Pad Pow Reciprocal ReduceL1
        ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSumSquare Relu Reshape
        ScatterElements ScatterND Shape Sigmoid Sign Size Slice SoftmaxCrossEntropyLoss SpaceToDepth Sqrt Sub Sum Tanh
        Tile Transpose""",
    14: "Add CumSum Div Mul Sub",
    15: "Pow",
    16: "GreaterOrEqual Identity If LeakyRelu LessOrEqual Loop PRelu Scan ScatterElements ScatterND Where",
    19: "Constant DequantizeLinear Equal Identity If Loop Reshape Scan Shape Size",
    20: "ConstantOfShape IsInf IsNaN ReduceMax ReduceMin",
    21: f"{_MORE_TYPES} Cast CastLike ConstantOfShape QLinearMatMul Squeeze Transpose Unsqueeze",
    22: """Acos Acosh Asin Asinh Atan Atanh Bernoulli Conv ConvTranspose Cos Cosh DeformConv Det Dropout Elu EyeLike
        GRU GlobalAveragePool GlobalLpPool GlobalMaxPool GridSample HardSigmoid HardSwish InstanceNormalization LSTM
        LpNormalization LpPool MaxRoiPool MaxUnpool Mish Multinomial NegativeLogLikelihoodLoss RNN RandomNormal
        RandomNormalLike RandomUniform RandomUniformLike RoiAlign Round Selu Sin Sinh Softplus Softsign Tan
        ThresholdedRelu""",
    23: f"{_MORE_TYPES} Cast CastLike ConstantOfShape Squeeze Transpose Unsqueeze",
    24: f"""{_MORE_TYPES} ConstantOfShape DequantizeLinear QuantizeLinear SplitToSequence Squeeze TopK Transpose
        Unsqueeze""",
    25: f"{_MORE_TYPES} Cast CastLike ConstantOfShape DequantizeLinear QuantizeLinear Squeeze Transpose Unsqueeze",
    27: "Range",
    28: """Cast Celu Compress DepthToSpace DequantizeLinear Einsum OneHot Optional OptionalGetElement
        OptionalHasElement QuantizeLinear ReverseSequence Unique""",
}

NEW = {
    8: "Expand Scan",
    9: """Acosh Asinh Atanh Compress ConstantOfShape Cosh Erf EyeLike IsNaN MaxUnpool NonZero OneHot Scatter Shrink
        Sign Sinh TfIdfVectorizer Where""",
    10: """ConvInteger DequantizeLinear IsInf MatMulInteger Mod NonMaxSuppression QLinearConv QLinearMatMul
        QuantizeLinear Resize ReverseSequence RoiAlign StringNormalizer ThresholdedRelu""",
    11: """BitShift ConcatFromSequence CumSum Det DynamicQuantizeLinear GatherElements GatherND Range Round
        ScatterElements ScatterND SequenceAt SequenceConstruct SequenceEmpty SequenceErase SequenceInsert
        SequenceLength SplitToSequence Unique""",
    12: "Einsum",
    15: "Bernoulli Optional OptionalGetElement OptionalHasElement",
    16: "GridSample",
    17: "DFT MelWeightMatrix STFT",
    18: "BitwiseAnd BitwiseOr BitwiseXor Col2Im",
    19: "DeformConv",
    20: "ImageDecoder RegexFullMatch StringConcat StringSplit",
    26: "BitCast CumProd",
    29: "DequantizePacked Expm1 Log1p",
}

RULES: dict[int, dict[str, Change]] = {
    9: {
        "BatchNormalization": Change(norm.batch_norm_9),
        "MeanVarianceNormalization": Change(experimental.mean_variance_9),
        "Scan": Change(control.scan_9),
        "Upsample": Change(to_inputs("scales")),
    },
    10: {
        "Dropout": Change(dropout.dropout_10),
        "Slice": Change(shapes.slice_10),
        "TopK": Change(shapes.top_k_10),
        "Upsample": Change(resizing.upsample_10),
        # Withdrawn here, and since left out of the changelog:
        "Affine": Change(experimental.affine),
        "Crop": Change(experimental.crop),
        "DynamicSlice": Change(renamed("Slice")),
        "ImageScaler": Change(experimental.image_scaler),
        "ParametricSoftplus ScaledTanh": Change(experimental.scaled_activation),
        "Scale": Change(experimental.scale),
    },
    11: {
        "Clip": Change(elementwise.clip_11),
        "Pad": Change(shapes.pad_11),
        "Resize": Change(resizing.resize_11),
        "Scatter": Change(renamed("ScatterElements")),
    },
    12: {
        "ArgMax ArgMin": Change(down=reductions.arg_before_12),
        "Celu NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss": Change(down=function_body),
        "Clip": Change(down=elementwise.clip_before_12),
        "Constant": Change(down=elementwise.constant_before_12),
        "Dropout": Change(dropout.dropout_12, dropout.dropout_before_12),
        "GatherND": Change(down=shapes.gather_nd_before_12),
        "GreaterOrEqual LessOrEqual": Change(down=elementwise.or_equal),
        "Max Min": Change(down=elementwise.extreme_before_12),
        "Pow": Change(down=elementwise.pow_before_12),
    },
    13: {
        "DequantizeLinear QuantizeLinear": Change(down=quantization.per_axis_before_13),
        "Erf": Change(reductions.without_integers),
        "Hardmax LogSoftmax Softmax": Change(reductions.softmax_13, reductions.softmax_before_13),
        "ReduceSum Squeeze Unsqueeze": Change(to_inputs("axes"), reductions.axes_to_attribute),
        "Resize": Change(resizing.resize_13, resizing.resize_before_13),
        "Split": Change(to_inputs("split"), shapes.split_before_13),
    },
    14: {
        "BatchNormalization": Change(norm.batch_norm_14, norm.batch_norm_before_14),
        "GRU LSTM RNN": Change(down=layers.recurrent_before_14),
        "HardSwish": Change(down=function_body),
        "Identity": Change(down=control.identity_before_14),
        "Relu": Change(down=elementwise.relu_before_14),
        "Reshape": Change(down=shapes.reshape_before_14),
        "Trilu": Change(down=shapes.trilu),
    },
    15: {
        "BatchNormalization": Change(down=norm.batch_norm_before_15),
        "CastLike": Change(down=elementwise.cast_like),
        "Shape": Change(down=shapes.shape_before_15),
    },
    16: {
        "RoiAlign": Change(sets(coordinate_transformation_mode="output_half_pixel"), resizing.roi_align_before_16),
    },
    17: {
        "BlackmanWindow HammingWindow HannWindow": Change(down=function_body),
        "LayerNormalization": Change(norm.layer_norm_17, norm.layer_norm),
        "SequenceMap": Change(down=control.sequence_map),
    },
    18: {
        "BitwiseNot": Change(down=elementwise.bitwise_not),
        "CenterCropPad Mish": Change(down=function_body),
        "GroupNormalization": Change(down=norm.group_norm),
        "LpPool": Change(down=layers.without_dilations),
        "OptionalGetElement OptionalHasElement": Change(down=control.optional_before_18),
        "Pad": Change(down=shapes.pad_before_18),
        """ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
        ReduceSumSquare""": Change(to_inputs("axes"), reductions.axes_to_attribute),
        "Resize": Change(down=resizing.resize_before_18),
        "ScatterElements ScatterND": Change(down=lacks("reduction", "max", "min")),
        "Split": Change(shapes.split_18, shapes.split_before_18),
    },
    19: {
        "AveragePool": Change(down=layers.average_pool_before_19),
        "Cast CastLike QuantizeLinear": Change(down=elementwise.float8_options),
        "Pad": Change(down=shapes.pad_before_19),
        "Resize": Change(down=lacks("coordinate_transformation_mode", "half_pixel_symmetric")),
    },
    20: {
        "AffineGrid": Change(down=resizing.affine_grid),
        "DFT": Change(layers.dft_20, layers.dft_before_20),
        "Gelu": Change(down=elementwise.gelu),
        "GridSample": Change(resizing.grid_sample_20, resizing.grid_sample_before_20),
    },
    21: {
        "GroupNormalization": Change(norm.group_norm_21, norm.group_norm),
        "DequantizeLinear": Change(down=quantization.dequantize_before_21),
        "QuantizeLinear": Change(down=quantization.quantize_before_21),
    },
    22: {
        "AveragePool MaxPool": Change(down=layers.pool_before_22),
    },
    23: {
        "Attention": Change(down=attention.expand),
        "DequantizeLinear QuantizeLinear": Change(down=quantization.precision_before_23),
        "RMSNormalization": Change(down=norm.rms_norm),
        "RotaryEmbedding": Change(down=function_body),
    },
    24: {
        "Attention": Change(attention.attention_24, attention.attention_before_24),
        "Cast CastLike": Change(down=elementwise.float8_options),
        "Swish": Change(down=function_body),
        "TensorScatter": Change(down=attention.tensor_scatter),
    },
    25: {
        "Attention": Change(attention.attention_25, attention.attention_before_25),
    },
    27: {
        "CausalConvWithState LinearAttention": Change(down=function_body),
    },
    28: {
        "BitShift": Change(down=elementwise.bit_shift_before_28),
        "Mod": Change(down=elementwise.mod_before_28),
        "ReduceLogSum ReduceLogSumExp": Change(reductions.without_integers),
        "SpaceToDepth": Change(down=shapes.space_to_depth_before_28),
        "SwiGLU": Change(down=function_body),
    },
    29: {
        "CausalConvWithState GeGLU GroupedMatMul LinearAttention LogCumSumExp Pack Unpack": Change(down=function_body),
        "GatherND ScatterElements ScatterND": Change(down=shapes.indices_before_29),
        "Gemm": Change(down=layers.gemm_before_29),
        "HammingWindow": Change(sets(alpha=25 / 46, beta=21 / 46), function_body),
        "MeanVarianceNormalization": Change(down=function_body),
    },
}

# ONNX Runtime registers these in the default domain, with one meaning at every opset. `dropout` converts the first.
UNVERSIONED = """TrainableDropout SimplifiedLayerNormalization MemcpyFromHost MemcpyToHost DisentangledAttention_TRT
    EfficientNMS_TRT MultilevelCropAndResize_TRT PyramidROIAlign_TRT"""

# For an upgrade into one of the runtime's gaps (see `runtime.gap`).
STAND_INS: dict[str, RuleFunction] = {
    "DequantizeLinear": quantization.as_arithmetic,
    "QuantizeLinear": quantization.as_arithmetic,
    "Swish": function_body,
}


@cache
def history(op_type: str) -> dict[int, Change]:
    found = {opset: Change() for part in (COMPATIBLE, NEW) for opset in part if op_type in part[opset].split()}
    return found | {opset: RULES[opset][names] for opset in RULES for names in RULES[opset] if op_type in names.split()}


@cache
def is_known(op_type: str, opset: int) -> bool:
    if schemas.schema(op_type, opset) or op_type in (*UNVERSIONED.split(), *schemas.OLDER_IN_RUNTIME):
        return True
    withdrawn = not schemas.schema(op_type, 10) and 10 in history(op_type)
    return withdrawn and opset < 10


@cache
def step(op_type: str, opset: int, target: int) -> tuple[int, int, RuleFunction | None] | None:
    """The next change on the way to `target`: the opset on this side of it, that on the other side, and the rule."""
    changes = history(op_type)
    for version in range(opset + 1, target + 1) if opset < target else range(opset, target, -1):
        schema = schemas.schema(op_type, version)
        if version in changes or (schema and schema.since_version == version):
            change = changes.get(version, Change(_unreviewed, _unreviewed))
            return (version - 1, version, change.up) if opset < target else (version, version - 1, change.down)
    return None


def _unreviewed(s: Site) -> None:
    decline("this version of the operator is newer than the table of rules")
