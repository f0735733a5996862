"""The `dynamic-batch` pass."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ....errors import InputError, RefusedError
from ....promise import AnyBatch, Values
from ....rewriting.base import Log, Pass
from ....signature.roles import Input, token_input
from ....text import listing, suggestion
from ..flow.preparing import prepare
from ..flow.trace import Trace, Tracer, does_not_run, sized_feed, tracing
from .rewriting import RowRewriter
from .rows import Rows
from .states import find_states, is_closed

Axes = dict[str, int]  # input -> the axis that holds the batch
_LEAST_OPSET = 7  # for NumPy's broadcasting
_HIDDEN_BATCHES = (1, 2, 3, 4, 8, 16, 32)  # tried where the inputs do not say at which size the graph was traced
_OTHER_SIZES = (7, 37, 64, 224, 16001, 2)  # primes first, in which no factor can be taken for another
_TEXT_SIZES = (7, 64, 2)


@dataclass(frozen=True)
class DynamicBatch(Pass):
    """Make a model that was traced at one batch size take any. Its rows must be independent.

    By default the batch is `axis` 0 of each input that has it. `inputs` names them instead, each as NAME or NAME.AXIS,
    as in dynamic-batch:inputs=x+state.1. `dim` is the batch's name.

        x[1, 3, 8, 8]; Reshape(x, [1, -1])  ->  x[batch, 3, 8, 8]; Reshape(x, [-1, 192])
    """

    inputs: tuple[str, ...] = ()
    axis: int = 0
    dim: str = "batch"

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z_]\w*", self.dim):
            raise InputError(f"dynamic-batch: dim={self.dim} is not a name such as batch. static-shapes sets a size.")

    def apply(self, model: ir.Model, log: Log) -> AnyBatch | None:
        prepare(model, log, _LEAST_OPSET)
        with tracing(model) as tracer:
            axes = self._named_axes(tracer.inputs) if self.inputs else self._likely_axes(tracer.inputs)
            self._check_name(tracer.inputs, axes)
            sizes = {dim for port in tracer.inputs if port.name in axes and (dim := port.sizes[axes[port.name]])}
            if len(sizes) > 1:
                raise InputError(
                    f"dynamic-batch: these inputs have unlike batch sizes, {listing(map(str, sorted(sizes)))}."
                )
            if not sizes and _takes_any_batch(tracer, axes):
                log.note("it takes any batch already")
                return None
            rows = self._follow(tracer, axes, tuple(sizes) or _HIDDEN_BATCHES)
            if not self.inputs:
                rows = _with_states(rows)
            self._check_states(rows, log)
            return RowRewriter(rows, log).rewrite(self.dim)

    def _named_axes(self, ports: list[Input]) -> Axes:
        ranks, axes = {port.name: len(port.sizes) for port in ports}, {}
        for text in self.inputs:
            placed = None if text in ranks else re.fullmatch(r"(.+)\.(-?\d+)", text)
            name, axis = (placed[1], int(placed[2])) if placed else (text, self.axis)
            if name not in ranks:
                raise InputError(f"The model has no input {name!r}, only {listing(ranks)}.{suggestion(name, ranks)}")
            if not -ranks[name] <= axis < ranks[name]:
                raise InputError(f"dynamic-batch: {name!r} has {ranks[name]} dims, and so no axis {axis}.")
            axes[name] = axis % ranks[name]
        return axes

    def _likely_axes(self, ports: list[Input]) -> Axes:
        """The main input first. The others are those whose dim is the same, or is free."""
        ports = [port for port in ports if -len(port.sizes) <= self.axis < len(port.sizes)]
        if not ports:
            raise RefusedError(f"no input has an axis {self.axis} to hold a batch.")
        main = token_input(ports) or next((port for port in ports if len(port.sizes) > 1), ports[0])
        ports.sort(key=lambda port: port is not main)
        fixed = (port.sizes[self.axis] for port in ports if port is main or len(port.sizes) > 1)
        size = next(filter(None, fixed), None)
        axes = {port.name: self.axis or port.batch_axis for port in ports}
        return {
            port.name: axes[port.name] % len(port.sizes)
            for port in ports
            if port.sizes[axes[port.name]] in (size, None)
        }

    def _check_name(self, ports: list[Input], axes: Axes) -> None:
        for port in ports:
            if any(dim == self.dim and axis != axes.get(port.name) for axis, dim in enumerate(port.dims or ())):
                raise InputError(
                    f"dynamic-batch: another dim of {port.name!r} is named {self.dim!r}. Choose a name with dim=NAME."
                )

    def _check_states(self, rows: Rows, log: Log) -> None:
        for state in (state for state in find_states(rows) if not is_closed(state, rows)):
            problem = f"with a batch, its output {state.output.name!r} no longer fits its input {state.input!r}"
            if state.is_named_alike and not self.inputs:
                raise RefusedError(f"{problem}. If that is no state, say which have the batch with inputs=A+B.")
            log.note(problem)

    def _follow(self, tracer: Tracer, axes: Axes, sizes: tuple[int, ...]) -> Rows:
        """An input that was not named may have a dim that merely equals the batch, or have its batch elsewhere."""
        size, feed = _feed_that_runs(tracer, axes, sizes)
        refusals = []
        for choice in [axes] if self.inputs else _choices(axes, feed, size):
            try:
                rows = Rows(Trace(tracer, _with_equal_rows(feed, choice)), choice, size)
                return rows if self.inputs else _with_inputs_as_read(rows)
            except RefusedError as refusal:
                refusals.append(refusal)
        taken = listing(f"axis {axis} of {name!r}" for name, axis in axes.items())
        hint = "" if self.inputs else " If that is wrong, say where it is with dynamic-batch:inputs=NAME.AXIS."
        raise RefusedError(f"{refusals[0]}\nThe batch, of {size}, was taken to be {taken}.{hint}")


def _choices(axes: Axes, feed: Values, size: int) -> Iterator[Axes]:
    """As guessed; then with further inputs on later axes, as states have it; then with some left out."""
    main, *others = axes
    later_axes = {
        name: [axis for axis in range(1, array.ndim) if array.shape[axis] == size]
        for name, array in feed.items()
        if name != main
    }
    recurrent = {name: 1 for name, found in later_axes.items() if feed[name].ndim == 3 and 1 in found}
    starts = [axes, axes | recurrent] if recurrent else [axes]
    for start in starts:
        yield start
        yield from ({name: axis for name, axis in start.items() if name != other} for other in others[:8])
    # States of layers, or of keys and values, are stacked on axes in front of the batch.
    for skipped in range(max(map(len, later_axes.values()), default=0)):
        yield axes | {name: found[min(skipped, len(found) - 1)] for name, found in later_axes.items() if found}
    if len(others) > 1:
        yield {main: axes[main]}


def _with_inputs_as_read(rows: Rows) -> Rows:
    """A batch of 1 fits any dim of 1, so a further input has it where its reader does. A broadcast number has none."""
    axes, (_, *others) = dict(rows.axes), rows.axes
    for name in others:
        value = rows.trace.tracer.values[name]
        wanted = [rows.steps[node].inputs.get(index) for node, index in value.uses() if node in rows.steps]
        if wanted and wanted[0] and wanted[0].is_alone and wanted[0].axis >= 0:
            axes[name] = wanted[0].axis
        elif wanted and wanted[0] and rows.trace.dims(value) == (1,):
            del axes[name]
    with suppress(RefusedError):
        return rows if axes == rows.axes else Rows(rows.trace, axes, rows.size)
    return rows


def _with_states(rows: Rows) -> Rows:
    """A state's input gets the batch where its output has it."""
    axes = dict(rows.axes)
    for state in find_states(rows):
        place = rows.declared_place(state.output)
        if place.is_alone and place.axis >= 0:
            axes[state.input] = place.axis
    if axes == rows.axes:
        return rows
    with suppress(RefusedError):
        return Rows(Trace(rows.trace.tracer, _with_equal_rows(rows.trace.feed, axes)), axes, rows.size)
    return rows


def _with_equal_rows(feed: Values, axes: Axes) -> Values:
    """Whatever then differs from row to row does so because of the graph."""
    return feed | {name: np.take(feed[name], [0] * feed[name].shape[axis], axis) for name, axis in axes.items()}


def _feed_that_runs(tracer: Tracer, axes: Axes, sizes: tuple[int, ...]) -> tuple[int, Values]:
    ports, failures = tracer.inputs, []
    if all(None not in port.sizes for port in ports):
        return sizes[0], sized_feed(ports, axes, sizes[0], 0)
    free = max(
        sum(dim is None and axis != axes.get(port.name) for axis, dim in enumerate(port.sizes)) for port in ports
    )
    others = [other for other in (_TEXT_SIZES if token_input(ports) else _OTHER_SIZES) if other**free < 2**24]
    for other in others if free else [0]:
        for size in sizes:
            if (failure := tracer.failure_on(feed := sized_feed(ports, axes, size, other))) is None:
                return size, feed
            failures.append(failure)
    raise does_not_run(failures[0])


def _takes_any_batch(tracer: Tracer, axes: Axes) -> bool:
    """Inputs may be labelled as free although the graph behind them fails, or gives outputs that belie their labels."""
    try:
        feeds = [_feed_that_runs(tracer, axes, (size,))[1] for size in (2, 3)]
    except RefusedError:
        return False
    names = {(port.dims or [])[axes[port.name]] for port in tracer.inputs if port.name in axes} - {None}
    trace = Trace(tracer, feeds[1])
    return all(
        size == 3
        for value in tracer.model.graph.outputs
        for label, size in zip(value.shape or (), trace.dims(value))
        if getattr(label, "value", None) in names
    )
