"""Sequences that only carry tensors from one node to the next."""

from __future__ import annotations

import onnx_ir as ir

from ...graph.shapes import Shapes
from ...graph.values import all_nodes, attribute, constant, input_at, is_op, is_random, scalar
from ...rewriting.site import Replacement, Site
from .functions import cleanup_rule, settled_producer

_MAX_PARTS = 1024


@cleanup_rule("SequenceAt")
def sequences_to_split(site: Site) -> Replacement:
    """Replace a sequence that is only read at fixed positions by the tensors in it.

    s = SplitToSequence(x, 768); q = SequenceAt(s, 0); k = SequenceAt(s, 1)  ->  q, k = Split(x, [768, 768])
    """
    maker = settled_producer(site.x, "SplitToSequence", "SequenceConstruct")
    positions = _positions_read(site.x) if maker else None
    if maker is None or positions is None:
        return None
    sizes = _sizes(maker, site.shapes) if maker.op_type == "SplitToSequence" else [1] * len(maker.inputs)
    if not sizes or not all(-len(sizes) <= position < len(sizes) for position in positions.values()):
        return None
    site.change = f"{maker.op_type} replaced by its tensors"
    position = positions[site.node]
    if maker.op_type == "SplitToSequence":
        return _part(site, maker, sizes, position)
    unread = len({position % len(sizes) for position in positions.values()}) < len(sizes)
    if unread and site.x not in site.space.shared and any(map(is_random, all_nodes(site.space.model))):
        return None  # an unread item may be drawn at random, and random ops are never removed
    site.space.shared[site.x] = []  # so that the later readers, of fewer items, follow the first
    return maker.inputs[position]


def _positions_read(sequence: ir.Value) -> dict[ir.Node, int] | None:
    """By reader, if each is a SequenceAt of a fixed position."""
    found = {node: scalar(input_at(node, 1)) if is_op(node, "SequenceAt") else None for node in sequence.consumers()}
    fixed = {node: int(position) for node, position in found.items() if position is not None}
    return None if sequence.is_graph_output() or len(fixed) < len(found) else fixed


def _sizes(node: ir.Node, shapes: Shapes) -> list[int] | None:
    """Those of a SplitToSequence's parts, if they are fixed."""
    split = input_at(node, 1)
    dims = shapes.dims(node.inputs[0])
    if split is not None and not attribute(node, "keepdims", 1):
        return None  # the standard ignores keepdims here, and ONNX Runtime does not
    given = constant(split)
    if given is not None and given.ndim == 1:
        return given.tolist()
    total = dims[attribute(node, "axis", 0)] if dims else None
    if split is not None and given is None:
        return None
    step = 1 if given is None else int(given)
    if not isinstance(total, int) or step <= 0 or total > step * _MAX_PARTS:
        return None
    return [min(step, total - start) for start in range(0, total, step)]


def _part(site: Site, maker: ir.Node, sizes: list[int], position: int) -> ir.Value:
    op = site.op
    axis = attribute(maker, "axis", 0)
    parts = site.once(maker, lambda: op.Split(maker.inputs[0], split=sizes, axis=axis, outputs=len(sizes)))
    return parts[position] if attribute(maker, "keepdims", 1) else op.Squeeze(parts[position], axes=[axis])
