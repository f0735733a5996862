import numpy as np
import pytest
from builders import floats, inference_gpt2, model

from onnx_gpt2_tools import InputError, RefusedError, assert_equivalent, transform
from onnx_gpt2_tools.storage import reading
from onnx_gpt2_tools.verification.feeds.maker import FeedMaker
from onnx_gpt2_tools.verification.feeds.series import Series


def first_choices(proto):
    return [next(group).values for group in Series(FeedMaker(reading.adopt(proto))).groups()]


def test_transformer_feeds_make_the_masks_and_the_table_act():
    feeds = first_choices(inference_gpt2(layers=1))
    shapes = {feed["input_ids"].shape for feed in feeds}
    assert (1, 1) in shapes and len({batch for batch, _ in shapes}) > 2 and len({length for _, length in shapes}) > 2
    ids = np.concatenate([feed["input_ids"].ravel() for feed in feeds])
    assert (ids.min(), ids.max()) == (0, 96)
    masks = [feed["attention_mask"] for feed in feeds if min(feed["attention_mask"].shape) > 1]
    assert all(mask.any(axis=1).all() for mask in masks)
    assert all(
        len(np.unique(mask, axis=0)) == len(mask) for mask in masks if not mask.all() and mask.shape[1] > len(mask)
    )
    assert any(not mask[0, 0] for mask in masks) and any(not mask[0, -1] for mask in masks)
    assert all(np.array_equal(a[name], b[name]) for a, b in zip(feeds, first_choices(inference_gpt2(1))) for name in a)


@pytest.mark.parametrize(("cache", "axis"), [("float[B, 2, P, 4] past_key", 2), ("float[2, B, 2, P, 4] past_0", 3)])
@pytest.mark.parametrize("length", ["S", "T", '"P + S"'])
def test_the_mask_and_the_positions_continue_the_cache(cache, axis, length):
    inputs = f"int64[B, {length}] attention_mask, int64[B, S] input_ids, int64[B, S] position_ids, {cache}"
    feeds = first_choices(model(f"({inputs}) => (int64[B, S] y) {{ y = Identity(input_ids) }}"))
    pasts = [feed[cache.split()[-1]].shape[axis] for feed in feeds]
    assert 0 in pasts and any(pasts)
    for feed, past in zip(feeds, pasts):
        assert feed["attention_mask"].shape[1] == past + feed["input_ids"].shape[1]
        assert feed["position_ids"][0, 0] == past


@pytest.mark.parametrize(
    "text",
    [
        "(float[N, K] x) => (float[N, 3] y) { y = MatMul(x, w) }",
        "(float[N, 3, H, W] x) => (float[] y) { y = AveragePool<kernel_shape=[20, 20]>(x) }",
        "(float[A, B] x, float[C, D] z) => (float[] y) { y = Concat<axis=0>(x, z) }",
        "(float[] x) => (float[] y) { y = Transpose<perm=[0, 2, 1]>(x) }",
    ],
    ids=["a weight fixes a dim", "large images", "unlike names, like sizes", "unknown rank"],
)
def test_sizes_are_found_for_particular_models(text):
    proto = model(text, w=floats(19, 3))
    assert assert_equivalent(proto, proto).verdict == "verified"


PICKY = "(float[N] x, int64[2] shape) => (float[A, B] y) <int64[1] k = {1009}> { t = Tile(x, k) r = Reshape(t, shape) y = Add(r, w) }"


def picky():
    return model(PICKY, w=floats(1009, 1))


def test_a_model_that_runs_on_no_generated_feed_needs_one_given(tmp_path, command):
    path = tmp_path / "model.onnx"
    path.write_bytes(picky().SerializeToString())
    refused = command("transform", path, "--passes", "opset18")
    assert refused.exit_code == 3 and "--inputs" in refused.stderr and "--no-verify" in refused.stderr
    np.savez_compressed(tmp_path / "feed.npz", x=np.ones(2), shape=np.array([1009, 2], np.int32))  # NumPy's dtypes
    assert command("transform", path, "--passes", "opset18", "--inputs", tmp_path / "feed.npz").exit_code == 0


@pytest.mark.parametrize(
    ("feed", "error", "says"),
    [
        ({"x": [1.0]}, InputError, "no value for shape"),
        ({"x": [1.0], "shap": [1009, 1]}, InputError, "Did you mean 'shape'"),
        ({"x": [1.0], "shape": [1009.5, 1]}, InputError, "cannot represent"),
        ({"x": [1.0], "shape": [5, 5]}, RefusedError, "does not run on given feed 1"),
    ],
)
def test_bad_feeds(feed, error, says):
    with pytest.raises(error, match=says):
        transform(picky(), "opset18", inputs=[feed])


def test_feed_files_are_never_unpickled(tmp_path):
    np.savez(tmp_path / "feed.npz", x=np.array([{}], object))
    with pytest.raises(InputError, match="plain arrays"):
        transform(picky(), "opset18", inputs=[tmp_path / "feed.npz"])


def test_a_feed_past_the_limit_is_refused_before_it_is_made():
    with pytest.raises(RefusedError, match="limited to 256 MiB"):
        transform(model("(float[100000, 100000] x) => (float[100000, 100000] y) { y = Neg(x) }"), "opset18")


def test_roles_are_found_without_telling_names_or_declared_shapes():
    text = """(int64[B, S] a, float[B, S] b, float[B, P, 4] c) => (float[] y) {
        e = Gather(table, a) y = Concat<axis=1>(c, e) }"""
    feeds = first_choices(model(text, table=floats(50, 4)))
    assert {feed["c"].shape[1] for feed in feeds} > {0}
    assert all(feed["b"].shape[1] == feed["a"].shape[1] + feed["c"].shape[1] for feed in feeds)
    shapeless = inference_gpt2(layers=1)
    for info in shapeless.graph.input:
        info.type.tensor_type.ClearField("shape")
    assert all(
        np.isin(feed["attention_mask"], [0, 1]).all() and feed["input_ids"].ndim == 2
        for feed in first_choices(shapeless)
    )


def test_a_wide_cache_does_not_make_a_decoder_look_too_costly_for_all_its_feeds():
    text = "(int64[B, S] input_ids, float[B, 512, P, 128] past_key) => (float[B, S, 64] y) { y = Gather(w, input_ids) }"
    feeds = first_choices(model(text, w=floats(20_000, 64)))
    shapes = {(feed["input_ids"].shape[1], feed["past_key"].shape[2]) for feed in feeds}
    assert {(1, 0), (1, 3), (300, 2)} <= shapes


def test_switches_are_all_off_then_all_on_and_any_two_differ_in_some_feed():
    feeds = first_choices(model("(bool a, bool b, bool c, bool d, float[N] x) => (float[N] y) { y = Neg(x) }"))
    settings = np.array([[feed[name] for name in "abcd"] for feed in feeds])
    assert not settings[0].any() and settings[1].all()
    assert len(np.unique(settings, axis=1).T) == 4
