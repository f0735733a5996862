"""Works out each value's type and symbolic dims from the inputs alone, and the contents of shape tensors.

What it finds holds on every feed that the model runs on, with one assumption: where an empty input of the model puts
a 0 in a Reshape's target, the Reshape does not run only by reading that as "copy this dim". See `_may_copy`
in shape_rules.py.
"""

from __future__ import annotations

from itertools import chain, repeat

import onnx_ir as ir

from .. import ops
from . import control_flow, equations, schemas
from .dims import Dim, Dims, Symbols
from .functions import bound_copy
from .inferred import MAX_CONTENT, CannotRun, Inferred, NodeView
from .layer_rules import RULES
from .onnx_inference import ask_onnx
from .values import (
    all_nodes,
    attribute,
    attributes,
    constant_tensor,
    full_op_type,
    opset,
    producer,
    subgraphs,
    walk,
)

_UNKNOWN = Inferred()
_MAX_TURNS = 4  # each analyses the whole graph again, with what the one before has solved


class Shapes:
    """Analyses on demand. What it has found stays true through edits that keep each value as it was.

    A node is read in its own `version`, if it has one, so that a model may be analysed halfway through a conversion.
    """

    def __init__(self, model: ir.Model, version: int = 0) -> None:
        self.symbols = Symbols()
        self.opset = version or opset(model)
        self._model = model
        self._known: dict[ir.Value, Inferred] = {}
        self._arguments: dict[ir.Value, ir.TensorProtocol | None] = {}  # a function's inputs, if constant at the call
        self._holders: dict[ir.Graph | None, ir.Node] = {}
        self._function: ir.Function | None = None
        self._constants: dict[tuple[object, ...], Inferred] = {}

    @classmethod
    def trusting(cls, model: ir.Model) -> Shapes:
        """An analysis that assumes what ONNX Runtime's Attention needs anyway.

        That is: no input is empty, but for the length of a cache; every cache has as many rows as what is appended
        to one; and where the -1 of a Reshape is a fixed number if the inputs' dims of one name are equal, it is.
        """
        shapes = cls(model)
        shapes.symbols = Symbols(is_trusting=True)
        shapes.analyse_all()
        return shapes

    def __getitem__(self, value: ir.Value | None) -> Inferred:
        if value is None:
            return _UNKNOWN
        known = self._known
        if (found := known.get(value)) is not None:
            return found
        pending = [value]
        while pending:  # a loop, since graphs are deeper than the stack
            if (top := pending.pop()) in known:
                continue
            node = top.producer()
            if node is None or node.op_type == "Constant":
                known[top] = self._of_leaf(top)
            elif missing := self._missing(node):
                pending += top, *missing
            else:
                for output, result in zip(node.outputs, chain(self._of_node(node), repeat(_UNKNOWN))):
                    known.setdefault(output, _with_declared_type(result, output))
        return known[value]

    def _missing(self, node: ir.Node) -> list[ir.Value]:
        """What must be analysed before the node: its inputs, and after them what its subgraphs give."""
        known = self._known
        inputs = [value for value in node.inputs if value not in known and value is not None]
        return inputs or [value for body in subgraphs(node) for value in body.outputs if value not in known]

    def assume(self, value: ir.Value, known: Inferred) -> None:
        self._known[value] = known

    def inside(self, function: ir.Function, inputs: list[ir.Value | None]) -> Shapes:
        """An analysis of a function's body, for a call that gives it these inputs."""
        inner = Shapes(self._model, function.opset_imports.get("", self.opset))
        inner.symbols = self.symbols
        inner._function = function
        for formal, actual in zip(function.inputs, inputs):
            inner._known[formal] = self[actual]
            inner._arguments[formal] = self.small_tensor(actual)
        return inner

    def analyse_all(self) -> None:
        """Analyse every node now, and learn from what later nodes ask of a dim, as in `equations`."""
        outputs = [node.outputs[0] for node in walk(self._model.graph) if node.outputs]
        for turn in range(1, _MAX_TURNS + 1):
            for value in outputs:
                self[value]
            if turn == _MAX_TURNS or not equations.solve(self._model.graph, self.dims, self.symbols):
                break
            self._known.clear()

    def dims(self, value: ir.Value | None) -> Dims | None:
        return self[value].dims

    def rank(self, value: ir.Value | None) -> int | None:
        dims = self[value].dims
        return None if dims is None else len(dims)

    def permutation(self, transpose: ir.Node) -> list[int] | None:
        if (perm := attribute(transpose, "perm")) is not None:
            return list(perm)
        rank = self.rank(transpose.inputs[0])
        return None if rank is None else list(reversed(range(rank)))

    def tensor(self, value: ir.Value | None) -> ir.TensorProtocol | None:
        """The constant that `value` is, or is a copy of."""
        while node := producer(value, "Identity"):
            value = node.inputs[0]
        return self._arguments[value] if value in self._arguments else constant_tensor(value)

    def small_tensor(self, value: ir.Value | None) -> ir.TensorProtocol | None:
        tensor = self.tensor(value)
        return tensor if tensor is not None and tensor.size <= MAX_CONTENT and not tensor.dtype.is_string() else None

    def type(self, value: ir.Value | None) -> ir.TypeProtocol | None:
        """Where the inputs do not tell, as behind a custom op, the type of a value that must have the same one."""
        alike = {} if value is None else {value: None}
        pending = list(alike)
        for current in pending:
            if (type_ := self[current].type) is not None:
                return type_
            for node in filter(None, (current.producer(), *current.consumers())):
                fresh = [
                    other for other in schemas.typed_alike(node, self.version(node), current) if other not in alike
                ]
                alike |= dict.fromkeys(fresh)
                pending += fresh
        return None

    def version(self, node: ir.Node) -> int:
        """The opset of its own domain in which a node is written."""
        if node.version:
            return node.version
        return self._model.opset_imports.get(node.domain, 1) if node.domain else self.opset

    def view(self, node: ir.Node) -> NodeView:
        return NodeView(node, self.version(node), [self[value] for value in node.inputs], self.symbols)

    def _of_leaf(self, value: ir.Value) -> Inferred:
        if (tensor := constant_tensor(value)) is not None:
            return self._of_constant(tensor)
        declared = Inferred.of_type(value.type)
        if not value.is_graph_input() or value.graph is None:
            return declared
        if value.graph is not self._model.graph:  # a runtime enforces the dims of the model's inputs, and no others
            holder = self._holder(value.graph)
            if holder is None or not schemas.fits(holder, self.version(holder)):
                return declared
            found = control_flow.body_input(self.view(holder), value.graph.inputs.index(value))
            return _with_declared_type(found, value)
        if value.shape is None or declared.dtype is None:
            return declared
        return Inferred(value.dtype, tuple(self._input_dim(value, *entry) for entry in enumerate(value.shape)))

    def _of_constant(self, tensor: ir.TensorProtocol) -> Inferred:
        if type(tensor) is not ir.serde.TensorProtoTensor or not tensor.raw.raw_data:
            return Inferred.of_tensor(tensor)
        # Exporters write the same few numbers thousands of times.
        key = tensor.raw.data_type, tensor.raw.raw_data, *tensor.raw.dims
        if key not in self._constants:
            self._constants[key] = Inferred.of_tensor(tensor)
        return self._constants[key]

    def _input_dim(self, value: ir.Value, axis: int, declared: int | ir.SymbolicDim) -> Dim:
        if isinstance(declared, int) and declared >= 0:
            return declared
        dim = self.symbols.of(value, axis, may_vanish=False)
        if isinstance(declared, ir.SymbolicDim) and declared.value:
            self.symbols.names.setdefault(dim, declared.value)
        return dim

    def _holder(self, graph: ir.Graph) -> ir.Node | None:
        if graph not in self._holders:
            nodes = all_nodes(self._model) if self._function is None else walk(self._function.graph)
            self._holders = {body: node for node in nodes for body in subgraphs(node)}
        return self._holders.get(graph)

    def _of_node(self, node: ir.Node) -> list[Inferred]:
        if self._model.functions and (function := self._model.functions.get(node.op_identifier())) is not None:
            body = bound_copy(function, attributes(node))
            inner = self.inside(body, list(node.inputs))
            return [inner[value] for value in body.outputs]
        view = self.view(node)
        if not schemas.fits(node, view.opset):
            return []
        if bodies := subgraphs(node):
            return control_flow.holder_outputs(view, [[self[value] for value in body.outputs] for body in bodies])
        rules_hold = view.opset >= ops.NUMPY_BROADCASTING_OPSET or node.domain
        rule = RULES.get(full_op_type(node)) if rules_hold else None
        try:
            found = rule(view, *view.inputs) if rule else None
            if found is None:
                return ask_onnx(view, [self.small_tensor(value) for value in node.inputs])
        except CannotRun:
            return []
        return [found] if isinstance(found, Inferred) else found


def _with_declared_type(found: Inferred, value: ir.Value) -> Inferred:
    """A runtime checks declared types, though not declared shapes."""
    if found.is_typed or value.type is None:
        return found
    declared = Inferred.of_type(value.type)
    return declared if declared.dtype is None else Inferred(declared.dtype, found.dims)
