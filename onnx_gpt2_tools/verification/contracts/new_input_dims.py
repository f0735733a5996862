"""The candidate takes other sizes. The old model answers at those sizes, or for a batch one row at a time."""

from __future__ import annotations

from functools import cached_property

import numpy as np
import onnx

from ... import protos
from ...errors import RefusedError
from ...inputs.fitting import accepts
from ...promise import NewInputDims, Values
from ...signature.roles import describe_inputs, token_input
from ...storage.snapshot import Snapshot
from ..cases import Case, Run
from ..feeds.maker import FeedMaker
from ..program import Program
from .base import Contract, Runner


class NewInputDimsContract(Contract, promise=NewInputDims):
    def interface_problem(self, declared: onnx.ModelProto, strict: bool) -> str | None:
        return super().interface_problem(declared, strict=False)

    @cached_property
    def reference(self) -> Program:
        previous = self.baseline.program
        return Program(_relaxed(previous.source, self.candidate.source.proto), previous.runtime, previous)

    @cached_property
    def maker(self) -> FeedMaker:
        return FeedMaker(self.candidate.source)

    def answer(self, feed: Values, run: Runner) -> tuple[Run, ...]:
        return (Run(feed, self._rows.join(feed, run) if self.promise.row_by_row else run(feed)),)

    @cached_property
    def _rows(self) -> _RowByRow:
        return _RowByRow(self.baseline.program.source.proto, self.candidate.source.proto)

    def cases(self) -> list[Case]:
        cases = [case for case in self.baseline.cases if accepts(self.candidate.source.proto, case.feed)]
        if self.settings.only_inputs and cases:
            return cases
        return cases + self.finder.generated(self.maker, self.promise.row_by_row or not cases, " at the new sizes")

    def on_difference(self, problem: str, case: Case) -> None:
        if self.promise.row_by_row and case.name not in {old.name for old in self.baseline.cases}:
            raise RefusedError(
                f"the graph hard-codes its batch size: {problem}\nUse dynamic-batch, which frees the graph too."
            )


def _relaxed(before: Snapshot, after: onnx.ModelProto) -> Snapshot:
    """`before`, no longer insisting on the input sizes that `after` frees."""
    result = before.copy()
    new_dims = {info.name: protos.dims(info.type) or [] for info in after.graph.input}
    for info in result.proto.graph.input:
        for dim, new in zip(info.type.tensor_type.shape.dim, new_dims.get(info.name, [])):
            if not isinstance(new, int):
                dim.ClearField("dim_value")
    result.proto.graph.ClearField("value_info")
    return result


class _RowByRow:
    """Joins the outputs that the old model gives for each row of a batch."""

    def __init__(self, before: onnx.ModelProto, after: onnx.ModelProto) -> None:
        inputs = describe_inputs(after)
        tokens = token_input(inputs) or inputs[0]
        batch = (tokens.dims or [None])[0]
        self._tokens = tokens.name
        self._axes = {
            port.name: port.batch_axis
            for port in inputs
            if port.dims and not isinstance(port.dims[port.batch_axis], int)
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

    def join(self, feed: Values, run: Runner) -> Values:
        rows = feed[self._tokens].shape[0]
        axes = {name: axis for name, axis in self._axes.items() if feed[name].shape[axis] == rows}
        results = [
            run(feed | {name: feed[name].take([row] * self._copies, axis) for name, axis in axes.items()})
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
