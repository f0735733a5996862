"""Edits to an onnx-ir model that keep names unique, outputs named and constants shared."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import onnx_ir as ir

from .values import all_graphs, defined_values, is_used, nested_graphs, roots, walk


def require_ir_version(model: ir.Model, version: int) -> None:
    """Raise the IR version to at least `version`."""
    if model.ir_version < 4 <= version:
        # IR 3 lists every weight as an input. Left there, they would become overridable.
        for graph in all_graphs(model):
            kept = [value for value in graph.inputs if not value.is_initializer()]
            graph.inputs.clear()
            graph.inputs.extend(kept)
    model.ir_version = max(model.ir_version, version)


class Editor:
    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self._suffixes: Counter[str] = Counter()
        self._constants: dict[tuple[object, ...], ir.Value] = {}
        self._made: set[ir.Value] = set()
        self._successors: dict[ir.Value, ir.Value] = {}
        self._roots: dict[ir.Graph | None, ir.Graph] = {}

    @cached_property
    def _taken(self) -> set[str | None]:
        return {named.name for graph in all_graphs(self.model) for named in (*graph, *defined_values(graph))}

    def fresh_name(self, hint: str) -> str:
        name = hint
        while name in self._taken:
            self._suffixes[hint] += 1
            name = f"{hint}_{self._suffixes[hint]}"
        self._taken.add(name)
        return name

    def constant(self, value: Any, near: ir.Node) -> ir.Value:
        """A constant that `near` can read, made once for equal values. Python ints become int64, floats float32."""
        array = np.asarray(value)
        if not isinstance(value, np.ndarray | np.generic) and array.dtype.kind != "b":
            if array.dtype.kind not in "iuf":
                raise TypeError(
                    f"a node's input is a value, a number, a list or an array, not a {type(value).__name__}"
                )
            array = array.astype(np.float32 if array.dtype.kind == "f" and array.size else np.int64)
        root = self._root(near)
        key = (root, array.dtype, array.shape, array.tobytes())
        known = self._constants.get(key)
        if known is not None and known.graph is not None:
            return known
        name = self.fresh_name("const")
        if root is self.model.graph:
            result = self.initializer(name, ir.Tensor(array))
        else:  # a function has no initializers
            result = ir.Value(name=name)
            node = ir.node("Constant", [], {"value": ir.Tensor(array)}, outputs=[result], name=name)
            root.insert_before(root[0], node)
        self._constants[key] = result
        return result

    def initializer(self, name: str, tensor: ir.TensorProtocol) -> ir.Value:
        require_ir_version(self.model, 4)
        value = ir.Value(
            name=name, type=ir.TensorType(tensor.dtype), shape=ir.Shape(tensor.shape.numpy()), const_value=tensor
        )
        self.model.graph.register_initializer(value)
        return value

    def add(
        self,
        before: ir.Node,
        op_type: str,
        inputs: Sequence[Any],
        outputs: int = 1,
        domain: str = "",
        opset: int = 0,
        **attributes: Any,
    ) -> Sequence[ir.Value]:
        """Insert a node, written in this `opset` of its `domain`. Attributes that are None are left out."""
        stem = self.fresh_name(f"{before.name or before.outputs[0].name}/{op_type}")
        results = [ir.Value(name=self.fresh_name(f"{stem}_{index}")) for index in range(outputs)]
        given = {name: value for name, value in attributes.items() if value is not None}
        operands = self.operands(inputs, before)
        node = ir.node(op_type, operands, given, domain=domain, version=opset or None, outputs=results, name=stem)
        before.prepend(node)
        self._made.update(results)
        version = self.model.opset_imports.setdefault(domain, opset or 1)
        self._root(before).opset_imports.setdefault(domain, version)
        return results

    def operands(self, inputs: Sequence[Any], near: ir.Node) -> list[ir.Value | None]:
        """Inputs that are not values become constants. None leaves one out."""
        values = [
            given if given is None or isinstance(given, ir.Value) else self.constant(given, near) for given in inputs
        ]
        while values and values[-1] is None:
            values.pop()
        return values

    def before(self, node: ir.Node) -> Builder:
        return Builder(partial(self.add, node))

    def _root(self, node: ir.Node) -> ir.Graph:
        """The main graph or the function that `node` lies in."""
        if not self.model.functions:
            return self.model.graph
        if node.graph not in self._roots:
            self._roots = {graph: root for root in roots(self.model) for graph in nested_graphs(root)}
        return self._roots[node.graph]

    def replace(self, node: ir.Node, *values: ir.Value | None) -> None:
        """Remove `node`, and let `values` stand for its outputs (None, or nothing, for an unused one).

        A value that `add` has just made takes over the output's name, and its node takes over the metadata.
        """
        if values and values[0] is not None and self._is_new_beside(values[0], node.outputs[0]):
            self.inherit(values[0], node)
        for old, new in zip(node.outputs, values):
            if new is not None and old.name:
                self.redirect(old, new)
        self.remove(node)

    def _is_new_beside(self, new: ir.Value, old: ir.Value) -> bool:
        return new in self._made and new.graph is old.graph  # a subgraph's name may be taken in an outer graph

    def adopt(self, nodes: Sequence[ir.Node]) -> None:
        """Treat new nodes that were made elsewhere as ones that `add` has just made."""
        self._made.update(value for node in nodes for value in node.outputs)

    def inherit(self, value: ir.Value, node: ir.Node) -> None:
        """Give the node that makes `value` the name and metadata of `node`, which is about to go."""
        heir = value.producer()
        assert heir is not None
        heir.name, node.name = node.name, heir.name  # a reader of its shape may keep it a while
        heir.doc_string = node.doc_string or heir.doc_string
        heir.metadata_props.update(node.metadata_props)

    def redirect(self, old: ir.Value, new: ir.Value) -> None:
        """Make every reader of `old` read `new`. A graph output keeps its name, through an Identity if need be."""
        if old.is_graph_output() and not can_become_output(new, old):
            [new] = self.add(old.producer(), "Identity", [new])  # type: ignore[arg-type]
        if old.is_graph_output() or self._is_new_beside(new, old):
            self._made.discard(new)
            new.name, old.name = old.name, self.fresh_name(f"{old.name}_replaced")
            new.type, new.shape, new.doc_string = old.type, old.shape, old.doc_string
            new.metadata_props.update(old.metadata_props)
            new.meta.update(old.meta)
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        self._successors[old] = new

    def current(self, value: ir.Value) -> ir.Value:
        """What now stands for `value`, which may have been replaced."""
        while value in self._successors:
            value = self._successors[value]
        return value

    def remove(self, node: ir.Node) -> None:
        for inner in walk([node]):
            inner.resize_inputs(0)
        assert node.graph is not None
        node.graph.remove(node)

    def remove_if_unused(self, *values: ir.Value | None) -> None:
        """Remove these values, and whatever only they needed."""
        pending = list(values)
        while pending:
            value = pending.pop()
            if value is None or value.graph is None or is_used(value) or value.is_graph_input():
                continue
            node = value.producer()
            if node is None:
                del value.graph.initializers[value.name]  # type: ignore[arg-type]
            elif not any(map(is_used, node.outputs)):
                pending += node.inputs
                self.remove(node)


def can_become_output(new: ir.Value, old: ir.Value) -> bool:
    """Whether `new` can be renamed to stand for the graph output `old`."""
    return new.producer() is not None and new.graph is old.graph and not new.is_graph_output()


class Builder:
    """`op.Reshape(x, [0, -1], allowzero=1)` inserts that node and returns its output; with `outputs=N`, a list."""

    def __init__(self, add: Callable[..., Sequence[ir.Value]]) -> None:
        self._add = add

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        def build(*inputs: Any, **keywords: Any) -> Any:
            results = self._add(op_type, inputs, **keywords)
            return results if "outputs" in keywords else results[0]

        return build
