"""The dims and contents of a model's values on one feed."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

from .... import protos
from ....adapters import bridge
from ....errors import RefusedError
from ....graph.dims import all_fixed
from ....graph.inferred import Inferred
from ....graph.shapes import Shapes
from ....graph.values import attribute, defined_values, producer, subgraphs
from ....promise import Values
from ....rewriting.base import TIME_LIMIT
from ....runtime.process import RunFailure
from ....runtime.session import Runtime
from ....signature.roles import Input, Role, language_model_inputs
from ....storage.snapshot import Snapshot
from .places import Sizes, operands

_PIN = "If it runs only at certain sizes, put static-shapes first."
MASKING = 1e3  # a score that is lowered by this much or more is hidden


class Tracer:
    """The model as it is now, of which any part can be run, whatever is done to the model later."""

    def __init__(self, model: ir.Model, runtime: Runtime) -> None:
        self.model, self._runtime, self._snapshot = model, runtime, bridge.from_ir(model)
        proto = self._snapshot.proto
        self.inputs = language_model_inputs(proto)
        for port in self.inputs:
            if port.dims is None:
                raise RefusedError(f"its input {port.name!r} is not a tensor with a declared rank.")
        self.values = {value.name or "": value for value in defined_values(model.graph)}
        self.names = {value: name for name, value in self.values.items()}
        self._makers = {name: node for node in proto.graph.node for name in node.output[:] if name}

    def run(self, wanted: list[str], feed: Values, more: Sequence[onnx.NodeProto] = ()) -> list[np.ndarray]:
        """These values, of the model or of `more` nodes, from only the nodes that they need. Any value may be fed."""
        source = self._snapshot.proto
        makers = self._makers | {node.output[0]: node for node in more}
        needed, pending = set(wanted), list(wanted)
        while pending:
            if (name := pending.pop()) in makers and name not in feed:
                fresh = set(protos.reads(makers[name])) - needed
                needed |= fresh
                pending += fresh
        feed = {name: array for name, array in feed.items() if name in needed}
        made = needed - feed.keys()
        part = onnx.ModelProto(ir_version=source.ir_version, opset_import=source.opset_import)
        graph = part.graph
        graph.name = "part"
        graph.node.extend(node for node in (*source.graph.node, *more) if not made.isdisjoint(node.output[:]))
        graph.initializer.extend(tensor for tensor in source.graph.initializer if tensor.name in made)
        graph.sparse_initializer.extend(
            sparse for sparse in source.graph.sparse_initializer if sparse.values.name in made
        )
        for name, array in feed.items():
            graph.input.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), None))
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in dict.fromkeys(wanted))
        self._runtime.release()  # each session maps the weights anew
        results = self._runtime.run(Snapshot(part, self._snapshot.files), feed)
        return [results[name] for name in wanted]

    def failure_on(self, feed: Values) -> str | None:
        try:
            self.run([self.names[value] for value in self.model.graph.outputs], feed)
        except RunFailure as failure:
            return str(failure)
        return None


@contextmanager
def tracing(model: ir.Model) -> Iterator[Tracer]:
    try:
        with Runtime(timeout=model.meta.get(TIME_LIMIT)) as runtime:
            yield Tracer(model, runtime)
    except RunFailure as failure:
        raise does_not_run(str(failure)) from None


def does_not_run(failure: str) -> RefusedError:
    return RefusedError(f"it must be run to follow its dims, and ONNX Runtime cannot run it: {failure}\n{_PIN}")


def sample(port: Input, sizes: Sequence[int]) -> np.ndarray:
    """Values that nearly any model takes."""
    random = np.random.default_rng(0)
    if port.role is Role.MASK:
        return np.ones(sizes, port.dtype)
    if port.role is Role.POSITIONS and sizes:
        return np.resize(np.arange(sizes[-1]), sizes).astype(port.dtype)
    if port.dtype.kind in "iub":
        return np.asarray(random.integers(1, 3, sizes) % (port.limit or 3)).astype(port.dtype)
    return np.asarray(random.uniform(0.1, 0.9, sizes)).astype(str if port.dtype.kind == "O" else port.dtype)


def sized_feed(ports: list[Input], axes: Mapping[str, int], size: int, other: int) -> Values:
    """A free dim gets `size` if it is among `axes`, and else `other`."""
    has_cache = any(port.role is Role.CACHE for port in ports)

    def dim(port: Input, axis: int) -> int:
        if axis == axes.get(port.name):
            return size
        if has_cache and port.role is Role.MASK and axis == len(port.sizes) - 1:
            return 2 * other
        return other

    return {
        port.name: sample(port, [dim(port, axis) if fixed is None else fixed for axis, fixed in enumerate(port.sizes)])
        for port in ports
    }


def is_close(ours: np.ndarray, theirs: np.ndarray) -> bool:
    """Equal but for rounding. Masking constants do not widen that."""
    ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
    scale = np.abs(theirs).max(initial=0, where=np.abs(theirs) < MASKING)
    return np.allclose(ours, theirs, rtol=1e-6, atol=1e-6 * scale, equal_nan=True)


class Trace:
    """The shape analysis answers what it can, and ONNX Runtime the rest."""

    def __init__(self, tracer: Tracer, feed: Values) -> None:
        self.tracer, self.feed = tracer, feed
        self._shapes = Shapes(tracer.model)
        self.opset = self._shapes.opset
        for name, array in feed.items():
            self._shapes.assume(tracer.values[name], Inferred(tracer.values[name].dtype, array.shape))
        self._dims: dict[ir.Value, Sizes] = {}
        self._contents: dict[ir.Value, np.ndarray] = {}
        self._find_dims()

    def _find_dims(self) -> None:
        unknown = []
        for name, value in self.tracer.values.items():
            found = self._shapes[value]
            if found.dims is not None and all_fixed(found.dims):
                self._dims[value] = tuple(found.dims)
            elif name and found.container is None and "Sequence" not in getattr(value.producer(), "op_type", ""):
                unknown.append(name)
        if unknown:
            probes = [helper.make_node("Shape", [name], [f"{name}.traced_dims"]) for name in unknown]
            shapes = self.tracer.run([probe.output[0] for probe in probes], self.feed, probes)
            self._dims |= {self.tracer.values[name]: tuple(shape.tolist()) for name, shape in zip(unknown, shapes)}

    def enter(self, holder: ir.Node) -> bool:
        """Find the dims in a node's subgraphs, and the contents that follow from them. False if some are unknown."""
        shapes = Shapes(self.tracer.model)
        for value in (value for value in operands(holder).values() if value in self._dims):
            known = self._shapes[value]
            shapes.assume(value, Inferred(known.dtype, self._dims[value], known.content))
        for body in subgraphs(holder):
            for given, formal in zip(holder.inputs, body.inputs) if holder.op_type == "Loop" else ():
                shapes.assume(formal, Inferred(formal.dtype, self.dims(given)))
            for value in (value for value in defined_values(body) if value.name):
                if (dims := shapes.dims(value)) is None or not all_fixed(dims):
                    return False
                self._dims[value] = tuple(dims)
                if shapes.tensor(value) is None and (content := shapes[value].as_array()) is not None:
                    self._contents[value] = content
        return True

    @property
    def values(self) -> list[ir.Value]:
        return [*self.tracer.names, *self._dims]

    def dims(self, value: ir.Value | None) -> Sizes:
        """Those of a scalar for an input that is left out, and for what is not a tensor."""
        return () if value is None else self._dims.get(value, ())

    def alias(self, new: ir.Value, old: ir.Value) -> None:
        """Let a value that was made after the trace stand for one in it."""
        self._dims[new], self.tracer.names[new] = self.dims(old), self.tracer.names[old]

    def content(self, value: ir.Value) -> np.ndarray:
        return self.contents([value])[0]

    def contents(self, values: Sequence[ir.Value]) -> list[np.ndarray]:
        for value in values:
            if value not in self._contents and (known := self._without_a_run(value)) is not None:
                self._contents[value] = known
        if missing := [value for value in values if value not in self._contents]:
            if inner := [value.name for value in missing if value not in self.tracer.names]:
                raise RefusedError(f"what {inner[0]!r} holds is needed, and is computed in a subgraph.")
            names = [self.tracer.names[value] for value in missing]
            self._contents |= zip(missing, self.tracer.run(names, self.feed | self._shape_contents()))
        return [self._contents[value] for value in values]

    def contents_if(self, values: Sequence[ir.Value], changed: Mapping[ir.Value, np.ndarray]) -> list[np.ndarray]:
        """What these values would hold if the others held something else."""
        names = self.tracer.names
        feed = self.feed | self._shape_contents() | {names[value]: array for value, array in changed.items()}
        return self.tracer.run([names[value] for value in values], feed)

    def _without_a_run(self, value: ir.Value) -> np.ndarray | None:
        if (tensor := self._shapes.tensor(value)) is not None:
            return tensor.numpy()
        return self.feed.get(self.tracer.names.get(value, ""), self._shapes[value].as_array())

    def _shape_contents(self) -> Values:
        """Fed in place of the Shape nodes, so that what depends on sizes alone needs no weights to run."""
        return {
            name: np.array(self.dims(node.inputs[0])[attribute(node, "start", 0) : attribute(node, "end")], np.int64)
            for name, value in self.tracer.values.items()
            if (node := producer(value, "Shape")) and node.inputs and node.inputs[0] in self._dims
        }

    def magnitudes(self, wanted: Sequence[tuple[ir.Value, Sizes]]) -> list[np.ndarray]:
        """For each value, the sum of its sizes over all but the axes given. It is worked out where the value lies."""
        probes = []
        for number, (value, kept) in enumerate(wanted):
            axes = [axis for axis in range(len(self.dims(value))) if axis not in kept]
            probes += _magnitude(self.tracer.names[value], axes, f"traced_sum.{number}", self.opset)
        return self.tracer.run([f"traced_sum.{number}" for number in range(len(wanted))], self.feed, probes)


def _magnitude(source: str, axes: list[int], name: str, opset: int) -> list[onnx.NodeProto]:
    cast = helper.make_node("Cast", [source], [f"{name}.float"], to=onnx.TensorProto.FLOAT)
    if not axes:
        return [cast, helper.make_node("Abs", cast.output, [name])]
    if opset < 18:
        return [cast, helper.make_node("ReduceL1", cast.output, [name], axes=axes)]
    listed = helper.make_node("Constant", [], [f"{name}.axes"], value=numpy_helper.from_array(np.array(axes)))
    return [cast, listed, helper.make_node("ReduceL1", [*cast.output, *listed.output], [name])]
