"""A model as the verifier runs it."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property

import onnx

from .. import protos
from ..promise import Values
from ..protos.inference import declared_types, infer
from ..runtime.process import RunFailure
from ..runtime.session import Runtime
from ..storage.snapshot import Snapshot
from .compare import coarsest
from .interface import honours_dim_names
from .randomness import choose_seeds, has_generators, repeatable

# Ops that round nothing beyond what their output type must.
_EXACT = {"Cast", "CastLike", "Constant", "Identity", "Gather", "Reshape", "Transpose", "Slice", "Concat", "Unsqueeze"}

_ORT_DOMAIN = "com.microsoft"
_COSTLY_BYTES = 16 << 20


class Program:
    def __init__(
        self, source: Snapshot, runtime: Runtime, like: Program | None = None, dropout_off: bool = False
    ) -> None:
        """Generators draw what their counterparts in `like` draw."""
        self.source = source
        self._runtime = runtime
        self._seeds: dict[str, int] = choose_seeds(source, like._seeds if like else {})
        self._repeatable = repeatable(source, self._seeds, dropout_off)
        self._model = _with_transposes_in_matmul(self._repeatable)
        self._stateful = has_generators(source.proto)

    def run(self, feed: Values) -> Values:
        try:
            return self._runtime.run(self._model, feed, afresh=self._stateful)
        except RunFailure as failure:
            # ONNX Runtime plans its buffers by dim names, which a feed that tests for mislabelled dims contradicts.
            if "re-use buffer" not in str(failure) or honours_dim_names(self.source.proto, feed):
                raise
        return self._runtime.run(self._without_dim_names, feed, afresh=self._stateful)

    @cached_property
    def _without_dim_names(self) -> Snapshot:
        result = self._model.copy()
        graph = result.proto.graph
        for info in (*graph.input, *graph.output, *graph.value_info):
            for dim in info.type.tensor_type.shape.dim:
                dim.ClearField("dim_param")
        return result

    def tap(self, names: Iterable[str], feeds: Iterable[Values]) -> list[Values]:
        """The outputs together with the named inner tensors, for each feed."""
        tapped = self._repeatable.copy()
        graph = tapped.proto.graph
        outputs = {info.name for info in graph.output}
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in dict.fromkeys(names) if name not in outputs)
        return [self._runtime.run(tapped, feed, afresh=self._stateful) for feed in feeds]

    @cached_property
    def precisions(self) -> dict[str, str]:
        """For each tensor of the main graph, the coarsest float type in which arithmetic on the way to it is done."""
        model = infer(self.source.proto)
        types = {
            name: protos.dtype_name(type_.tensor_type.elem_type)
            for graph in protos.graphs(model)
            for name, type_ in declared_types(graph).items()
        }
        found: dict[str, str] = {}
        for node in model.graph.node:
            inner = [each for graph in protos.subgraphs(node) for body in protos.nested(graph) for each in body.node]
            own = [types.get(name, "") for each in (node, *inner) if each.op_type not in _EXACT for name in each.output]
            inherited = (
                [] if node.op_type in ("Shape", "Size") else [found.get(name, "") for name in protos.reads(node)]
            )
            found.update(dict.fromkeys(node.output, coarsest("", *own, *inherited)))
        return found


def _with_transposes_in_matmul(model: Snapshot) -> Snapshot:
    """A tied head is MatMul(x, Transpose(table)). Run as written, it would copy the whole table on every feed."""
    graph = model.proto.graph
    inputs = {info.name for info in protos.feedable_inputs(model.proto)}
    large = {
        tensor.name
        for tensor in graph.initializer
        if len(tensor.dims) == 2
        and tensor.data_type == onnx.TensorProto.FLOAT
        and protos.byte_count(tensor) > _COSTLY_BYTES
    }
    tables = {
        node.output[0]: node.input[0]
        for node in (graph.node if large else ())
        if (node.op_type, node.domain, len(node.input), len(node.output)) == ("Transpose", "", 1, 1)
        and node.input[0] in large - inputs
        and all(attribute.ints == [1, 0] for attribute in node.attribute)
    }
    if not tables:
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
