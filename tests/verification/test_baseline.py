"""No check changes the baseline, and its answers may come from any function."""

import numpy as np
import pytest
from builders import Edit, floats, model

from onnx_gpt2_tools import NewInterface, RefusedError, SameOutputs, transform
from onnx_gpt2_tools.promise import AnyBatch, BatchAxis
from onnx_gpt2_tools.report.record import Step
from onnx_gpt2_tools.runtime.process import RunFailure
from onnx_gpt2_tools.runtime.session import Runtime
from onnx_gpt2_tools.storage import reading
from onnx_gpt2_tools.verification.cases import Baseline, CaseFinder
from onnx_gpt2_tools.verification.check import Check, Difference
from onnx_gpt2_tools.verification.contracts import contract_for
from onnx_gpt2_tools.verification.feeds.maker import FeedMaker
from onnx_gpt2_tools.verification.program import Program
from onnx_gpt2_tools.verification.settings import Settings
from onnx_gpt2_tools.verification.stages.runs import compare_runs

TABLE = floats(500, 3)
LOOKUP = "(int64[B, S] ids, float[B, S, 3] x) => (float[B, S, 3] y) { e = Gather(table, ids) y = Add(e, x) }"


@pytest.fixture(scope="module")
def runtime():
    with Runtime() as runtime:
        yield runtime


def baseline_of(proto, runtime, reference=None):
    program = Program(reading.adopt(proto), runtime)
    maker = FeedMaker(program.source)
    cases = CaseFinder.asking(reference or program.run, []).generated(maker, required=True)
    return Baseline(program.source, program, tuple(cases), maker, reference=reference)


def accepted(baseline, proto, promise=SameOutputs()):  # noqa: B008
    candidate = Program(reading.adopt(proto), baseline.program.runtime)
    contract = contract_for(promise)(promise, baseline, candidate, Settings(), [])
    check = Check(contract, candidate.source, candidate.source, True, Step("test"))
    compare_runs(check)
    return check.accepted


def with_row_changed(row):
    table = TABLE.copy()
    table[row] += 1
    return model(LOOKUP, table=table)


def unread_row(baseline):
    read = np.concatenate([case.feed["ids"].ravel() for case in baseline.cases])
    return np.setdiff1d(np.arange(len(TABLE)), read)[0]


def failing_case(baseline, proto):
    with pytest.raises(Difference) as raised:
        accepted(baseline, proto)
    return raised.value.case


def test_a_checks_feeds_do_not_depend_on_the_checks_that_were_thrown_away(runtime):
    baseline = baseline_of(model(LOOKUP, table=TABLE), runtime)
    faulty = with_row_changed(unread_row(baseline))
    first, again = failing_case(baseline, faulty), failing_case(baseline, faulty)
    assert first.name.startswith("aimed feed") and first.feed["x"].any()
    np.testing.assert_equal(again.feed, first.feed)


def test_a_mapping_cannot_change_the_feeds_that_it_is_given():
    """The reference would then be asked about the changed feed, and its other answer would pass for rounding."""

    def doubled(feed):
        feed["x"] *= 2
        return feed

    def promise(editable):
        editable.graph[0].name = "other"
        return NewInterface(feed=doubled)

    given = np.ones(3, np.float32)
    with pytest.raises(RefusedError, match="must make new arrays"):
        transform(model("(float[N] x) => (float[N] y) { y = Neg(x) }"), Edit(promise), inputs=[{"x": given}])
    assert given.tolist() == [1, 1, 1]


def test_a_plain_function_answers_the_cases_and_further_feeds(runtime):
    """The old model has the same wrong row as the first candidate, so only the function knows the right answers."""
    row = unread_row(baseline_of(model(LOOKUP, table=TABLE), runtime))
    baseline = baseline_of(with_row_changed(row), runtime, lambda feed: {"y": TABLE[feed["ids"]] + feed["x"]})
    cases = accepted(baseline, model(LOOKUP, table=TABLE))
    assert row in cases[-1].feed["ids"] and cases[-1].source is None
    assert failing_case(baseline, model(LOOKUP, table=TABLE + 1)).name == "feed 1"


def test_a_contract_asks_a_plain_function_as_it_would_the_old_model(runtime):
    def two_rows_negated(feed):
        if len(feed["x"]) != 2:
            raise RunFailure("it takes two rows")
        return {"y": -feed["x"]}

    baseline = baseline_of(model("(float[2, 3] x) => (float[2, 3] y) { y = Abs(x) }"), runtime, two_rows_negated)
    promise = AnyBatch(2, {"x": 0}, {"y": BatchAxis(0)})
    cases = accepted(baseline, model("(float[N, 3] x) => (float[N, 3] y) { y = Neg(x) }"), promise)
    assert {len(case.feed["x"]) for case in cases} == {1, 2, 3, 7}
    with pytest.raises(Difference):
        accepted(baseline, model("(float[N, 3] x) => (float[N, 3] y) { y = Abs(x) }"), promise)
