"""Narrows a model's random ops until they draw one value, so that two runtimes can agree on it."""

from __future__ import annotations

import onnx

from ... import protos
from ...protos.random_ops import standard_nodes
from ...storage.snapshot import Snapshot
from ..randomness import has_generators

_NORMAL = ("RandomNormal", "RandomNormalLike")
_UNIFORM = ("RandomUniform", "RandomUniformLike")
_SLIVER = 2.0**-22  # of the spread: float32's last bits. Some runtimes refuse a spread of none.


def without_spread(model: Snapshot) -> Snapshot:
    """A normal draw lies half a deviation above its mean, since noise of 0 would hide the nodes that scale it."""
    if not has_generators(model):
        return model
    result = model.copy()
    for node in standard_nodes(result.proto, _NORMAL):
        given = protos.attributes(node)
        scale = given.get("scale", 1.0)
        _set(node, mean=given.get("mean", 0.0) + scale / 2, scale=scale * _SLIVER)
    for node in standard_nodes(result.proto, _UNIFORM):
        given = protos.attributes(node)
        low = given.get("low", 0.0)
        high = given.get("high", 1.0)
        middle = (low + high) / 2
        _set(node, low=middle, high=middle + max(abs(low), abs(high)) * _SLIVER)
    return result


def _set(node: onnx.NodeProto, **values: float) -> None:
    others = [attribute for attribute in node.attribute if attribute.name not in values]
    node.ClearField("attribute")
    node.attribute.extend([*others, *(onnx.helper.make_attribute(*entry) for entry in values.items())])
