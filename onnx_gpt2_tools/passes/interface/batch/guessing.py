"""Guesses which inputs have the batch, and on which axis, where the user does not say.

A dim may merely equal the batch, and a recurrent state has its batch on a later axis. So several guesses are tried,
until `Rows` can follow one of them through the graph. That one is then refined by what the graph does.
"""

from __future__ import annotations

from collections.abc import Iterator

from ....errors import RefusedError
from ....promise import Values
from ....signature.roles import Input, token_input
from ..flow.trace import Trace
from .feeds import with_equal_rows
from .rows import BatchAxes, Rows
from .states import find_states

_MOST_LEFT_OUT = 8  # inputs that are left out in turn; each such guess costs a trace


def likely_axes(ports: list[Input], axis: int) -> BatchAxes:
    """The first guess: the main input, and those whose dim on this axis is the same, or is free."""
    ports = [port for port in ports if -len(port.sizes) <= axis < len(port.sizes)]
    if not ports:
        raise RefusedError(f"no input has an axis {axis} to hold a batch.")
    not_vectors = [port for port in ports if len(port.sizes) > 1]
    main = token_input(ports) or (not_vectors or ports)[0]
    fixed_sizes = [port.sizes[axis] for port in (main, *not_vectors) if port.sizes[axis]]
    size = fixed_sizes[0] if fixed_sizes else None
    axes = {}
    for port in sorted(ports, key=lambda port: port is not main):
        own_axis = axis or port.batch_axis  # that of a cache may be 1
        if port.sizes[own_axis] in (size, None):
            axes[port.name] = own_axis % len(port.sizes)
    return axes


def guesses(likely: BatchAxes, feed: Values, size: int) -> Iterator[BatchAxes]:
    """The likely axes; then with further inputs on later axes, as states have it; then with some inputs left out."""
    main, *others = likely
    later_axes = {}  # those of each further input that are as long as the batch
    for name, array in feed.items():
        fitting = [axis for axis in range(1, array.ndim) if array.shape[axis] == size]
        if fitting and name != main:
            later_axes[name] = fitting

    starts = [likely]
    # The state of an LSTM is [directions, batch, width].
    if recurrent := {name: 1 for name, fitting in later_axes.items() if feed[name].ndim == 3 and 1 in fitting}:
        starts.append(likely | recurrent)
    for start in starts:
        yield start
        for left_out in others[:_MOST_LEFT_OUT]:
            yield {name: axis for name, axis in start.items() if name != left_out}

    # States of layers, or of keys and values, are stacked on axes in front of the batch.
    most_choices = max((len(fitting) for fitting in later_axes.values()), default=0)
    for choice in range(most_choices):
        yield likely | {name: fitting[min(choice, len(fitting) - 1)] for name, fitting in later_axes.items()}

    if len(others) > 1:
        yield {main: likely[main]}


def refined(rows: Rows) -> Rows:
    """With the further inputs' batch where the graph reads it, and then where it gives their states back."""
    return _with_states_as_given(_with_inputs_as_read(rows))


def _with_inputs_as_read(rows: Rows) -> Rows:
    """A batch of 1 fits any dim of 1, so a further input has it where its reader does. A broadcast number has none."""
    axes = dict(rows.axes)
    _main, *others = rows.axes
    for name in others:
        value = rows.trace.tracer.values[name]
        wanted = [rows.plans[node].inputs.get(index) for node, index in value.uses() if node in rows.plans]
        place = wanted[0] if wanted else None
        if place is None:
            continue
        if place.is_alone and place.axis >= 0:
            axes[name] = place.axis
        elif rows.trace.dims(value) == (1,):
            del axes[name]
    if axes == rows.axes:
        return rows
    try:
        return Rows(rows.trace, axes, rows.size)
    except RefusedError:
        return rows


def _with_states_as_given(rows: Rows) -> Rows:
    """A state's input gets the batch where its output has it."""
    axes = dict(rows.axes)
    for state in find_states(rows):
        place = rows.declared_place(state.output)
        if place.is_alone and place.axis >= 0:
            axes[state.input] = place.axis
    if axes == rows.axes:
        return rows
    try:
        trace = Trace(rows.trace.tracer, with_equal_rows(rows.trace.feed, axes))
        return Rows(trace, axes, rows.size)
    except RefusedError:
        return rows
