"""add-cache, against the original on the whole text."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import onnx
import pytest
from builders import floats, inference_gpt2, model, ops, run, session
from decoders import ATTENTIONS, MASKS, POSITIONS, decoder

from onnx_gpt2_tools import MismatchError, RefusedError, protos, transform
from onnx_gpt2_tools.passes.interface.cache import AddCache


def declared(proto):
    return {info.name: protos.dims(info.type) for info in (*proto.graph.input, *proto.graph.output)}


def text_for(proto, length):
    mask = np.ones((2, length), np.int64)
    mask[0, 2] = 0
    known = {
        "input_ids": np.random.default_rng(0).integers(0, 20, (2, length)),
        "attention_mask": mask,
        "position_ids": np.tile(np.arange(length), (2, 1)),
    }
    return {info.name: known[info.name] for info in proto.graph.input}


def in_pieces(proto, text, cuts, optimised=False):
    runner = session(proto, optimised)
    pasts = [port for port in runner.get_inputs() if port.name not in text]
    cache = {port.name: np.zeros((2, port.shape[1], 0, port.shape[3]), "f") for port in pasts}
    for start, end in pairwise(cuts):
        feed = {name: x[:, 0 if name == "attention_mask" else start : end] for name, x in text.items()}
        logits, *presents = runner.run(
            ["logits", *(name.replace("past_key_values", "present") for name in cache)], feed | cache
        )
        assert [present.shape for present in presents] == [(2, port.shape[1], end, port.shape[3]) for port in pasts]
        cache = dict(zip(cache, presents))
        yield logits


def assert_same_in_pieces(old, new, text=None):
    onnx.checker.check_model(new, full_check=True)
    text = text or text_for(old, 9)
    for optimised in (False, True):
        logits = np.concatenate(list(in_pieces(new, text, (0, 4, 5, 8, 9), optimised)), axis=1)
        np.testing.assert_allclose(logits, run(old, text)[0], atol=2e-5, rtol=1e-4, strict=True)


def test_it_has_optimums_interface():
    old = inference_gpt2()
    new = transform(old, "add-cache").model
    assert protos.opset(new) == protos.opset(old)
    slots = [f"{layer}.{kind}" for layer in range(2) for kind in ("key", "value")]
    renamed = {name: ["batch_size", *dims[1:]] for name, dims in declared(old).items()}
    assert declared(new) == renamed | {"attention_mask": ["batch_size", "past + sequence"]} | {
        f"{side}.{slot}": ["batch_size", 2, length, 8]
        for side, length in (("past_key_values", "past"), ("present", "past + sequence"))
        for slot in slots
    }
    assert_same_in_pieces(old, new)


@pytest.mark.parametrize(
    "parts",
    [{"positions": name} for name in POSITIONS]
    + [{"mask": name} for name in MASKS]
    + [{"attention": name} for name in ATTENTIONS],
    ids=lambda parts: next(iter(parts.values())),
)
def test_each_way_of_writing_a_decoder(parts):
    old = decoder(**parts)
    new = transform(old, "add-cache").model
    assert declared(new)["past_key_values.0.key"] == ["batch_size", 2, "past", 4]  # before the heads are repeated
    assert_same_in_pieces(old, new)


@pytest.mark.parametrize("seed", range(12))
def test_random_mixtures_of_free_and_fixed_length(seed):
    random = np.random.default_rng(seed)
    old = decoder(*(random.choice([*parts]) for parts in (POSITIONS, MASKS, ATTENTIONS)))
    if seed % 2:
        old = transform(old, "static-shapes:batch=2:sequence=9,cleanup", verify=False).model
    assert_same_in_pieces(old, transform(old, "add-cache", verify=False).model)


@pytest.mark.parametrize("passes", ["optimize:opset=23,add-cache", "add-cache,optimize:opset=23"])
def test_it_composes_with_optimize(passes):
    new = transform(inference_gpt2(), passes).model
    assert (ops(new)["Attention"], ops(new)["Softmax"]) == (2, 0)
    assert_same_in_pieces(inference_gpt2(), new)


@pytest.mark.parametrize("opset", [9, 10])
def test_an_old_opset_is_kept(opset):
    text = """(int64[2, 9] input_ids) => (float[2, 9, 4] logits) {
        e = Gather(words, input_ids) x = Add(e, places) k = Transpose<perm=[0, 2, 1]>(x) raw = MatMul(x, k)
        scores = Add(raw, triangle) weights = Softmax<axis=2>(scores) logits = MatMul(weights, x) }"""
    old = model(text, opset, words=floats(20, 4), places=floats(9, 4), triangle=-1e4 * (1 - np.tri(9, dtype="f")))
    new = transform(old, "add-cache").model
    assert (protos.opset(new), declared(new)["past_key_values.0.key"]) == (opset, [2, 1, "past", 4])
    assert_same_in_pieces(old, new)


def test_onnx_runtimes_own_attention_takes_the_cache():
    text = """(int64[B, T] input_ids, int64[B, T] attention_mask) => (float[B, T, 8] logits) {
        x = Gather(words, input_ids) v = Neg(x) mask = Cast<to=6>(attention_mask)
        logits = com.microsoft.MultiHeadAttention<num_heads=2, unidirectional=1>(x, x, v, , mask) }"""
    old = model(text, domains=', "com.microsoft" : 1', words=floats(20, 8))
    assert_same_in_pieces(old, transform(old, "add-cache").model)


def test_attention_to_an_encoder_is_left_as_it_is():
    old = decoder(
        after="mt = Transpose<perm=[0, 2, 1]>(memory) s = MatMul(h, mt) a = Softmax(s) out = MatMul(a, memory)"
    )
    old.graph.input.append(onnx.helper.make_tensor_value_info("memory", 1, ["batch", "frames", 16]))
    new = transform(old, "add-cache").model
    assert [name for name in declared(new) if name.startswith("present")] == ["present.0.key", "present.0.value"]
    assert declared(new)["memory"] == ["batch_size", "frames", 16]


def test_a_text_past_the_fixed_length_fails():
    old = transform(decoder(), "static-shapes:batch=2:sequence=9,cleanup", verify=False).model
    result = transform(old, "add-cache")
    assert "traced at 9 tokens" in result.report.steps[0].notes[0]
    with pytest.raises(Exception, match="out of data bounds"):
        list(in_pieces(result.model, text_for(old, 10), (0, 8, 10)))


@pytest.mark.parametrize("mask", MASKS)
def test_a_step_builds_nothing_for_every_pair_of_tokens(mask):
    new = transform(decoder(mask=mask), "add-cache", verify=False).model
    new.graph.output.extend(onnx.ValueInfoProto(name=node.output[0]) for node in new.graph.node[:-1])
    feed = {name: x if name == "attention_mask" else x[:, -1:] for name, x in text_for(decoder(mask=mask), 37).items()}
    feed |= {f"past_key_values.0.{kind}": np.zeros((2, 2, 36, 4), "f") for kind in ("key", "value")}
    assert max(value.shape.count(37) for value in run(new, feed)) == 1


def test_packed_texts_stay_apart():
    old = decoder("input", "packed")
    text = text_for(old, 9) | {"position_ids": np.array([[0, 1, 2, 0, 1, 2, 3, 0, 1], [0, 1, 2, 3, 0, 1, 2, 3, 4]])}
    assert_same_in_pieces(old, transform(old, "add-cache").model, text)


@pytest.mark.parametrize("pick", ["Slice(h, last, end, one)", "Gather<axis=1>(h, last)"])
def test_logits_for_the_last_token_alone(pick):
    old = decoder(after=f"out = {pick}")
    text = text_for(old, 6)
    for end, logits in zip((4, 6), in_pieces(transform(old, "add-cache").model, text, (0, 4, 6))):
        np.testing.assert_allclose(logits, run(old, {name: x[:, :end] for name, x in text.items()})[0], atol=2e-5)


def test_a_decoder_that_gives_only_its_first_cache():
    old = decoder(after='out = Identity(h) "present.0.value" = Identity(v)')
    old.graph.output.append(onnx.helper.make_tensor_value_info("present.0.value", 1, ["batch", 2, "sequence", 4]))
    new = transform(old, "add-cache").model
    assert [info.name for info in new.graph.output] == ["logits", "present.0.key", "present.0.value"]
    assert_same_in_pieces(old, new)


@pytest.mark.parametrize(
    ("parts", "says"),
    [
        ({"mask": "bias = Identity(nought)"}, "not causal: in MatMul"),
        ({"mask": "bias = Identity(nought)", "after": "out = Gather<axis=1>(h, zero)"}, "not causal: in MatMul"),
        ({"mask": f"{MASKS['compared'].replace('bias', 'b')} bias = Div(b, huge)"}, "not causal: in MatMul"),
        ({"attention": "mixed = Attention(q, k, v)"}, "not causal: in Attention"),
        ({"after": "l = Slice(h, last, end, one) out = Add(h, l)"}, "not causal: Add .* last token"),
        ({"after": "t = Cast<to=1>(length) out = Div(h, t)"}, "not causal: .* length of the whole text"),
        (
            {
                "mask": MASKS["alibi"]
                .replace("Mul(far_off, slopes)", "Div(far_off, t)")
                .replace("seen =", "t = Cast<to=1>(length) seen =")
            },
            "not causal: .* length of the whole text",
        ),
        ({"after": "[sums] out = CumSum(h, unit)"}, "CumSum node 'sums' mixes tokens outside attention"),
        ({"after": "m = ReduceMean(h, one) out = Sub(h, m)"}, "ReduceMean .* mixes tokens"),
        ({"after": "out = Slice(h, zero, far, one)"}, "cuts a long text short"),
        ({"after": "u, s, z = DynamicQuantizeLinear(h) out = DequantizeLinear(u, s, z)"}, "one scale from all tokens"),
        ({"mask": "bias = Log(nought)"}, "cannot be shown to be causal"),
        ({"attention": "mixed = Identity(q)"}, "nothing to cache"),
    ],
)
def test_refusals_without_verification(parts, says):
    with pytest.raises(RefusedError, match=says):
        transform(decoder(**parts), "add-cache", verify=False)


def test_a_second_cache_is_refused():
    with pytest.raises(RefusedError, match="has a cache already"):
        transform(decoder(), "add-cache,add-cache")


def test_verification_refuses_what_only_a_long_text_shows():
    late = "late = Greater(rows, twenty) seen = LessOrEqual(counted, rows) both = Or(seen, late) bias = Where(both, nought, low)"
    with pytest.raises(RefusedError, match="not causal, since later tokens"):
        transform(decoder("rotary", late), "add-cache")


@dataclass(frozen=True)
class Careless(AddCache):
    """Right on an empty cache, and on no other."""

    def apply(self, model, log):
        promise = super().apply(model, log)
        join = model.graph.outputs[-1].producer()
        past, new = join.inputs
        join.replace_input_with(0, new)
        join.replace_input_with(1, past)
        return promise


def test_verification_hands_the_cache_on():
    with pytest.raises(MismatchError, match="piece 2"):
        transform(decoder(mask="padded"), [Careless()])


_LONG = "is_long = Greater({0}, twenty) chosen = Where(is_long, slow, rates)"
SWITCHES = {
    "by the length": _LONG.format("count"),
    "by the last position": "top = ReduceMax<keepdims=0>(position_ids) n = Add(top, unit) " + _LONG.format("n"),
    "in a branch": """is_long = Greater(count, twenty) chosen = If(is_long) <then_branch = a () => (float[4] r) {
        r = Identity(slow) }, else_branch = b () => (float[4] r) { r = Identity(rates) }>""",
    "stretched": "n = Max(count, twenty) f = Cast<to=1>(n) chosen = Div(rates, f)",
}


def switching(nodes):
    """Its rotary rates change past twenty tokens."""
    proto = decoder("rotary", rates=f"slow = Mul(rates, rates) {nodes}")
    return proto, transform(proto, "add-cache")


@pytest.mark.parametrize("name", SWITCHES)
def test_a_cache_does_not_cross_a_change_of_rotary_rates(name):
    old, result = switching(SWITCHES[name])
    assert "across that length fails" in " ".join(result.report.steps[0].notes)
    for new in (result.model, transform(result.model, "optimize").model):
        right = [(0, 4, 19, 20), (0, 23)] + ([] if name == "stretched" else [(0, 21, 22, 30)])
        for cuts in right:
            text = text_for(old, cuts[-1])
            logits = np.concatenate(list(in_pieces(new, text, cuts, optimised=True)), axis=1)
            np.testing.assert_allclose(logits, run(old, text)[0], atol=2e-5, rtol=1e-4)
        for cuts in [(0, 20, 21), (0, 5, 30)]:
            with pytest.raises(Exception, match="cache_is_stale"):
                list(in_pieces(new, text_for(old, cuts[-1]), cuts, optimised=True))


@pytest.mark.parametrize(
    "nodes",
    [
        "n = Cast<to=1>(count) d = Div(n, slow) r = Div(d, huge) f = Max(r, slow) chosen = Mul(rates, f)",
        """late = Greater(position_ids, twenty) flags = Cast<to=7>(late) some = ReduceMax<keepdims=0>(flags)
        is_long = Cast<to=9>(some) chosen = Where(is_long, slow, rates)""",
    ],
    ids=["by a ratio", "by any position"],
)
def test_a_change_of_rates_that_cannot_be_guarded_is_refused(nodes):
    with pytest.raises(RefusedError, match="past some length"):
        switching(nodes)


def test_a_limit_on_the_length_that_changes_nothing_needs_no_guard():
    old, result = switching("is_long = Greater(count, twenty) chosen = Where(is_long, rates, rates)")
    assert not result.report.steps[0].notes
    text = text_for(old, 30)
    logits = np.concatenate(list(in_pieces(result.model, text, (0, 5, 30))), axis=1)
    np.testing.assert_allclose(logits, run(old, text)[0], atol=2e-5, rtol=1e-4)
