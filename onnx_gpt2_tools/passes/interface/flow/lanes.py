"""Lanes: the axes along which an op works slice by slice.

Softmax<axis=2> of [batch, tokens, width] has two lanes. Each row of its result follows from that row of its input
alone, and so does each token; the width is mixed. Along a lane an axis may have any length, and may be cut before the
op as well as after it. That is what lets a pass change a batch's size, or feed a text in pieces.

A lane may also lie on EXTRA_AXIS, in front of the first one. It says that the op would work as well on a stack of
such tensors, if the axes that its node names were counted one further.

Each op has a rule that gives its lanes from a `TracedNode`: a node with its dims and settings on one feed. The rules
are in `tensor_lanes.py` and `layer_lanes.py`. This file holds their table, and what they are written with.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from ....graph.values import full_op_type
from .places import EXTRA_AXIS
from .traced_node import TracedNode

MIXED = "_"  # for `labelled`: the label of an axis that is no lane


@dataclass(frozen=True)
class Lane:
    """Slice i of the outputs depends only on slice i of these inputs, and on the other inputs whole."""

    inputs: Mapping[int, int]  # by an input's index, its axis; negative if the input lacks it
    outputs: Sequence[int]  # the axis of each output
    broadcasts: bool = False  # an input may lack the axis or have a dim of 1 there, which then serves every slice

    @property
    def result_axis(self) -> int:
        """That of the first output."""
        return self.outputs[0]


LaneRule = Callable[[TracedNode], list[Lane]]
LANE_RULES: dict[str, LaneRule] = {}  # by an op's full name


def lanes(traced: TracedNode) -> list[Lane] | None:
    """None if nothing is known of the op. Lanes on axes that the result has come before those on EXTRA_AXIS."""
    rule = LANE_RULES.get(full_op_type(traced.node))
    if rule is None:
        return None
    return sorted(rule(traced), key=lambda lane: lane.result_axis < 0)


def lanes_of(*op_types: str) -> Callable[[LaneRule], LaneRule]:
    """Make a function the rule of these ops."""

    def register(rule: LaneRule) -> LaneRule:
        for op_type in op_types:
            assert op_type not in LANE_RULES, f"{op_type} has two rules"
            LANE_RULES[op_type] = rule
        return rule

    return register


# What rules are written with


def axes_but(traced: TracedNode, *mixed: int) -> list[int]:
    """The axes of the first input, other than these."""
    return [axis for axis in range(traced.rank()) if axis not in mixed]


def extra_and_axes_but(traced: TracedNode, *mixed: int) -> list[int]:
    """Likewise, with EXTRA_AXIS."""
    return [EXTRA_AXIS, *axes_but(traced, *mixed)]


def straight(traced: TracedNode, axes: Iterable[int], inputs: Sequence[int] = (0,)) -> list[Lane]:
    """A lane for each of these axes, which is the same one in these inputs and in every output."""
    output_count = len(traced.node.outputs)
    return [Lane(dict.fromkeys(inputs, axis), [axis] * output_count) for axis in axes]


def broadcast(traced: TracedNode, axes: Iterable[int], inputs: Iterable[int]) -> list[Lane]:
    """A lane for each of these axes of the result, with which these inputs are lined up at their last axes."""
    lacking = {index: traced.result_rank - traced.rank(index) for index in inputs if traced.has_input(index)}
    output_count = len(traced.node.outputs)
    found = []
    for axis in axes:
        input_axes = {index: axis - count for index, count in lacking.items()}
        found.append(Lane(input_axes, [axis] * output_count, broadcasts=True))
    return found


def labelled(inputs: Mapping[int, Sequence[Hashable]], result: Sequence[Hashable]) -> list[Lane]:
    """A lane for each label of the result, through the inputs that have it. Axes are labelled as in an Einsum."""
    found = []
    for label in result:
        if label != MIXED:
            input_axes = {index: labels.index(label) for index, labels in inputs.items() if label in labels}
            found.append(Lane(input_axes, [result.index(label)]))
    return found
