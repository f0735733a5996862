"""The lanes of products, norms, convolutions, recurrent layers and attention.

A lane is an axis along which an op works slice by slice. Each rule lists them for a node whose dims are known:
- `Lane({input: axis, ...}, [axis of each output])` is one lane. Inputs that it does not name are read whole;
- `straight(traced, axes, inputs)` are lanes that lie on the same axis in those inputs and in the outputs;
- `broadcast(traced, axes, inputs)` are lanes of inputs that are lined up at their last axes;
- `labelled(inputs, result)` are lanes that join the axes of one label, as in an Einsum. MIXED, or "_", labels no lane.

A lane on EXTRA_AXIS says that the op would also take a further axis in front. Most layers have a lane for the batch.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import replace

from .... import ops
from ....graph.values import full_op_type, is_used
from .lanes import MIXED, Lane, axes_but, broadcast, labelled, lanes_of, straight
from .places import EXTRA_AXIS
from .traced_node import TracedNode

_BATCH = [0]  # as a list of axes

# Products


@lanes_of(*(ops.MATMULS - ops.PACKED_PRODUCTS - ops.SCALED_AS_A_WHOLE), "com.microsoft.FusedMatMul")
def _matmul(traced: TracedNode) -> list[Lane]:
    """Further inputs, such as scales and a bias, are read whole, so an axis along which one varies is no lane."""
    if traced.attribute("transBatchA") or traced.attribute("transBatchB"):
        return []
    right = ops.right_operand(full_op_type(traced.node))
    varied_axes: set[int] = set()
    for index in range(1, len(traced.node.inputs)):
        if index != right:
            first_axis = traced.result_rank - traced.rank(index)
            varied_axes.update(first_axis + axis for axis, dim in enumerate(traced.dims(index)) if dim > 1)
    found = [lane for lane in _product_lanes(traced, 0, right) if lane.result_axis not in varied_axes]
    if varied_axes and traced.rank(right) == 2:  # a stack of such weights would need a stack of their scales
        return [_without_input(lane, right) if lane.inputs.get(right, 0) < 0 else lane for lane in found]
    return found


def _without_input(lane: Lane, whole: int) -> Lane:
    return replace(lane, inputs={index: axis for index, axis in lane.inputs.items() if index != whole})


def _product_lanes(traced: TracedNode, left: int, right: int) -> Iterator[Lane]:
    """The result is [stack, rows, columns]. It lacks the rows if `left` is a vector, and the columns if `right` is."""
    matrices = [index for index in (left, right) if traced.rank(index) >= 2]
    stack_rank = traced.result_rank - len(matrices)
    if matrices:
        lacking = {index: stack_rank - (traced.rank(index) - 2) for index in matrices}
        for axis in range(EXTRA_AXIS, stack_rank):
            yield Lane({index: axis - count for index, count in lacking.items()}, [axis], broadcasts=True)
    if left in matrices:
        rows = traced.rank(left) - (1 if traced.attribute("transA") else 2)
        yield Lane({left: rows}, [stack_rank])
    elif traced.rank(right) <= 2:  # a stack of vectors is a matrix
        yield Lane({left: EXTRA_AXIS}, [EXTRA_AXIS])
    if right in matrices:
        columns = traced.rank(right) - (2 if traced.attribute("transB") else 1)
        yield Lane({right: columns}, [traced.result_rank - 1])


@lanes_of(*ops.PACKED_PRODUCTS)
def _packed_product(traced: TracedNode) -> list[Lane]:
    return straight(traced, range(EXTRA_AXIS, traced.rank() - 1))


@lanes_of("Gemm", "com.microsoft.FusedGemm")
def _gemm(traced: TracedNode) -> list[Lane]:
    rows_of_left = 1 if traced.attribute("transA") else 0
    columns_of_right = 0 if traced.attribute("transB") else 1
    rows, columns = broadcast(traced, (0, 1), inputs=[2])  # of the bias
    return [
        replace(rows, inputs={0: rows_of_left, **rows.inputs}),
        replace(columns, inputs={1: columns_of_right, **columns.inputs}),
    ]


@lanes_of("Einsum")
def _einsum(traced: TracedNode) -> list[Lane]:
    inputs, result = einsum_labels(traced)
    on_diagonals = {label for labels in inputs.values() for label in labels if labels.count(label) > 1}
    return labelled(inputs, [MIXED if label in on_diagonals else label for label in result])


def einsum_labels(traced: TracedNode) -> tuple[dict[int, list[Hashable]], list[Hashable]]:
    """Those of each input's axes, and of the result's."""
    sources, arrow, result_term = traced.attribute("equation").replace(" ", "").partition("->")
    if not arrow:  # then the result has the letters that occur once, in alphabetical order
        single_letters = [letter for letter in sources if letter.isalpha() and sources.count(letter) == 1]
        result_term = "..." + "".join(sorted(single_letters))
    inputs = {index: _labels_of_term(term, traced.rank(index)) for index, term in enumerate(sources.split(","))}
    return inputs, _labels_of_term(result_term, traced.result_rank)


def _labels_of_term(term: str, rank: int) -> list[Hashable]:
    """One for each axis. Those of "..." are numbered from the last, as broadcasting lines them up."""
    before, _, after = term.partition("...")
    unnamed_count = rank - len(before) - len(after)
    return [*before, *range(-unnamed_count, 0), *after]


# Norms


@lanes_of(*ops.LAYER_NORMS)
def _layer_norm(traced: TracedNode) -> list[Lane]:
    return broadcast(traced, range(EXTRA_AXIS, traced.axis()), inputs=(0, 1, 2))  # x, scale, bias


@lanes_of(*ops.named("SkipLayerNormalization SkipSimplifiedLayerNormalization", ops.RUNTIME_DOMAIN))
def _skip_layer_norm(traced: TracedNode) -> list[Lane]:
    """What it adds to x is lined up with it, but is not broadcast along every axis."""
    lined_up = broadcast(traced, range(traced.rank() - 1), inputs=(0, 1))
    return [replace(lane, broadcasts=False) for lane in lined_up]


@lanes_of("BatchNormalization")
def _batch_norm(traced: TracedNode) -> list[Lane]:
    is_training = traced.attribute("training_mode") or len(traced.node.outputs) > 1
    if is_training:  # it takes its statistics from all rows
        return []
    axes_of_statistics = range(1, 1 + traced.rank(1))  # the channels, and with `spatial=0` all behind them too
    return straight(traced, axes_but(traced, *axes_of_statistics))


@lanes_of("MeanVarianceNormalization")
def _mean_variance_norm(traced: TracedNode) -> list[Lane]:
    mixed = [axis % traced.rank() for axis in traced.attribute("axes", (0, 2, 3))]
    return straight(traced, axes_but(traced, *mixed))


# Pictures and signals, which are [batch, channels, positions...]


@lanes_of(*ops.FORWARD_CONVOLUTIONS)
def _conv(traced: TracedNode) -> list[Lane]:
    """Also along the positions, if its kernel is a single point that visits each of them."""
    weights = 3 if traced.node.op_type == "QLinearConv" else 1
    kernel = traced.dims(weights)[2:]
    is_pointwise = {*kernel, *traced.attribute("strides", ())} == {1} and not any(traced.attribute("pads", ()))
    axes = axes_but(traced, 1) if is_pointwise else _BATCH
    has_summand = traced.node.op_type == "FusedConv" and traced.has_input(3)
    return straight(traced, axes, inputs=(0, 3) if has_summand else (0,))


@lanes_of(*ops.POOLS)
def _pool(traced: TracedNode) -> list[Lane]:
    gives_indices = any(is_used(value) for value in traced.node.outputs[1:])
    if gives_indices:  # which count through the whole tensor
        return []
    return straight(traced, (0, 1))


@lanes_of(
    *ops.named("AffineGrid Col2Im ConvTranspose DepthToSpace SpaceToDepth STFT"),
    *ops.named("GroupNormalization InstanceNormalization LRN"),
    *ops.named("QLinearAveragePool QLinearGlobalAveragePool", ops.RUNTIME_DOMAIN),
    *ops.named("ArrayFeatureExtractor Imputer Normalizer OneHotEncoder Scaler ZipMap", ops.ML_DOMAIN),
    *ops.named("LinearClassifier LinearRegressor SVMClassifier SVMRegressor", ops.ML_DOMAIN),
    *ops.named("TreeEnsemble TreeEnsembleClassifier TreeEnsembleRegressor", ops.ML_DOMAIN),
)
def _row_by_row(traced: TracedNode) -> list[Lane]:
    """A vector is a single row."""
    return straight(traced, _BATCH) if traced.rank() > 1 else []


@lanes_of("DFT")
def _fourier(traced: TracedNode) -> list[Lane]:
    """Its axis is an attribute up to opset 19, and then an input. If neither is given, it is axis 1 or a later one."""
    named = traced.axes(2) or [traced.attribute("axis", 1) % traced.rank()]
    return [] if 0 in named or traced.rank() < 3 else straight(traced, _BATCH)


@lanes_of("GridSample")
def _grid_sample(traced: TracedNode) -> list[Lane]:
    return straight(traced, _BATCH, inputs=(0, 1))  # x, grid


@lanes_of("DeformConv")
def _deform_conv(traced: TracedNode) -> list[Lane]:
    return straight(traced, _BATCH, inputs=(0, 2, 4))  # x, offsets, mask


# Sequences


@lanes_of("ReverseSequence")
def _reverse_sequence(traced: TracedNode) -> list[Lane]:
    batch_axis = traced.attribute("batch_axis", 1)
    return [Lane({0: batch_axis, 1: 0}, [batch_axis])]  # x, lengths


@lanes_of(*ops.STANDARD_RECURRENT)
def _recurrent(traced: TracedNode) -> list[Lane]:
    """Through x, the lengths, and the first hidden and cell states; to all hidden states, and the last two."""
    is_batch_first = traced.attribute("layout")
    if is_batch_first:
        return straight(traced, _BATCH, inputs=(0, 4, 5, 6))
    return [Lane({0: 1, 4: 0, 5: 1, 6: 1}, [2, 1, 1])]


@lanes_of("com.microsoft.EmbedLayerNormalization")
def _embed_layer_norm(traced: TracedNode) -> list[Lane]:
    return straight(traced, _BATCH, inputs=(0, 1, 7, 8))  # ids, segments, mask, positions


@lanes_of("RotaryEmbedding")
def _rotary(traced: TracedNode) -> list[Lane]:
    x = _rotated_labels(traced)
    if traced.has_input(3):  # positions, at which the cosines and sines are looked up
        return labelled({0: x, 3: "bt"}, x)
    return labelled({0: x, 1: "bt", 2: "bt"}, x)


@lanes_of("com.microsoft.RotaryEmbedding")
def _runtime_rotary(traced: TracedNode) -> list[Lane]:
    has_every_position = traced.rank(1) == 2  # else only the first, from which it counts along the tokens
    if not has_every_position:
        return straight(traced, _BATCH)
    x = _rotated_labels(traced)
    return labelled({0: x, 1: "bt"}, x)


def _rotated_labels(traced: TracedNode) -> str:
    """b is the batch and t the tokens. The heads have an axis of their own, or share the last."""
    return "b_t_" if traced.rank() == 4 else "bt_"


# Attention


@lanes_of("Attention")
def _attention(traced: TracedNode) -> list[Lane]:
    [lane] = straight(traced, _BATCH, inputs=(0, 1, 2, 4, 5, 6))  # q, k, v, past k, past v, lengths
    batch_of_mask = traced.rank(3) - 4  # it is lined up with [batch, heads, queries, keys]
    return [replace(lane, inputs={**lane.inputs, 3: batch_of_mask})]


@lanes_of("com.microsoft.MultiHeadAttention")
def _multi_head_attention(traced: TracedNode) -> list[Lane]:
    if _lists_rows_twice(traced, mask=4):
        return []
    return straight(traced, _BATCH, inputs=(0, 1, 2, 4, 5, 6, 7))  # q, k, v, mask, bias of scores, past k, past v


@lanes_of("com.microsoft.GroupQueryAttention")
def _group_query_attention(traced: TracedNode) -> list[Lane]:
    # q, k, v, past k, past v, lengths, positions, bias of scores
    return straight(traced, _BATCH, inputs=(0, 1, 2, 3, 4, 5, 9, 10))


@lanes_of("com.microsoft.Attention")
def _projecting_attention(traced: TracedNode) -> list[Lane]:
    """Through x, the mask, the past and the bias of scores. Its caches stack keys and values in front of the batch."""
    if _lists_rows_twice(traced, mask=3):
        return []
    return [Lane({0: 0, 3: 0, 4: 1, 5: 0}, [0, 1])]


def _lists_rows_twice(traced: TracedNode, mask: int) -> bool:
    """Whether the mask is one vector of where all rows end, and then where they start."""
    return traced.rank(mask) == 1 and traced.dims(mask)[0] != traced.dims()[0]
