"""The lanes of products, norms, convolutions, recurrent layers and attention."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator

from ....graph.values import input_at
from .lanes import Lane, Traced, aligned, labelled, lanes_of, uses_output
from .places import EXTRA_AXIS


@lanes_of("MatMul MatMulInteger QLinearMatMul", microsoft="FusedMatMul MatMulIntegerToFloat")
def _matmul(at: Traced) -> Iterator[Lane]:
    right, rank = 3 if at.node.op_type == "QLinearMatMul" else 1, len(at.result)
    if at.attribute("transBatchA") or at.attribute("transBatchB"):
        return
    is_matrix = at.rank(0) > 1, at.rank(right) > 1
    leading = rank - sum(is_matrix)
    for axis in range(EXTRA_AXIS, leading):
        places = {index: axis - leading + at.rank(index) - 2 for index in (0, right) if at.rank(index) > 1}
        if places:
            yield Lane(places, [axis], broadcasts=True)
    if is_matrix[0]:
        yield Lane({0: at.rank(0) - 2 + at.attribute("transA", 0)}, [leading])
    elif at.rank(right) <= 2:
        yield Lane({0: EXTRA_AXIS}, [EXTRA_AXIS])
    if is_matrix[1]:
        yield Lane({right: at.rank(right) - 1 - at.attribute("transB", 0)}, [rank - 1])


@lanes_of("Gemm", microsoft="FusedGemm")
def _gemm(at: Traced) -> list[Lane]:
    rows, columns = {0: at.attribute("transA", 0)}, {1: 1 - at.attribute("transB", 0)}
    return [
        Lane(own | dict(lane.inputs), lane.outputs, True)
        for own, lane in zip((rows, columns), aligned(at, (0, 1), [2]))
    ]


@lanes_of("Einsum")
def _einsum(at: Traced) -> list[Lane]:
    def spelt(term: str, rank: int) -> list[Hashable]:
        head, _, tail = term.partition("...")
        return [*head, *range(len(head + tail) - rank, 0), *tail]

    sources, arrow, result = at.attribute("equation").replace(" ", "").partition("->")
    if not arrow:
        result = "..." + "".join(sorted(label for label in sources if label.isalpha() and sources.count(label) == 1))
    inputs = {index: spelt(term, at.rank(index)) for index, term in enumerate(sources.split(","))}
    on_diagonals = {label for labels in inputs.values() for label in labels if labels.count(label) > 1}
    return labelled(inputs, ["_" if label in on_diagonals else label for label in spelt(result, len(at.result))])


@lanes_of("", microsoft="MatMulNBits MatMulBnb4")
def _on_last_axis(at: Traced) -> list[Lane]:
    return at.straight(range(EXTRA_AXIS, at.rank() - 1))


@lanes_of("LayerNormalization RMSNormalization SimplifiedLayerNormalization")
def _layer_norm(at: Traced) -> Iterable[Lane]:
    return aligned(at, range(EXTRA_AXIS, at.axis(-1)), range(3))


@lanes_of("", microsoft="SkipLayerNormalization SkipSimplifiedLayerNormalization")
def _skip_layer_norm(at: Traced) -> list[Lane]:
    return [Lane(lane.inputs, lane.outputs) for lane in aligned(at, range(at.rank() - 1), (0, 1))]


@lanes_of("BatchNormalization")
def _batch_norm(at: Traced) -> list[Lane]:
    is_training = at.attribute("training_mode") or len(at.node.outputs) > 1
    return [] if is_training else at.straight(at.all_but(EXTRA_AXIS, 1))


@lanes_of("MeanVarianceNormalization")
def _mean_variance_norm(at: Traced) -> list[Lane]:
    return at.straight(at.all_but(EXTRA_AXIS, *(axis % at.rank() for axis in at.attribute("axes", (0, 2, 3)))))


@lanes_of("Conv ConvInteger QLinearConv", microsoft="FusedConv")
def _conv(at: Traced) -> list[Lane]:
    """Also along the length, if its kernel is a single point."""
    kernel = at.dims(3 if at.node.op_type == "QLinearConv" else 1)[2:]
    is_pointwise = {*kernel, *at.attribute("strides", ())} == {1} and not any(at.attribute("pads", ()))
    summand = [3] * (at.node.op_type == "FusedConv" and input_at(at.node, 3) is not None)
    return at.straight([0, *range(2, at.rank() if is_pointwise else 0)], [0, *summand])


@lanes_of("AveragePool MaxPool LpPool GlobalAveragePool GlobalMaxPool GlobalLpPool")
def _pool(at: Traced) -> list[Lane]:
    return [] if uses_output(at, 1) else at.straight([0, 1])  # indices count through the whole tensor


_CLASSIC = """ArrayFeatureExtractor Imputer LinearClassifier LinearRegressor Normalizer OneHotEncoder SVMClassifier
    SVMRegressor Scaler TreeEnsemble TreeEnsembleClassifier TreeEnsembleRegressor ZipMap"""


@lanes_of(
    "AffineGrid Col2Im ConvTranspose DFT DepthToSpace GroupNormalization InstanceNormalization LRN STFT SpaceToDepth",
    microsoft="QLinearGlobalAveragePool QLinearAveragePool",
)
@lanes_of(" ".join(f"ai.onnx.ml.{op}" for op in _CLASSIC.split()))
def _first_axis(at: Traced) -> list[Lane]:
    return at.straight([0] * (at.rank() > 1))


@lanes_of("GridSample")
def _grid_sample(at: Traced) -> list[Lane]:
    return at.straight([0], (0, 1))


@lanes_of("DeformConv")
def _deform_conv(at: Traced) -> list[Lane]:
    return at.straight([0], (0, 2, 4))


@lanes_of("ReverseSequence")
def _reverse_sequence(at: Traced) -> list[Lane]:
    axis = at.attribute("batch_axis", 1)
    return [Lane({0: axis, 1: 0}, [axis])]


@lanes_of("LSTM GRU RNN")
def _recurrent(at: Traced) -> list[Lane]:
    if at.attribute("layout"):
        return at.straight([0], (0, 4, 5, 6))
    return [Lane({0: 1, 4: 0, 5: 1, 6: 1}, [2, 1, 1])]


@lanes_of("RotaryEmbedding")
def _rotary(at: Traced) -> list[Lane]:
    x = "b_t_" if at.rank() == 4 else "bt_"
    return labelled({0: x, 3: "bt"} if input_at(at.node, 3) is not None else {0: x, 1: "bt", 2: "bt"}, x)


@lanes_of("", microsoft="RotaryEmbedding")
def _microsoft_rotary(at: Traced) -> list[Lane]:
    """Its positions may be only the first one."""
    x = "b_t_" if at.rank() == 4 else "bt_"
    return labelled({0: x, 1: "bt"}, x) if at.rank(1) == 2 else at.straight([0])


@lanes_of("Attention")
def _attention(at: Traced) -> list[Lane]:
    rows = dict.fromkeys([0, 1, 2, 4, 5, 6], 0)
    return [Lane(rows | {3: at.rank(3) - 4}, [0] * len(at.node.outputs))]


@lanes_of("", microsoft="MultiHeadAttention")
def _multi_head_attention(at: Traced) -> list[Lane]:
    return at.straight([0], (0, 1, 2, 4, 5, 6, 7))


@lanes_of("", microsoft="GroupQueryAttention")
def _group_query_attention(at: Traced) -> list[Lane]:
    return at.straight([0], (0, 1, 2, 3, 4, 5, 9, 10))


@lanes_of("", microsoft="Attention")
def _packed_attention(at: Traced) -> list[Lane]:
    return [Lane({0: 0, 3: 0, 4: 1, 5: 0}, [0, 1])]


@lanes_of("", microsoft="EmbedLayerNormalization")
def _embed_layer_norm(at: Traced) -> list[Lane]:
    return at.straight([0], (0, 1, 7, 8))
