"""A model as the verifier runs it."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property

import onnx

from ..graph.inference import declared_types, infer
from ..promise import Values
from ..runtime.session import Runtime
from ..storage import protos
from ..storage.snapshot import Snapshot
from .compare import coarsest
from .randomness import has_generators, repeatable

# Ops that round nothing beyond what their output type must.
_EXACT = {"Cast", "CastLike", "Constant", "Identity", "Gather", "Reshape", "Transpose", "Slice", "Concat", "Unsqueeze"}


class Program:
    def __init__(self, source: Snapshot, runtime: Runtime, dropout_off: bool = False) -> None:
        self.source = source
        self._runtime = runtime
        self._model = repeatable(source, dropout_off)
        self._stateful = has_generators(source.proto)

    def run(self, feed: Values) -> Values:
        return self._runtime.run(self._model, feed, afresh=self._stateful)

    def tap(self, names: Iterable[str], feeds: Iterable[Values]) -> list[Values]:
        """The outputs together with the named inner tensors, for each feed."""
        tapped = self._model.copy()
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
