"""Finds a feed on which to trace a model for `dynamic-batch`, though its free dims may take only certain sizes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ....errors import RefusedError
from ....promise import Values
from ....signature.feeds import make_feed
from ....signature.roles import Input, token_input
from ....signature.sizes import shapes_along
from ..flow.trace import Trace
from ..flow.tracer import Tracer, does_not_run
from .rows import BatchAxes

# What is tried for the free dims other than the batch. Primes come first, in which no factor can be taken for another.
_OTHER_SIZES = (7, 37, 64, 224, 16001, 2)
_OTHER_SIZES_OF_TEXT = (7, 64, 2)
_MOST_FREE_ENTRIES = 2**24  # so that a size which suits sound is not tried on both sides of a picture


def feed_that_runs(tracer: Tracer, axes: BatchAxes, batch_sizes: Sequence[int]) -> tuple[int, Values]:
    """The first of these batch sizes at which the model runs, with such a feed."""
    ports = tracer.inputs
    if all(None not in port.sizes for port in ports):  # there is only one feed, so it needs no trying
        return batch_sizes[0], make_feed(ports, shapes_along(ports, axes, batch_sizes[0], 0))
    failures = []
    for other in _other_sizes(ports, axes):
        for size in batch_sizes:
            feed = make_feed(ports, shapes_along(ports, axes, size, other))
            failure = tracer.failure_on(feed)
            if failure is None:
                return size, feed
            failures.append(failure)
    raise does_not_run(failures[0])


def _other_sizes(ports: list[Input], axes: BatchAxes) -> list[int]:
    def count_other_free_dims(port: Input) -> int:
        return len([axis for axis, size in enumerate(port.sizes) if size is None and axis != axes.get(port.name)])

    most_free_dims = max(count_other_free_dims(port) for port in ports)
    if most_free_dims == 0:
        return [0]  # no dim gets it
    sizes = _OTHER_SIZES_OF_TEXT if token_input(ports) else _OTHER_SIZES
    return [size for size in sizes if size**most_free_dims < _MOST_FREE_ENTRIES]


def with_equal_rows(feed: Values, axes: BatchAxes) -> Values:
    """Each row is a copy of the first. Whatever then differs from row to row does so because of the graph."""
    equal = dict(feed)
    for name, axis in axes.items():
        equal[name] = np.take(feed[name], [0] * feed[name].shape[axis], axis)
    return equal


def takes_any_batch(tracer: Tracer, axes: BatchAxes) -> bool:
    """Inputs may declare a free batch although the graph behind them fails, or gives outputs that belie their dims."""
    try:
        feed_that_runs(tracer, axes, [2])
        size, feed = feed_that_runs(tracer, axes, [3])
    except RefusedError:
        return False
    batch_names = {port.dims[axes[port.name]] for port in tracer.inputs if port.name in axes and port.dims} - {None}
    trace = Trace(tracer, feed)
    for value in tracer.model.graph.outputs:
        for declared, traced in zip(value.shape or (), trace.dims(value)):
            if getattr(declared, "value", None) in batch_names and traced != size:
                return False
    return True
