"""Logits for the last token alone."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from ...errors import InputError, RefusedError
from ...graph.editor import Builder, Editor
from ...graph.shapes import Shapes
from ...graph.values import opset
from ...promise import NewInterface, Values
from ...rewriting.base import Log, Pass
from ...runtime.process import RunFailure
from .flow.building import Building, declare_dim
from .flow.hoisting import Selection, hoist
from .flow.resizing import LAST_ENTRY, SLICE_INPUTS_OPSET
from .flow.trace import Trace
from .flow.tracer import Tracer, open_tracer
from .token_axis import short_feed, token_axis

_RANK = 3  # batch and tokens, in either order, and then the vocabulary


@dataclass(frozen=True)
class LastToken(Pass):
    """Compute an output for the last token only, which is all that generation reads.

    The tokens may be on the output's `axis` 0 or 1. By default a run of the model shows which.

        logits[batch, sequence, vocabulary]  ->  logits[batch, 1, vocabulary]
    """

    output: str = "logits"
    axis: int | None = None

    def __post_init__(self) -> None:
        if self.axis not in (None, 0, 1):
            raise InputError(f"last-token: the tokens are on axis 0 or 1, not {self.axis}.")

    def apply(self, model: ir.Model, log: Log) -> NewInterface:
        logits = next((value for value in model.graph.outputs if value.name == self.output), None)
        if logits is None:
            raise self._no_such_output()
        if opset(model) < SLICE_INPUTS_OPSET:
            raise RefusedError("it needs opset 10 or later; put opset12 first.")
        with open_tracer(model) as tracer:
            feed = short_feed(tracer)
            trace = _trace_to(logits, tracer, feed)
            if trace is None:
                if len(Shapes(model).dims(logits) or logits.shape or ()) != _RANK:
                    raise self._no_such_output()
                log.note("its dims cannot be traced, so every token is still computed, and only the output is cut")
            axis = self._token_axis(tracer, feed, logits, log)
            build = Building(model)
            end = _end_in_identity(logits, build.editor)
            declare_dim(end.outputs[0], axis, 1)
            passed = hoist(end, axis, Selection(_last_entry, count=1), trace, build)
        build.editor.replace(end, end.inputs[0])
        build.finish()
        log.changed("node applied to the last token only", max(1, len(passed)))
        return NewInterface(outputs=lambda old: old | {self.output: old[self.output][_index_of_last(axis)]})

    def _no_such_output(self) -> RefusedError:
        return RefusedError(f"it has no output {self.output!r} of rank 3. Name one, as in last-token:output=NAME.")

    def _token_axis(self, tracer: Tracer, feed: Values | None, logits: ir.Value, log: Log) -> int:
        axis = token_axis(tracer, feed, logits) if self.axis is None else self.axis
        if axis is None:
            log.note("nothing shows where the tokens are, so axis 1 was taken. last-token:axis=0 takes the other")
            return 1
        if axis == 0:
            log.note("the tokens are on axis 0")
        return axis


def _trace_to(logits: ir.Value, tracer: Tracer, feed: Values | None) -> Trace | None:
    """None if the model does not run on the feed, or gives another rank, as it may if an input declares none."""
    if feed is None:
        return None
    try:
        trace = Trace(tracer, feed)
    except RunFailure:
        return None
    return trace if len(trace.dims(logits)) == _RANK else None


def _end_in_identity(output: ir.Value, editor: Editor) -> ir.Node:
    """An Identity takes over the output. Cutting in front of it is right whatever makes the output or reads it."""
    graph = editor.model.graph
    result = ir.Value(name=output.name, type=output.type, shape=output.shape)
    identity = ir.node("Identity", [output], outputs=[result])
    graph.append(identity)
    output.name = editor.fresh_name(str(output.name))
    graph.outputs[graph.outputs.index(output)] = result
    return identity


def _last_entry(op: Builder, value: ir.Value, axis: int) -> ir.Value:
    return op.Slice(value, [LAST_ENTRY.start], [LAST_ENTRY.end], [axis])


def _index_of_last(axis: int) -> tuple[slice, ...]:
    """The same for a NumPy array."""
    earlier_axes = [slice(None)] * axis
    return (*earlier_axes, slice(-1, None))
