import numpy as np
import pytest
from builders import Edit, floats, model, run

from onnx_gpt2_tools import InputError, MismatchError, NewInterface, RefusedError, protos, transform
from onnx_gpt2_tools.passes.interface import pool

MASK = np.array([[1, 1, 1, 0, 0], [0, 0, 1, 1, 1], [0, 1, 0, 1, 0], [0, 0, 0, 0, 0], [1, 1, 1, 1, 1]])
FEED = {"input_ids": np.random.default_rng(0).integers(0, 50, MASK.shape), "attention_mask": MASK}
IS_PADDING = "gone = Equal(attention_mask, nought)"


def encoder(gone=IS_PADDING, gives="float[B, S, 64] last_hidden_state", end="Identity(o)", fill=-1e4, sizes="B, S"):
    text = f"""(int64[{sizes}] input_ids, int64[{sizes}] attention_mask) => ({gives}) {{
        h = Gather(table, input_ids)  q = MatMul(h, wq)  k = Transpose<perm=[0, 2, 1]>(h)  raw = MatMul(q, k)
        {gone}  row = Unsqueeze(gone, middle)  bias = Where(row, low, zero)  scores = Add(raw, bias)
        p = Softmax(scores)  mixed = MatMul(p, h)  a = Add(mixed, h)  up = MatMul(a, w)  o = Tanh(up)
        last_hidden_state = {end} }}"""
    weights = {"table": floats(50, 64), "wq": floats(64, 64, seed=1) / 64, "w": floats(64, 64, seed=2) / 8}
    return model(text, **weights, nought=np.int64(0), middle=[1], last=[2], low=np.float32(fill), zero=np.float32(0))


def wanted(states, mode, is_real=MASK == 1):
    if mode == "mean":
        return np.nan_to_num(states * is_real[..., None]).sum(1) / is_real.sum(1, keepdims=True).clip(1e-9)
    places = is_real.argmax(1) if mode == "first" else -1 - is_real[:, ::-1].argmax(1)
    return np.nan_to_num(states[range(len(states)), places]) * is_real.any(1, keepdims=True)


@pytest.mark.parametrize("mode", ["mean", "first", "last"])
def test_any_padding_and_a_row_of_nan(mode):
    original = encoder(fill=-np.inf)
    [states] = run(original, FEED)
    assert np.isnan(states[3]).all()
    pooled = transform(original, f"pool:mode={mode}").model
    assert {info.name: protos.dims(info.type) for info in pooled.graph.output} == {"sentence_embedding": ["B", 64]}
    np.testing.assert_allclose(run(pooled, FEED)[0], wanted(states, mode), atol=1e-6)


@pytest.mark.parametrize(
    ("passes", "atol"),
    [
        ("pool:normalize=true,skip-padding,optimize", 1e-5),
        ("optimize,skip-padding,pool:normalize=true", 1e-5),
        ("pool:normalize=true:mode=last,skip-padding,int8", 0.05),
        ("int8,pool:normalize=true:mode=last", 0.05),
    ],
)
def test_with_other_passes(passes, atol):
    vectors = wanted(run(encoder(), FEED)[0], "last" if "last" in passes else "mean")
    [actual] = run(transform(encoder(), passes, inputs=FEED).model, FEED)
    np.testing.assert_allclose(actual, vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12), atol=atol)


@pytest.mark.parametrize("end", ["Identity(o)", "Where(column, zero, o)"])
def test_a_mask_that_marks_the_padding(end):
    original = encoder(gone="gone = Cast<to=9>(attention_mask) column = Unsqueeze(gone, last)", end=end)
    [actual] = run(transform(original, "pool").model, FEED)
    np.testing.assert_allclose(actual, wanted(run(original, FEED)[0], "mean", MASK == 0), atol=1e-6)


def test_padding_that_reaches_other_tokens_is_still_padding():
    text = """(int64[B, S] input_ids, int64[B, S] attention_mask) => (float[B, S, 4] h) { e = Gather(table, input_ids)
        mixed = CumSum(e, one) keep = Cast<to=1>(attention_mask) column = Unsqueeze(keep, last) h = Mul(mixed, column) }"""
    original = model(text, table=floats(50, 4), one=np.int64(1), last=[2])
    [actual] = run(transform(original, "pool").model, FEED)
    np.testing.assert_allclose(actual, wanted(run(original, FEED)[0], "mean"), atol=1e-6)


@pytest.mark.parametrize("sizes", ["B, S", "5, 5"])
def test_tokens_on_the_first_axis(sizes):
    original = encoder(gives="float[?, ?, 64] last_hidden_state", end="Transpose<perm=[1, 0, 2]>(o)", sizes=sizes)
    [actual] = run(transform(original, "pool").model, FEED)
    np.testing.assert_allclose(actual, wanted(run(encoder(), FEED)[0], "mean"), atol=1e-6)


def test_a_long_float16_sum_in_an_old_opset():
    text = "(float16[B, S, 2] x, float[B, S] mask) => (float16[B, S, 2] h, float[B, S] other) { h = Abs(x) other = Neg(mask) }"
    pooled = transform(model(text, opset=9), "pool").model
    vectors, other = run(pooled, {"x": np.full((1, 900, 2), 100, np.float16), "mask": np.ones((1, 900), np.float32)})
    np.testing.assert_array_equal(vectors, np.float16([[100, 100]]), strict=True)
    assert other.shape == (1, 900)


def test_with_a_cache_the_new_tokens_are_pooled():
    text = """(int64[B, S] input_ids, int64[B, T] attention_mask, float[B, P, 4] past) => (float[B, S, 4] h,
        float[B, T, 4] present) { h = Gather(table, input_ids) present = Concat<axis=1>(past, h) }"""
    pooled = transform(model(text, table=floats(50, 4)), "pool:mode=first:output=h").model
    feed = {"input_ids": np.array([[7, 8]]), "attention_mask": np.array([[1, 1, 0, 1]]), "past": floats(1, 2, 4)}
    np.testing.assert_array_equal(run(pooled, feed)[0], floats(50, 4)[[8]])


def test_without_a_mask_it_must_be_told_so():
    original = model("(float[B, S, 4] x) => (float[B, S, 4] h) { h = Abs(x) }")
    with pytest.raises(RefusedError, match="pool:mask=none"):
        transform(original, "pool")
    [actual] = run(transform(original, "pool:mask=none").model, {"x": floats(2, 3, 4)})
    np.testing.assert_allclose(actual, abs(floats(2, 3, 4)).mean(1), atol=1e-6)


@pytest.mark.parametrize(
    ("passes", "changes", "error", "says"),
    [
        ("pool:mode=max", {}, InputError, "one of mean, first, last"),
        ("pool:output=hidden", {}, InputError, "no output 'hidden'"),
        ("pool:mask=attn", {}, InputError, "no input 'attn'"),
        ("pool:mask=input_ids", {}, RefusedError, "is no mask"),
        ("pool,pool", {}, RefusedError, "none of its outputs"),
        (
            "pool",
            {"gives": "float[B, 64, S] last_hidden_state", "end": "Transpose<perm=[0, 2, 1]>(o)"},
            RefusedError,
            "no vector for each token",
        ),
    ],
)
def test_errors(passes, changes, error, says):
    with pytest.raises(error, match=says):
        transform(encoder(**changes), passes, verify=False)


def unguarded_count(graph):
    """Wrong only in a row with no real token."""
    node = next(node for node in graph if node.op_type == "Max")
    node.replace_input_with(1, node.inputs[0])


def padding_counts(graph):
    node = [node for node in graph if node.op_type == "Where"][-1]
    node.replace_input_with(2, node.inputs[1])


def from_the_wrong_end(graph):
    next(node for node in graph if node.op_type == "CumSum").attributes.pop("reverse")


@pytest.mark.parametrize(
    ("mode", "fault"), [("mean", unguarded_count), ("mean", padding_counts), ("last", from_the_wrong_end)]
)
def test_a_wrong_pool_is_caught(mode, fault):
    def faulty(model):
        promise = pool.Pool(mode).apply(model, pool.Log())
        fault(model.graph)
        return promise

    with pytest.raises(MismatchError, match="'sentence_embedding' differs"):
        transform(encoder(), Edit(faulty))


def test_a_map_of_outputs_sees_the_old_feed_only_if_it_needs_a_second_argument():
    original = model("(float[N] x) => (float[N] y) { t = Neg(x) y = Identity(t) }")

    def with_map(outputs):
        def edit(model):
            model.graph[1].replace_input_with(0, model.graph.inputs[0])
            model.graph.inputs[0].name = "renamed"
            return NewInterface(feed=lambda old: {"renamed": old["x"]}, outputs=outputs)

        return transform(original, Edit(edit)).report.verdict

    assert with_map(lambda old, feed: {"y": feed["x"]}) == "verified"
    assert with_map(lambda old, name="y": {name: -old[name]}) == "verified"
    with pytest.raises(MismatchError):
        with_map(lambda old, feed: {"y": -feed["x"]})
    with pytest.raises(RefusedError, match="must make new arrays"):
        with_map(lambda old, feed: feed["x"].fill(0))
