"""Models whose outputs are fed back as their state."""

from unittest.mock import Mock

import numpy as np
import pytest
from builders import floats, model, session
from precision.lowering import weight

from onnx_gpt2_tools import assert_equivalent, record, transform
from onnx_gpt2_tools.verification.quality import feeds as real_feeds


def integrator(memory=0.998, fed="s", made="t", w=None):
    """It forgets slowly, so an error that one step hides grows to 500 times its size."""
    text = f"""(float[1, 32] x, float[1, 32] {fed}) => (float[1, 1] y, float[1, 32] {made}) {{
        kept = MatMul({fed}, keep)   new = MatMul(x, w)   {made} = Add(kept, new)   score = MatMul({made}, v)   y = Sigmoid(score)
    }}"""
    turn = np.linalg.qr(floats(32, 32, seed=7))[0]
    return model(text, keep=np.float32(memory) * turn, w=weight(32, 32) / 8, v=weight(32, 1, seed=2))


def run_stream(proto, frames, seed=0):
    """The feeds and the probabilities."""
    runner, state = session(proto, optimised=True), np.zeros((1, 32), "f")
    fed, feeds, found = proto.graph.input[1].name, [], []
    for x in floats(frames, 1, 32, seed=seed):
        feeds.append({"x": x, fed: state})
        y, state = runner.run(None, feeds[-1])
        found.append(y.item())
    return feeds, np.array(found)


def largest_move(a, b, frames=600, seed=0):
    return np.abs(run_stream(a, frames, seed)[1] - run_stream(b, frames, seed)[1]).max()


def test_the_loss_is_that_of_the_stream_and_not_of_one_step():
    a, b = integrator(), integrator(0.9968)
    quality = assert_equivalent(a, b, budget=1e9, inputs=run_stream(a, 600)[0]).quality
    found = {output.output: output for output in quality.outputs}
    assert found["y"].loss >= 0.99 * largest_move(a, b) ** 2 > 0.005


@pytest.mark.parametrize(("fed", "made"), [("state", "stateN"), ("h0", "hn"), ("cache_in", "cache_out")])
def test_a_state_is_known_by_its_name_where_the_feeds_hold_only_zeros(fed, made):
    a, b = integrator(fed=fed, made=made), integrator(0.9968, fed, made)
    frames = ({"x": x, fed: np.zeros((1, 32))} for x in floats(600, 1, 32))
    assert assert_equivalent(a, b, budget=1e9, inputs=frames).quality.loss >= 0.99 * largest_move(a, b) ** 2


def test_a_stream_that_the_user_restarts_is_restarted():
    a, b = integrator(), integrator(0.9968)
    short_streams = [feed for seed in range(100) for feed in run_stream(a, 5, seed)[0]]
    assert assert_equivalent(a, b, approximate=True, inputs=short_streams).quality.loss < 1e-4


def test_a_long_recording_keeps_stretches_and_int8_holds_on_another_stream(tmp_path):
    with record(tmp_path):
        run_stream(integrator(), 5000)
    places = np.array([int(path.stem.rpartition("-")[2]) for path in sorted(tmp_path.glob("model/*"))])
    assert 1000 < len(places) <= 2048 and places[-1] > 3500 and (np.diff(places) > 1).sum() < 8
    result = transform(integrator(), "int8", inputs=tmp_path / "model")
    assert largest_move(integrator(), result.model, 1000, seed=5) < 0.1


@pytest.mark.parametrize("is_recorded", [True, False])
def test_the_original_runs_one_callers_stream_once(monkeypatch, is_recorded):
    frames = run_stream(integrator(), 200)[0]
    if not is_recorded:
        frames = [{"x": frame["x"], "state": np.zeros((1, 32), "f")} for frame in frames]
    original = integrator() if is_recorded else integrator(fed="state", made="stateN")
    run_as_stream, counts = real_feeds.run_as_stream, []

    def counting(program, *rest):
        counted = Mock(wraps=program)
        runs = run_as_stream(counted, *rest)
        counts.append(counted.run.call_count)
        return runs

    monkeypatch.setattr(real_feeds, "run_as_stream", counting)
    assert_equivalent(original, original, approximate=True, inputs=iter(frames))
    assert counts == [200]


def test_callers_that_take_turns_after_a_warm_up_are_told_apart(tmp_path):
    a, b = integrator(), integrator(0.9968)
    first, second = (run_stream(a, 300, seed)[0] for seed in (0, 1))
    runner = session(a, optimised=True)
    with record(tmp_path):
        for feed in [first[0]] * 40 + [feed for pair in zip(first, second) for feed in pair]:
            runner.run(None, feed)
    assert len(list(tmp_path.glob("model/*"))) == 640
    quality = assert_equivalent(a, b, budget=1e9, inputs=tmp_path / "model").quality
    assert quality.loss >= 0.99 * largest_move(a, b, 300, seed=1) ** 2 > 0.003
