"""Runs a part of a model in a target: all that some of its values are computed from."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import onnx

from ...runtime.deployment import Deployment
from ...runtime.process import RunFailure
from ...runtime.session import Runtime
from ...storage.snapshot import Snapshot
from ..cases import Case
from ..circuit import Circuit
from .crosscheck import Crosscheck, Fault

_AS_FLOAT = "onnx_gpt2_tools.as_float."  # how the names of a part's outputs begin


class Untestable(Exception):
    """ONNX Runtime does not run this part, as when it ends in a sequence or in strings."""


def require_right_part(
    circuit: Circuit, values: Sequence[str], cases: Sequence[Case], share: float, home: Runtime, deployment: Deployment
) -> None:
    """Raises Fault, or Untestable."""
    crosscheck = Crosscheck(_part(circuit, values), home, share)
    try:
        answered = [crosscheck.answered(case) for case in cases]
    except RunFailure:
        raise Untestable from None
    try:
        crosscheck.require_agreement(answered, deployment)
    except Fault as fault:
        # The tolerance is the search's, and would be read as the verdict's.
        problem = re.sub(r" \(tolerance \S+\)", "", str(fault)).replace(_AS_FLOAT, "")
        # With the whole model's cases: the part's lack the inputs that it does not read.
        raise Fault(problem, cases, fault.has_run) from None


def _part(circuit: Circuit, values: Sequence[str]) -> Snapshot:
    """It declares what the model does, since that may be what a target trips on.

    Its outputs are cast to float32, the one type that every runtime can hand back.
    """
    nodes = circuit.cone(values)
    made = {name for node in nodes for name in node.outputs if name}
    needed = made.union(values, (name for node in nodes for name in node.reads))
    part = circuit.snapshot.copy()
    graph = part.proto.graph
    _keep(graph.node, [node for node in graph.node if not needed.isdisjoint(node.output)])
    for entries in (graph.input, graph.initializer, graph.value_info):
        _keep(entries, [entry for entry in entries if entry.name in needed])
    graph.ClearField("output")
    for name in values:
        graph.node.append(onnx.helper.make_node("Cast", [name], [_AS_FLOAT + name], to=onnx.TensorProto.FLOAT))
        graph.output.append(onnx.helper.make_tensor_value_info(_AS_FLOAT + name, onnx.TensorProto.FLOAT, None))
    return part


def _keep(entries: Any, kept: list[Any]) -> None:
    del entries[:]
    entries.extend(kept)
