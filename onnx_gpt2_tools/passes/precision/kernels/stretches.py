"""A stretch is a few layers that go into integers together, or stay in float together, such as a residual block.

Each border between bytes and floats takes time, so a single float layer among integer ones costs far more than its
own work. A stretch ends where its result forks, and a long chain is cut into several.
"""

from __future__ import annotations

from collections import defaultdict

import onnx_ir as ir

from ....graph.values import only_reader
from ..weights import Weight

_MOST_LAYERS = 4  # as in a bottleneck block with its shortcut


def stretches(convolutions: list[Weight]) -> list[list[Weight]]:
    graph = convolutions[0].layer.graph if convolutions else None
    places = {node: place for place, node in enumerate(graph or ())}
    by_end: dict[ir.Node, list[Weight]] = defaultdict(list)
    for weight in sorted(convolutions, key=lambda weight: places[weight.layer]):
        by_end[_end(weight.layer)].append(weight)
    found = []
    for chain in by_end.values():
        found += [chain[start : start + _MOST_LAYERS] for start in range(0, len(chain), _MOST_LAYERS)]
    return found


def _end(node: ir.Node) -> ir.Node:
    """The last node that all of this one's result flows into."""
    while reader := only_reader(node.outputs[0]):
        node = reader
    return node
