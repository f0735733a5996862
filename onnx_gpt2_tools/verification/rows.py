"""Runs a model on sizes it does not declare, and on a batch one row at a time."""

from __future__ import annotations

import numpy as np
import onnx

from .. import protos
from ..promise import Values
from ..protos.roles import describe_inputs, token_input
from ..storage.snapshot import Snapshot
from .program import Program


def relaxed(before: Snapshot, after: onnx.ModelProto) -> Snapshot:
    """`before`, no longer insisting on the input sizes that `after` frees."""
    result = before.copy()
    new_dims = {info.name: protos.dims(info.type) or [] for info in after.graph.input}
    for info in result.proto.graph.input:
        for dim, new in zip(info.type.tensor_type.shape.dim, new_dims.get(info.name, [])):
            if not isinstance(new, int):
                dim.ClearField("dim_value")
    result.proto.graph.ClearField("value_info")
    return result


class RowByRow:
    """Joins the outputs that the old model gives for each row of a batch."""

    def __init__(self, program: Program, before: onnx.ModelProto, after: onnx.ModelProto) -> None:
        inputs = describe_inputs(after)
        tokens = token_input(inputs) or inputs[0]
        batch = (tokens.dims or [None])[0]
        self._program, self._tokens = program, tokens.name
        self._axes = {
            each.name: each.batch_axis
            for each in inputs
            if each.dims and not isinstance(each.dims[each.batch_axis], int)
        }
        self._output_axes = {
            info.name: dims.index(batch)
            for info in after.graph.output
            if batch in (dims := protos.dims(info.type) or [])
        }
        pinned = [
            (protos.dims(info.type) or [None])[0] for info in before.graph.input if self._axes.get(info.name) == 0
        ]
        self._copies = next((size for size in pinned if isinstance(size, int)), 1)  # of a row, to fill the old batch

    def __call__(self, feed: Values) -> Values:
        rows = feed[self._tokens].shape[0]
        axes = {name: axis for name, axis in self._axes.items() if feed[name].shape[axis] == rows}
        results = [
            self._program.run(feed | {name: feed[name].take([row] * self._copies, axis) for name, axis in axes.items()})
            for row in range(rows)
        ]
        joined = {}
        for name, first in results[0].items():
            shape = first.shape if isinstance(first, np.ndarray) else ()
            # An output with no batch axis, such as a mean loss, cannot be rebuilt from rows. Other feeds check it.
            if self._copies in shape:
                axis = self._output_axes.get(name, shape.index(self._copies))
                joined[name] = np.concatenate([result[name].take([0], axis) for result in results], axis)
        return joined
