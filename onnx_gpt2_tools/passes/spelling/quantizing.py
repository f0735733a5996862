"""Spellings of the ops that round floats to integers."""

from __future__ import annotations

from ...graph.values import is_op
from ...rewriting.site import Replacement, Site
from .spelling import spelling


@spelling("DynamicQuantizeLinear with a scale of 1 for zeros", "DynamicQuantizeLinear")
def scale_of_zeros(site: Site) -> Replacement:
    """ONNX Runtime gives a tensor of zeros that scale, and ONNX's definition gives it 0."""
    if not site.uses(1) or any(is_op(reader, "Equal") for reader in site.node.outputs[1].consumers()):
        return None
    steps, scale, zero_point = site.copy(site.inputs)
    return [steps, site.op.Where(site.op.Equal(scale, site.like(0)), site.like(1), scale), zero_point]
