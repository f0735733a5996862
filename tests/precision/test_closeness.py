"""The promise, its measures, and `verify --approximate`."""

import json
import math
import platform

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
from builders import Edit, copy, floats, inference_gpt2, model, ops, saved, swap_op
from precision.lowering import answer, decoder, kl, lowered, mlp, noise, rows, text_feed, weight

from onnx_gpt2_tools import CloseOutputs, InputError, MismatchError, NewInterface, assert_equivalent, transform
from onnx_gpt2_tools.verification.quality import parts
from onnx_gpt2_tools.verification.quality.gauge import Gauge


def measured(a, b, *feeds):
    return assert_equivalent(a, b, budget=1e9, inputs=feeds, only_inputs=bool(feeds)).quality


def shifted(name, by, dims="N, 16"):
    return model(f"(float[{dims}] x) => (float[{dims}] {name}) {{ {name} = Add(x, by) }}", by=np.float32(by))


def test_logits_are_measured_by_kl_and_top_1():
    feed, by = {"x": floats(500, 16) * 2}, floats(16, seed=1) / 5
    [output] = measured(shifted("logits", 0), shifted("logits", by), feed).outputs
    assert output.kl == pytest.approx(kl(shifted("logits", 0), shifted("logits", by), feed), rel=1e-3)
    assert output.top1 == (feed["x"].argmax(1) == (feed["x"] + by).argmax(1)).mean() < 1
    [moved] = measured(shifted("logits", 0), shifted("logits", 7), feed).outputs
    assert moved.kl < 1e-6 and moved.loss > 1  # only a softmax would not notice


def test_other_floats_are_measured_by_cosine_and_snr():
    x, by = floats(500, 16), floats(16, seed=1) / 5
    [output] = measured(shifted("y", 0), shifted("y", by), {"x": x}).outputs
    x = x - x.mean(0)
    cosines = (x * (x + by)).sum(1) / np.linalg.norm(x, axis=1) / np.linalg.norm(x + by, axis=1)
    cosines = cosines[np.square(x).mean(1) > np.square(x).mean() / 4]
    assert output.cosine == pytest.approx(cosines.min())
    assert output.snr == pytest.approx(10 * np.log10(x.var() / np.square(by).mean()), abs=0.01)


def test_neither_an_offset_nor_a_single_logit_hides_an_error():
    [output] = measured(shifted("y", 500), shifted("y", 501), {"x": floats(500, 16)}).outputs
    assert output.snr == pytest.approx(0, abs=0.2) and output.loss >= 0.5
    assert measured(shifted("logits", 0, "N, 1"), shifted("logits", 1, "N, 1"), *rows(1)).loss > 0.3


def test_probabilities_and_labels_have_their_own_measures():
    def classifier(by):
        return model(
            "(float[N, 16] x) => (float[N, 16] p, int64[N, 1] label) { z = Add(x, by) p = Softmax(z) label = ArgMax<axis = 1>(z) }",
            by=np.float32(by),
        )

    feed, by = {"x": floats(500, 16)}, floats(16, seed=1) / 5
    found = {output.output: output for output in measured(classifier(0), classifier(by), feed).outputs}
    assert found["p"].kl == pytest.approx(kl(shifted("logits", 0), shifted("logits", by), feed), rel=1e-3)
    assert found["label"].top1 == found["p"].top1
    assert found["label"].loss == pytest.approx((1 - found["p"].top1) ** 2)


def test_padded_tokens_are_left_out_but_a_new_nan_never_is():
    def encoder(filler):
        text = """(int64[B, S] input_ids, int64[B, S] attention_mask) => (float[B, S, 16] y) {
            e = Gather(table, input_ids)   real = Cast<to = 9>(attention_mask)   c = Unsqueeze(real, last)   y = Where(c, e, filler)
        }"""
        return model(text, table=floats(50, 16), last=[2], filler=np.float32(filler))

    feed = {"input_ids": np.arange(8).reshape(2, 4), "attention_mask": np.array([[1, 1, 1, 1], [1, 1, 0, 0]])}
    assert measured(encoder(0), encoder(99), feed).loss == 0
    for filler in (np.nan, np.inf):
        with pytest.raises(MismatchError, match="new NaN or infinity"):
            measured(encoder(0), encoder(filler), feed)


def test_an_overflow_on_a_hard_feed_fails_whatever_the_budget():
    def squashed(to):
        return model(
            f"(float[N, 16] x) => (float[N, 16] y) {{ a = Mul(x, big) b = Cast<to = {to}>(a) y = Cast<to = 1>(b) }}",
            big=np.float32(8000),
        )

    with pytest.raises(MismatchError, match="new NaN or infinity"):
        assert_equivalent(squashed(1), squashed(10), budget=1e9, inputs=rows(16))


def noisy(share, layer="w2"):
    return mlp(**{layer: weight(128, 128, seed=int(layer[1])) + share * weight(128, 128, seed=9)})


def test_verify_approximate_has_a_budget_and_ranks_the_layers(tmp_path, command):
    a, close, far = (saved(noisy(share), tmp_path / f"{share}.onnx") for share in (0, 0.01, 0.2))
    assert command("verify", a, close).exit_code == 1
    np.savez(tmp_path / "real.npz", x=floats(200, 128))
    real = "--inputs", tmp_path / "real.npz"
    result = command("verify", a, close, "--approximate", *real)
    assert result.exit_code == 0 and "on your feeds" in result.stdout and "The models are close" in result.stdout
    result = command("verify", a, far, "--approximate", *real, "--report", tmp_path / "r.json")
    assert result.exit_code == 1 and "Most error enters at MatMul node 'second'" in result.stderr
    [layer] = json.loads((tmp_path / "r.json").read_text())["steps"][0]["quality"]["layers"]
    assert layer["error"] == pytest.approx(0.2, rel=0.15)
    assert command("verify", a, far, "--approximate", "--budget", 0.2, *real).exit_code == 0
    assert command("verify", a, far, "--approximate", "--budget", 0).exit_code == 2
    assert command("verify", a, far, "--approximate", "--atol", 1).exit_code == 2


def test_layers_are_ranked_even_if_every_name_changed():
    renamed = onnx.compose.add_prefix(noisy(0.2, "w3"), "other/", rename_inputs=False, rename_outputs=False)
    assert [layer.layer for layer in measured(mlp(), renamed, *rows()).layers] == ["MatMul node 'third'"]


@pytest.mark.parametrize("passes", ["float16", "int8", "int4"])
def test_plain_verify_points_to_it_only_for_a_lower_precision(passes):
    with pytest.raises(MismatchError, match="--approximate"):
        assert_equivalent(mlp(), lowered(mlp(), passes).model)
    with pytest.raises(MismatchError) as caught:
        assert_equivalent(mlp(), noisy(0.1))
    assert "--approximate" not in str(caught.value)


def scaling(factor, budget):
    def edit(model):
        value = model.graph.initializers["w3"]
        value.const_value = ir.tensor(value.const_value.numpy() * np.float32(factor))
        return CloseOutputs(budget)

    return Edit(edit)


def test_your_own_pass_can_promise_closeness_and_its_failure_replays(command):
    [output] = lowered(mlp(), scaling(1.05, 0.005)).report.quality.outputs
    y = np.concatenate([answer(mlp(), feed) for feed in rows()])
    assert output.snr == pytest.approx(10 * np.log10(y.var(0).mean() / np.square(0.05 * y).mean()), abs=0.05)
    with pytest.raises(MismatchError, match="over the budget") as caught:
        lowered(mlp(), scaling(1.2, 0.005))
    assert command(*caught.value.report.failure.replay.split()[1:]).exit_code == 1


def test_lossy_passes_share_one_budget_even_across_a_new_interface():
    def rename(model):
        model.graph.outputs[0].name = "z"
        return NewInterface(outputs=lambda old: {"z": old["y"]})

    for between in ("opset18", Edit(rename)):
        lowered(mlp(), [scaling(1.08, 0.005), between])
        with pytest.raises(MismatchError, match="over the budget"):
            lowered(mlp(), [scaling(1.08, 0.005), between, scaling(1.08, 0.005)])


@pytest.mark.parametrize(
    "passes",
    [
        "float16,int8",
        "int8,float16",
        "float16,int4",
        "optimize,int8,optimize",
        "float16,optimize",
        "int4,cleanup,opset21",
    ],
)
def test_passes_compose(tmp_path, passes):
    original = onnx.load(decoder(tmp_path))
    result = transform(original, passes)
    assert kl(original, result.model, text_feed()) < result.report.quality.budget
    assert result.report.after.weight_bytes < 0.55 * result.report.before.weight_bytes


def test_exact_passes_before_and_after_stay_exactly_checked():
    def nudge(model):
        scaling(1.001, 1).function(model)

    with pytest.raises(MismatchError, match="edit broke"):
        lowered(mlp(), [scaling(1.01, 0.005), Edit(nudge)])
    with pytest.raises(MismatchError, match="edit broke"):
        lowered(mlp(), [Edit(nudge), "int8"])
    with pytest.raises(MismatchError, match="edit broke"):
        lowered(mlp(), ["int8", swap_op("Tanh", "Erf")])


@pytest.mark.parametrize("given", [1, 2, 5])
def test_no_feed_is_both_chosen_by_and_judged_on(monkeypatch, given):
    seen, measure = [], Gauge.measure

    def spy(self, model, runs, *rest):
        seen.append({row.tobytes() for run in runs for row in run.feed["x"]})
        return measure(self, model, runs, *rest)

    monkeypatch.setattr(Gauge, "measure", spy)
    feeds = rows(count=given, size=8)
    assert lowered(mlp(), "int8", inputs=feeds).report.quality.feeds == "given"
    *trials, judged = seen
    assert judged and trials and judged.isdisjoint(set().union(*trials))
    assert judged <= {row.tobytes() for feed in feeds for row in feed["x"]}


@pytest.mark.parametrize("repeats", [1, 200])
def test_another_tools_result_is_judged_on_silence_too(repeats):
    """With a smaller floor, the logarithm of silence is far off. Repeats of a harmless feed must not drown that."""
    text = "(float[N, 16] x) => (float[N, 16] y) { size = Abs(x) safe = Max(size, floor) y = Log(safe) }"
    original, other = (model(text, floor=np.float32(floor)) for floor in (1e-7, 1e-8))
    sound, silence = {"x": floats(64, 16)}, {"x": np.zeros((64, 16), "f")}
    assert assert_equivalent(original, other, approximate=True, inputs=[sound]).quality.loss < 1e-9
    with pytest.raises(MismatchError, match="over the budget"):
        assert_equivalent(original, other, approximate=True, inputs=[*[sound] * repeats, silence])
    assert measured(original, other, *[sound] * repeats, silence).outputs[0].count == 2 * 64 * 16


def test_a_pass_chooses_again_if_its_feeds_were_kinder_than_the_judges():
    quiet, loud = {"x": floats(64, 128) * 0.3}, {"x": floats(64, 128, seed=1) * 6}
    messages, first = [], lowered(mlp(), "int4:budget=1", inputs=[quiet, loud]).report.quality.loss
    result = lowered(mlp(), f"int4:budget={first * 0.95}", inputs=[quiet, loud], progress=messages.append)
    assert any("chosen again" in message for message in messages)
    assert messages.count("int4: measuring the model") == 1  # it goes on with its search
    assert len(result.report.steps) == 1 and noise(mlp(), result.model, loud) < first * 0.95


def test_a_language_model_samples_text_that_it_finds_likely(tmp_path, monkeypatch):
    original, feeds, measure = onnx.load(decoder(tmp_path)), [], Gauge.measure
    monkeypatch.setattr(
        Gauge,
        "measure",
        lambda self, model, runs, *rest: feeds.extend(run.feed for run in runs) or measure(self, model, runs, *rest),
    )
    assert measured(original, original).feeds == "sampled"
    assert any(feed["past_key_values.0.key"].size for feed in feeds) and not all(
        feed["attention_mask"].all() for feed in feeds
    )
    logits, ids = answer(original, feeds[-1])[:, :-1], feeds[-1]["input_ids"][:, 1:, None]
    assert np.take_along_axis(logits, ids, -1).mean() > logits.mean() + logits.std() / 2


def test_a_model_that_ignores_its_mask_is_not_close(tmp_path):
    original = onnx.load(decoder(tmp_path))
    broken = copy(original)
    next(node for node in broken.graph.node if node.op_type == "Equal").op_type = "Less"
    with pytest.raises(MismatchError):
        assert_equivalent(original, broken, budget=1e-4)


def test_a_model_gives_the_same_figures_when_run_in_parts(tmp_path, monkeypatch):
    original = onnx.load(decoder(tmp_path))
    small = transform(original, "int4", verify=False).model
    whole = measured(original, small)
    monkeypatch.setattr(parts, "PART_BYTES", 20_000)
    assert measured(original, small).loss == pytest.approx(whole.loss, rel=0.02)


def test_it_is_judged_with_the_kernels_that_users_get():
    """Only in a default session does MatMulNBits round its input, in which one loud value then drowns the rest."""
    text = "(float[N, 32] x) => (float[N, 32] y) { y = MatMul(x, w) }"
    exact = np.eye(32, dtype="f") * (np.arange(32) > 0)
    packed = model(
        text.replace(
            "MatMul(x, w)",
            "com.microsoft.MatMulNBits<K = 32, N = 32, bits = 8, block_size = 32, accuracy_level = 4>(x, w, s)",
        ),
        domains=', "com.microsoft" : 1',
        w=(exact + 128).astype(np.uint8)[:, None],
        s=np.ones((32, 1), "f"),
    )
    feed = {"x": floats(64, 32) + np.float32([1000, *[0] * 31])}
    original = model(text, w=exact)
    assert measured(original, packed, feed).outputs[0].snr == pytest.approx(
        -10 * math.log10(2 * noise(original, packed, feed)), abs=0.1
    )


def test_the_table_and_the_page_show_size_quality_and_layers(tmp_path, command):
    proto = mlp()
    proto.graph.node[0].name = "<b>\x1b[31m"
    np.savez(tmp_path / "real.npz", x=floats(200, 128))
    options = "--inputs", tmp_path / "real.npz", "--report", tmp_path / "r.html"
    result = command("transform", saved(proto, tmp_path / "m.onnx"), "-p", "int8", *options)
    page = (tmp_path / "r.html").read_text()
    for shown in (result.stdout, page):
        assert all(
            word in shown
            for word in (
                "196.6 kB",
                "cosine 0.99",
                "SNR",
                "your feeds",
                onnxruntime.__version__,
                platform.machine(),
                "where the error enters",
                "second",
            )
        )
        assert "\x1b" not in shown
    assert "<b>" not in page and "Error by layer" in page
    assert "trial 1" in result.stderr and ops(onnx.load(tmp_path / "m_transformed.onnx"))["MatMul"] == 0


def test_a_promise_needs_a_sound_budget():
    with pytest.raises(InputError, match="finite number above 0"):
        CloseOutputs(math.nan)


def test_a_detector_that_finds_nothing_is_measured_by_its_scores():
    def detector(share):
        text = "(float[N, 64] x) => (float[N, 64] y) { a = MatMul(x, w) scores = Sub(a, prior) y = Sigmoid(scores) }"
        return model(text, w=weight(64, 64) + share * weight(64, 64, seed=1), prior=np.float32(25))

    assert measured(detector(0), detector(0.3), *rows(64)).loss > 0.03
    assert ops(lowered(detector(0), "int8:mode=weights", rows(64)).model)["MatMulNBits"] == 1


@pytest.mark.parametrize("pins", ["", "batch=1", "batch=2:sequence=12"])
def test_a_model_without_a_cache_samples_text_at_any_fixed_size(pins):
    passes = f"static-shapes:{pins},int8" if pins else "int8"
    assert transform(inference_gpt2(), passes).report.quality.feeds == "sampled"


def test_another_tool_may_have_changed_the_interface_to_float16():
    text = "({0}[N, 64] x) => ({0}[N, 64] y) {{ [dense] y = MatMul(x, w) }}"
    wide, narrow = (
        model(text.format("float"), w=weight(64, 64)),
        model(text.format("float16"), w=weight(64, 64).astype("e")),
    )
    quality = assert_equivalent(wide, narrow, approximate=True, inputs=rows(64)).quality
    assert 0 < quality.loss < 1e-6 and quality.layers[0].layer == "MatMul node 'dense'"
    with pytest.raises(MismatchError, match="float16"):
        assert_equivalent(wide, narrow, approximate=True, strict=True, inputs=rows(64))
