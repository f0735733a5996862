"""The Shape, Gather and Concat chains that exporters write for every reshape."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import MutableMapping
from typing import Any

import numpy as np
import onnx_ir as ir

from ...graph.dims import Dim, Dims, reshape_target
from ...graph.values import constant_tensor, is_op, is_used, producer, subgraphs
from ...rewriting.driver import Rewrite
from ...rewriting.workspace import Workspace
from .attention_widths import declare_attention_widths
from .copied_dims import spell_out_copied_dims
from .functions import learn_function_inputs
from .ranges import make_range_bounds_scalar

_PICKERS = ("Gather", "Slice", "Squeeze", "Unsqueeze", "Reshape", "Cast")
Seen = MutableMapping[Any, Any]


class FoldShapes(Rewrite):
    """Work out shape arithmetic with symbolic dims: fold what is fixed, and compute the rest once.

    Dims that merely share a name are not taken to be equal, and no -1 is written that an empty tensor would break.

        Reshape(x, Concat(Shape(x)[0], Shape(x)[1], 12, 64))  ->  Reshape(x, [0, 0, 12, 64])
    """

    def rewrite(self, space: Workspace) -> None:
        space.shapes.analyse_all()  # before any edit, while the graph still shows why dims are equal
        learn_function_inputs(space)
        for root in space.roots():
            _ShapeFolder(space).fold(root)
        make_range_bounds_scalar.rewrite(space)
        spell_out_copied_dims.rewrite(space)
        declare_attention_widths.rewrite(space)


class _ShapeFolder:
    """`seen` holds what is in scope: the first value with each content, and the first tensor and axis with each dim."""

    def __init__(self, space: Workspace) -> None:
        self._space = space
        self._shapes = space.shapes
        self._orphans: list[ir.Value | None] = []

    def fold(self, root: ir.Graph) -> None:
        self.visit(root, {})
        self._space.editor.remove_if_unused(*self._orphans)  # not sooner: a later node may come to read one of them

    def visit(self, graph: ir.Graph, seen: Seen) -> None:
        for value in graph.inputs:
            self._note_dims(value, seen)
        for node in list(graph):
            for body in subgraphs(node):
                self.visit(body, ChainMap({}, seen))
            if len(node.outputs) == 1 and self._shapes[node.outputs[0]].content is not None:
                self._simplify(node, seen)
            else:
                if is_op(node, "Reshape"):
                    self._fix_target(node)
                for value in node.outputs:
                    self._note_dims(value, seen)

    def _note_dims(self, value: ir.Value, seen: Seen) -> None:
        for axis, dim in enumerate(self._shapes.dims(value) or ()):
            if not isinstance(dim, int) and dim not in seen:
                seen[dim] = value, axis

    def _simplify(self, node: ir.Node, seen: Seen) -> None:
        [value] = node.outputs
        known = self._shapes[value]
        editor = self._space.editor
        assert known.content is not None and known.dtype is not None
        if is_op(node, "Constant") or not is_used(value) or (is_op(node, "Identity") and value.is_graph_output()):
            return
        entries = tuple(known.content.flat)
        key = (known.dtype, known.content.ndim, entries)
        if (array := known.as_array()) is not None:
            better = editor.constant(array, node)
        elif key in seen:
            better = seen[key]
        else:
            better = seen[key] = self._read_at_origin(node, entries, seen) or value
        if better is not value:
            self._orphans += node.inputs
            editor.replace(node, better)
            self._space.log.changed("shape arithmetic folded")

    def _read_at_origin(self, node: ir.Node, entries: tuple[Any, ...], seen: Seen) -> ir.Value | None:
        """Read one dim straight from the first tensor that has it, so that nothing else is kept alive for its shape."""
        if len(entries) != 1 or entries[0] not in seen or not is_op(node, *_PICKERS):
            return None
        if self._shapes[node.outputs[0]].dtype != ir.DataType.INT64:
            return None
        origin, axis = seen[entries[0]]
        shape = _shape_behind(node)
        if shape is None:
            return None
        reads_shape_directly = node.inputs[0] is shape.outputs[0]
        if reads_shape_directly and shape.inputs[0] is origin:
            return None
        op = self._space.editor.before(node)
        whole = (ir.DataType.INT64, 1, self._shapes.dims(origin))  # the key of a vector of all its dims
        if whole not in seen:
            seen[whole] = op.Shape(origin)
        elif reads_shape_directly and shape.outputs[0] is seen[whole]:
            return None
        rank = self._shapes.rank(node.outputs[0]) or 0
        return op.Gather(seen[whole], np.full([1] * rank, axis, np.int64))

    def _fix_target(self, node: ir.Node) -> None:
        data, shape = node.inputs
        source = self._shapes.dims(data)
        wanted = self._shapes.dims(node.outputs[0])
        entries = self._shapes[shape].content
        if wanted is None or entries is None or constant_tensor(shape) is not None:
            return
        source = source and self._shapes.symbols.as_reshaped(source, wanted)
        target = reshape_target(source, wanted)
        if target is None and source is not None and 0 not in wanted and -1 in entries:
            # The model's own -1 may stay, as it fails on an empty tensor already.
            target = [_constant_entry(entry, axis, source) for axis, entry in enumerate(entries.flat)]
        if target is not None and target.count(-1) <= 1:
            self._orphans.append(shape)
            node.replace_input_with(1, self._space.editor.constant(target, node))
            node.attributes.pop("allowzero", None)
            self._space.log.changed("Reshape target made constant")


def _shape_behind(picker: ir.Node) -> ir.Node | None:
    """The Shape from which a run of ops that only pick entries starts."""
    node: ir.Node | None = picker
    while node is not None and not is_op(node, "Shape"):
        node = producer(node.inputs[0], "Shape", *_PICKERS)
    return node


def _constant_entry(entry: Dim, axis: int, source: Dims) -> int:
    """For a Reshape's target: the number itself, a 0 that copies the source's dim, or else -1."""
    if isinstance(entry, int):
        return entry
    return 0 if entry in source[axis : axis + 1] else -1
