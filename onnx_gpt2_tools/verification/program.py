"""A model as the verifier runs it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

import onnx

from .. import protos
from ..promise import Values
from ..runtime.process import Aborted, RunFailure
from ..runtime.session import LoadFailure, Runtime
from ..storage.snapshot import Snapshot
from .circuit import Circuit
from .interface import honours_dim_names
from .randomness import choose_seeds, has_generators, repeatable

_ORT_DOMAIN = "com.microsoft"
_COSTLY_BYTES = 16 << 20


class Program:
    def __init__(
        self,
        source: Snapshot,
        runtime: Runtime,
        like: Program | None = None,
        dropout_off: bool = False,
        made_repeatable: bool = False,
    ) -> None:
        """Generators draw what their counterparts in `like` draw. A program's part is `made_repeatable` already."""
        self.source, self.runtime = source, runtime
        self._seeds: dict[str, int] = {} if made_repeatable else choose_seeds(source, like._seeds if like else {})
        self.repeatable = source if made_repeatable else repeatable(source, self._seeds, dropout_off)
        self._stateful = has_generators(source)

    def run(self, feed: Values, optimise: bool = False, limit: float = math.inf) -> Values:
        try:
            return self.runtime.run(self._model, feed, self._stateful, optimise, limit)
        except (Aborted, LoadFailure):
            raise
        except RunFailure:
            # ONNX Runtime plans its buffers by dim names, which a feed that tests for mislabelled dims contradicts.
            if honours_dim_names(self.source.proto, feed):
                raise
        return self.runtime.run(self._without_dim_names, feed, self._stateful, optimise, limit)

    def loads(self) -> bool:
        try:
            self.runtime.session(self._model)
        except LoadFailure:
            return False
        return True

    def gives_same_bits(self, feed: Values, other: Program, other_feed: Values, limit: float) -> bool:
        """In their first outputs. Raises RunFailure."""
        runs = [(self._model, feed), (other._model, other_feed)]
        return not (self._stateful or other._stateful) and self.runtime.give_same_bits(runs, limit)

    @cached_property
    def _model(self) -> Snapshot:
        return _with_transposes_in_matmul(self.repeatable)

    @cached_property
    def _without_dim_names(self) -> Snapshot:
        result = self._model.copy()
        graph = result.proto.graph
        for info in (*graph.input, *graph.output, *graph.value_info):
            for dim in info.type.tensor_type.shape.dim:
                dim.ClearField("dim_param")
        return result

    @cached_property
    def circuit(self) -> Circuit:
        return Circuit(self.repeatable)

    def tap(self, names: Iterable[str]) -> Callable[[Values], Values]:
        """A function from a feed to these inner values."""
        return tap(self.circuit, names, self.runtime)


def tap(
    circuit: Circuit, names: Iterable[str], runtime: Runtime, more: Sequence[onnx.NodeProto] = ()
) -> Callable[[Values], Values]:
    """A function from a feed to these values, which runs only the nodes that they need."""
    model = circuit.extract(list(dict.fromkeys(names)), more=more)
    inputs, stateful = {info.name for info in model.proto.graph.input}, has_generators(model)
    model = _with_transposes_in_matmul(model)

    def run(feed: Values) -> Values:
        given = {name: value for name, value in (circuit.defaults | feed).items() if name in inputs}
        return runtime.run(model, given, stateful) if model.proto.graph.output else {}

    return run


def _transposed_tables(model: onnx.ModelProto) -> dict[str, str]:
    """The large float32 matrices that are transposed, by the name of the result."""
    matrices = (
        tensor
        for tensor in model.graph.initializer
        if len(tensor.dims) == 2 and tensor.data_type == onnx.TensorProto.FLOAT
    )
    large = {tensor.name for tensor in matrices if protos.byte_count(tensor) > _COSTLY_BYTES}
    large -= {info.name for info in protos.feedable_inputs(model)}
    return {
        node.output[0]: node.input[0]
        for node in (model.graph.node if large else ())
        if (node.op_type, node.domain, len(node.input), len(node.output)) == ("Transpose", "", 1, 1)
        and node.input[0] in large
        and all(attribute.ints == [1, 0] for attribute in node.attribute)
    }


def _with_transposes_in_matmul(model: Snapshot) -> Snapshot:
    """A tied head is MatMul(x, Transpose(table)). Run as written, it would copy the whole table on every feed."""
    if not (tables := _transposed_tables(model.proto)):
        return model
    result = model.copy()
    graph = result.proto.graph
    for node in graph.node:
        if (node.op_type, node.domain, len(node.input)) == ("MatMul", "", 2) and node.input[1] in tables:
            node.op_type, node.domain, node.input[1] = "FusedMatMul", _ORT_DOMAIN, tables[node.input[1]]
            node.attribute.append(onnx.helper.make_attribute("transB", 1))
    read = {name for node in graph.node for name in protos.reads(node)} | {info.name for info in graph.output}
    for index, node in reversed(list(enumerate(graph.node))):
        if node.op_type == "Transpose" and node.output[0] in tables and node.output[0] not in read:
            del graph.node[index]
    if all(entry.domain != _ORT_DOMAIN for entry in result.proto.opset_import):
        result.proto.opset_import.add(domain=_ORT_DOMAIN, version=1)
    return result
