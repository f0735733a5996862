"""skip-unread moves a Gather or a Slice up the graph, so that layers compute only what is read."""

import numpy as np
import pytest
from builders import assert_same_outputs, dims_read_by, floats, model, nodes, ops, run
from decoders import ATTENTIONS, decoder

from onnx_gpt2_tools import transform
from onnx_gpt2_tools.passes import unread

END = 2**63 - 1
NUMBERS = {"first": 0, "second": 1, "final": -1, "zero": [0], "one": [1], "two": [2], "last": [-1], "end": [END]}
NUMBERS |= {"far": [512], "w": floats(4, 4), "v": floats(4, 4, seed=1)}
FEED = {"x": floats(2, 6, 4)}


def small(body, dims="B, S, 4", outputs="float[] y", opset=17, **weights):
    old = model(f"(float[{dims}] x) => ({outputs}) {{ {body} }}", opset, **NUMBERS | weights)
    for output, array in zip(old.graph.output, run(old, FEED)):
        for _ in array.shape:
            output.type.tensor_type.shape.dim.add()
    return old


def moved(old, passes="skip-unread"):
    return transform(old, passes, verify=False).model


def text(length, rows=2):
    return {"input_ids": np.random.default_rng(length).integers(0, 20, (rows, length))}


@pytest.mark.parametrize(
    ("body", "dims", "read"),
    [
        ("y = Gather<axis=1>(h, first)", "B, S, 4", [2, 1, 4]),
        ("y = Gather<axis=-2>(h, last)", "B, S, 4", [2, 1, 4]),
        ("y = Gather(h, first)", "B, S, 4", [1, 6, 4]),
        ("y = Slice(h, zero, two, one)", "B, S, 4", [2, 2, 4]),
        ("y = Slice(h, one, two, one)", "B, 6, 4", [2, 1, 4]),
        ("a = Gather<axis=1>(h, second) b = Gather<axis=1>(h, first) y = Sub(a, b)", "B, S, 4", [2, 2, 4]),
        ("s = Shape<start=2>(h) a = Gather<axis=1>(h, first) y = Expand(a, s)", "B, S, 4", [2, 1, 4]),
    ],
)
def test_a_product_gets_only_what_is_read(body, dims, read):
    old = small(f"p = MatMul(x, w) h = Tanh(p) {body}", dims)
    new = transform(old, "skip-unread").model
    assert dims_read_by(new, {"MatMul"}, FEED) == [read]
    assert_same_outputs(old, new, FEED)


@pytest.mark.parametrize(
    "body",
    [
        "a = Tanh(x) h = Add(a, x) y = Gather<axis=1>(h, first)",  # no layer
        "h = MatMul(x, w) y = Slice(h, one, end, one)",  # it keeps nearly all
        "h = MatMul(x, w) y = Slice(h, zero, far, one)",
        "h = MatMul(x, w) y = Slice(h, one, two, one)",  # it may keep nothing
        "h = MatMul(x, w) y = Gather<axis=2>(h, first)",  # it would cut the weights
        "p = MatMul(x, w) h = Softmax<axis=1>(p) y = Gather<axis=1>(h, first)",
        "h = MatMul(x, w) a = Gather<axis=1>(h, zero) y = Add(a, h)",
        "h = MatMul(x, w) s = Shape(h) a = Gather<axis=1>(h, zero) y = Expand(a, s)",
        "p = MatMul(x, w) a, b = Split<axis=2>(p) h = Tanh(a) c = Gather<axis=1>(h, zero) y = Add(c, b)",
        "q = QuantizeLinear(x, step) d = DequantizeLinear(q, step) h = MatMul(d, w) y = Gather<axis=1>(h, first)",
    ],
)
def test_a_cut_that_would_save_nothing_stays(body):
    old = small(body, step=np.float32(0.1))
    assert moved(old).graph.node == old.graph.node


def test_dims_are_not_worked_out_unless_the_wiring_allows_a_move(monkeypatch):
    monkeypatch.setattr(unread, "Shapes", None)
    old = small("h = MatMul(x, w) a = Gather<axis=1>(h, zero) y = Add(a, h)")
    assert ops(moved(old, "optimize")) == ops(old)


def test_a_tensor_of_unknown_rank_is_left():
    old = small("s = Squeeze(x) h = MatMul(s, w) y = Gather<axis=1>(h, first)")
    assert moved(old).graph.node == old.graph.node


def test_optimize_can_skip_it():
    old = small("h = MatMul(x, w) y = Gather<axis=1>(h, first)")
    assert dims_read_by(moved(old, "optimize"), {"MatMul"}, FEED) == [[2, 1, 4]]
    assert dims_read_by(moved(old, "optimize:skip=skip-unread+fuse-gemm"), {"MatMul"}, FEED) == [[2, 6, 4]]


def test_an_old_slice_keeps_its_other_axis():
    old = small("h = MatMul(x, w) y = Slice<starts=[0, 1], ends=[1, 4], axes=[1, 2]>(h)", opset=9)
    new = moved(old)
    assert dims_read_by(new, {"MatMul"}, FEED) == [[2, 1, 4]]
    assert_same_outputs(old, new, FEED)


@pytest.mark.parametrize(("index", "tokens"), [("first", 1), ("final", 1), ("second", 6)])
def test_only_an_end_is_taken_from_what_may_be_broadcast(index, tokens):
    body = f"p = MatMul(x, w) h = Add(p, z) y = Gather<axis=1>(h, {index})"
    old = model(f"(float[B, S, 4] x, float[B, S, 4] z) => (float[B, 4] y) {{ {body} }}", **NUMBERS)
    new = moved(old)
    assert dims_read_by(new, {"MatMul"}, FEED | {"z": floats(2, 6, 4)}) == [[2, tokens, 4]]
    assert_same_outputs(old, new, FEED | {"z": floats(2, 1, 4)}, {"x": floats(2, 1, 4), "z": floats(2, 6, 4)})


@pytest.mark.parametrize("attention", ATTENTIONS)
def test_the_last_token_passes_attention_and_rotation(attention):
    old = decoder("rotary", attention=attention, after="out = Slice(h, last, end, one)")
    new = moved(old)
    assert dims_read_by(new, {"MatMul"}, text(5))[:3] == [[2, 1, 16], [2, 5, 16], [2, 5, 16]]
    assert_same_outputs(old, new, text(5), text(1), text(2, rows=1))


def test_other_tokens_stay_behind_causal_attention():
    old = decoder(attention="fused and causal", after="out = Slice(h, zero, two, one)")
    new = moved(old)
    assert dims_read_by(new, {"Attention"}, text(5)) == [[2, 4, 5, 4]]
    assert_same_outputs(old, new, text(5), text(1))


@pytest.mark.parametrize("attention", ["spelt out", "fused", "fused and causal"])
def test_a_cache_may_come_before_or_after(attention):
    old = decoder("rotary", attention=attention, after="out = Gather<axis=1>(h, last)")
    for passes in ("add-cache,skip-unread", "skip-unread,add-cache"):
        new = moved(old, passes)
        caches = [np.zeros((2, 2, 0, 4), np.float32)] * 2
        for start, end in ((0, 4), (4, 7), (7, 8)):
            ids = text(8)["input_ids"]
            feed = dict(zip((port.name for port in new.graph.input), (ids[:, start:end], *caches), strict=True))
            logits, *caches = run(new, feed)
            np.testing.assert_allclose(logits, run(old, {"input_ids": ids[:, :end]})[0], atol=2e-5, strict=True)
            assert dims_read_by(new, {"MatMul"}, feed).count([2, 1, 16]) >= 2  # the queries, and the head


def test_a_decoder_of_fixed_length_still_takes_a_cache():
    old = decoder("rotary", after="out = Slice(h, last, end, one)")
    new = transform(old, "static-shapes:sequence=6,optimize,add-cache", verify=False).model
    caches = {port.name: np.zeros((2, 2, 0, 4), np.float32) for port in new.graph.input[1:]}
    np.testing.assert_allclose(run(new, text(4) | caches)[0], run(old, text(4))[0], atol=2e-5, strict=True)


@pytest.mark.parametrize("cut", ["Gather<axis=1>(h, zero)", "Slice(h, last, end, one)"])
def test_attention_still_fuses_and_a_second_run_changes_nothing(cut):
    old = decoder("rotary", after=f"out = {cut}")
    new = moved(old, "skip-unread,optimize")
    assert ops(new)["Attention"] == 1
    assert moved(new, "optimize").graph.node == new.graph.node
    assert_same_outputs(old, new, text(5), text(1))


def test_folded_heads_still_fuse_after_last_token():
    old = decoder("rotary")
    new = moved(old, "optimize:opset=17,last-token,optimize:opset=23")
    assert ops(new)["Attention"] == 1
    assert dims_read_by(new, {"MatMul"}, text(5))[0] == [2, 1, 16]
    np.testing.assert_allclose(run(new, text(5))[0], run(old, text(5))[0][:, -1:], atol=2e-5, strict=True)


def test_attention_with_a_causal_table_is_left_for_fuse():
    masked = """kt = Transpose<perm=[0, 1, 3, 2]>(q) raw = MatMul(q, kt) seen = Cast<to=9>(bias)
        scores = Where(seen, low, raw) weights = Softmax(scores) mixed = MatMul(weights, q)"""
    old = decoder(mask="table", attention=masked, after="out = Slice(h, last, end, one)")
    new = moved(decoder(mask="table", attention=masked, after="m = MatMul(h, wq) out = Slice(m, last, end, one)"))
    assert dims_read_by(new, {"Softmax"}, text(5)) == dims_read_by(old, {"Softmax"}, text(5))
    assert nodes(new, "Reshape")[-1].input[0] == "turned"
    assert dims_read_by(new, {"MatMul"}, text(5))[-2] == [2, 1, 16]


def test_the_runtimes_own_attention_is_passed_too():
    body = """q = MatMul(x, w) k = MatMul(x, v) h = com.microsoft.MultiHeadAttention<num_heads=2>(q, k, x)
        y = Gather<axis=1>(h, first)"""
    old = model(f"(float[B, S, 4] x) => (float[B, 4] y) {{ {body} }}", domains=', "com.microsoft" : 1', **NUMBERS)
    new = moved(old)
    assert dims_read_by(new, {"MatMul"}, FEED) == [[2, 1, 4], [2, 6, 4]]
    assert_same_outputs(old, new, FEED)


def test_a_batch_of_one_is_still_made_dynamic():
    old = decoder("rotary", "padded", after="out = Gather<axis=1>(h, zero)")
    new = moved(old, "static-shapes:batch=1:sequence=5,optimize:skip=fuse-attention,dynamic-batch")
    assert_same_outputs(old, new, text(5, rows=3) | {"attention_mask": np.ones((3, 5), np.int64)})
