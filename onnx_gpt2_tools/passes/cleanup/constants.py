"""Nodes whose inputs never change."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ...adapters import bridge
from ...graph.values import constant_tensor, is_op, is_random, is_used, only_reader, subgraphs
from ...runtime.process import RunFailure
from ...runtime.session import Runtime
from ..rewrite import Rewrite, Workspace
from .chains import permutation
from .duplicates import QUANTISATION_OPS

_MIN_GROWTH_BYTES = 8192  # a fold may add this much to the file, or a thousandth of the weights if that is more
_BATCH_NODES, _BATCH_BYTES = 500, 32 << 20
_UNFOLDABLE = "onnx_gpt2_tools.unfoldable"


@dataclass(frozen=True)
class FoldConstants(Rewrite):
    """Replace nodes whose inputs are constant by their results, as ONNX Runtime computes them.

    Random and quantisation ops stay, and so does any node whose result would bloat the file or untie a weight.

        Div(x, Sqrt(64.0))  ->  Div(x, 8.0)
    """

    def rewrite(self, space: Workspace) -> None:
        folder = _Folder(space)
        for node in space.nodes():
            folder.consider(node)
        folder.flush()
        space.make_range_bounds_scalar()


class _Folder:
    """Gathers nodes into batches, since each run in ONNX Runtime costs far more than a small node does."""

    def __init__(self, space: Workspace) -> None:
        self._space = space
        weights = sum(_bytes(space, value) or 0 for value in space.model.graph.initializers.values())
        self._allowance = max(_MIN_GROWTH_BYTES, weights // 1000)
        self._batch: list[ir.Node] = []
        self._promised: set[ir.Value] = set()
        self._batch_bytes = 0

    def consider(self, node: ir.Node) -> None:
        inputs = [value for value in node.inputs if value is not None]
        if not inputs or not all(value in self._promised or constant_tensor(value) is not None for value in inputs):
            return
        if node.domain != "" or subgraphs(node) or is_random(node) or is_op(node, "Dropout", *QUANTISATION_OPS):
            return
        if node.meta.get(_UNFOLDABLE) or (size := self._affordable_bytes(node, inputs)) is None:
            return
        if (
            is_op(node, "Transpose")
            and (tensor := constant_tensor(inputs[0])) is not None
            and tensor.dtype.bitwidth >= 8
        ):
            # A view: the weight is copied only when it is written.
            return self._install(node, [tensor.numpy().transpose(permutation(node, self._space.shapes))])
        self._batch.append(node)
        self._promised.update(node.outputs)
        self._batch_bytes += size
        if len(self._batch) >= _BATCH_NODES or self._batch_bytes >= _BATCH_BYTES:
            self.flush()

    def _affordable_bytes(self, node: ir.Node, inputs: list[ir.Value]) -> int | None:
        space = self._space
        dtypes = [space.shapes[value].dtype for value in node.outputs if value.name]
        if any(dtype is None or dtype == ir.DataType.STRING for dtype in dtypes):
            return None
        held = {value: _bytes(space, value) or 0 for value in inputs}
        sizes = [_bytes(space, value) for value in node.outputs if value.name]
        if None in sizes:  # known only by running it, which is safe for ops that cannot outgrow their input by much
            small = sum(held.values()) * 8 <= self._allowance and is_op(node, "NonZero", "Unique", "Compress", "Slice")
            return self._allowance if small else None
        size = sum(each or 0 for each in sizes)
        freed = sum(count for value, count in held.items() if only_reader(value) is node)
        shared_weights = [
            value for value in inputs if only_reader(value) is not node and (space.shapes.rank(value) or 0) >= 2
        ]
        unties = any(size >= held[value] >= 256 for value in shared_weights)
        return size if size <= freed + (0 if unties else self._allowance) else None

    def flush(self) -> None:
        batch, self._batch, self._promised, self._batch_bytes = self._batch, [], set(), 0
        if not batch:
            return
        with Runtime() as runtime:
            if self._fold(batch, runtime) is not None:  # one node at a time, to leave only the one at fault
                for node in batch:
                    ready = all(value is None or constant_tensor(value) is not None for value in node.inputs)
                    if ready and (reason := self._fold([node], runtime)):
                        node.meta[_UNFOLDABLE] = True
                        self._space.log.declined(node, f"ONNX Runtime cannot fold it: {reason}")

    def _fold(self, nodes: list[ir.Node], runtime: Runtime) -> str | None:
        """Why the nodes could not be run, if they could not."""
        copies: dict[ir.Value | None, ir.Value | None] = {None: None}
        graph = ir.Graph([], [], nodes=[], opset_imports={"": self._space.opset}, name="fold")
        for node in nodes:
            for value in node.inputs:
                if value not in copies:
                    copies[value] = held = ir.Value(name=f"v{len(copies)}", const_value=constant_tensor(value))
                    graph.register_initializer(held)
            outputs = [
                ir.Value(name=value.name and f"v{len(copies)}_{index}") for index, value in enumerate(node.outputs)
            ]
            copies.update(zip(node.outputs, outputs))
            graph.append(
                ir.Node("", node.op_type, [copies[value] for value in node.inputs], node.attributes, outputs=outputs)
            )
            graph.outputs.extend(value for value in outputs if value.name)
        try:
            results = runtime.run(bridge.from_ir(ir.Model(graph, ir_version=self._space.model.ir_version)), {})
        except RunFailure as failure:
            return str(failure)
        for node in nodes:
            self._install(node, [results.get(copies[value].name) for value in node.outputs])  # type: ignore[union-attr, arg-type]
        return None

    def _install(self, node: ir.Node, arrays: list[np.ndarray | None]) -> None:
        editor = self._space.editor
        values: list[ir.Value | None] = []
        for old, array in zip(node.outputs, arrays):
            if array is None or not is_used(old):
                values.append(None)
            elif old.is_graph_output():
                values.append(editor.before(node).Constant(value=ir.Tensor(array)))
            else:
                values.append(editor.initializer(editor.fresh_name(f"{old.name}_folded"), ir.Tensor(array)))
        self._space.replace(node, *values, change="constant folded")


def _bytes(space: Workspace, value: ir.Value) -> int | None:
    facts = space.shapes[value]
    if (
        facts.dtype in (None, ir.DataType.STRING)
        or facts.dims is None
        or not all(isinstance(dim, int) for dim in facts.dims)
    ):
        return None
    return math.ceil(math.prod(facts.dims) * facts.dtype.itemsize)
