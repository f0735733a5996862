"""The candidate keeps the interface, and stays within a budget of the last exact model."""

from __future__ import annotations

import onnx

from ... import protos
from ...closeness import CloseOutputs
from ...errors import RefusedError
from ...inputs.sampling import MAX_FEEDS, spread
from ...report.record import TriedFeed
from ...runtime.process import RunFailure
from ...runtime.session import LoadFailure
from .. import interface
from ..cases import Case, Run
from ..check import Check, Difference
from ..feeds.maker import describe_feed
from ..quality.gauge import Gauge
from ..quality.ranking import error_by_layer
from ..stages import Stage
from ..stages.form import check_form, check_random_ops
from .base import Contract

_ON_ONE_FEED = (
    "its one feed both chose the layers and judged them, so the pass aimed well under the budget, and fitted no range "
    "or rounding to it. With more, half would be held out"
)


class CloseOutputsContract(Contract, promise=CloseOutputs):
    def interface_problem(self, declared: onnx.ModelProto, strict: bool) -> str | None:
        """Other tools often change the interface to float16 too, which only a strict check holds against them."""
        if strict:
            return super().interface_problem(declared, strict)
        return interface.difference(with_one_float(self.baseline.model.proto), with_one_float(declared), False)

    def stages(self, usual: list[Stage]) -> list[Stage]:
        return [check_form, check_random_ops, check_quality]


def with_one_float(model: onnx.ModelProto) -> onnx.ModelProto:
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    for info in (*copy.graph.input, *copy.graph.output):
        if "float" in protos.dtype_name(info.type.tensor_type.elem_type):
            info.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    return copy


def check_quality(check: Check, promise: CloseOutputs | None = None) -> None:
    """The gauge measures the loss on real feeds. Raises Difference if that is over the budget.

    The `promise` is that of the check's contract, unless another is given.
    """
    contract = check.contract
    promise = promise or contract.promise
    gauge = check.gauge
    assert gauge is not None
    check.step.coverage = None
    runs = gauge.judging_runs()
    _list_as_tried(runs, contract.tried)
    budget = max(gauge.budget, promise.budget)
    baseline_runs = [case.runs[0] for case in contract.baseline.cases]
    try:
        quality, feed = gauge.measure(check.model, runs, budget, baseline_runs)
    except RunFailure as failure:
        state = "does not load" if isinstance(failure, LoadFailure) else "fails"
        problem = f"under ONNX Runtime's default optimiser, it {state}: {failure}"
        raise Difference(problem, _case(gauge, runs[0].feed)) from None

    is_within_budget = quality.loss <= budget  # which a NaN is not
    if is_within_budget and not any(output.count for output in quality.outputs):
        raise RefusedError("it cannot be measured: its outputs are empty or NaN on these feeds. Give others.")
    if gauge.judges_on_what_chose:
        check.step.notes.append(_ON_ONE_FEED)
    check.step.quality = quality
    layers = promise.layers or error_by_layer(gauge.reference, gauge.program(check.model), feed)
    quality.layers = sorted(layers, key=lambda layer: -layer.error)
    if not is_within_budget:
        worst = quality.outputs[0]
        problem = f"{worst}" if worst.problem else f"is over the budget, with {worst}: {quality}"
        raise Difference(f"output {worst.output!r} {problem}", _case(gauge, feed))


def _list_as_tried(runs: list[Run], tried: list[TriedFeed]) -> None:
    """For the report. Of a stream, not every frame."""
    listed = {feed.name for feed in tried}
    for number, run in enumerate(spread(runs, MAX_FEEDS), 1):
        name = f"measured feed {number}"
        if name not in listed:
            tried.append(TriedFeed(name, describe_feed(run.feed)))


def _case(gauge: Gauge, feed: dict[str, object]) -> Case:
    return Case("a measured feed", (Run(feed, {}),), feed, source=gauge.original)
