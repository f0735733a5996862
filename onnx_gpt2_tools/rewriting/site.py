"""One node as a rule sees it: what may be asked about it, and what may be built in its place."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NoReturn

import numpy as np
import onnx_ir as ir

from .. import ops
from ..graph import schemas, values
from ..graph.dims import Dim, Dims
from ..graph.editor import Builder
from ..graph.functions import splice
from .folding import fold_small
from .workspace import Workspace

Replacement = ir.Value | Sequence[ir.Value | None] | None  # for the node's outputs; None to keep the node
_MAY_RAISE_RANK = ops.BROADCASTING - {"PRelu"}  # whose slope must fit into its data
_FIRST: Any = object()  # the default of a question about a value; None stands for an input that is left out


class Declined(Exception):
    """A rule leaves a node that it was meant for. The message says why."""


def decline(reason: str) -> NoReturn:
    raise Declined(reason)


def require(condition: object, otherwise: str) -> None:
    if not condition:
        decline(otherwise)


class Site:
    """The node is read as opset `source`, and new nodes are written in `opset`. They differ only in a conversion.

    A question about no value in particular is about the first input.
    """

    decline = staticmethod(decline)
    require = staticmethod(require)

    def __init__(self, space: Workspace, node: ir.Node, opset: int = 0) -> None:
        self.space = space
        self.shapes = space.shapes
        self.node = node
        self.source = space.shapes.version(node)
        self.opset = opset or space.opset
        self.op = Builder(self.add)
        self.change = ""  # for the report, if the ops' names do not say it
        self.added: list[ir.Node] = []
        self.constants: list[ir.Value] = []

    # Questions about the node

    @property
    def inputs(self) -> list[Any]:
        """None for one that is left out."""
        return [None if value in self.space.omitted else value for value in self.node.inputs]

    def first_inputs(self, count: int) -> list[Any]:
        return [*self.inputs, *[None] * count][:count]

    def input(self, index: int) -> Any:
        return self.first_inputs(index + 1)[index]

    @property
    def x(self) -> ir.Value:
        return self.input(0) or decline("it has no input")

    def uses(self, output: int) -> bool:
        return output < len(self.node.outputs) and values.is_used(self.node.outputs[output])

    def attribute(self, name: str, default: Any = None) -> Any:
        """Its value, else the schema's default, else `default`."""
        found = self.node.attributes.get(name)
        require(not (found and found.is_ref()), f"its {name} is set by the caller of the function")
        found = found or schemas.defaults(self.node.op_type, self.source, self.node.domain).get(name)
        value = default if found is None else found.value
        return list(value) if isinstance(value, tuple) else value

    def fixed(self, index: int, name: str) -> Any:
        """An input that must be a constant, as a list. None if it is left out."""
        if (value := self.input(index)) is None:
            return None
        if (array := self.folded(value)) is not None:
            return array.ravel().tolist()
        require(self.dims(value) == (0,), f"its {name} input is not a constant")
        return []

    # Questions about values

    def producer(self, value: ir.Value | None, *op_types: str) -> Site | None:
        """The node that makes `value`, if it is one of these ops, to ask questions of."""
        node = None if value is None else value.producer()
        return Site(self.space, node) if node is not None and values.full_op_type(node) in op_types else None

    def constant(self, value: ir.Value | None) -> np.ndarray | None:
        tensor = self.shapes.tensor(value)
        return None if tensor is None else tensor.numpy()

    def scalar(self, value: ir.Value | None) -> float | None:
        """The number in a constant that holds just one, unless its dims could raise the rank of the node's result."""
        tensor = self.shapes.tensor(value)
        if tensor is None or (number := values.number_in(tensor)) is None:
            return None
        if tensor.shape and self.node.op_type in _MAY_RAISE_RANK and value in self.node.inputs:
            other_ranks = (self.shapes.rank(other) or 0 for other in self.inputs if other is not value)
            if len(tensor.shape) > max(other_ranks, default=0):
                return None
        return number

    def folded(self, value: ir.Value) -> np.ndarray | None:
        """Like `constant`, but also sees through arithmetic on small constants and known dims."""
        array = self.constant(value)
        return fold_small(value, self.space) if array is None else array

    def type(self, value: ir.Value | None) -> ir.TypeProtocol | None:
        return self.shapes.type(value)

    def dtype(self, value: ir.Value | None = _FIRST) -> ir.DataType:
        value = self._given(value)
        type_ = self.type(value)
        return (type_ and type_.dtype) or decline(f"the element type of {value.name!r} is unknown")

    def has_type(self, value: ir.Value | None, *dtypes: ir.DataType) -> bool:
        return self.type(value) is not None and self.dtype(value) in dtypes

    def is_integer(self, value: ir.Value | None) -> bool:
        return self.type(value) is not None and self.dtype(value).is_integer()

    def dims(self, value: ir.Value | None = _FIRST) -> Dims | None:
        return self.shapes.dims(self.x if value is _FIRST else value)

    def dim(self, value: ir.Value, axis: int) -> Dim | None:
        dims = self.dims(value) or ()
        return dims[axis] if -len(dims) <= axis < len(dims) else None

    def rank(self, value: ir.Value | None = _FIRST) -> int:
        value = self._given(value)
        dims = self.dims(value)
        return decline(f"the rank of {value.name!r} is unknown") if dims is None else len(dims)

    def _given(self, value: ir.Value | None) -> ir.Value:
        return self.x if value is _FIRST else value or decline("an input is left out")

    # Building. Whatever ends up unused is removed.

    def add(self, op_type: str, inputs: Sequence[Any], outputs: int = 1, **keywords: Any) -> Sequence[ir.Value]:
        """As `Editor.add`, in front of the node. A second input, such as `axes`, may be named as in older opsets."""
        if not keywords.get("domain"):
            second = schemas.second_input(op_type, keywords.setdefault("opset", self.opset))
            if len(inputs) == 1 and second in keywords:
                inputs = [*inputs, keywords.pop(second)]
        results = self.space.editor.add(self.node, op_type, inputs, outputs, **keywords)
        self.added += filter(None, [results[0].producer()])
        return results

    def copy(self, inputs: Sequence[Any], outputs: int = 0, **changes: Any) -> Sequence[ir.Value]:
        """A node like this one, with other inputs and some attributes changed."""
        keywords: dict[str, Any] = {**self.node.attributes, "domain": self.node.domain, **changes}
        return self.add(self.node.op_type, inputs, outputs or len(self.node.outputs), **keywords)

    def splice(self, body: ir.Graph) -> list[ir.Value | None]:
        """Move a graph in front of the node, reading the node's inputs. Returns what stands for its outputs."""
        nodes, outputs = splice(self.space.editor, self.node, body, self.inputs)
        self.added += nodes
        return outputs

    def const(self, value: Any) -> ir.Value:
        self.constants.append(self.space.editor.constant(value, self.node))
        return self.constants[-1]

    def like(self, number: Any, value: ir.Value | None = _FIRST) -> ir.Value:
        """A constant with the element type of `value`."""
        value = self._given(value)
        if self.type(value) is None and self.space.opset >= 15:
            return self.op.CastLike(np.float64(number), value, opset=15)
        with np.errstate(over="ignore"):
            return self.const(np.asarray(number).astype(self.dtype(value).numpy()))

    def cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        return value if self.has_type(value, dtype) else self.op.Cast(value, to=int(dtype))

    def size(self, value: ir.Value, axis: int) -> ir.Value:
        """The size of one axis, as a vector of one."""
        dim = self.dim(value, axis)
        return self.const([dim]) if isinstance(dim, int) else self.op.Gather(self.op.Shape(value), [axis])

    def once(self, key: Hashable, make: Callable[[], Sequence[ir.Value | None]]) -> list[Any]:
        """The values that `make` gives, shared with later nodes of this graph that ask under the same key."""
        known = self.space.shared.get((key, self.node.graph))
        found = [value and self.space.editor.current(value) for value in known or ()]
        if known is None or any(value and value.graph is None for value in found):
            found = self.space.shared[key, self.node.graph] = list(make())
        return found

    # Editing the node in place

    def set(self, **attributes: Any) -> None:
        """Set attributes; None removes one."""
        for name, value in attributes.items():
            if value is None:
                self.node.attributes.pop(name, None)
            else:
                self.node.attributes[name] = ir.convenience.convert_attribute(name, value)

    def pop(self, name: str, default: Any = None) -> Any:
        value = self.attribute(name, default)
        self.set(**{name: None})
        return value

    def set_inputs(self, *inputs: Any) -> None:
        operands = self.space.editor.operands(inputs, self.node)
        self.node.resize_inputs(len(operands))
        for index, value in enumerate(operands):
            self.node.replace_input_with(index, value)

    def move_to(self, value: ir.Value) -> None:
        """Replace the node that makes `value` instead: the last one of a pattern that was found from its middle."""
        self.node = value.producer() or decline(f"no node makes {value.name!r}")
