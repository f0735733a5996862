"""Nodes whose inputs never change.

A fold may take as many bytes as it frees, and an allowance more. To untie a weight is to store a second form of one
that must stay for its other readers, such as the transposed copy of an embedding table. That gets no allowance.
"""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from ... import ops
from ...graph.values import constant_tensor, is_op, is_used, only_reader
from ...rewriting.driver import Rewrite, apply_and_log
from ...rewriting.folding import evaluate, is_foldable
from ...rewriting.site import Replacement, Site
from ...rewriting.workspace import Workspace
from ...runtime.process import RunFailure
from .ranges import make_range_bounds_scalar

_MIN_GROWTH_BYTES = 8192  # a fold may add this much to the file, or a thousandth of the weights if that is more
# Masks, grids and zeros are few, so each may add more: a hundredth of the weights, within these bounds.
_GENERATORS = ("ConstantOfShape", "Expand", "EyeLike", "OneHot", "Range", "Tile")
_MIN_GENERATED_BYTES = 32 << 10
_MAX_GENERATED_BYTES = 1 << 20
_MIN_WEIGHT_BYTES = 256  # a smaller matrix is not taken for a weight
_BATCH_NODES = 500
_BATCH_BYTES = 32 << 20
_SIZED_BY_RUNNING = ("NonZero", "Unique", "Compress", "Slice")  # they cannot outgrow their input by much
_ASSUMED_GROWTH = 8  # of their results, in times their inputs' bytes
_ANY_CONSTANT_OPSET = 9  # before it, a Constant holds only floats
_UNFOLDABLE = "onnx_gpt2_tools.unfoldable"  # in a node's `meta`: the log of the pass that found it so
_HALF = ir.DataType.FLOAT16
_ROUNDING_NOTHING = ops.MOVES | {"ConstantOfShape"}


class FoldConstants(Rewrite):
    """Replace nodes whose inputs are constant by their results, as ONNX Runtime computes them.

    Random, quantisation and custom ops stay. So does a float16 result that would be rounded, and a fold that would
    untie a weight, or grow the file by over 8 KiB and a thousandth of the weights. A generator, such as
    ConstantOfShape, Expand or Range, may add 32 KiB, or a hundredth of the weights up to 1 MiB.

        Div(x, Sqrt(64.0))  ->  Div(x, 8.0)
    """

    def rewrite(self, space: Workspace) -> None:
        folder = _ConstantFolder(space)
        for node in space.settled_nodes():
            folder.consider(node)
        folder.flush()
        make_range_bounds_scalar.rewrite(space)


class _ConstantFolder:
    """Gathers nodes into batches, since each run in ONNX Runtime costs far more than a small node does."""

    def __init__(self, space: Workspace) -> None:
        self._space = space
        weights = sum(_bytes(space, value) or 0 for value in space.model.graph.initializers.values())
        self._allowance = max(_MIN_GROWTH_BYTES, weights // 1000)
        self._generated = max(self._allowance, _MIN_GENERATED_BYTES, min(weights // 100, _MAX_GENERATED_BYTES))
        self._batch: list[ir.Node] = []
        self._batch_outputs: set[ir.Value] = set()
        self._batch_bytes = 0

    def consider(self, node: ir.Node) -> None:
        inputs = [value for value in node.inputs if value is not None]
        if not inputs or any(value not in self._batch_outputs and constant_tensor(value) is None for value in inputs):
            return
        if not is_foldable(node) or is_op(node, "Dropout", *ops.QUANTIZATION):
            return
        if node.meta.get(_UNFOLDABLE) is self._space.log:
            return
        size = self._affordable_bytes(node, inputs)
        if size is None:
            return
        tensor = constant_tensor(inputs[0]) if is_op(node, "Transpose") else None
        if tensor is not None and tensor.dtype.bitwidth >= 8:
            view = tensor.numpy().transpose(self._space.shapes.permutation(node))  # copied only when it is written
            self._install(node, {node.outputs[0]: view})
            return
        gives_float16 = any(self._space.shapes[output].dtype == _HALF for output in node.outputs)
        if gives_float16 and node.op_type not in _ROUNDING_NOTHING:
            self.flush()
            if not self._fits_float16(node):
                return
        self._batch.append(node)
        self._batch_outputs.update(node.outputs)
        self._batch_bytes += size
        if len(self._batch) >= _BATCH_NODES or self._batch_bytes >= _BATCH_BYTES:
            self.flush()

    def _fits_float16(self, node: ir.Node) -> bool:
        """ONNX Runtime hands float32 from one float16 op to the next, so a stored result could round or overflow."""
        if not _has_constant_inputs(node):
            return False
        try:
            results = evaluate([node], self._space, widened=True)
        except RunFailure:
            results = None
        with np.errstate(over="ignore"):
            fits = results is not None and all(
                np.array_equal(array.astype(np.float16), array, equal_nan=True)
                for value, array in results.items()
                if self._space.shapes[value].dtype == _HALF
            )
        if not fits:
            self._give_up(node, "float16 is not known to hold its result exactly")
        return fits

    def _give_up(self, node: ir.Node, reason: str) -> None:
        """Later rounds do not run the node again."""
        node.meta[_UNFOLDABLE] = self._space.log
        self._space.log.declined(node, reason)

    def _affordable_bytes(self, node: ir.Node, inputs: list[ir.Value]) -> int | None:
        """The size of the node's results, if they may be stored."""
        space = self._space
        dtypes = [space.shapes[value].dtype for value in node.outputs if value.name]
        if any(dtype is None or dtype == ir.DataType.STRING for dtype in dtypes):
            return None
        is_output = any(value.is_graph_output() for value in node.outputs)
        gives_floats = all(dtype and dtype.is_floating_point() for dtype in dtypes)
        if space.opset < _ANY_CONSTANT_OPSET and is_output and not gives_floats:
            return None
        held = {value: _bytes(space, value) or 0 for value in inputs}
        sizes = [_bytes(space, value) for value in node.outputs if value.name]
        if None in sizes:
            is_small = sum(held.values()) * _ASSUMED_GROWTH <= self._allowance
            return self._allowance if is_small and is_op(node, *_SIZED_BY_RUNNING) else None
        size = sum(filter(None, sizes))
        return size if size <= self._size_limit(node, held, size) else None

    def _size_limit(self, node: ir.Node, held: dict[ir.Value, int], size: int) -> int:
        """The bytes that a result may take: what its inputs free, and the allowance unless it unties a weight."""
        shared = [value for value in held if only_reader(value) is not node]
        freed = sum(count for value, count in held.items() if value not in shared)
        for value in shared:
            is_weight = held[value] >= _MIN_WEIGHT_BYTES and (self._space.shapes.rank(value) or 0) >= 2
            if is_weight and size >= held[value]:
                return freed
        return freed + (self._generated if is_op(node, *_GENERATORS) else self._allowance)

    def flush(self) -> None:
        batch = self._batch
        self._batch = []
        self._batch_outputs = set()
        self._batch_bytes = 0
        if not batch or self._fold(batch) is None:
            return
        for node in batch:  # one at a time, to leave only the one at fault
            failure = self._fold([node]) if _has_constant_inputs(node) else None
            if failure:
                self._give_up(node, f"ONNX Runtime cannot fold it: {failure}")

    def _fold(self, nodes: list[ir.Node]) -> str | None:
        """Why the nodes could not be run, if they could not."""
        try:
            results = evaluate(nodes, self._space)
        except RunFailure as failure:
            return str(failure)
        for node in nodes:
            self._install(node, results)
        return None

    def _install(self, node: ir.Node, results: dict[ir.Value, np.ndarray]) -> None:
        editor = self._space.editor

        def stored(site: Site, old: ir.Value) -> ir.Value:
            if old.is_graph_output() or self._space.is_in_function(node):
                return site.op.Constant(value=ir.Tensor(results[old]))
            return editor.initializer(editor.fresh_name(f"{old.name}_folded"), ir.Tensor(results[old]))

        def by_constants(site: Site) -> Replacement:
            site.change = "constant folded"
            return [stored(site, old) if is_used(old) else None for old in node.outputs]

        apply_and_log(by_constants, self._space, node)


def _has_constant_inputs(node: ir.Node) -> bool:
    return all(value is None or constant_tensor(value) is not None for value in node.inputs)


def _bytes(space: Workspace, value: ir.Value) -> int | None:
    known = space.shapes[value]
    if known.dtype is None or known.dtype.is_string() or known.size is None:
        return None
    return math.ceil(known.size * known.dtype.itemsize)
