"""Runs any part of a model in ONNX Runtime, to find out what its inner tensors hold.

A tracer takes a snapshot of the model when it is made. So a pass may go on asking about the old graph while it edits.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper

from .... import protos
from ....adapters import bridge
from ....errors import RefusedError
from ....graph.values import defined_values
from ....promise import Values
from ....rewriting.base import TIME_LIMIT
from ....runtime.process import RunFailure
from ....runtime.session import Runtime
from ....signature.roles import language_model_inputs
from ....storage.snapshot import Snapshot


class Tracer:
    """`values` and `names` lead between the main graph's values and the names that they have in the snapshot."""

    def __init__(self, model: ir.Model, runtime: Runtime) -> None:
        self.model = model
        self._runtime = runtime
        self._snapshot = bridge.from_ir(model)
        proto = self._snapshot.proto
        self.inputs = language_model_inputs(proto)
        self.values = {value.name or "": value for value in defined_values(model.graph)}
        self.names = {value: name for name, value in self.values.items()}
        self._makers = {name: node for node in proto.graph.node for name in node.output[:] if name}

    def outputs_on(self, feed: Values) -> Values:
        """Run the whole model, which stays loaded for another feed."""
        return self._runtime.run(self._snapshot, feed)

    def failure_on(self, feed: Values) -> str | None:
        """What goes wrong when the model is run on this feed, if anything."""
        try:
            self.run([self.names[value] for value in self.model.graph.outputs], feed)
        except RunFailure as failure:
            return str(failure)
        return None

    def run(self, wanted: list[str], feed: Values, probes: Sequence[onnx.NodeProto] = ()) -> list[np.ndarray]:
        """The contents of the `wanted` tensors, from only the nodes that they need.

        The feed may hold inner tensors too, whose nodes are then not run. `probes` are further nodes, which read the
        model's tensors and whose outputs may be wanted.
        """
        needed = self._needed_for(wanted, feed, probes)
        feed = {name: array for name, array in feed.items() if name in needed}
        part = self._part(needed - feed.keys(), probes)
        for name, array in feed.items():
            element_type = helper.np_dtype_to_tensor_dtype(array.dtype)
            # Shape inference takes a Slice of a list of unknown length to be empty, and then rejects a Resize to it.
            dims = array.shape if array.ndim == 1 else None
            part.graph.input.append(helper.make_tensor_value_info(name, element_type, dims))
        part.graph.output.extend(onnx.ValueInfoProto(name=name) for name in dict.fromkeys(wanted))
        self._runtime.release()  # each session maps the weights anew
        results = self._runtime.run(Snapshot(part, self._snapshot.files), feed)
        return [results[name] for name in wanted]

    def _needed_for(self, wanted: list[str], feed: Values, probes: Sequence[onnx.NodeProto]) -> set[str]:
        """The wanted tensors and all that they are computed from, back to those that are fed."""
        makers = self._makers | {probe.output[0]: probe for probe in probes}
        needed = set(wanted)
        pending = list(wanted)
        while pending:
            name = pending.pop()
            if name in makers and name not in feed:
                sources = set(protos.reads(makers[name])) - needed
                needed |= sources
                pending += sources
        return needed

    def _part(self, names: set[str], probes: Sequence[onnx.NodeProto]) -> onnx.ModelProto:
        """A model of the nodes and weights that give these tensors, as yet without inputs and outputs."""
        whole = self._snapshot.proto
        part = onnx.ModelProto(ir_version=whole.ir_version, opset_import=whole.opset_import, functions=whole.functions)
        graph = part.graph
        graph.name = "part"
        graph.node.extend(node for node in (*whole.graph.node, *probes) if not names.isdisjoint(node.output[:]))
        graph.initializer.extend(tensor for tensor in whole.graph.initializer if tensor.name in names)
        graph.sparse_initializer.extend(
            sparse for sparse in whole.graph.sparse_initializer if sparse.values.name in names
        )
        return part


@contextmanager
def open_tracer(model: ir.Model) -> Iterator[Tracer]:
    """For a pass that can do without a trace, and so sees to failed runs itself."""
    with Runtime(timeout=model.meta.get(TIME_LIMIT)) as runtime:
        yield Tracer(model, runtime)


@contextmanager
def require_tracer(model: ir.Model) -> Iterator[Tracer]:
    """For a pass that must refuse a model for which no feed can be made, or on which a run fails."""
    try:
        with open_tracer(model) as tracer:
            for port in tracer.inputs:
                if port.dims is None:
                    raise RefusedError(f"its input {port.name!r} is not a tensor with a declared rank.")
            yield tracer
    except RunFailure as failure:
        raise does_not_run(str(failure)) from None


def does_not_run(failure: str) -> RefusedError:
    return RefusedError(
        f"it must be run to follow its dims, and ONNX Runtime cannot run it: {failure}\n"
        "If it runs only at certain sizes, put static-shapes first."
    )
