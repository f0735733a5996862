"""The lanes of ops that work entry by entry, along one axis, or by moving entries.

A lane is an axis along which an op works slice by slice. Each rule lists them for a node whose dims are known:
- `straight(traced, axes, inputs)` are lanes that lie on the same axis in those inputs and in the outputs;
- `broadcast(traced, axes, inputs)` are lanes of inputs that are lined up at their last axes;
- `labelled(inputs, result)` are lanes that join the axes of one label, as in an Einsum. MIXED labels no lane.

A lane on EXTRA_AXIS says that the op would also take a further axis in front. Reshape and Flatten have no rule, since
they may merge an axis with others: `places.py` follows it through them.
"""

from __future__ import annotations

from .... import ops
from .lanes import MIXED, Lane, axes_but, broadcast, extra_and_axes_but, labelled, lanes_of, straight
from .places import EXTRA_AXIS
from .traced_node import TracedNode

_GELUS_WITH_BIAS = ops.named("BiasGelu FastGelu", ops.RUNTIME_DOMAIN)
_QUANTIZED_ARITHMETIC = ops.named("QLinearAdd QLinearMul", ops.RUNTIME_DOMAIN)
_ONE_AXIS_SOFTMAX_OPSET = 13

# Entry by entry


@lanes_of(*(ops.UNARY - _GELUS_WITH_BIAS), "Expand")
def _unary(traced: TracedNode) -> list[Lane]:
    return broadcast(traced, range(EXTRA_AXIS, traced.result_rank), [0])


@lanes_of(*_GELUS_WITH_BIAS)
def _gelu_with_bias(traced: TracedNode) -> list[Lane]:
    """The bias is as long as the last axis, and is not broadcast along it."""
    return _unary(traced)[:-1] if traced.has_input(1) else _unary(traced)


@lanes_of(*(ops.BROADCASTING - _QUANTIZED_ARITHMETIC))
def _broadcasting(traced: TracedNode) -> list[Lane]:
    return broadcast(traced, range(EXTRA_AXIS, traced.result_rank), _all_inputs(traced))


@lanes_of(*_QUANTIZED_ARITHMETIC)
def _quantized_arithmetic(traced: TracedNode) -> list[Lane]:
    """Its other inputs are scales and zero points, which must stay single numbers."""
    return broadcast(traced, range(EXTRA_AXIS, traced.result_rank), inputs=(0, 3))


@lanes_of(*(ops.QUANTIZATION - ops.SCALED_AS_A_WHOLE))
def _quantize(traced: TracedNode) -> list[Lane]:
    has_one_scale = traced.dims(1) in ((), (1,))
    if has_one_scale:
        return straight(traced, extra_and_axes_but(traced))
    if traced.attribute("block_size"):  # its scales have all the axes of its input
        return []
    axis_of_scales = traced.attribute("axis", 1) % traced.rank()
    return straight(traced, axes_but(traced, axis_of_scales))


# Along some axes


@lanes_of("LpNormalization", "Split", "TopK")
def _along_one_axis(traced: TracedNode) -> list[Lane]:
    return straight(traced, extra_and_axes_but(traced, traced.axis()))


@lanes_of(*ops.SOFTMAXES)
def _softmax(traced: TracedNode) -> list[Lane]:
    if traced.trace.opset < _ONE_AXIS_SOFTMAX_OPSET:  # it mixes all axes from `axis` on
        return straight(traced, range(EXTRA_AXIS, traced.axis()))
    return _along_one_axis(traced)


@lanes_of(*ops.CUMULATIVE)
def _cumulative(traced: TracedNode) -> list[Lane]:
    """Some take their axis as an input, and some as an attribute."""
    mixed = traced.axes(1) or [traced.axis()]
    return straight(traced, axes_but(traced, *mixed))


@lanes_of(*ops.REDUCTIONS, *ops.ARG_REDUCTIONS)
def _reduction(traced: TracedNode) -> list[Lane]:
    reduced = traced.reduced_axes()
    dropped = [] if traced.attribute("keepdims", 1) else reduced
    found = []
    for axis in extra_and_axes_but(traced, *reduced):
        dropped_before = [other for other in dropped if other < axis]
        found.append(Lane({0: axis}, [axis - len(dropped_before)]))
    return found


@lanes_of("Det", "Trilu")
def _on_matrices(traced: TracedNode) -> list[Lane]:
    return straight(traced, range(EXTRA_AXIS, traced.rank() - 2))


# Moving axes


@lanes_of("Transpose")
def _transpose(traced: TracedNode) -> list[Lane]:
    return labelled({0: range(traced.rank())}, traced.permutation()) + straight(traced, [EXTRA_AXIS])


@lanes_of("Unsqueeze")
def _unsqueeze(traced: TracedNode) -> list[Lane]:
    added = {axis % traced.result_rank for axis in traced.numbers("axes", 1)}
    kept = [axis for axis in range(traced.result_rank) if axis not in added]
    return [Lane({0: axis}, [result_axis]) for axis, result_axis in enumerate(kept)]


@lanes_of("Squeeze")
def _squeeze(traced: TracedNode) -> list[Lane]:
    """If it names no axes, what goes depends on the sizes. It then has no lanes, and is followed as a Reshape."""
    dropped = traced.axes(1)
    if not dropped:
        return []
    return labelled({0: range(traced.rank())}, axes_but(traced, *dropped))


# Making axes longer or shorter


@lanes_of("Concat")
def _concat(traced: TracedNode) -> list[Lane]:
    return straight(traced, extra_and_axes_but(traced, traced.axis()), _all_inputs(traced))


@lanes_of("Slice")
def _slice(traced: TracedNode) -> list[Lane]:
    """Also along an axis that it names but keeps whole. Whoever uses that lane must drop the bounds there."""
    steps = traced.slice_steps()
    return straight(traced, [axis for axis in _axes_of_unchanged_dims(traced) if steps.get(axis, 1) == 1])


@lanes_of("Pad")
def _pad(traced: TracedNode) -> list[Lane]:
    return straight(traced, axes_but(traced, *traced.paddings()))


@lanes_of("Tile")
def _tile(traced: TracedNode) -> list[Lane]:
    return straight(traced, _axes_of_unchanged_dims(traced))


@lanes_of("Resize", "Upsample")
def _resize(traced: TracedNode) -> list[Lane]:
    """An axis may be resampled although its dim stays: by a scale that rounds to it, or from a cropped region."""
    named_axes = [axis % traced.rank() for axis in traced.attribute("axes", range(traced.rank()))]
    scales_index = 1 if len(traced.node.inputs) < 3 else 2  # opset 11 put the region before them
    scales = traced.numbers("scales", scales_index)
    resampled = {axis for axis, scale in zip(named_axes, scales) if scale != 1}
    if traced.attribute("keep_aspect_ratio_policy", "stretch") != "stretch":  # one scale is found from all their dims
        resampled.update(named_axes)
    if traced.attribute("coordinate_transformation_mode") == "tf_crop_and_resize":
        region = traced.numbers("roi", 1)  # all the starts, and then all the ends
        spans = zip(region, region[len(named_axes) :])
        resampled.update(axis for axis, span in zip(named_axes, spans) if span != (0, 1))
    return straight(traced, [axis for axis in _axes_of_unchanged_dims(traced) if axis not in resampled])


# By indices, which are the second input


@lanes_of("Gather")
def _gather(traced: TracedNode) -> list[Lane]:
    """The axes of the indices take the place of the data's `axis`."""
    axis = traced.axis()
    data = _labels("data", traced.rank(0))
    indices = _labels("indices", traced.rank(1))
    found = labelled({0: data, 1: indices}, [*data[:axis], *indices, *data[axis + 1 :]])
    found.append(Lane({0: EXTRA_AXIS}, [EXTRA_AXIS]))
    if axis == 0:
        found.append(Lane({1: EXTRA_AXIS}, [EXTRA_AXIS]))
    return found


@lanes_of("com.microsoft.GatherBlockQuantized")
def _gather_from_packed_table(traced: TracedNode) -> list[Lane]:
    axis = traced.attribute("gather_axis", 0) % traced.rank()
    indices = _labels("indices", traced.rank(1))
    return labelled({1: indices}, [MIXED] * axis + indices)


@lanes_of("Scatter", "ScatterElements")
def _by_element(traced: TracedNode) -> list[Lane]:
    """Off `axis`, an index belongs to the entry of the data at its own place. The indices may cover only a corner."""
    covered = [axis for axis in axes_but(traced, traced.axis()) if traced.dims(0)[axis] == traced.dims(1)[axis]]
    return straight(traced, [EXTRA_AXIS, *covered], _all_inputs(traced))


@lanes_of("GatherElements")
def _gather_elements(traced: TracedNode) -> list[Lane]:
    return _by_element(traced) + straight(traced, [traced.axis()], inputs=[1])


@lanes_of("GatherND")
def _gather_nd(traced: TracedNode) -> list[Lane]:
    """The data is [shared axes, indexed axes, the rest]. The indices are [shared axes, more axes, coordinates]."""
    shared_count = traced.attribute("batch_dims", 0)
    indexed_count = traced.dims(1)[-1]
    indices = _labels("indices", traced.rank(1) - 1)
    rest = _labels("data", traced.rank(0) - shared_count - indexed_count)
    data = indices[:shared_count] + [MIXED] * indexed_count + rest
    return labelled({0: data, 1: indices}, indices + rest)


@lanes_of("ScatterND")
def _scatter_nd(traced: TracedNode) -> list[Lane]:
    """The axes behind the indexed ones are the last axes of the updates too."""
    indexed_count = traced.dims(1)[-1]
    shift = traced.rank(2) - traced.rank(0)
    return [Lane({0: axis, 2: axis + shift}, [axis]) for axis in range(indexed_count, traced.rank())]


@lanes_of("OneHot")
def _one_hot(traced: TracedNode) -> list[Lane]:
    added = traced.attribute("axis", -1) % traced.result_rank
    indices = _labels("indices", traced.rank())
    return labelled({0: indices}, [*indices[:added], MIXED, *indices[added:]])


def _all_inputs(traced: TracedNode) -> range:
    return range(len(traced.node.inputs))


def _axes_of_unchanged_dims(traced: TracedNode) -> list[int]:
    return [axis for axis, dim in enumerate(traced.dims()) if dim == traced.result_dims[axis]]


def _labels(tensor: str, count: int) -> list[str]:
    return [f"{tensor} {axis}" for axis in range(count)]
