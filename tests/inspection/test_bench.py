"""No test here depends on how long anything takes."""

import json

import numpy as np
import pytest
from builders import floats, model, saved

from onnx_gpt2_tools import InputError, RefusedError
from onnx_gpt2_tools.adapters.sources import open_model
from onnx_gpt2_tools.inspection.bench import bench
from onnx_gpt2_tools.inspection.bench.entrants import Entrant
from onnx_gpt2_tools.inspection.bench.figures import median_interval, summary
from onnx_gpt2_tools.inspection.bench.workloads import usual_workloads


def quick(*models, **options):
    return bench(*models, seconds=0.001, threads=1, **options)


def feeds(found):
    return {load["name"]: [result["inputs"] for result in load["results"]] for load in found["workloads"]}


def image(dims="N, 3, H, W", name="x"):
    return model(f"(float[{dims}] {name}) => (float[?, ?, ?, ?] y) {{ y = Relu({name}) }}")


def decoder(cache, ids="int64", positions=200):
    past, present = (", float[B, 1, P, 4] past", ", float[B, 1, T, 4] present") if cache else ("", "")
    append = "k = Unsqueeze(h, one) present = Concat<axis=2>(past, k)" if cache else ""
    return model(
        f"""({ids}[B, S] input_ids, int64[B, S] position_ids {past}) => (float[B, S, 4] h {present})
        {{ a = Gather(wte, input_ids) b = Gather(wpe, position_ids) h = Add(a, b) {append} }}""",
        wte=floats(50, 4),
        wpe=floats(positions, 4),
        one=[1],
    )


def test_the_command_prints_tables_or_json(command, tmp_path):
    a, b = saved(image(), tmp_path / "a.onnx"), saved(image(), tmp_path / "b.onnx")
    shown = command("bench", a, b, "--seconds", 0.001, "--provider", "cpu")
    assert shown.exit_code == 0
    assert all(words in shown.stdout for words in ("x [1, 3, 224, 224]", "peak memory", "time ratio", "b.onnx"))
    found = json.loads(command("bench", a, "--seconds", 0.001, "--threads", 1, "--json").stdout)
    [described], [result] = found["models"], found["workloads"][0]["results"]
    assert (found["provider"], found["threads"], described["nodes"]) == ("CPUExecutionProvider", 1, 1)
    assert described["peak_bytes"] > 1e7 and described["load_seconds"] > 0
    assert result["runs"] >= 8 and result["quartile_seconds"][0] <= result["median_seconds"]


def test_a_step_without_a_cache_is_the_whole_text_within_the_position_limit():
    found = quick(decoder(cache=False, ids="int32"), decoder(cache=True))
    assert list(feeds(found)) == ["prompt of 128 tokens", "step at a cache of 64", "step at a cache of 199"]
    uncached, cached = feeds(found)["step at a cache of 199"]
    assert uncached["input_ids"] == "int32[1, 200]"
    assert (cached["input_ids"], cached["past"]) == ("int64[1, 1]", "float32[1, 1, 199, 4]")
    assert "no cache" in found["notes"][0]


def test_a_limit_that_only_a_run_shows_is_found():
    text = """(int64[B, S] input_ids) => (float[B, S, 4] h) { a = Gather(wte, input_ids) s = Shape(input_ids)
        n = Gather(s, one) r = Range(zero, n, one) b = Gather(wpe, r) h = Add(a, b) }"""
    found = quick(model(text, wte=floats(50, 4), wpe=floats(77, 4), one=1, zero=0))
    assert list(feeds(found)) == ["16 tokens", "77 tokens"]


def test_a_size_that_one_model_fixes_holds_for_all_whatever_the_inputs_are_called():
    found = quick(image(), image("4, 3, 8, 8", name="pixels"))
    assert feeds(found) == {"x [4, 3, 8, 8]": [{"x": "float32[4, 3, 8, 8]"}, {"pixels": "float32[4, 3, 8, 8]"}]}


@pytest.mark.parametrize("other", [image("2, 3, 8, 8"), decoder(cache=False)])
def test_models_that_cannot_do_the_same_work_are_not_compared(other):
    with pytest.raises(InputError, match=r"takes x: float32\[1, 3, 8, 8\].*one at a time"):
        quick(image("1, 3, 8, 8"), other)


def test_given_feeds_reach_counterparts_and_are_checked(tmp_path):
    np.savez(tmp_path / "feed.npz", x=floats(2, 3, 5, 5))
    found = quick(image(), image(name="pixels"), inputs=tmp_path / "feed.npz")
    assert feeds(found) == {"feed.npz": [{"x": "float32[2, 3, 5, 5]"}, {"pixels": "float32[2, 3, 5, 5]"}]}
    with pytest.raises(InputError, match="no input 'z'"):
        quick(image(), inputs={"z": floats(1)})
    with pytest.raises(RefusedError, match="fails on feed 1: Invalid rank"):
        quick(image(), inputs={"x": floats(1)})
    step = {"input_ids": [[1]], "position_ids": [[5]], "past": floats(1, 1, 5, 4)}
    with pytest.raises(InputError, match="same work"):
        quick(decoder(cache=True), decoder(cache=False), inputs=step)


def test_a_model_that_does_not_load_or_never_ends_is_named(command, tmp_path):
    unknown = model("(float[2] x) => (float[2] y) { y = my.Op(x) }", domains=', "my" : 1')
    result = command("bench", saved(unknown, tmp_path / "unknown.onnx"))
    assert result.exit_code == 3 and "unknown.onnx cannot be loaded" in result.stderr
    endless = """(float[2] x) => (float[2] y) { y = Loop(n, "", x) <body = b (int64 i, bool c, float[2] v)
        => (bool d, float[2] w) { d = Identity(c) w = Neg(v) }> }"""
    with pytest.raises(RefusedError, match="did not end within"):
        quick(model(endless, n=2**62), timeout=0.3)


@pytest.mark.parametrize("option", [("--provider", "abacus"), ("--threads", 0), ("--seconds", "nan")])
def test_bad_options_are_usage_errors(command, tmp_path, option):
    result = command("bench", saved(image(), tmp_path / "a.onnx"), *option)
    assert result.exit_code == 2 and str(option[1]) in result.stderr


@pytest.mark.parametrize(
    ("factor", "verdict"), [(1.0, "within noise"), (1.02, "within noise"), (1.2, "slower"), (0.8, "faster")]
)
def test_the_verdict_sees_through_a_load_that_both_models_meet(factor, verdict):
    random = np.random.default_rng(0)
    load = random.uniform(1, 3, (30, 1))
    first, second = (load * scale * random.normal(1, 0.03, (30, 5)) for scale in (1, factor))
    found = summary(second.tolist(), first.tolist())
    assert found["verdict"] == verdict
    assert found["ratio"] == pytest.approx(factor, rel=0.02)


def test_the_interval_is_the_sign_tests():
    assert median_interval(range(1, 9)) == (1, 8)
    assert median_interval(range(1, 21)) == (4, 17)


def test_a_model_with_a_mask_is_timed_on_a_padded_batch_too():
    text = """(int64[B, S] input_ids, int64[B, S] attention_mask) => (float[B, S, 4] h, int64[B, S] m)
        { h = Gather(wte, input_ids) m = Identity(attention_mask) }"""
    entrant = Entrant("a", open_model(model(text, wte=floats(50, 4))))
    workloads = [next(alternatives) for alternatives in usual_workloads([entrant])]
    assert [workload.name for workload in workloads] == [
        "16 tokens",
        "128 tokens",
        "64 tokens, batch of 4, half padding",
    ]
    [feed] = workloads[-1].feeds
    assert feed["attention_mask"].sum(axis=1).tolist() == [8, 24, 40, 56]
