"""Logits for the last token alone."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from ...errors import InputError, RefusedError
from ...graph.inferred import Inferred
from ...graph.shapes import Shapes
from ...graph.values import defined_values, opset
from ...promise import NewInterface, Values
from ...rewriting.base import Log, Pass
from ...runtime.process import RunFailure
from ..fuse.groups import groups_unfolded
from .flow.building import Building, declare_dim
from .flow.hoisting import find_route, hoist
from .flow.outline import OutlineTrace
from .flow.resizing import LAST_ENTRY, SLICE_INPUTS_OPSET, set_slice_bounds
from .flow.selections import LastOfText
from .flow.trace import Trace
from .flow.tracer import Tracer, open_tracer
from .token_axis import keeps_tokens_apart, short_feed, token_axis

_RANK = 3  # batch and tokens, in either order, and then the vocabulary


@dataclass(frozen=True)
class LastToken(Pass):
    """Compute an output for the last token only, which is all that generation reads.

    The tokens may be on the output's `axis` 0 or 1. By default two runs of the model show which: a change to one token
    reaches other tokens, but no other row. If that shows nothing, the dims' names decide. Failing those it takes
    axis 1 where tokens do not mix, and otherwise refuses.

    The cut is a Slice, which moves up as in `skip-unread`, through quantised heads too. If it cannot move, a note says
    so. On a graph that has not been cleaned it may stop early, and a later `optimize` takes it further.

        logits[batch, sequence, vocabulary]  ->  logits[batch, 1, vocabulary]
    """

    output: str = "logits"
    axis: int | None = None

    def __post_init__(self) -> None:
        if self.axis not in (None, 0, 1):
            raise InputError(f"last-token: the tokens are on axis 0 or 1, not {self.axis}.")

    def apply(self, model: ir.Model, log: Log) -> NewInterface:
        if not any(value.name == self.output for value in model.graph.outputs):
            raise self._no_such_output()
        if opset(model) < SLICE_INPUTS_OPSET:
            raise RefusedError("it needs opset 10 or later; put opset12 first.")
        with groups_unfolded(model):  # folded again around the cut, they stay in the form that `fuse` reads
            axis = self._cut(model, log)
        return NewInterface(outputs=lambda old: old | {self.output: old[self.output][_index_of_last(axis)]})

    def _cut(self, model: ir.Model, log: Log) -> int:
        """Returns the axis of the tokens."""
        logits = next(value for value in model.graph.outputs if value.name == self.output)
        with open_tracer(model) as tracer:
            feed = short_feed(tracer)
            shapes = _with_traced_ranks(model, _trace_to(logits, tracer, feed))
            if len(shapes.dims(logits) or logits.shape or ()) != _RANK:
                raise self._no_such_output()
            axis = self._token_axis(tracer, feed, logits, log)
        build = Building(model)
        cuts = {_end_in_cut(logits, axis, build): axis}
        route = find_route(model.graph, cuts, LastOfText(), OutlineTrace(shapes))
        if not route.passages:
            log.note("the cut cannot be moved up, so every token is still computed, and only the output is cut")
        hoist(route, cuts, build)
        build.finish()
        log.changed("node applied to the last token only", max(1, len(route.passages)))
        return axis

    def _no_such_output(self) -> RefusedError:
        return RefusedError(f"it has no output {self.output!r} of rank 3. Name one, as in last-token:output=NAME.")

    def _token_axis(self, tracer: Tracer, feed: Values | None, logits: ir.Value, log: Log) -> int:
        axis = token_axis(tracer, feed, logits) if self.axis is None else self.axis
        if axis is None:
            if not keeps_tokens_apart(tracer, feed, logits):
                raise RefusedError(
                    f"neither a run nor the names of its dims show where the tokens of {self.output!r} are. "
                    "Say last-token:axis=1 if the batch comes first, or else last-token:axis=0."
                )
            log.note("its tokens do not mix, so the usual axis 1 was taken. last-token:axis=0 takes the other")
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


def _with_traced_ranks(model: ir.Model, trace: Trace | None) -> Shapes:
    """The shape analysis, told the ranks that only the trace knows, as behind an op of another domain."""
    shapes = Shapes(model)
    is_told = False
    for value in defined_values(model.graph):  # each before its readers
        if trace is not None and trace.has_dims(value) and shapes.dims(value) is None:
            dims = tuple(shapes.symbols.of(value, axis, may_vanish=False) for axis in range(len(trace.dims(value))))
            shapes.assume(value, Inferred(trace.dtype(value), dims))
            is_told = True
    if not is_told:
        shapes.analyse_all()  # which may start afresh, and would then forget what it was told
    return shapes


def _end_in_cut(output: ir.Value, axis: int, build: Building) -> ir.Node:
    """A Slice takes over the output, which is right whatever makes the output or reads it."""
    graph = build.model.graph
    result = ir.Value(name=output.name, type=output.type, shape=output.shape)
    declare_dim(result, axis, 1)
    cut = ir.node("Slice", [output], outputs=[result])
    graph.append(cut)
    output.name = build.editor.fresh_name(str(output.name))
    graph.outputs[graph.outputs.index(output)] = result
    build.node = cut
    set_slice_bounds(build, cut, {axis: LAST_ENTRY})
    return cut


def _index_of_last(axis: int) -> tuple[slice, ...]:
    """The same for a NumPy array."""
    earlier_axes = [slice(None)] * axis
    return (*earlier_axes, slice(-1, None))
