"""The candidate takes other sizes. The reference answers at those sizes, or for a batch one row at a time."""

from __future__ import annotations

from functools import cached_property, partial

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
from ..references import Reference
from .base import Contract


class NewInputDimsContract(Contract, promise=NewInputDims):
    def interface_problem(self, declared: onnx.ModelProto, strict: bool) -> str | None:
        return super().interface_problem(declared, strict=False)

    @cached_property
    def old(self) -> Program:
        previous = self.baseline.program
        return Program(_relaxed(previous.source, self.candidate.source.proto), previous.runtime, previous)

    @cached_property
    def maker(self) -> FeedMaker:
        return FeedMaker(self.candidate.source)

    def answer(self, feed: Values, reference: Reference) -> tuple[Run, ...]:
        if self.promise.row_by_row:
            reference = partial(self._rows.ask, reference)
        return (Run(feed, reference(feed)),)

    @cached_property
    def _rows(self) -> _RowByRow:
        return _RowByRow(self.baseline.program.source.proto, self.candidate.source.proto)

    def cases(self) -> list[Case]:
        cases = [case for case in self.baseline.cases if accepts(self.candidate.source.proto, case.feed)]
        if self.settings.only_inputs and cases:
            return cases
        required = self.promise.row_by_row or not cases
        return cases + self.finder.generated(self.maker, required, " at the new sizes")

    def on_difference(self, problem: str, case: Case) -> None:
        if not self.promise.row_by_row and case is self.baseline.cases[0]:
            self.cases()  # which refuses if the old model does not take the new sizes either, as with a wrong multiple
        is_at_new_sizes = case.name not in {old.name for old in self.baseline.cases}
        if self.promise.row_by_row and is_at_new_sizes:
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
    """Asks a reference about each row of a batch alone, and joins the outputs."""

    def __init__(self, before: onnx.ModelProto, after: onnx.ModelProto) -> None:
        inputs = describe_inputs(after)
        self._main = token_input(inputs) or inputs[0]
        free = [port for port in inputs if port.dims and not isinstance(port.dims[port.batch_axis], int)]
        self._input_axes = {port.name: port.batch_axis for port in free}

        batch_dim = _first_dim(self._main.type)
        output_dims = {info.name: protos.dims(info.type) or [] for info in after.graph.output}
        self._output_axes = {name: dims.index(batch_dim) for name, dims in output_dims.items() if batch_dim in dims}

        old_batches = [_first_dim(info.type) for info in before.graph.input if self._input_axes.get(info.name) == 0]
        self._old_batch = next((size for size in old_batches if isinstance(size, int)), 1)

    def ask(self, reference: Reference, feed: Values) -> Values:
        rows = feed[self._main.name].shape[0]
        axes = {name: axis for name, axis in self._input_axes.items() if feed[name].shape[axis] == rows}
        results = []
        for row in range(rows):
            copies = [row] * self._old_batch
            results.append(reference(feed | {name: feed[name].take(copies, axis) for name, axis in axes.items()}))
        joined = {}
        for name, first in results[0].items():
            shape = first.shape if isinstance(first, np.ndarray) else ()
            # An output with no batch axis, such as a mean loss, cannot be rebuilt from rows. Other feeds check it.
            if self._old_batch in shape:
                axis = self._output_axes.get(name, shape.index(self._old_batch))
                joined[name] = np.concatenate([result[name].take([0], axis) for result in results], axis)
        return joined


def _first_dim(type_: onnx.TypeProto) -> int | str | None:
    dims = protos.dims(type_)
    return dims[0] if dims else None
