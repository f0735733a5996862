"""The directions in which each op works on one slice at a time, so that an axis of any length can pass through it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from ....graph import schemas
from ....graph.values import attribute, full_op_type, input_at, is_used
from .places import EXTRA_AXIS, Sizes
from .trace import Trace


@dataclass(frozen=True)
class Lane:
    """Slice i of the outputs depends only on slice i of these inputs, and on the other inputs whole."""

    inputs: Mapping[int, int]  # index -> axis, which is negative if the input lacks it
    outputs: Sequence[int]  # the axis of each
    broadcasts: bool = False  # an input may have a dim of 1 there


@dataclass(frozen=True)
class Traced:
    """A node, with the dims and settings that it has in a trace."""

    node: ir.Node
    trace: Trace

    def dims(self, index: int = 0) -> Sizes:
        return self.trace.dims(input_at(self.node, index))

    def rank(self, index: int = 0) -> int:
        return len(self.dims(index))

    @property
    def result(self) -> Sizes:
        return self.trace.dims(self.node.outputs[0])

    def attribute(self, name: str, default: Any = None) -> Any:
        return attribute(self.node, name, default)

    def axis(self, default: int = 0) -> int:
        return self.attribute("axis", default) % max(self.rank(), 1)

    def numbers(self, name: str, index: int) -> list[Any]:
        """A list that is an attribute in old opsets and an input in new ones."""
        if (listed := self.attribute(name)) is not None:
            return list(listed)
        value = input_at(self.node, index)
        return [] if value is None else self.trace.content(value).ravel().tolist()

    def axes(self, index: int) -> list[int]:
        return [axis % self.rank() for axis in self.numbers("axes", index)]

    def sliced_axes(self) -> list[int]:
        return self.axes(3) or list(range(len(self.attribute("starts", ())) or self.dims(1)[0]))

    def straight(self, axes: Iterable[int], inputs: Iterable[int] = (0,)) -> list[Lane]:
        """Lanes on the same axis of these inputs and of every output."""
        return [Lane(dict.fromkeys(inputs, axis), [axis] * len(self.node.outputs)) for axis in axes]

    def all_but(self, *axes: int) -> list[int]:
        return [axis for axis in range(EXTRA_AXIS, self.rank()) if axis not in axes]


# Their one scale is worked out from the whole tensor, so every slice has a say in how the others are rounded.
SCALED_AS_A_WHOLE = ("DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM")
Rule = Callable[[Traced], Iterable[Lane]]
RULES: dict[str, Rule] = {}


def lanes(node: ir.Node, trace: Trace) -> list[Lane] | None:
    """None if nothing is known of the op. Those on an axis that the outputs lack come last."""
    if (rule := RULES.get(full_op_type(node))) is None:
        return None
    return sorted(rule(Traced(node, trace)), key=lambda lane: lane.outputs[0] < 0)


def lanes_of(op_types: str, microsoft: str = "") -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys([*op_types.split(), *(f"com.microsoft.{op}" for op in microsoft.split())], rule))
        return rule

    return register


def labelled(
    inputs: Mapping[int, Sequence[Hashable]], *outputs: Sequence[Hashable], broadcasts: bool = False
) -> list[Lane]:
    """As in an Einsum: a lane for each label that every output has."""
    return [
        Lane(
            {index: labels.index(label) for index, labels in inputs.items() if label in labels},
            [labels.index(label) for labels in outputs],
            broadcasts,
        )
        for label in outputs[0]
        if label != "_" and all(label in labels for labels in outputs)
    ]


def aligned(at: Traced, axes: Iterable[int], inputs: Iterable[int]) -> Iterator[Lane]:
    """Lanes on these axes of the result, of inputs that are lined up from their last axes."""
    lacking = {index: len(at.result) - at.rank(index) for index in inputs if input_at(at.node, index) is not None}
    for axis in axes:
        yield Lane({index: axis - count for index, count in lacking.items()}, [axis] * len(at.node.outputs), True)


@lanes_of(
    "Abs Acos Acosh Asin Asinh Atan Atanh Bernoulli BitwiseNot Cast CastLike Ceil Celu Clip Cos Cosh Dropout Elu Erf "
    "Exp Floor Gelu HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Log Mish Neg Not RandomNormalLike "
    "RandomUniformLike Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Swish Tan Tanh "
    "ThresholdedRelu TrainableDropout Expand ai.onnx.ml.LabelEncoder ai.onnx.ml.Binarizer ai.onnx.ml.CategoryMapper",
    microsoft="Gelu FastGelu BiasGelu QuickGelu QLinearSigmoid QLinearLeakyRelu",
)
def _one_operand(at: Traced) -> Iterator[Lane]:
    return aligned(at, range(EXTRA_AXIS, len(at.result)), [0])


@lanes_of(" ".join([*schemas.BROADCASTING, "PRelu"]), microsoft="QLinearAdd QLinearMul")
def _broadcasting(at: Traced) -> Iterator[Lane]:
    return aligned(at, range(EXTRA_AXIS, len(at.result)), range(len(at.node.inputs)))


@lanes_of("Softmax LogSoftmax Hardmax")
def _softmax(at: Traced) -> list[Lane]:
    return at.straight(range(EXTRA_AXIS, at.axis(1)) if at.trace.opset < 13 else at.all_but(at.axis(-1)))


@lanes_of("LpNormalization TopK")
def _along_last_axis(at: Traced) -> list[Lane]:
    return at.straight(at.all_but(at.axis(-1)))


@lanes_of("Split")
def _split(at: Traced) -> list[Lane]:
    return at.straight(at.all_but(at.axis()))


@lanes_of("Concat")
def _concat(at: Traced) -> list[Lane]:
    return at.straight(at.all_but(at.axis()), range(len(at.node.inputs)))


@lanes_of("CumSum CumProd")
def _cumulative(at: Traced) -> list[Lane]:
    return at.straight(at.all_but(EXTRA_AXIS, *at.axes(1)))


def reduced_axes(at: Traced) -> list[int]:
    if at.node.op_type.startswith("Arg"):
        return [at.axis()]
    return at.axes(1) or ([] if at.attribute("noop_with_empty_axes") else list(range(at.rank())))


@lanes_of(
    "ArgMax ArgMin ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum "
    "ReduceSumSquare"
)
def _reduce(at: Traced) -> list[Lane]:
    gone = reduced_axes(at)
    dropped = [] if at.attribute("keepdims", 1) else gone
    return [Lane({0: axis}, [axis - sum(other < axis for other in dropped)]) for axis in at.all_but(*gone)]


@lanes_of("Transpose")
def _transpose(at: Traced) -> list[Lane]:
    perm = at.attribute("perm", range(at.rank())[::-1])
    return labelled({0: range(at.rank())}, perm) + at.straight([EXTRA_AXIS])


@lanes_of("Unsqueeze")
def _unsqueeze(at: Traced) -> list[Lane]:
    added = {axis % len(at.result) for axis in at.numbers("axes", 1)}
    kept = (axis for axis in range(len(at.result)) if axis not in added)
    return [Lane({0: axis}, [result]) for axis, result in enumerate(kept)]


@lanes_of("Squeeze")
def _squeeze(at: Traced) -> list[Lane]:
    """Without axes, what goes depends on the sizes, so it is followed as a Reshape."""
    gone = at.axes(1)
    return labelled({0: range(at.rank())}, at.all_but(EXTRA_AXIS, *gone)) if gone else []


@lanes_of("Slice")
def _slice(at: Traced) -> list[Lane]:
    """Also along an axis that it keeps whole, whose bounds must then be dropped."""
    steps = dict(zip(at.sliced_axes(), at.numbers("steps", 4)))
    whole = (axis for axis, dim in enumerate(at.dims()) if dim == at.result[axis] and steps.get(axis, 1) == 1)
    return at.straight(whole)


@lanes_of("Pad")
def _pad(at: Traced) -> list[Lane]:
    axes, pads = at.axes(3) or range(at.rank()), at.numbers("pads", 1)
    padded = [axis for axis, before, after in zip(axes, pads, pads[len(axes) :]) if before or after]
    return at.straight(at.all_but(EXTRA_AXIS, *padded))


@lanes_of("Tile")
def _tile(at: Traced) -> list[Lane]:
    return at.straight(axis for axis, dim in enumerate(at.dims()) if dim == at.result[axis])


@lanes_of("Trilu Det")
def _matrices(at: Traced) -> list[Lane]:
    return at.straight(range(EXTRA_AXIS, at.rank() - 2))


@lanes_of("Gather", microsoft="GatherBlockQuantized")
def _gather(at: Traced) -> list[Lane]:
    axis = at.attribute("gather_axis", at.attribute("axis", 0)) % at.rank()
    data, indices = list(range(at.rank())), [f"index {number}" for number in range(at.rank(1))]
    if at.node.domain:  # its table is packed
        return labelled({1: indices}, [*"_" * axis, *indices])
    extra = [Lane({0: EXTRA_AXIS}, [EXTRA_AXIS])] + [Lane({1: EXTRA_AXIS}, [EXTRA_AXIS])] * (axis == 0)
    return labelled({0: data, 1: indices}, [*data[:axis], *indices, *data[axis + 1 :]]) + extra


@lanes_of("GatherElements ScatterElements Scatter")
def _by_element(at: Traced) -> list[Lane]:
    shared = [axis for axis in at.all_but(at.axis()) if axis < 0 or at.dims(0)[axis] == at.dims(1)[axis]]
    found = at.straight(shared, range(len(at.node.inputs)))
    return found + at.straight([at.axis()], [1]) * (at.node.op_type == "GatherElements")


@lanes_of("GatherND")
def _gather_nd(at: Traced) -> list[Lane]:
    shared, picks = at.attribute("batch_dims", 0), list(range(at.rank(1) - 1))
    rest = [f"data {axis}" for axis in range(shared + at.dims(1)[-1], at.rank())]
    return labelled({0: [*picks[:shared], *"_" * at.dims(1)[-1], *rest], 1: picks}, [*picks, *rest])


@lanes_of("ScatterND")
def _scatter_nd(at: Traced) -> list[Lane]:
    depth, picks = at.dims(1)[-1], at.rank(1) - 1
    return [Lane({0: axis, 2: axis - depth + picks}, [axis]) for axis in range(depth, at.rank())]


@lanes_of("OneHot")
def _one_hot(at: Traced) -> list[Lane]:
    added = at.attribute("axis", -1) % len(at.result)
    return [Lane({0: axis}, [axis + (axis >= added)]) for axis in range(at.rank())]


@lanes_of("QuantizeLinear DequantizeLinear", microsoft="QuantizeLinear DequantizeLinear")
def _quantise(at: Traced) -> list[Lane]:
    if at.dims(1) in ((), (1,)):
        return at.straight(at.all_but())
    return [] if at.attribute("block_size") else at.straight(at.all_but(EXTRA_AXIS, at.axis(1)))


@lanes_of("Resize Upsample")
def _resize(at: Traced) -> list[Lane]:
    axes = [axis % at.rank() for axis in at.attribute("axes", range(at.rank()))]
    scales = dict(zip(axes, at.numbers("scales", 1 if len(at.node.inputs) < 3 else 2)))
    is_tied = at.attribute("keep_aspect_ratio_policy", "stretch") != "stretch"
    kept = (axis for axis, dim in enumerate(at.dims()) if dim == at.result[axis] and scales.get(axis, 1) == 1)
    return at.straight(axis for axis in kept if not (is_tied and axis in axes))


def uses_output(at: Traced, index: int) -> bool:
    return index < len(at.node.outputs) and is_used(at.node.outputs[index])
