"""Damage that a mean over a whole output hides, each beside an honest rounding that must pass."""

import numpy as np
import pytest
from builders import floats, model
from precision.lowering import rows, weight

from onnx_gpt2_tools import MismatchError, assert_equivalent


def worst(a, b, feeds):
    return assert_equivalent(a, b, budget=1e9, inputs=feeds, only_inputs=True).quality.outputs[0]


def rounded(array):
    step = np.abs(array).max(axis=0) / 127
    return (np.rint(array / step) * step).astype("f")


def head(w, bias=0, name="y"):
    text = f"(float[N, 32] x) => (float[N, {w.shape[1]}] {name}) {{ p = MatMul(x, w) {name} = Add(p, b) }}"
    return model(text, w=w, b=np.broadcast_to(np.float32(bias), w.shape[1]))


@pytest.mark.parametrize("width", [2, 5, 300])
@pytest.mark.parametrize("count", [3, 200])
def test_a_small_column_is_judged_by_its_own_spread(width, count):
    w = weight(32, width) * np.float32([1e-2, *[10] * (width - 1)])
    negated = w * np.float32([-1, *[1] * (width - 1)])
    feeds = rows(32, count=1, size=count if width < 300 else 10 * count)
    found = worst(head(w), head(negated), feeds)
    assert found.loss > 0.1 and "in channel 0" in found.part
    assert worst(head(w), head(rounded(w)), feeds).snr > 35


@pytest.mark.parametrize("layout", ["[0, 1, 2]", "[0, 2, 1]"])
def test_scores_count_beside_boxes(layout):
    def detector(w, kept):
        text = f"""(float[1, 500, 32] x) => (float[1, A, B] y) {{
            a = MatMul(x, w)   b = Add(a, prior)   p = Sigmoid(b)   q = Mul(p, units)   y = Transpose<perm = {layout}>(q)
        }}"""
        return model(text, w=w, prior=np.float32([0] * 4 + [-7] * 40 + [-30] * 40), units=np.float32([640] * 4 + kept))

    w, feed = weight(32, 84) * 2.5, {"x": floats(1, 500, 32)}
    assert worst(detector(w, [1] * 80), detector(w, [0] * 80), feed).loss > 0.04
    assert worst(detector(w, [1] * 80), detector(rounded(w), [1] * 80), feed).loss < 0.001


@pytest.mark.parametrize("name", ["logits", "y"])
def test_labels_that_lose_their_prior_are_not_close(name):
    w = weight(32, 20)
    found = worst(head(w, -4.6, name), head(w, 0, name), rows(32, count=1, size=4))
    assert found.kl < 1e-6 and found.loss > 1
    assert worst(head(w, -4.6, name), head(rounded(w), -4.6, name), rows(32)).loss < 1e-4


def test_class_scores_are_told_by_the_graph_and_not_by_their_name():
    w = weight(32, 100) * 8
    other = w + weight(32, 100, seed=1) / 2
    named, unnamed = (worst(head(w, 0, name), head(other, 0, name), rows(32)) for name in ("logits", "y"))
    assert unnamed.loss == named.loss and unnamed.kl == named.kl > 10 ** (-unnamed.snr / 10)
    assert worst(head(w * 1e4), head(other * 1e4), rows(32)).kl is None  # prices, say


@pytest.mark.parametrize("positives", [1, 4, 120])
def test_a_mask_that_loses_its_few_positives_is_not_close(positives):
    def mask(threshold):
        return model("(float[1, 64, 64] x) => (bool[1, 64, 64] y) { y = Greater(x, t) }", t=np.float32(threshold))

    x = floats(1, 64, 64)
    ranked = np.sort(x.ravel())[::-1]
    found = worst(mask(ranked[positives]), mask(99), {"x": x})
    assert (found.loss, found.part) == (1, f"{positives} of {positives} changed in class True")
    assert worst(mask(99), mask(ranked[positives]), {"x": x}).loss == 1
    assert worst(mask(ranked[positives + 1]), mask(ranked[positives]), {"x": x}).loss < 1e-6


def test_embeddings_are_judged_without_the_mean_that_they_share():
    def encoder(w):
        text = "(float[N, 32] x) => (float[N, 64] y) { a = MatMul(x, w) b = Add(a, common) y = LpNormalization(b) }"
        return model(text, w=w, common=floats(64, seed=3) * 30)

    found = worst(encoder(weight(32, 64)), encoder(weight(32, 64, seed=1)), rows(32))
    assert found.cosine < 0.1 and found.snr == pytest.approx(-3, abs=0.5)
    assert worst(encoder(weight(32, 64)), encoder(rounded(weight(32, 64))), rows(32)).loss < 1e-4


def test_features_that_never_fire_raise_no_alarm():
    def features(w):
        text = "(float[N, 32] x) => (float[N, 256] y) { a = MatMul(x, w) b = Add(a, bias) y = Relu(b) }"
        return model(text, w=w, bias=np.linspace(-4, 1, 256, dtype="f"))

    assert worst(features(weight(32, 256)), features(rounded(weight(32, 256))), rows(32)).loss < 0.001


def test_the_error_is_ranked_inside_an_if():
    def branching(w2):
        text = """(float[N, 32] x, bool flag) => (float[N, 32] y) {
            y = If(flag) <then_branch = yes() => (float[N, 32] c) { [calm] a = MatMul(x, w1) b = Tanh(a) [noisy] c = MatMul(b, w2) },
                else_branch = no() => (float[N, 32] d) { d = Identity(x) }>
        }"""
        return model(text, w1=weight(32, 32), w2=w2)

    w2 = weight(32, 32, seed=1)
    with pytest.raises(MismatchError, match="Most error enters at MatMul node 'noisy'"):
        feed = {"x": floats(50, 32), "flag": True}
        assert_equivalent(branching(w2), branching(w2 + weight(32, 32, seed=2) / 3), approximate=True, inputs=feed)


@pytest.mark.parametrize("classes", [1, 2, 5])
def test_a_map_of_scores_that_loses_its_few_positives_is_not_close(classes):
    def segmenter(w):
        bias = np.float32([*[0] * (classes - 1), -8])
        return model("(float[1, 16, 96, 96] x) => (float[1, C, 96, 96] y) { y = Conv(x, w, b) }", w=w, b=bias)

    w, x = weight(classes, 16, 1, 1), floats(1, 16, 96, 96)
    w[:, 0], x[0, 0] = 0, 0
    blind = w.copy()
    w[-1, 0], x[0, 0, 5, :3] = 1, 12
    found = worst(segmenter(w), segmenter(blind), {"x": x})
    assert found.loss > 1 and f"in class {classes - 1} through a" in found.part
    assert worst(segmenter(w), segmenter(rounded(w[..., 0, 0].T).T[..., None, None]), {"x": x}).loss < 0.001


@pytest.mark.parametrize("shape", [(1, 84, 20), (4, 6, 6)])
def test_channels_may_outnumber_the_boxes(shape):
    def scaled(units):
        return model("(float[A, B, C] x) => (float[A, B, C] y) { y = Mul(x, u) }", u=np.float32(units)[:, None])

    others, feed = shape[1] - 4, {"x": np.abs(floats(*shape))}
    assert worst(scaled([640] * 4 + [1] * others), scaled([640] * 4 + [0] * others), feed).loss > 0.1


def test_an_encoder_that_ignores_its_input_is_caught_on_two_rows():
    def encoder(w):
        text = "(float[N, 32] x) => (float[N, 64] y) { a = MatMul(x, w) b = Add(a, common) y = LpNormalization(b) }"
        return model(text, w=w, common=floats(64, seed=3) * 30)

    assert worst(encoder(weight(32, 64)), encoder(weight(32, 64) * 0), rows(32, count=2, size=1)).loss > 0.3


@pytest.mark.parametrize("seed", range(12))
def test_an_honest_rounding_passes_on_very_few_rows(seed):
    w = weight(32, [10, 30][seed % 2], seed=seed)
    assert worst(head(w), head(rounded(w)), {"x": floats(2, 32, seed=seed + 50)}).loss < 0.005


def test_a_negated_column_is_caught_on_one_row():
    w = weight(32, 2) * np.float32([1e-4, 1e3])
    assert worst(head(w), head(w * np.float32([-1, 1])), {"x": floats(1, 32)}).loss == pytest.approx(2)


@pytest.mark.parametrize("width", [5, 300])
def test_generated_feeds_tell_a_negated_column_from_one_that_is_near_0_on_the_only_row(width):
    w = weight(32, width) * np.float32([1e-3, *[10] * (width - 1)])
    x = floats(1, 32)
    with pytest.raises(MismatchError, match="in channel 0"):
        assert_equivalent(head(w), head(w * np.float32([-1, *[1] * (width - 1)])), approximate=True, inputs={"x": x})
    bias = np.float32([0, 1e-4 - (x @ w)[0, 1], *[0] * (width - 2)])
    assert (
        assert_equivalent(head(w, bias), head(rounded(w), bias), approximate=True, inputs={"x": x}).quality.loss < 0.005
    )


def test_a_representation_is_no_cache():
    def encoder(name, table):
        return model(
            f"(int64[B, T] input_ids) => (float[B, T, 4, 8] {name}) {{ {name} = Gather(t, input_ids) }}", t=table
        )

    table = floats(50, 4, 8)
    feed = {"input_ids": np.arange(50).reshape(2, 25)}
    for name, loss in (("representation", 0.02), ("present", 0.002)):
        assert worst(encoder(name, table), encoder(name, table * np.float32(1.2)), feed).loss == pytest.approx(
            loss, rel=0.4
        )
