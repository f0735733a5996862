"""One node as a rule sees it: what may be asked about it, and how it may be rewritten."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from ...graph import schemas
from ...graph.editor import Editor
from ...graph.values import input_at, is_used
from ...rewriting.base import Log
from .facts import Facts
from .folding import fold

Dim = int | str | None  # a size, a name, or unknown


class Blocked(Exception):
    """The node has no exact form on the other side of this change. The message says why."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Blocked(otherwise)


@dataclass
class Scope:
    """The main graph or one function, with its subgraphs."""

    editor: Editor
    root: ir.Graph
    facts: Facts
    log: Log
    target: int
    released: list[ir.Value | None] = field(default_factory=list)  # may no longer be needed
    scaffolding: set[ir.Node] = field(default_factory=set)  # made by a rule, and standing for no node of the model
    shared: dict[tuple[object, ...], list[ir.Value | None]] = field(default_factory=dict)  # see `Site.once`


class Site:
    """A node that is read as opset `source` and must end up as `opset`, the next one up or down.

    New nodes are taken to be written in `opset`, which a rule may set. They are converted in their turn.
    """

    def __init__(self, scope: Scope, node: ir.Node, source: int, opset: int) -> None:
        self.scope, self.node, self.source, self.opset = scope, node, source, opset
        self.facts, self.op = scope.facts, _Builder(self)
        self.added: list[tuple[ir.Node, int]] = []
        self.edited = False

    def input(self, index: int) -> ir.Value | None:
        return self.facts.present(input_at(self.node, index))

    def inputs(self, count: int) -> list[Any]:
        return [self.input(index) for index in range(count)]

    @property
    def x(self) -> ir.Value:
        value = self.input(0)
        if value is None:
            raise Blocked("it has no input")
        return value

    def uses(self, output: int) -> bool:
        return output < len(self.node.outputs) and is_used(self.node.outputs[output])

    def get(self, name: str, default: Any = None) -> Any:
        """An attribute's value at this call, else the schema's default, else `default`."""
        found = self.facts.resolve(self.node.attributes.get(name))
        require(not (found and found.is_ref()), f"its {name} is set by the caller, and the function is never called")
        found = found or schemas.defaults(self.node.op_type, self.source).get(name)
        value = default if found is None else found.value
        return list(value) if isinstance(value, tuple) else value

    def constant(self, value: ir.Value | None) -> np.ndarray | None:
        tensor = self.facts.tensor(value)
        return None if tensor is None else tensor.numpy()

    def folded(self, value: ir.Value) -> np.ndarray | None:
        """Like `constant`, but also sees through arithmetic on small constants."""
        array = self.constant(value)
        return fold(value, self.facts, self.scope.target) if array is None else array

    def fixed(self, index: int, name: str) -> Any:
        """An input that must be a constant, as a list. None if it is left out."""
        if (value := self.input(index)) is None:
            return None
        if (array := self.folded(value)) is not None:
            return array.ravel().tolist()
        require(self.dims(value) == [0], f"its {name} input is not a constant")
        return []

    def dtype(self, value: ir.Value | None = None) -> ir.DataType:
        dtype = self.facts.dtype(value or self.x)
        if dtype is None:
            raise Blocked(f"the element type of {(value or self.x).name!r} is unknown")
        return dtype

    def is_integer(self, value: ir.Value | None) -> bool:
        dtype = self.facts.dtype(value)
        return dtype is not None and dtype.is_integer()

    def has_type(self, value: ir.Value | None, *dtypes: ir.DataType) -> bool:
        return self.facts.dtype(value) in dtypes

    def dims(self, value: ir.Value | None = None) -> list[Dim] | None:
        shape = self.facts.of(value or self.x).shape
        if shape is None:
            return None
        return [(dim if dim >= 0 else None) if isinstance(dim, int) else dim.value for dim in shape]

    def dim(self, value: ir.Value, axis: int) -> Dim:
        dims = self.dims(value) or []
        return dims[axis] if -len(dims) <= axis < len(dims) else None

    def rank(self, value: ir.Value | None = None) -> int:
        dims = self.dims(value)
        if dims is None:
            raise Blocked(f"the rank of {(value or self.x).name!r} is unknown")
        return len(dims)

    def size(self, value: ir.Value, axis: int) -> ir.Value:
        """The size of one axis, as a vector of one."""
        dim = self.dim(value, axis)
        return self.const([dim]) if isinstance(dim, int) else self.op.Gather(self.op.Shape(value), [axis])

    def const(self, value: Any) -> ir.Value:
        made = self.scope.editor.constant(value, self.scope.root[0])
        self.scope.released.append(made)
        return made

    def like(self, number: Any, value: ir.Value | None = None) -> ir.Value:
        """A constant with the element type of `value`, by default the first input."""
        value = value or self.x
        if self.facts.of(value).type is None and self.scope.target >= 15:
            return self.add("CastLike", [np.float64(number), value], opset=15)[0]
        with np.errstate(over="ignore"):
            return self.const(np.asarray(number).astype(self.dtype(value).numpy()))

    def cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        return value if self.has_type(value, dtype) else self.op.Cast(value, to=int(dtype))

    def add(
        self, op_type: str, inputs: Sequence[Any], outputs: int = 1, opset: int = 0, **attributes: Any
    ) -> Sequence[ir.Value]:
        values = [each if each is None or isinstance(each, ir.Value) else self.const(each) for each in inputs]
        results = self.scope.editor.add(self.node, op_type, values, outputs, **attributes)
        self.adopt(results[0].producer(), opset or self.opset)  # type: ignore[arg-type]
        return results

    def adopt(self, node: ir.Node, opset: int) -> None:
        self.added.append((node, opset))
        self.facts.infer(node, opset)
        self.scope.scaffolding.add(node)
        self.scope.released += node.outputs
        self.edited = True

    def copy(self, inputs: Sequence[Any], outputs: int = 0, **changes: Any) -> Sequence[ir.Value]:
        """Insert a node like this one, with other inputs and some attributes changed."""
        attributes: dict[str, Any] = {**self.node.attributes, **changes}
        return self.add(self.node.op_type, inputs, outputs or len(self.node.outputs), **attributes)

    def set(self, **attributes: Any) -> None:
        """Set attributes; None removes one."""
        for name, value in attributes.items():
            self.edited |= value is not None or name in self.node.attributes
            if value is None:
                self.node.attributes.pop(name, None)
            else:
                self.node.attributes[name] = ir.convenience.convert_attribute(name, value)

    def pop(self, name: str, default: Any = None) -> Any:
        value = self.get(name, default)
        self.set(**{name: None})
        return value

    def set_inputs(self, *inputs: Any) -> None:
        values = [each if each is None or isinstance(each, ir.Value) else self.const(each) for each in inputs]
        while values and values[-1] is None:
            values.pop()
        self.edited |= values != list(self.node.inputs)
        self.scope.released += self.node.inputs
        self.node.resize_inputs(len(values))
        for index, value in enumerate(values):
            self.node.replace_input_with(index, value)

    def once(self, key: tuple[object, ...], make: Callable[[], Sequence[ir.Value | None]]) -> list[Any]:
        """The values that `make` gives, shared with later nodes of this graph that ask under the same key."""
        key = (*key, self.node.graph)
        if key not in self.scope.shared:
            self.scope.shared[key] = list(make())
        return self.scope.shared[key]

    def replace(self, *values: ir.Value | None) -> None:
        """Remove the node, and let `values` stand for its outputs. They take over its names and metadata."""
        node, scope, facts = self.node, self.scope, self.facts
        fresh = {value for added, _ in self.added for value in added.outputs}
        heirs: dict[ir.Value, ir.Value] = {}
        bypassed: dict[ir.Value, ir.Value] = {}
        for old, new in zip(node.outputs, values):
            if new is None or not old.name:
                continue
            if new in fresh and new not in heirs.values():
                scope.editor.adopt(new)
            elif node not in scope.scaffolding or old.is_graph_output():
                new = self.op.Identity(new)
            else:  # nobody knows the old name
                old.replace_all_uses_with(bypassed.setdefault(old, new))
                continue
            if facts.of(old).shape is not None or facts.of(new).type is None:
                facts.types[new] = facts.of(old)
            if node not in scope.scaffolding:
                scope.scaffolding.discard(new.producer())
            heirs[old] = new
        for kept in scope.shared.values():
            kept[:] = [value and (heirs | bypassed).get(value, value) for value in kept]
        scope.released += node.inputs
        scope.editor.replace(node, *map(heirs.get, node.outputs))
        self.edited = True


class _Builder:
    def __init__(self, site: Site) -> None:
        self._site = site

    def __getattr__(self, op_type: str) -> Callable[..., ir.Value]:
        return lambda *inputs, **attributes: self._site.add(op_type, inputs, **attributes)[0]


Rule = Callable[[Site], None]
