"""The search spends its budget, and says what binds."""

import re

import numpy as np
import pytest
from builders import floats, model, nodes
from precision.lowering import answer, lowered, mlp, noise, rows, size, weight

from onnx_gpt2_tools import RefusedError, transform
from onnx_gpt2_tools.passes.precision.search import Search
from onnx_gpt2_tools.runtime.process import Aborted
from onnx_gpt2_tools.verification.quality.gauge import Gauge


@pytest.mark.parametrize("seed", range(20))
def test_little_of_the_budget_is_left_though_the_blame_is_rough(seed):
    random = np.random.default_rng(seed)
    harms, errors = random.lognormal(0, 1.5, 200), [0.08, 0.005, 0.0]

    def loss(plan):
        return float(harms @ np.square(np.take(errors, plan))) ** 1.2  # losses add up only roughly

    target = loss([0] * 200) / random.uniform(2, 10)
    search = Search([[0.6, 1.1, 4.0]] * 200, lambda layer, rung: errors[rung], loss, allowance=6)
    assert 0.5 * target < loss(search.find([0] * 200, target)) <= target


def convolutions():
    text = """(float[N, 17, 8, 8] x) => (float[N, 24, 8, 8] y) {
        a = Conv(x, w1)   b = Relu(a)   c = Conv<pads = [1, 1, 1, 1]>(b, w2)   d = Relu(c)   y = Conv(d, w3)
    }"""
    proto = model(text, w1=weight(33, 17, 1, 1), w2=weight(40, 33, 3, 3), w3=weight(24, 40, 1, 1))
    return proto, [{"x": floats(4, 17, 8, 8, seed=seed)} for seed in range(4)]


@pytest.mark.parametrize("budget", [3e-4, 0.002, 0.05])
@pytest.mark.parametrize("make", [convolutions, lambda: (mlp(), rows())])
def test_int4_is_never_larger_than_int8(make, budget):
    original, feeds = make()
    int4, int8 = (lowered(original, f"{name}:budget={budget}", feeds).model for name in ("int4", "int8"))
    assert size(int4) <= size(int8)


def test_the_larger_budget_that_it_names_buys_what_it_says():
    bound = lowered(mlp(), "int4:budget=0.003")
    note = next(note for note in bound.report.steps[0].notes if "binds" in note)
    budget, kilobytes = re.findall(r"budget=(\S+) would give about (\S+) kB", note)[-1]
    larger = lowered(mlp(), f"int4:budget={budget}")
    assert size(larger.model) <= float(kilobytes) * 1001 < size(bound.model)
    assert not any("binds" in note for note in larger.report.steps[0].notes)


@pytest.mark.parametrize("inputs", [(), None])
@pytest.mark.parametrize("passes", ["float16", "int8"])
@pytest.mark.parametrize(
    ("shape", "body"),
    [
        ((256, 128), "a, b = Split(w)   c = Transpose(a)   d = MatMul(x, c)   y = MatMul(d, b)"),
        ((128, 256), "t = Transpose(w)   a = Slice(t, zero, half)   y = MatMul(x, a)"),
        ((128, 2, 128), "t = Transpose<perm = [1, 2, 0]>(w)   y = MatMul(x, t)"),
        ((4, 32, 128), "r = Reshape(w, square)   y = MatMul(x, r)"),
    ],
)
def test_a_weight_behind_a_split_or_a_transpose_is_a_weight(passes, inputs, shape, body):
    text = f"(float[N, 128] x) => (float[] y) <int64[1] zero = {{0}}, int64[1] half = {{128}}, int64[2] square = {{128, 128}}> {{ {body} }}"
    original = model(text, w=floats(*shape) / 11)
    result = lowered(original, passes, inputs).model
    assert size(result) < (0.51 if passes == "float16" else 0.3) * size(original)
    assert noise(original, result, {"x": floats(50, 128)}) < 1e-4


@pytest.mark.parametrize("passes", ["int8", "float16"])
def test_a_weight_that_is_also_an_output_keeps_its_name(passes):
    text = "(float[N, 128] x) => (float[N, 128] y, float[128, 128] w) { y = MatMul(x, w) }"
    original = model(text, w=weight(128, 128))
    result = lowered(original, passes).model
    assert [output.name for output in result.graph.output] == ["y", "w"]
    assert size(result) <= size(original) / 2


def test_float16_casts_before_a_transpose_that_a_float32_product_reads():
    """The other order crashes ONNX Runtime's optimiser."""
    text = "(float[T, N, 32] x) => (float[N, T, 32] y) { a = MatMul(x, w) b = Tanh(a) t = Transpose<perm = [1, 0, 2]>(b) y = MatMul(t, v) }"
    original, messages = model(text, w=weight(32, 32), v=weight(32, 32, seed=1) * 500), []
    result = transform(original, "float16", inputs={"x": floats(8, 3, 32)}, progress=messages.append).model
    assert not any("does not run" in message for message in messages)
    assert nodes(result, "Transpose")[0].output[0] == nodes(result, "MatMul")[-1].input[0]
    assert size(result) == size(original) / 2 and np.isfinite(answer(result, {"x": floats(2, 5, 32)})).all()


@pytest.mark.parametrize("spared", ["w1", ""])
def test_a_crash_is_never_blamed_on_the_budget(monkeypatch, spared):
    loss = Gauge.loss

    def crashing(self, model):
        if any(tensor.name.startswith(f"{spared}.") or not spared for tensor in model.proto.graph.initializer):
            raise Aborted("it crashed ONNX Runtime (exit status -11)")
        return loss(self, model)

    monkeypatch.setattr(Gauge, "loss", crashing)
    if spared:
        [(reason, layers)] = lowered(mlp(), "int8").report.steps[0].declined.items()
        assert "crashed" in reason and "budget" not in reason and layers == ["MatMul node 'first'"]
    else:
        with pytest.raises(RefusedError, match="crashed") as caught:
            lowered(mlp(), "int8")
        assert "budget" not in str(caught.value)


def test_a_decoder_with_group_query_attention_samples_its_text():
    text = """(int64[B, S] input_ids, int64[B, T] attention_mask, float[B, 2, P, 16] past_key, float[B, 2, P, 16] past_value)
        => (float[B, S, 200] logits, float[B, 2, T, 16] present_key, float[B, 2, T, 16] present_value) <int64[1] axis = {1}, int64 one = {1}> {
        x = Gather(table, input_ids)   count = ReduceSum<keepdims = 0>(attention_mask, axis)   less = Sub(count, one)   last = Cast<to = 6>(less)
        dims = Shape(attention_mask)   length = Gather(dims, one)   total = Cast<to = 6>(length)   qkv = MatMul(x, w)
        mixed, present_key, present_value = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2>(qkv, , , past_key, past_value, last, total)
        y = Add(x, mixed)   logits = MatMul(y, head)
    }"""
    original = model(
        text, domains=', "com.microsoft" : 1', table=floats(200, 64), w=weight(64, 128), head=weight(64, 200)
    )
    result = transform(original, "int8")
    assert result.report.quality.feeds == "sampled" and size(result.model) < 0.3 * size(original)


def test_one_feed_that_cannot_be_split_is_said_to_serve_twice():
    result = lowered(mlp(), "int8", {"x": floats(1, 128)})
    assert result.report.quality.feeds == "given"
    assert any("both chose the layers and judged them" in note for note in result.report.steps[0].notes)


def test_nothing_is_fitted_to_a_lone_row():
    result = lowered(mlp(), "int8:mode=dynamic", {"x": floats(1, 128)})
    assert noise(mlp(), result.model, rows()[0]) < 2 * result.report.quality.loss < 0.001


def test_feeds_follow_a_batch_that_a_pass_has_pinned():
    assert lowered(mlp(), "static-shapes:N=2,int8").report.quality.outputs[0].count == 128


def test_feeds_that_no_longer_suit_the_model_are_not_passed_over_in_silence():
    with pytest.raises(RefusedError, match="none of the given feeds suits it"):
        lowered(mlp(), "cut:inputs=b,int8")


def test_a_warm_up_is_no_data_and_a_repeated_feed_is_one_feed():
    with pytest.raises(RefusedError, match="as in a warm-up"):
        lowered(mlp(), "int4", [{"x": np.zeros((4, 128))}] * 5)
    notes = lowered(mlp(), "int8", [{"x": floats(1, 128)}] * 5).report.steps[0].notes
    assert any("both chose the layers and judged them" in note for note in notes)
