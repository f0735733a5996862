"""Finds the first node at which two models part."""

from __future__ import annotations

from collections import defaultdict

import onnx

from .. import protos
from ..promise import Values
from ..report.record import NodeError
from ..runtime.process import RunFailure
from .compare import Deviation, Tolerance, compare
from .program import Program

_MIN_TAPS_PER_RUN = 400  # every tapped tensor is held at once
_MAX_RUNS = 8


def _variable_nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    """The nodes that depend on an input. A changed constant shows at the first of them to read it."""
    variable = {info.name for info in protos.feedable_inputs(model)}
    found = []
    for node in model.graph.node:
        if not variable.isdisjoint(protos.reads(node)):
            variable.update(node.output)
            found.append(node)
    return found or list(model.graph.node)


def _counterparts(old: list[onnx.NodeProto], new: list[onnx.NodeProto], inputs: list[str]) -> dict[str, str]:
    """For each new tensor, the old one in the same place: by name, or else by its op and what that op reads."""
    old_names = {name for node in old for name in node.output if name}
    variable = old_names | set(inputs)
    by_place: dict[tuple[str, ...], list[onnx.NodeProto]] = defaultdict(list)
    for node in reversed(old):
        by_place[node.op_type, *(name for name in node.input if name in variable)].append(node)
    makers = {name: node.op_type for node in old for name in node.output}
    shared = [makers[name] == node.op_type for node in new for name in node.output if name in makers]
    names_mean_the_same = sum(shared) * 2 >= len(shared)  # not so when both were simply numbered
    pairs = {name: name for name in inputs}
    for node in new:
        twins = by_place[node.op_type, *(pairs[name] for name in node.input if name in pairs)]
        if names_mean_the_same and not old_names.isdisjoint(node.output):
            pairs |= {name: name for name in node.output if name in old_names}
        elif twins:
            twin = twins.pop() if len(twins) > 1 else twins[0]
            pairs |= {ours: theirs for ours, theirs in zip(node.output, twin.output) if ours and theirs}
    return {ours: theirs for ours, theirs in pairs.items() if ours not in inputs}


def trace(
    old: Program, new: Program, feed: Values, output: str, tolerance: Tolerance
) -> tuple[NodeError | None, list[NodeError]]:
    """The first node on the way to `output` whose result differs, and the error at each node that both models share."""
    nodes = _variable_nodes(new.source.proto)
    pairs = _counterparts(_variable_nodes(old.source.proto), nodes, list(feed)) | {output: output}
    names = list(pairs)
    step = max(_MIN_TAPS_PER_RUN, -(-len(names) // _MAX_RUNS))
    deviations: dict[str, Deviation] = {}
    for start in range(0, len(names), step):
        chunk = names[start : start + step]
        try:
            [expected], [actual] = old.tap((pairs[name] for name in chunk), [feed]), new.tap(chunk, [feed])
        except RunFailure:  # the verdict stands without this detail
            return None, []
        for name in chunk:
            deviations[name] = compare(
                expected[pairs[name]], actual[name], tolerance, old.precisions.get(pairs[name], "")
            )

    # An honest rewrite also changes tensors, but those come back together before they reach the output.
    suspects = {output}
    for node in reversed(nodes):
        if not suspects.isdisjoint(node.output):
            suspects.update(
                name for name in protos.reads(node) if name not in deviations or deviations[name].severity > 0.1
            )
    along = [
        NodeError(
            protos.describe_node(node), str(name), [str(each) for each in node.input], found.error, found.tolerance
        )
        for node in nodes
        for name in node.output
        if (found := deviations.get(name)) is not None
    ]
    return next((each for each in along if each.tensor in suspects and each.error > each.tolerance), None), along
