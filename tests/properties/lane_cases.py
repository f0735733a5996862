"""Random nodes of each op that has lanes, with their inputs."""

from dataclasses import dataclass, field

import numpy as np
import onnx

from onnx_gpt2_tools import ops

MAKERS = {}  # by an op's full name, a function of a Draw and that name that gives a Call


@dataclass
class Call:
    inputs: list  # arrays, with None for one that is left out
    attributes: dict = field(default_factory=dict)
    outputs: int = 1
    opset: int | None = None  # by default the newest


class Draw:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)

    def number(self, low, high):
        return int(self.random.integers(low, high + 1))

    def choice(self, *options):
        return options[self.number(0, len(options) - 1)]

    def flag(self):
        return self.number(0, 1)

    def shape(self, least_rank=1, most_rank=4):
        return [self.number(2, 4) for _ in range(self.number(least_rank, most_rank))]

    def broadcast_to(self, shape):
        """A shape that can be."""
        return [self.choice(dim, dim, 1) for dim in shape[self.number(0, len(shape)) :]]

    def axis(self, rank):
        return self.number(-rank, rank - 1)

    def axes(self, rank):
        some = self.random.permutation(rank)[: self.number(1, rank)]
        return [int(axis) - self.choice(0, rank) for axis in some]

    def floats(self, *shape):
        return np.asarray(self.random.uniform(-1, 1, shape), np.float32)

    def positive(self, *shape):
        return np.asarray(self.random.uniform(0.1, 1, shape), np.float32)

    def integers(self, limit, *shape, dtype=np.int64):
        return np.asarray(self.random.integers(0, limit, shape), dtype)

    def bytes(self, *shape):
        return self.integers(100, *shape, dtype=np.uint8)

    def quantised(self, *shape):
        """With its scale and zero point."""
        return [self.bytes(*shape), self.positive() / 10, self.bytes()]


def makes(*op_types, runtime=""):
    def register(maker):
        MAKERS.update(dict.fromkeys([*op_types, *ops.named(runtime, ops.RUNTIME_DOMAIN)], maker))
        return maker

    return register


def int64(*numbers):
    return np.array(numbers, np.int64)


# Entry by entry. Later makers take the place of these for their own ops.


@makes(*ops.ELEMENTWISE)
def elementwise(draw, op):
    domain, _, op_type = op.rpartition(".")
    parameters = onnx.defs.get_schema(op_type).inputs if not domain and onnx.defs.has(op_type) else []
    shape = draw.shape()
    shapes = [shape]
    if op in ops.BROADCASTING:
        shapes += [draw.broadcast_to(shape) for _ in range(max(2, len(parameters)) - 1)]
    inputs = []
    for index, shape in enumerate(shapes):
        types = parameters[min(index, len(parameters) - 1)].types if parameters else {"tensor(float)"}
        if "tensor(float)" in types:
            inputs.append(draw.floats(*shape))
        elif "tensor(bool)" in types:
            inputs.append(draw.floats(*shape) > 0)
        elif "tensor(string)" in types:
            inputs.append(draw.integers(9, *shape).astype(str).astype(object))
        else:
            inputs.append(draw.integers(5, *shape, dtype=np.uint32))
    required = {
        "Cast": {"to": onnx.TensorProto.DOUBLE},
        "BitCast": {"to": onnx.TensorProto.INT32},
        "BitShift": {"direction": "LEFT"},
        "Mod": {"fmod": 1},
        "RegexFullMatch": {"pattern": "[0-4]"},
    }
    return Call(inputs, required.get(op, {}))


@makes("CastLike")
def cast_like(draw, op):
    return Call([draw.floats(*draw.shape()), np.zeros(5)])


@makes(runtime="BiasGelu FastGelu")
def gelu_with_bias(draw, op):
    shape = draw.shape()
    return Call([draw.floats(*shape), draw.floats(shape[-1])])


@makes(runtime="QLinearSigmoid QLinearLeakyRelu QLinearAdd QLinearMul")
def quantised_elementwise(draw, op):
    shape = draw.shape()
    second = draw.quantised(*draw.broadcast_to(shape)) if op in ops.BROADCASTING else []
    return Call([*draw.quantised(*shape), *second, draw.positive() / 10, draw.bytes()])


@makes("ai.onnx.ml.LabelEncoder", "ai.onnx.ml.CategoryMapper")
def mapping(draw, op):
    keys, values = ("keys_int64s", "values_strings") if "Label" in op else ("cats_int64s", "cats_strings")
    return Call([draw.integers(3, *draw.shape())], {keys: [0, 1, 2], values: ["a", "b", "c"]})


@makes("QuantizeLinear", "DequantizeLinear", runtime="QuantizeLinear DequantizeLinear")
def quantise(draw, op):
    shape = draw.shape()
    axis = draw.axis(len(shape))
    scales = draw.choice([], [shape[axis]])
    x = draw.bytes(*shape) if op in ops.DEQUANTIZERS else draw.floats(*shape)
    return Call([x, draw.positive(*scales) / 10, draw.bytes(*scales)], {"axis": axis}, opset=19)


# Along some axes


@makes(*ops.SOFTMAXES, *ops.ARG_REDUCTIONS, "LpNormalization", "LogCumSumExp")
def along_an_axis(draw, op):
    shape = draw.shape(2)
    attributes = {"axis": draw.axis(len(shape))} if draw.flag() or op == "LogCumSumExp" else {}
    if op in ops.ARG_REDUCTIONS:
        attributes["keepdims"] = draw.flag()
    return Call([draw.floats(*shape)], attributes, opset=draw.choice(12, 17) if op in ops.SOFTMAXES else None)


@makes("TopK")
def top_k(draw, op):
    shape = draw.shape()
    return Call([draw.floats(*shape), int64(2)], draw.choice({}, {"axis": draw.axis(len(shape))}), outputs=2)


@makes("CumSum", "CumProd")
def cumulative(draw, op):
    shape = draw.shape()
    return Call([draw.floats(*shape), np.array(draw.axis(len(shape)))], {"reverse": draw.flag()})


@makes(*ops.REDUCTIONS)
def reduction(draw, op):
    x = draw.positive(*draw.shape(2))
    attributes = {"keepdims": draw.flag()}
    if draw.flag():
        return Call([x], attributes | {"axes": draw.axes(x.ndim)}, opset=11)
    axes = draw.choice(None, int64(*draw.axes(x.ndim)))
    return Call([x, axes], attributes | {"noop_with_empty_axes": draw.flag()}, opset=18)


@makes("Det", "Trilu")
def on_matrices(draw, op):
    return Call([draw.floats(*draw.shape(1, 2), 3, 3)])


# Moving entries


@makes("Transpose")
def transpose(draw, op):
    shape = draw.shape()
    return Call([draw.floats(*shape)], draw.choice({}, {"perm": draw.random.permutation(len(shape)).tolist()}))


@makes("Unsqueeze")
def unsqueeze(draw, op):
    shape = draw.shape()
    return Call([draw.floats(*shape), int64(draw.axis(len(shape) + 1))])


@makes("Squeeze")
def squeeze(draw, op):
    shape = draw.shape()
    axis = draw.axis(len(shape) + 1)
    return Call([np.expand_dims(draw.floats(*shape), axis), int64(axis)])


@makes("Concat", "Split")
def concat_or_split(draw, op):
    x = draw.floats(*draw.shape(2))
    axis = draw.axis(x.ndim)
    if op == "Concat":
        return Call([x, draw.floats(*x.shape).take([0], axis)], {"axis": axis})
    return Call([x, int64(1, x.shape[axis] - 1)], {"axis": axis}, outputs=2)


@makes("Slice")
def slice_(draw, op):
    shape = draw.shape(2)
    axes = draw.axes(len(shape))
    bounds = [draw.choice((0, 99, 1), (1, 99, 1), (0, -1, 1), (-1, -99, -1), (0, 99, 2)) for _ in axes]
    starts, ends, steps = zip(*bounds)
    return Call([draw.floats(*shape), int64(*starts), int64(*ends), draw.choice(None, int64(*axes)), int64(*steps)])


@makes("Pad")
def pad(draw, op):
    shape = draw.shape(2)
    axes = draw.choice(None, int64(*draw.axes(len(shape))))
    fronts, backs = zip(*(draw.choice((0, 0), (0, 0), (1, 0), (1, -1)) for _ in (shape if axes is None else axes)))
    return Call([draw.floats(*shape), int64(*fronts, *backs), None, axes], opset=18)


@makes("Tile")
def tile(draw, op):
    shape = draw.shape(2)
    return Call([draw.floats(*shape), 1 + draw.integers(2, len(shape))])


@makes("Expand")
def expand(draw, op):
    shape = draw.shape()
    x = draw.floats(*draw.broadcast_to(shape))
    return Call([x, int64(*shape)])


@makes("Resize", "Upsample")
def resize(draw, op):
    x = draw.floats(2, 3, 4, 4)
    scales = np.float32([1, 1, draw.choice(1, 1, 1.2, 2), 2])
    if op == "Upsample":
        return Call([x, scales], {"mode": "linear"}, opset=9)
    if draw.flag():
        region = np.float32([0, 0, 0.3, 0, 1, 1, 0.8, 1])
        return Call([x, region, scales], {"mode": "linear", "coordinate_transformation_mode": "tf_crop_and_resize"})
    attributes = {"mode": draw.choice("nearest", "linear", "cubic")}
    return Call(draw.choice([x, None, scales], [x, None, None, int64(2, 3, 4, 7)]), attributes)


@makes("Gather")
def gather(draw, op):
    shape = draw.shape(1, 3)
    return Call([draw.floats(*shape), draw.integers(2, *draw.shape(0, 2))], {"axis": draw.axis(len(shape))})


@makes("GatherElements", "ScatterElements", "Scatter")
def by_element(draw, op):
    shape = draw.shape(2, 3)
    indices = draw.integers(2, *(draw.choice(dim, dim, dim - 1) for dim in shape))
    updates = [] if op == "GatherElements" else [draw.floats(*indices.shape)]
    opset = 10 if op == "Scatter" else None
    return Call([draw.floats(*shape), indices, *updates], {"axis": draw.number(0, len(shape) - 1)}, opset=opset)


@makes("GatherND")
def gather_nd(draw, op):
    shared = draw.shape(0, 1)
    indexed = draw.shape(1, 2)
    indices = draw.integers(2, *shared, *draw.shape(0, 2), len(indexed))
    return Call([draw.floats(*shared, *indexed, *draw.shape(0, 2)), indices], {"batch_dims": len(shared)})


@makes("ScatterND")
def scatter_nd(draw, op):
    rest = draw.shape(1, 2)
    indices = draw.choice(int64([2], [0]), int64([[2], [0]]))
    return Call([draw.floats(3, *rest), indices, draw.floats(*indices.shape[:-1], *rest)])


@makes("OneHot")
def one_hot(draw, op):
    shape = draw.shape(1, 3)
    return Call([draw.integers(3, *shape), np.array(3), np.float32([0, 1])], {"axis": draw.axis(len(shape) + 1)})


@makes(runtime="GatherBlockQuantized")
def gather_from_packed_table(draw, op):
    inputs = [draw.bytes(5, 16), draw.integers(5, *draw.shape(1, 2)), draw.positive(5, 1)]
    return Call(inputs, {"block_size": 32})


# Products


def operand_shapes(draw, vectors=True):
    stack = draw.shape(0, 2)
    left = [*draw.broadcast_to(stack), 3, 4]
    right = [*draw.broadcast_to(stack), 4, 2]
    if vectors:
        return draw.choice(left, left, [4]), draw.choice(right, right, [4])
    return left, right


@makes("MatMul")
def matmul(draw, op):
    return Call([draw.floats(*shape) for shape in operand_shapes(draw)])


@makes(runtime="FusedMatMul")
def fused_matmul(draw, op):
    left, right = (draw.floats(*shape) for shape in operand_shapes(draw, vectors=False))
    attributes = {"transA": draw.flag(), "transB": draw.flag()}
    inputs = [x.swapaxes(-1, -2).copy() if flag else x for x, flag in zip((left, right), attributes.values())]
    return Call(inputs, attributes)


@makes("MatMulInteger", "QLinearMatMul", runtime="MatMulIntegerToFloat")
def integer_product(draw, op):
    left = [*draw.shape(0, 2), 3, 4]
    columns = draw.choice([], [2])
    x, x_scale, x_zero = draw.quantised(*left)
    w, w_scale, w_zero = draw.bytes(4, 2), draw.positive(*columns) / 10, draw.bytes(*columns)
    if op == "MatMulInteger":
        return Call([x, w, x_zero, w_zero])
    if op == "QLinearMatMul":
        return Call([x, x_scale, x_zero, w, w_scale, w_zero, draw.positive(), np.uint8(128)])
    x_scale = draw.choice(x_scale, draw.positive(*left[:-1], 1))
    return Call([x, w, x_scale, w_scale, x_zero, w_zero, draw.choice(None, draw.floats(2))])


@makes(runtime="MatMulNBits MatMulBnb4")
def packed_product(draw, op):
    x = draw.floats(*draw.shape(1, 2), 32)
    attributes = {"K": 32, "N": 3, "block_size": 32}
    if op.endswith("Bnb4"):
        return Call([x, draw.bytes(48), draw.positive(3)], attributes | {"quant_type": 1})
    return Call([x, draw.bytes(3, 1, 16), draw.positive(3)], attributes | {"bits": 4})


@makes("Gemm", runtime="FusedGemm")
def gemm(draw, op):
    attributes = {"transA": draw.flag(), "transB": draw.flag()}
    left = draw.floats(4, 3) if attributes["transA"] else draw.floats(3, 4)
    right = draw.floats(2, 4) if attributes["transB"] else draw.floats(4, 2)
    if op != "Gemm":
        attributes["activation"] = "Relu"
    return Call([left, right, draw.choice(None, draw.floats(*draw.broadcast_to([3, 2])))], attributes)


@makes("Einsum")
def einsum(draw, op):
    equation, *shapes = draw.choice(
        ("bqd,bkd->bkq", (2, 3, 4), (2, 3, 4)),
        ("...ij, ...jk", (2, 3, 2, 4), (2, 3, 4, 3)),
        ("kj,ji", (2, 3), (3, 4)),
        ("bii->ib", (2, 3, 3)),
        ("i...j->...i", (2, 3, 4, 2)),
    )
    return Call([draw.floats(*shape) for shape in shapes], {"equation": equation})


# Norms


@makes(*ops.LAYER_NORMS)
def layer_norm(draw, op):
    shape = draw.shape(2)
    axis = draw.choice(-1, draw.axis(len(shape)))
    outputs = 3 if op == "LayerNormalization" else 1
    opset = 17 if op == "SimplifiedLayerNormalization" else None
    return Call([draw.floats(*shape), draw.floats(*shape[axis:])], {"axis": axis}, outputs, opset)


@makes(runtime="SkipLayerNormalization SkipSimplifiedLayerNormalization")
def skip_layer_norm(draw, op):
    skipped = draw.floats(*draw.choice([2, 3, 4], [1, 3, 4], [3, 4]))
    return Call([draw.floats(2, 3, 4), skipped, draw.floats(4)], {"epsilon": 1e-5})


@makes("BatchNormalization")
def batch_norm(draw, op):
    shape = draw.shape(3)
    spatial = draw.flag()
    statistics = [draw.positive(*shape[1 : 2 if spatial else None]) for _ in range(4)]
    return Call([draw.floats(*shape), *statistics], {"spatial": spatial}, opset=7)


@makes("MeanVarianceNormalization")
def mean_variance_norm(draw, op):
    return Call([draw.floats(3, 2, 4, 4)], draw.choice({}, {"axes": [2, 3]}, {"axes": [0, 3]}))


@makes("InstanceNormalization", "GroupNormalization")
def norm_by_channel(draw, op):
    attributes = {"num_groups": 2} if op == "GroupNormalization" else {}
    return Call([draw.floats(3, 4, 5), draw.floats(4), draw.floats(4)], attributes)


# Pictures and signals


@makes(*ops.FORWARD_CONVOLUTIONS, "ConvTranspose")
def conv(draw, op):
    x = [3, 2, 4, 4]
    w = [2, 2, *draw.choice([1, 1], [1, 1], [1, 2])]
    attributes = draw.choice({}, {}, {"strides": [2, 1]}, {"pads": [0, 1, 0, 0]})
    if op == "ConvInteger":
        return Call([draw.bytes(*x), draw.bytes(*w)], attributes)
    if op == "QLinearConv":
        return Call([*draw.quantised(*x), *draw.quantised(*w), draw.positive(), np.uint8(128)], attributes)
    inputs = [draw.floats(*x), draw.floats(*w), draw.floats(2)]
    if op.endswith("FusedConv"):
        summand = draw.floats(3, 2, 4, 5 - w[-1])
        return Call([*inputs, draw.choice(None, summand)], {"activation": "Relu"})
    return Call(inputs, attributes)


@makes(*ops.POOLS, "DepthToSpace", "SpaceToDepth", "LRN")
def on_pictures(draw, op):
    attributes = {pool: {"kernel_shape": [2, 2]} for pool in ops.WINDOW_POOLS}
    attributes |= {"DepthToSpace": {"blocksize": 2}, "SpaceToDepth": {"blocksize": 2}, "LRN": {"size": 3}}
    outputs = draw.choice(1, 2) if op == "MaxPool" else 1
    return Call([draw.floats(3, 4, 4, 2)], attributes.get(op, {}), outputs, opset=18)


@makes(runtime="QLinearAveragePool QLinearGlobalAveragePool")
def quantised_pool(draw, op):
    attributes = {"channels_last": draw.flag()} | ({} if "Global" in op else {"kernel_shape": [2, 2]})
    return Call([*draw.quantised(3, 2, 4, 4), draw.positive() / 10, draw.bytes()], attributes)


@makes("AffineGrid")
def affine_grid(draw, op):
    return Call([draw.floats(3, 2, 3), int64(3, 1, 2, 4)])


@makes("GridSample")
def grid_sample(draw, op):
    return Call([draw.floats(3, 2, 4, 4), draw.floats(3, 2, 3, 2)])


@makes("DeformConv")
def deform_conv(draw, op):
    x, w = draw.floats(3, 1, 3, 3), draw.floats(2, 1, 2, 2)
    return Call([x, w, draw.floats(3, 8, 2, 2), None, draw.floats(3, 4, 2, 2)])


@makes("Col2Im")
def col_to_im(draw, op):
    return Call([draw.floats(3, 4, 4), int64(3, 3), int64(2, 2)])


@makes("DFT")
def fourier(draw, op):
    x = draw.floats(4, 3, 2, 1)
    axis = draw.choice(0, 1, -4, -2)
    return draw.choice(Call([x], {"axis": axis}, opset=17), Call([x, None, np.array(axis)]), Call([x]))


@makes("STFT")
def short_time_fourier(draw, op):
    return Call([draw.floats(3, 12, 1), np.array(4), draw.floats(4)])


# Sequences and attention


@makes("ReverseSequence")
def reverse_sequence(draw, op):
    batch_axis = draw.flag()
    return Call(
        [draw.floats(3, 3, 2), 1 + draw.integers(3, 3)], {"batch_axis": batch_axis, "time_axis": 1 - batch_axis}
    )


@makes(*ops.STANDARD_RECURRENT)
def recurrent(draw, op):
    width = 2 * {"RNN": 1, "GRU": 3, "LSTM": 4}[op]
    states = [draw.floats(2, 3, 2) for _ in ops.INITIAL_STATE_INPUTS[op]]
    lengths = 1 + draw.integers(4, 3, dtype=np.int32)
    inputs = [draw.floats(4, 3, 5), draw.floats(2, width, 5), draw.floats(2, width, 2), None, lengths, *states]
    return Call(inputs, {"hidden_size": 2, "direction": "bidirectional"}, outputs=1 + len(states), opset=17)


@makes(runtime="EmbedLayerNormalization")
def embed_layer_norm(draw, op):
    ids, segments, mask, positions = (draw.integers(limit, 3, 4, dtype=np.int32) for limit in (5, 2, 2, 4))
    tables = [draw.floats(rows, 6) for rows in (5, 4, 2)]
    return Call([ids, segments, *tables, draw.floats(6), draw.floats(6), mask, positions], outputs=2)


@makes("RotaryEmbedding", runtime="RotaryEmbedding")
def rotary(draw, op):
    x = draw.choice(draw.floats(3, 2, 5, 4), draw.floats(3, 5, 8))
    tables = [draw.floats(9, 2), draw.floats(9, 2)]
    positions = draw.integers(9, 3, 5)
    if op != "RotaryEmbedding":
        return Call([x, draw.choice(positions, int64(2)), *tables])
    looked_up = [table[positions] for table in tables]
    return Call(draw.choice([x, *tables, positions], [x, *looked_up]), {"num_heads": 2})


@makes("Attention")
def attention(draw, op):
    mask = draw.floats(*draw.choice([3, 2, 4, 6], [1, 1, 4, 6], [4, 6], [2, 4, 6]))
    new = [draw.floats(3, 2, 4, 2) for _ in range(3)]
    return Call([*new, mask, draw.floats(3, 2, 2, 2), draw.floats(3, 2, 2, 2)], outputs=3, opset=23)


def runtime_mask(draw):
    """For 3 rows of 6 keys: one entry for each key, each row's end, or the ends and then the starts."""
    ends = 4 + draw.integers(3, 3, dtype=np.int32)
    for_each_key = (np.arange(6) < ends[:, None]).astype(np.int32)
    return draw.choice(for_each_key, ends, np.concatenate([ends, draw.integers(3, 3, dtype=np.int32)]))


@makes(runtime="MultiHeadAttention")
def multi_head_attention(draw, op):
    new = [draw.floats(3, 4, 4) for _ in range(3)]
    mask = runtime_mask(draw)[:3]
    pasts = [draw.floats(3, 2, 2, 2) for _ in range(2)]
    return Call([*new, None, mask, draw.floats(draw.choice(1, 3), 2, 4, 6), *pasts], {"num_heads": 2}, outputs=3)


@makes(runtime="Attention")
def projecting_attention(draw, op):
    inputs = [draw.floats(3, 4, 4), draw.floats(4, 12), draw.floats(12), runtime_mask(draw), draw.floats(2, 3, 2, 2, 2)]
    return Call(inputs, {"num_heads": 2}, outputs=2)


@makes(runtime="GroupQueryAttention")
def group_query_attention(draw, op):
    new = [draw.floats(3, 1, width) for width in (16, 8, 8)]
    pasts = [draw.floats(3, 1, 2, 8) for _ in range(2)]
    return Call([*new, *pasts, np.int32([2, 2, 2]), np.int32(3)], {"num_heads": 2, "kv_num_heads": 1}, outputs=3)


# Classical machine learning


@makes(*ops.named("Imputer LinearRegressor LinearClassifier Normalizer OneHotEncoder Scaler", ops.ML_DOMAIN))
def classical(draw, op):
    line = {"coefficients": draw.floats(8).tolist(), "intercepts": [0.0, 1.0]}
    attributes = {
        "Imputer": {"imputed_value_floats": [1.0, 2.0, 3.0, 4.0]},
        "LinearClassifier": line | {"classlabels_ints": [0, 1]},
        "LinearRegressor": line | {"targets": 2},
        "Normalizer": {"norm": "L1"},
        "OneHotEncoder": {"cats_int64s": [0, 1, 2]},
        "Scaler": {"offset": draw.floats(4).tolist(), "scale": draw.floats(4).tolist()},
    }
    x = draw.integers(3, 3, 4).astype(np.float32)
    return Call([x], attributes[op.rpartition(".")[2]], outputs=2 if "Classifier" in op else 1)


@makes("ai.onnx.ml.ArrayFeatureExtractor")
def feature_extractor(draw, op):
    return Call([draw.floats(*draw.shape(1, 3)), int64(1, 0)])
