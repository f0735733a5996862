"""A trace: the dims and contents of a model's tensors on one feed.

With the inputs' sizes given, the shape analysis knows nearly all dims and the contents of small tensors. The tracer,
which can run any part of the model in ONNX Runtime, is asked only for the rest. All dims are found at once, and
contents when they are first asked for.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir
from onnx import helper

from ....errors import RefusedError
from ....graph.dims import all_fixed
from ....graph.inferred import Inferred
from ....graph.shapes import Shapes
from ....graph.values import attribute, defined_values, producer, subgraphs
from ....promise import Values
from .operands import operands
from .places import Sizes
from .tracer import Tracer


class Trace:
    def __init__(self, tracer: Tracer, feed: Values) -> None:
        self.tracer = tracer
        self.feed = feed
        self._shapes = Shapes(tracer.model)
        self.opset = self._shapes.opset
        for name, array in feed.items():
            fed = tracer.values[name]
            self._shapes.assume(fed, Inferred(fed.dtype, array.shape))
        self._dims: dict[ir.Value, Sizes] = {}
        self._contents: dict[ir.Value, np.ndarray] = {}
        self._find_dims()

    @property
    def values(self) -> list[ir.Value]:
        """Those of the main graph, and of the subgraphs that have been entered. Some are listed twice."""
        return [*self.tracer.names, *self._dims]

    def dtype(self, value: ir.Value) -> ir.DataType | None:
        return self._shapes[value].dtype

    def alias(self, new: ir.Value, old: ir.Value) -> None:
        """Let a value that was made after the trace stand for one in it."""
        self._dims[new] = self.dims(old)
        self.tracer.names[new] = self.tracer.names[old]

    # Dims

    def dims(self, value: ir.Value | None) -> Sizes:
        """Empty for a scalar, and also for an input that is left out and for what is not a tensor."""
        return () if value is None else self._dims.get(value, ())

    def has_dims(self, value: ir.Value) -> bool:
        return value in self._dims

    def _find_dims(self) -> None:
        unknown = []
        for name, value in self.tracer.values.items():
            inferred = self._shapes[value]
            if inferred.dims is not None and all_fixed(inferred.dims):
                self._dims[value] = tuple(inferred.dims)
            elif name and _is_tensor(value, inferred):
                unknown.append(name)
        if unknown:
            self._measure(unknown)

    def _measure(self, names: list[str]) -> None:
        """Find these tensors' dims by a run that gives back nothing else."""
        probes = [helper.make_node("Shape", [name], [f"{name}.traced_dims"]) for name in names]
        shapes = self.tracer.run([probe.output[0] for probe in probes], self.feed, probes)
        for name, shape in zip(names, shapes):
            self._dims[self.tracer.values[name]] = tuple(shape.tolist())

    def enter(self, holder: ir.Node) -> bool:
        """Extend the trace into the subgraphs of an If, a Loop or a Scan. False if some dims there are unknown.

        A run cannot give back a subgraph's tensors, so only the shape analysis can tell.
        """
        shapes = Shapes(self.tracer.model)
        for value in operands(holder).values():
            if value in self._dims:
                known = self._shapes[value]
                shapes.assume(value, Inferred(known.dtype, self._dims[value], known.content))
        for body in subgraphs(holder):
            if holder.op_type == "Loop":  # its states are traced as they are in the first turn
                for given, state in zip(holder.inputs, body.inputs):
                    shapes.assume(state, Inferred(state.dtype, self.dims(given)))
            if not self._take_in(body, shapes):
                return False
        return True

    def _take_in(self, body: ir.Graph, shapes: Shapes) -> bool:
        for value in defined_values(body):
            if not value.name:
                continue
            dims = shapes.dims(value)
            if dims is None or not all_fixed(dims):
                return False
            self._dims[value] = tuple(dims)
            is_computed = shapes.tensor(value) is None
            if is_computed and (content := shapes[value].as_array()) is not None:
                self._contents[value] = content
        return True

    # Contents

    def content(self, value: ir.Value) -> np.ndarray:
        return self.contents([value])[0]

    def contents(self, values: Sequence[ir.Value]) -> list[np.ndarray]:
        """Takes one run at the most, so ask for many at a time."""
        for value in values:
            if value not in self._contents and (known := self._content_without_a_run(value)) is not None:
                self._contents[value] = known
        missing = [value for value in values if value not in self._contents]
        for value in missing:
            if value not in self.tracer.names:
                raise RefusedError(f"what {value.name!r} holds is needed, and is computed in a subgraph.")
        if missing:
            self._contents |= zip(missing, self.contents_if(missing, {}))
        return [self._contents[value] for value in values]

    def contents_if(self, values: Sequence[ir.Value], changed: Mapping[ir.Value, np.ndarray]) -> list[np.ndarray]:
        """What these values would hold if those in `changed` held what it says."""
        names = self.tracer.names
        changed_by_name = {names[value]: array for value, array in changed.items()}
        feed = self.feed | self._results_of_shape_nodes() | changed_by_name
        return self.tracer.run([names[value] for value in values], feed)

    def _content_without_a_run(self, value: ir.Value) -> np.ndarray | None:
        if (tensor := self._shapes.tensor(value)) is not None:
            return tensor.numpy()
        if (name := self.tracer.names.get(value)) in self.feed:
            return self.feed[name]
        return self._shapes[value].as_array()

    def _results_of_shape_nodes(self) -> Values:
        """Fed in place of those nodes, so that what depends on sizes alone needs no weights to run."""
        results = {}
        for name, value in self.tracer.values.items():
            node = producer(value, "Shape")
            if node and node.inputs and node.inputs[0] in self._dims:
                asked = slice(attribute(node, "start", 0), attribute(node, "end"))
                results[name] = np.array(self.dims(node.inputs[0])[asked], np.int64)
        return results


def _is_tensor(value: ir.Value, inferred: Inferred) -> bool:
    """Sequences have no dims to measure. Where the analysis has lost their type, the op's name still tells."""
    node = value.producer()
    has_to_do_with_sequences = node is not None and "Sequence" in node.op_type
    return inferred.container is None and not has_to_do_with_sequences
