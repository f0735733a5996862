"""Ops that combine the entries along a freed axis, and take any number of them as they are."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import onnx_ir as ir

from ..... import ops
from .....graph.values import describe, full_op_type, is_op, is_used
from ...flow.lanes import lanes
from ...flow.layer_lanes import einsum_labels
from ..makeups import free_factors, is_free, traced_size
from ..visit import Slot, Visit, size_rule

_COUNT_ROUNDING = 1e-3  # the reciprocal of a count may be stored in float16

# Along some axes


@size_rule(*ops.REDUCTIONS, *ops.ARG_REDUCTIONS, *ops.GLOBAL_POOLS)
def _reduction(at: Visit) -> None:
    is_pool = at.node.op_type in ops.GLOBAL_POOLS
    axes = list(range(2, at.traced.rank())) if is_pool else at.traced.reduced_axes()
    for axis in axes:
        at.mix([(0, axis)])
    if not at.mixes:
        return
    if at.node.op_type in ops.ARG_REDUCTIONS:
        _check_indices_are_not_decoded(at, axes[0], output=0)
    _check_no_count_is_applied(at, axes)
    if at.node.op_type in ("ReduceMean", "GlobalAveragePool"):
        at.found.sees_padding.append(describe(at.node))


def _check_no_count_is_applied(at: Visit, axes: Sequence[int]) -> None:
    """As in a mean that is written as a sum along these axes of the first input, or in an unbiased variance.

    The count may take in other axes too, as a Gram matrix is divided by the channels times the places.
    """
    dims = at.traced.dims()
    count = math.prod(dims[axis] for axis in axes)
    counts: set[float] = {count}
    for axis, dim in enumerate(dims):
        if axis not in axes:
            counts |= {each * dim for each in counts}
    if count > 2:
        counts |= {count - 1, count / (count - 1)}
    neighbours = list(_final_readers(at.node.outputs[0]))
    if is_op(at.node, "ReduceSum", "ReduceL2"):  # a mean may divide first, and a root mean square by the root
        neighbours += filter(None, [at.traced.input(0).producer()])
        counts.add(math.sqrt(count))
    for node in neighbours:
        if not is_op(node, "Div", "Mul"):
            continue
        for number in filter(None, _fixed_numbers(at, node)):
            magnitude = max(abs(number), 1 / abs(number))
            if magnitude != 1 and any(math.isclose(magnitude, each, rel_tol=_COUNT_ROUNDING) for each in counts):
                at.refuse(
                    f"combines {count:,} entries, and {describe(node)} applies {number:g}, "
                    "which may or may not stand for their number"
                )


def _fixed_numbers(at: Visit, node: ir.Node) -> list[float]:
    """Its inputs of one value, also those that TorchScript leaves to be computed from constants."""
    trace = at.traced.trace
    fixed = [value for value in node.inputs if value is not None and value in at.subject.static]
    return [trace.content(value).item() for value in fixed if math.prod(trace.dims(value)) == 1]


def _final_readers(value: ir.Value) -> Iterator[ir.Node]:
    """Those behind any nodes that only hand its entries on."""
    for reader in value.consumers():
        if is_op(reader, *ops.CASTS, *ops.RESHAPES, *ops.REPEATS, *ops.CUTS, "Identity", "Transpose"):
            for result in reader.outputs:
                yield from _final_readers(result)
        else:
            yield reader


def _check_indices_are_not_decoded(at: Visit, axis: int, output: int) -> None:
    """A flat index is taken apart into a row and a column by the old width, which is stored as any other number."""
    if not is_free(at.makeup(0, axis)[1:]):
        return
    for reader in _final_readers(at.node.outputs[output]):
        if is_op(reader, "Div", "Mod") and reader.inputs[1] in at.subject.static:
            at.refuse(f"gives indices that {describe(reader)} takes apart by a fixed size")


@size_rule("TopK")
def _top_k(at: Visit) -> None:
    axis = at.traced.axis()
    if not (makeup := at.mix([(0, axis)])):
        return
    count = at.traced.result_dims[axis]
    if count == traced_size(makeup):
        at.refuse(f"takes {count:,} entries, which may or may not stand for all of them")
    _check_indices_are_not_decoded(at, axis, output=1)
    for free in free_factors(makeup):  # each factor may shrink as far as the whole may
        least = math.ceil(free.extent.traced * count / traced_size(makeup))
        at.found.filled.add(free.extent.scaled(plus=1 - least))


@size_rule("NonMaxSuppression")
def _suppression(at: Visit) -> None:
    at.mix([(0, 1), (1, 2)])  # boxes, scores


@size_rule("NonZero")
def _non_zero(at: Visit) -> None:
    for axis in range(at.traced.rank()):
        at.mix([(0, axis)])


@size_rule(*ops.SOFTMAXES, "LpNormalization")
def _normalization_along_an_axis(at: Visit) -> None:
    """It mixes whichever axes are no lanes: one, or in an old Softmax all from that one on."""
    apart = {lane.result_axis for lane in lanes(at.traced) or ()}
    for axis in set(range(at.traced.rank())) - apart:
        at.mix([(0, axis)], [(0, axis)])


@size_rule("InstanceNormalization", "GroupNormalization")
def _normalization_of_maps(at: Visit) -> None:
    for axis in range(2, at.traced.rank()):
        at.mix([(0, axis)], [(0, axis)])


@size_rule("LRN")
def _normalization_across_channels(at: Visit) -> None:
    for axis in range(2, at.traced.rank()):
        at.tie([(0, axis)], [(0, axis)])


@size_rule(*ops.SCALED_AS_A_WHOLE - ops.RECURRENT, "MeanVarianceNormalization")
def _scaled_as_a_whole(at: Visit) -> None:
    is_product = full_op_type(at.node) in ops.MATMULS
    rank = at.traced.rank()
    for axis in range(rank - 1 if is_product else rank):
        at.mix([(0, axis)], [(0, axis)])
    if at.mixes:
        at.found.sees_padding.append(describe(at.node))


@size_rule(*ops.LAYER_NORMS)
def _layer_norm(at: Visit) -> None:
    rank = at.traced.rank()
    for axis in range(at.traced.axis(), rank):
        lined_up = [(index, axis - rank + at.traced.rank(index)) for index in range(3)]  # x, scale, bias
        at.weigh(lined_up, [(0, axis)], broadcasts=True)


@size_rule(*ops.CUMULATIVE)
def _cumulative(at: Visit) -> None:
    [axis] = at.traced.axes(1) or [at.traced.axis()]
    is_plain_row = len(at.makeup(0, axis)) == 1
    looks_back_only = is_plain_row and not at.traced.attribute("reverse")
    if at.tie([(0, axis)], [(0, axis)]):
        at.mixes = not looks_back_only


@size_rule("Trilu")
def _triangle(at: Visit) -> None:
    for axis in range(at.traced.rank())[-2:]:
        at.tie([(0, axis)], [(0, axis)])


# Products


@size_rule(*(ops.MATMULS - ops.SCALED_AS_A_WHOLE - ops.PACKED_PRODUCTS), "com.microsoft.FusedMatMul", "Gemm")
def _product(at: Visit) -> None:
    traced = at.traced
    right = ops.right_operand(at.node.op_type)
    of_left = traced.rank() - (2 if traced.attribute("transA") else 1)
    of_right = traced.rank(right) - (1 if traced.attribute("transB") else 2)
    at.weigh([(0, max(of_left, 0)), (right, max(of_right, 0))])
    if at.mixes:
        _check_no_count_is_applied(at, [max(of_left, 0)])


@size_rule("Einsum")
def _einsum(at: Visit) -> None:
    inputs, result = einsum_labels(at.traced)
    summed = dict.fromkeys(label for labels in inputs.values() for label in labels if label not in result)
    for label in summed:
        at.weigh([(index, labels.index(label)) for index, labels in inputs.items() if label in labels], broadcasts=True)
    if at.mixes and (axes := [axis for axis, label in enumerate(inputs[0]) if label in summed]):
        _check_no_count_is_applied(at, axes)


# Sequences


@size_rule(*ops.RECURRENT)
def _recurrent(at: Visit) -> None:
    axis = 1 if at.traced.attribute("layout") else 0
    gives_last_states = any(map(is_used, at.node.outputs[1:]))
    looks_back_only = at.traced.attribute("direction", "forward") == "forward" and not gives_last_states
    steps = at.tie([(0, axis)], [(0, axis)])
    if not steps:
        return
    at.mixes = not looks_back_only
    lengths = 4
    if not at.traced.has_input(lengths):
        return
    value = at.traced.input(lengths)
    if value in at.subject.from_data or value in at.found.measured.values:
        at.size_inputs.add(lengths)
    elif (at.traced.trace.content(value) == traced_size(steps)).all():  # which is what it takes if none are given
        at.edit(lambda sizer: sizer.set_input(at.node, lengths, None))
    else:
        at.refuse("has a fixed length for each row")


@size_rule("com.microsoft.EmbedLayerNormalization")
def _embedding(at: Visit) -> None:
    at.tie([(0, 1), (1, 1), (7, 1), (8, 1)], [(0, 1), (2, 1)])  # ids, segments, mask, positions


# Attention


def _attend(at: Visit, queries: list[Slot], keys: list[Slot], bias: int, presents: list[Slot]) -> None:
    """The first of the `queries` has its tokens where the result has. The `bias` ends in [queries, keys]."""
    rank = at.traced.rank(bias)
    at.tie([*queries, (bias, rank - 2)], [(0, queries[0][1])], broadcasts=True)
    at.mix([*keys, (bias, rank - 1)], presents, broadcasts=True)


def _token_axis(at: Visit, index: int) -> Slot:
    """Of [batch, tokens, width] or [batch, heads, tokens, size]."""
    return index, 2 if at.traced.rank(index) == 4 else 1


def _mask_of_keys(at: Visit, index: int) -> list[Slot]:
    """A mask of one dim holds the rows' lengths."""
    rank = at.traced.rank(index)
    return [(index, rank - 1)] if rank > 1 else []


@size_rule("Attention")
def _attention(at: Visit) -> None:
    has_past = at.traced.has_input(4)
    if not has_past:
        _attend(at, [_token_axis(at, 0)], [_token_axis(at, 1), _token_axis(at, 2)], 3, [(1, 2), (2, 2)])


@size_rule("com.microsoft.MultiHeadAttention")
def _multi_head_attention(at: Visit) -> None:
    has_past = at.traced.has_input(6)
    if at.traced.has_input(2) and not has_past:
        _attend(at, [(0, 1)], [_token_axis(at, 1), _token_axis(at, 2), *_mask_of_keys(at, 4)], 5, [(1, 2), (2, 2)])


@size_rule("com.microsoft.Attention")
def _projecting_attention(at: Visit) -> None:
    has_past = at.traced.has_input(4)
    if not has_past:
        _attend(at, [(0, 1)], [(0, 1), *_mask_of_keys(at, 3)], 5, [(1, 3)])
