"""An output that a Sigmoid gives is also measured before it, on its scores.

Where a detector finds nothing, its probabilities are all but zero and hold only rounding. Its scores still tell.
"""

from __future__ import annotations

import numpy as np
import onnx

from ...promise import Values
from ...storage.snapshot import Snapshot

_BEFORE_SIGMOID = " before its Sigmoid"  # ends the name of the further output
_SILENT = 0.05  # a probability under it is a detector's way of finding nothing


def with_scores(model: Snapshot) -> Snapshot:
    """The model with a further output for each that a Sigmoid gives."""
    makers = {name: node for node in model.proto.graph.node for name in node.output}
    added = []
    for info in model.proto.graph.output:
        node = makers.get(info.name)
        while node is not None and node.op_type in ("Cast", "Identity") and node.input:
            node = makers.get(node.input[0])
        if node is not None and node.op_type == "Sigmoid" and info.name + _BEFORE_SIGMOID not in makers:
            added.append(onnx.helper.make_node("Identity", node.input, [info.name + _BEFORE_SIGMOID]))
    if added:
        model = model.copy()
        model.proto.graph.node.extend(added)
        model.proto.graph.output.extend(onnx.ValueInfoProto(name=node.output[0]) for node in added)
    return model


def is_before_a_sigmoid(name: str) -> bool:
    """Whether it is an output that `with_scores` added."""
    return name.endswith(_BEFORE_SIGMOID)


def is_silent(name: str, *answers: Values) -> bool:
    """Whether a Sigmoid's output is to be measured only before it, on the feed that gave these answers."""
    if not all(name + _BEFORE_SIGMOID in outputs for outputs in answers):
        return False
    return all(np.max(outputs[name], initial=0) < _SILENT for outputs in answers)
