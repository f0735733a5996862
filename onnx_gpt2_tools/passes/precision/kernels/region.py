"""Which nodes work on bytes, given the convolutions that do.

To turn bytes into floats and back takes about as long as integers save. So a node between two such convolutions works
on bytes too, if runtimes have a kernel for that: a residual Add, a pool, a Concat, an activation. The convolutions and
those nodes are the region. A Relu or a Clip behind one of them needs no node, since the range of the bytes clips.
"""

from __future__ import annotations

import math
from collections.abc import Collection

import onnx_ir as ir

from .... import ops
from ....graph.values import attribute, constant_tensor, input_at, is_op, is_used, only_reader, scalar

_ON_EVERY_INPUT = ("Add", "Mul", "Concat")
_ON_THE_FIRST_INPUT = ("AveragePool", "GlobalAveragePool", "HardSigmoid", "HardSwish", "LeakyRelu", "Sigmoid")
_PICKING = (*ops.RESHAPES, *ops.CUTS, "Transpose")

# HardSwish is x * HardSigmoid(x), with this alpha and beta.
HARD_SWISH = (1 / 6, 0.5)


def region(graph: ir.Graph, convolutions: Collection[ir.Node]) -> list[ir.Node]:
    """In the graph's order."""
    in_bytes = {node.inputs[0] for node in convolutions}
    reached = []
    for node in graph:
        is_fed_bytes = _has_kernel(node) and in_bytes.issuperset(operands(node))
        if node in convolutions or is_fed_bytes:
            reached.append(node)
            in_bytes.update(results(node))
    # Past the last convolution, floats are as fast and more precise.
    wanted: set[ir.Value] = set()
    kept = []
    for node in reversed(reached):
        if node in convolutions or not wanted.isdisjoint(results(node)):
            kept.append(node)
            wanted.update(operands(node))
    return kept[::-1]


def operands(node: ir.Node) -> list[ir.Value]:
    """The inputs that it reads as bytes, besides any constant number."""
    if is_op(node, "Add", "Mul"):
        return [value for value in node.inputs if value and scalar(value) is None]
    inputs = node.inputs if is_op(node, "Concat") else node.inputs[:1]
    return [value for value in inputs if value]


def results(node: ir.Node) -> list[ir.Value]:
    """The values that it gives as bytes."""
    clip = absorbed_clip(node)
    return list(filter(is_used, (clip or node).outputs))


def absorbed_clip(node: ir.Node) -> ir.Node | None:
    """The Relu or Clip behind it, whose work the range of its result can do."""
    if keeps_range(node) or is_op(node, "Clip", "HardSigmoid", "Relu"):  # its range has other work
        return None
    reader = only_reader(node.outputs[0])
    return reader if reader and is_clip(reader) else None


def keeps_range(node: ir.Node) -> bool:
    """Whether it only picks among its input's bytes, which must then mean the same in its result."""
    if is_op(node, "MaxPool"):
        return not any(map(is_used, node.outputs[1:]))
    if is_op(node, "Resize"):
        may_extrapolate = attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
        return attribute(node, "mode", "nearest") == "nearest" and not may_extrapolate
    return is_op(node, *_PICKING)


def is_clip(node: ir.Node) -> bool:
    """With fixed bounds on either side of 0, as a range has."""
    if not is_op(node, "Clip"):
        return is_op(node, "Relu")
    low, high = bounds(node)
    return all(scalar(bound) is not None for bound in node.inputs[1:] if bound) and low <= 0 <= high


def bounds(node: ir.Node | None) -> tuple[float, float]:
    """Of its result, as far as they are fixed."""
    if is_op(node, "Relu"):
        return 0, math.inf
    if is_op(node, "HardSigmoid", "Sigmoid"):
        return 0, 1
    if node is None or not is_op(node, "Clip"):
        return -math.inf, math.inf
    low = scalar(input_at(node, 1))
    high = scalar(input_at(node, 2))
    return -math.inf if low is None else low, math.inf if high is None else high


def gate_of(node: ir.Node) -> tuple[float, float]:
    """The alpha and beta of a HardSigmoid, or of the one in a HardSwish."""
    if is_op(node, "HardSwish"):
        return HARD_SWISH
    return attribute(node, "alpha", 0.2), attribute(node, "beta", 0.5)


def lowest_that_matters(value: ir.Value) -> float:
    """A hard swish gives 0 for all below some value, so no bytes need be spent there."""
    readers = value.consumers()
    gate = next((node for node in readers if is_op(node, "HardSigmoid", "HardSwish")), None)
    if gate is None or value.is_graph_output():
        return -math.inf
    alpha, beta = gate_of(gate)
    gated = {value, gate.outputs[0]} if is_op(gate, "HardSigmoid") else None
    is_all_gated = all(node is gate or (is_op(node, "Mul") and set(node.inputs) == gated) for node in readers)
    return -beta / alpha if is_all_gated and alpha > 0 else -math.inf


def _has_kernel(node: ir.Node) -> bool:
    if is_op(node, "HardSigmoid") and gate_of(node)[0] <= 0:  # alpha becomes part of a step
        return False
    if is_op(node, *_ON_EVERY_INPUT):
        numbers = (scalar(value) for value in node.inputs if constant_tensor(value) is not None)
        return bool(operands(node)) and all(number is not None and math.isfinite(number) for number in numbers)
    return is_op(node, *_ON_THE_FIRST_INPUT) or keeps_range(node) or is_clip(node)
