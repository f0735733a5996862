"""Sequences that only carry tensors from one node to the next."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from ...graph.values import attribute, constant, input_at, is_op, is_random
from ..rewrite import Rewrite, Workspace

_MAX_PARTS = 1024


@dataclass(frozen=True)
class SequencesToSplit(Rewrite):
    """Replace a sequence that is only read at fixed positions by the tensors in it.

    s = SplitToSequence(x, 768); q = SequenceAt(s, 0); k = SequenceAt(s, 1)  ->  q, k = Split(x, [768, 768])
    """

    def rewrite(self, space: Workspace) -> None:
        has_random = any(map(is_random, space.model.graph))
        for node in space.nodes("SplitToSequence", "SequenceConstruct"):
            [sequence] = node.outputs
            readers = sequence.consumers()
            positions = [constant(input_at(reader, 1)) if is_op(reader, "SequenceAt") else None for reader in readers]
            indices = [int(each.item()) for each in positions if each is not None and each.size == 1]
            if sequence.is_graph_output() or not readers or len(indices) < len(readers):
                continue
            sizes = _sizes(node, space) if node.op_type == "SplitToSequence" else [1] * len(node.inputs)
            if not sizes or not all(-len(sizes) <= index < len(sizes) for index in indices):
                continue
            if (
                node.op_type == "SequenceConstruct"
                and has_random
                and len({each % len(sizes) for each in indices}) < len(sizes)
            ):
                continue  # an unread item may be drawn at random, and random ops are never removed
            items = _split(node, sizes, space) if node.op_type == "SplitToSequence" else node.inputs
            for reader, index in zip(readers, indices):
                space.editor.replace(reader, items[index])
            space.editor.remove_if_unused(sequence)
            space.log.changed(f"{node.op_type} replaced by its tensors")


def _sizes(node: ir.Node, space: Workspace) -> list[int] | None:
    split, dims = input_at(node, 1), space.shapes.dims(node.inputs[0])
    if split is not None and not attribute(node, "keepdims", 1):
        return None  # the standard ignores keepdims here, and ONNX Runtime does not
    given = constant(split)
    if given is not None and given.ndim == 1:
        return given.tolist()
    total = dims[attribute(node, "axis", 0)] if dims else None
    step = 1 if split is None else 0 if given is None else int(given)
    if not isinstance(total, int) or step <= 0 or total > step * _MAX_PARTS:
        return None
    return [min(step, total - start) for start in range(0, total, step)]


def _split(node: ir.Node, sizes: list[int], space: Workspace) -> Sequence[ir.Value]:
    editor, axis, data = space.editor, attribute(node, "axis", 0), node.inputs[0]
    as_inputs = space.opset >= 13
    parts = editor.add(
        node, "Split", [data, sizes if as_inputs else None], len(sizes), axis=axis, split=None if as_inputs else sizes
    )
    if attribute(node, "keepdims", 1):
        return parts
    op = editor.before(node)
    return [op.Squeeze(part, [axis]) if as_inputs else op.Squeeze(part, axes=[axis]) for part in parts]
