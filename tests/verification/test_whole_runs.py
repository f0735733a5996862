"""Which models are run whole, on how many feeds, and that a fault is still laid on the right pass."""

from collections import Counter

import numpy as np
import onnx_ir as ir
import pytest
from builders import Edit, floats, model, swap_op

from onnx_gpt2_tools import MismatchError, NewInterface, RefusedError, assert_equivalent, transform
from onnx_gpt2_tools.passes.dropout import Dropout
from onnx_gpt2_tools.runtime.session import Runtime
from onnx_gpt2_tools.verification.feeds import maker

TEXT = """(int64[B, S] input_ids) => (float[B, S, 8] y) {
    e = Gather(table, input_ids) a = Softmax<axis=2>(e) b = Mul(a, gain) c = Tanh(b) d = Softmax<axis=2>(c) y = Neg(d)
}"""


def text_model():
    return model(TEXT, opset=11, table=floats(50, 8), gain=np.float32(3))


@pytest.fixture
def heavy(monkeypatch):
    monkeypatch.setattr(maker, "_LIGHT_WEIGHT_BYTES", 0)


@pytest.fixture
def whole_runs(monkeypatch):
    """How often a model that goes from the ids to `y` runs, by its opset and whether it is optimised."""
    counts = Counter()
    run = Runtime.run

    def counting(self, snapshot, feed, afresh=False, optimise=False, *rest):
        if "input_ids" in feed and [info.name for info in snapshot.proto.graph.output] == ["y"]:
            counts[snapshot.proto.opset_import[0].version, optimise] += 1
        return run(self, snapshot, feed, afresh, optimise, *rest)

    monkeypatch.setattr(Runtime, "run", counting)
    return counts


def scale_gain(factor):
    def edit(editable):
        gain = editable.graph.initializers["gain"]
        gain.const_value = ir.tensor(np.float32(gain.const_value.numpy() * factor), name="gain")

    return Edit(edit)


def test_of_passes_in_a_row_only_the_last_result_runs_whole_and_each_has_its_regions_tried(whole_runs):
    report = transform(text_model(), "opset13,opset15,opset18").report
    assert whole_runs == {(11, False): 10, (18, False): 10, (18, True): 10}
    assert [step.verdict for step in report.steps] == ["verified"] * 3
    assert [step.coverage.exercised for step in report.steps] == [2, 0, 0]
    assert [step.largest_error for step in report.steps] == [0, 0, 0]
    assert [len(step.comparisons) for step in report.steps] == [0, 0, len(report.feeds)]


@pytest.mark.parametrize("passes", ["opset18", "opset13,opset18"])
def test_a_heavy_model_that_agrees_bit_for_bit_runs_on_few_feeds_and_all_of_the_users(heavy, whole_runs, passes):
    given = [{"input_ids": np.full((1, length), 7)} for length in range(2, 8)]
    report = transform(text_model(), passes, inputs=given).report
    assert len(report.feeds) == len(given) + 3
    assert whole_runs == {(11, False): len(report.feeds), (18, True): len(report.feeds)}
    compared = [found.feed for found in report.steps[-1].comparisons]
    assert compared == [f"{feed.name}, optimised" for feed in report.feeds]
    assert {step.largest_error for step in report.steps} == {0}


@pytest.mark.parametrize(("error", "verdict"), [(1e-4, "verified"), (0.1, "different")])
def test_it_runs_as_written_too_if_the_optimiser_moves_its_outputs(heavy, whole_runs, monkeypatch, error, verdict):
    run = Runtime.run

    def moving(self, snapshot, feed, afresh=False, optimise=False, *rest):
        outputs = run(self, snapshot, feed, afresh, optimise, *rest)
        is_moved = optimise and snapshot.proto.opset_import[0].version == 18
        return {"y": outputs["y"] * np.float32(1 + error)} if is_moved else outputs

    monkeypatch.setattr(Runtime, "run", moving)
    try:
        report = transform(text_model(), "opset18").report
    except MismatchError as mismatch:
        report = mismatch.report
    assert report.verdict == verdict
    assert whole_runs[18, False] == len(report.feeds) == 3


def test_a_fault_in_a_pass_that_chains_is_named_in_a_heavy_model(heavy, monkeypatch):
    monkeypatch.setattr(Dropout, "apply", lambda self, editable, log: swap_op("Tanh", "Erf").apply(editable, log))
    with pytest.raises(MismatchError, match=r"^dropout broke the model") as caught:
        transform(text_model(), "opset13,dropout,opset18")
    assert [step.verdict for step in caught.value.report.steps] == ["verified", "different"]


@pytest.mark.parametrize("later", [[], ["opset18"]])
def test_one_that_rounds_otherwise_runs_on_all(heavy, later):
    report = transform(text_model(), ["opset13", scale_gain(1 + 2e-7), *later]).report
    assert len(report.feeds) == 5
    assert [found.feed for found in report.steps[-1].comparisons] == [feed.name for feed in report.feeds]
    assert 0 < report.steps[1].largest_error < 1e-5


def test_a_pass_that_chains_and_rounds_otherwise_has_the_feeds_that_were_put_off(heavy):
    folded = "(int64[B, S] input_ids) => (float[B, S, 8] y) { e = Gather(t, input_ids) a = MatMul(e, w) y = Mul(a, k) }"
    report = transform(model(folded, t=floats(50, 8), w=floats(8, 8), k=np.float32(0.3)), "fuse").report
    assert report.steps[0].largest_error > 0
    assert len(report.feeds) == 5
    assert {found.feed for found in report.steps[0].comparisons} >= {feed.name for feed in report.feeds}


@pytest.mark.parametrize("place", range(3))
def test_the_pass_at_fault_is_named_and_ends_the_report(place):
    passes = ["opset13", "opset18"]
    passes.insert(place, swap_op("Tanh", "Erf"))
    with pytest.raises(MismatchError, match=r"^edit broke the model: output 'y' differs") as caught:
        transform(text_model(), passes)
    assert [step.verdict for step in caught.value.report.steps] == ["verified"] * place + ["different"]


def test_a_fault_that_a_later_pass_undoes_is_still_one():
    with pytest.raises(MismatchError) as caught:
        transform(text_model(), [scale_gain(2), scale_gain(0.5)])
    assert [step.verdict for step in caught.value.report.steps] == ["different"]


def test_a_fault_outranks_what_it_makes_go_wrong_later():
    with pytest.raises(MismatchError, match="edit broke the model"):
        transform(text_model(), [swap_op("Tanh", "Erf"), Edit(lambda editable: 1 / 0)])
    with pytest.raises(RefusedError, match="ZeroDivisionError") as caught:
        transform(text_model(), ["opset13", Edit(lambda editable: 1 / 0)])
    assert [step.verdict for step in caught.value.report.steps] == ["verified", "refused"]


def test_a_new_interface_is_judged_on_every_feed(heavy):
    def rename(editable):
        editable.graph.outputs[0].name = "z"
        return NewInterface(outputs=lambda old: {"z": old["y"]})

    report = transform(text_model(), ["opset13", Edit(rename)]).report
    assert len(report.steps[1].comparisons) == len(report.feeds) == 5


def test_a_cut_that_has_moved_up_starts_no_search(heavy, whole_runs):
    """The values before it keep their names, but not their dims."""
    text = "(int64[B, 6] input_ids) => (float[B, 1, 8] y) { e = Gather(table, input_ids) %s }"
    weights = {"table": floats(50, 8), "first": np.array([0])}
    late = model(text % "a = Tanh(e) b = Neg(a) y = Gather<axis=1>(b, first)", **weights)
    early = model(text % "c = Gather<axis=1>(e, first) a = Tanh(c) b = Neg(a) y = Identity(b)", **weights)
    report = assert_equivalent(late, early)
    assert whole_runs[17, False] == 2 * len(report.feeds)


def test_a_limit_is_passed_with_a_small_batch_where_rows_are_costly(monkeypatch):
    monkeypatch.setattr(maker, "_COSTLY_WORK", 0)
    text = "(float[N, 16] x) => (float[N, 16] y) { n = Shape<end=1>(x) m = %s k = Cast<to=1>(m) y = Mul(x, k) }"
    free, capped = (model(text % count, cap=np.array([11])) for count in ("Identity(n)", "Min(n, cap)"))
    with pytest.raises(MismatchError, match=r"x: float32\[12, 16\]"):
        assert_equivalent(free, capped)


def test_in_a_heavy_model_rounding_that_is_amplified_passes_and_a_fault_does_not(heavy):
    text = "(float[N, 64] x) => (float[N, 64] y) { s = Add(x, big) a = %s y = Sub(a, shift) }"
    weights = {"big": np.float32(3000), "shift": np.float32(1000), "three": np.float32(3)}
    divided = model(text % "Div(s, three)", **weights)
    [step] = assert_equivalent(divided, model(text % "Mul(s, third)", third=np.float32(1 / 3), **weights)).steps
    assert "rounding alone" in step.notes[0]
    with pytest.raises(MismatchError):
        assert_equivalent(divided, model(text % "Mul(s, third)", third=np.float32(0.33335), **weights))
