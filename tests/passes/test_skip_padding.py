"""`skip-padding`: what it saves, what stays exact or becomes 0, and what it refuses."""

from dataclasses import dataclass, replace

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest
from builders import copy, floats, model, nodes, ops, run
from decoders import decoder

from onnx_gpt2_tools import MismatchError, RefusedError, transform
from onnx_gpt2_tools.passes.interface.padding import SkipPadding, keeping
from onnx_gpt2_tools.promise import TokenAxes

ROWS = ["111111111", "111100000", "100000000", "000001111", "000000001", "101100101", "011010010", "000000000"]
MASK = np.array([[int(digit) for digit in row] for row in ROWS])
REAL_COUNT = MASK.sum()

MASKINGS = {
    "added": "scores = Add(raw, bias)",
    "filled": "scores = Where(keys, raw, low)",
    "guarded": "scores = Where(keys, raw, endless) unsafe = Softmax(scores) nan = IsNaN(unsafe)",
}
PROJECTIONS = {
    "MatMul": "{y} = MatMul({x}, {w})",
    "Gemm": "{y}_in = Reshape({x}, flat) {y}_out = Gemm({y}_in, {w}) {y}_dims = Shape({x}) {y} = Reshape({y}_out, {y}_dims)",
    "tokens first": """{y}_in = Transpose<perm=[1, 0, 2]>({x}) {y}_dims = Shape({y}_in) {y}_flat = Reshape({y}_in, flat)
        {y}_out = Gemm({y}_flat, {w}) {y}_back = Reshape({y}_out, {y}_dims) {y} = Transpose<perm=[1, 0, 2]>({y}_back)""",
}
STATES = "y = Identity(h)"
MEAN = "kept = Mul(h, column) y = ReduceSum<keepdims=0>(kept, one)"
MAXIMUM = "off = Transpose<perm=[0, 2, 1]>(bias) tops = Add(h, off) y = ReduceMax<axes=[1], keepdims=0>(tops)"
FIRST = "y = Gather<axis=1>(h, none)"


def encoder(end=STATES, masking="added", projection="MatMul", low=-1e4, dims="batch, sequence", more=""):
    """Two layers of one head. `end` makes the output `y` from the states `h`."""
    project = PROJECTIONS[projection].format
    layers = []
    for number, (source, result) in enumerate([("e", "g"), ("g", "h")]):
        weights = "weights = Where(nan, nought, unsafe)" if masking == "guarded" else "weights = Softmax(scores)"
        layer = f"""{project(y="query", x=source, w="wq")} {project(y="value", x=source, w="wv")}
            turned = Transpose<perm=[0, 2, 1]>(value) raw = MatMul(query, turned) {MASKINGS[masking]} {weights}
            mixed = MatMul(weights, value) {project(y="update", x="mixed", w="wo")}
            summed = Add(update, {source}) {result} = LayerNormalization(summed, gain, gain)"""
        for name in [
            "query",
            "value",
            "turned",
            "raw",
            "scores",
            "unsafe",
            "nan",
            "weights",
            "mixed",
            "update",
            "summed",
        ]:
            layer = layer.replace(name, f"{name}{number}")
        layers.append(layer)
    body = f"""e = Gather(words, input_ids) real = Cast<to=9>(attention_mask) keys = Unsqueeze(real, one)
        bias = Where(keys, nought, low) ones = Cast<to=1>(attention_mask) column = Unsqueeze(ones, two)
        {" ".join(layers)} {end}"""
    constants = {name: floats(8, 8, seed=seed) / 2 for seed, name in enumerate(["wq", "wv", "wo"])}
    constants |= {"words": floats(20, 8), "gain": floats(8), "kernel": floats(8, 8, 3)}
    constants |= {name: np.float32(number) for name, number in {"nought": 0, "low": low, "endless": -np.inf}.items()}
    constants |= {"none": 0, "unit": 1, "back": -1, "one": [1], "two": [2], "flat": [-1, 8]}
    inputs = f"int64[{dims}] input_ids, int64[{dims}] attention_mask {more}"
    proto = model(f"({inputs}) => (float y) {{ {body} }}", **constants)
    proto.graph.output[0].ClearField("type")
    return onnx.shape_inference.infer_shapes(proto)


def feed(mask=MASK):
    return {"input_ids": np.random.default_rng(0).integers(0, 20, mask.shape), "attention_mask": mask}


def skipped(proto, passes="skip-padding"):
    """Unverified, since the tests compare for themselves."""
    return transform(proto, passes, verify=False).model


def computed_tokens(proto, given):
    """How many tokens each product with a weight works on."""
    exposed = copy(proto)
    weights = {tensor.name for tensor in proto.graph.initializer if len(tensor.dims) == 2}
    products = [node for node in nodes(proto, "MatMul") + nodes(proto, "Gemm") if node.input[1] in weights]
    del exposed.graph.output[:]
    exposed.graph.output.extend(onnx.ValueInfoProto(name=node.output[0]) for node in products)
    return {result.size // result.shape[-1] for result in run(exposed, given)}


def assert_exact(before, after, given):
    np.testing.assert_allclose(run(after, given)[0], run(before, given)[0], rtol=1e-4, atol=2e-5)


def assert_zero_at_padding(before, after, given):
    is_real = given["attention_mask"] == 1
    [expected] = run(before, given)
    [actual] = run(after, given)
    np.testing.assert_allclose(actual[is_real], expected[is_real], rtol=1e-4, atol=2e-5)
    assert not actual[~is_real].any()


@pytest.mark.parametrize(
    "options",
    [{}, {"masking": "filled"}, {"masking": "guarded"}, {"projection": "Gemm"}, {"projection": "tokens first"}],
    ids=str,
)
def test_states_are_exact_at_real_tokens_and_zero_at_the_others(options):
    before = encoder(**options)
    after = skipped(before)
    for mask in (MASK, MASK[:1], 0 * MASK, MASK[:, :1]):
        assert_zero_at_padding(before, after, feed(mask))
    assert computed_tokens(after, feed()) == {REAL_COUNT + 1}  # the empty row keeps one
    assert not any("Scatter" in op_type for op_type in ops(after))


@pytest.mark.parametrize(
    ("end", "whole_rows"),
    [
        (MEAN, []),
        ("s = MatMul(h, gain) t = Unsqueeze(s, one) m = Add(t, bias) p = Softmax(m) y = MatMul(p, h)", [7]),
        ("row = Unsqueeze(ones, one) y = MatMul(row, h)", []),
        ("seen = Unsqueeze(real, two) tops = Where(seen, h, endless) y = ReduceMax<axes=[1]>(tops)", []),
        (MAXIMUM, [7]),
        (FIRST, [3, 4, 6, 7]),
        ("y = Gather<axis=1>(h, back)", [1, 2, 6, 7]),
        ("n = ReduceSum(attention_mask, one) at = Sub(n, unit) y = GatherND<batch_dims=1>(h, at)", [3, 4, 5, 6, 7]),
    ],
    ids=[
        "mean",
        "by attention",
        "mean by a product",
        "maximum",
        "maximum by a bias",
        "first",
        "last",
        "last by the mask's sum",
    ],
)
def test_pooled_outputs_are_exact_on_any_mask_and_only_rows_whose_padding_is_read_are_whole(end, whole_rows):
    before = encoder(end)
    after = skipped(before)
    for mask in (MASK, 0 * MASK):
        assert_exact(before, after, feed(mask))
    counts = np.maximum(MASK.sum(axis=1), 1)
    counts[whole_rows] = MASK.shape[1]
    assert max(computed_tokens(after, feed())) == counts.sum()


def test_the_last_layer_is_cut_to_the_token_that_is_read_before_it_is_packed():
    assert computed_tokens(skipped(encoder(FIRST)), feed(MASK[:3])) == {MASK[:3].sum(), 3}


@pytest.mark.parametrize("attention", ["spelt out", "softmax spelt out", "einsum", "fused"])
def test_a_decoder_with_rotated_and_grouped_heads(attention):
    before = decoder("rotary", "padded", attention)
    after = skipped(before)
    assert_zero_at_padding(before, after, feed())
    assert computed_tokens(after, feed()) == {REAL_COUNT + 1}


def test_the_runtimes_own_attention_with_a_mask_of_keys():
    text = """(int64[batch, sequence] input_ids, int64[batch, sequence] attention_mask) => (float[batch, sequence, 8] y)
        { e = Gather(words, input_ids) q = MatMul(e, w) keys = Cast<to=6>(attention_mask)
        mixed = com.microsoft.MultiHeadAttention<num_heads=2>(q, q, q, , keys) y = MatMul(mixed, w) }"""
    before = model(text, domains=', "com.microsoft" : 1', words=floats(20, 8), w=floats(8, 8) / 2)
    after = skipped(before)
    assert_zero_at_padding(before, after, feed())
    assert computed_tokens(after, feed()) == {REAL_COUNT + 1}


def test_tokens_that_are_cut_to_the_longest_row_are_not_taken_for_all():
    end = f"""n = ReduceSum(attention_mask, one) longest = ReduceMax(n) end = Reshape(longest, one) start = Sub(one, one)
        cut = Slice(e, start, end, one) z = MatMul(cut, wo) rest = ReduceSum<keepdims=0>(z, one)
        {MEAN.replace("y =", "mean =")} y = Add(mean, rest)"""
    before = encoder(end)
    assert_exact(before, skipped(before), feed(MASK[1:3]))


def test_the_first_token_of_a_causal_model_sees_all_tokens_if_it_is_padding_and_stays_exact():
    before = decoder(mask="padded", after="out = Slice(h, zero, one, one)")
    assert_exact(before, skipped(before), feed())


def test_a_nan_from_padding_is_kept_and_stays_in_its_row():
    before = encoder(MEAN, low=-np.inf)
    [expected] = run(before, feed())
    assert np.isnan(expected).any(axis=1).tolist() == [False] * 7 + [True]
    np.testing.assert_allclose(run(skipped(before), feed())[0], expected, rtol=1e-4, atol=2e-5)


def test_attention_weights_are_zero_for_padded_queries():
    before = encoder("y = Identity(weights1)")
    assert_zero_at_padding(before, skipped(before), feed())


def test_fixed_sizes_that_equal_the_width():
    before = encoder(dims="8, 8")
    assert_zero_at_padding(before, skipped(before), feed(MASK[:, :8]))


def test_a_pooled_output_that_is_as_wide_as_the_text_is_long_is_not_taken_for_tokens():
    before = encoder(MAXIMUM, dims="8, 8")
    given = feed(MASK[:, :8])
    assert_exact(before, skipped(before), given)


def test_one_row_of_a_mask_may_serve_the_whole_batch():
    before = encoder(MEAN)
    given = feed() | {"attention_mask": MASK[5:6]}
    for proto in (before, after := skipped(before)):
        del proto.graph.value_info[:]
    assert_exact(before, after, given)


def test_a_second_text_of_the_same_length_keeps_its_tokens():
    end = """target = Gather(words, decoder_input_ids) asking = MatMul(target, wq) told = Transpose<perm=[0, 2, 1]>(h)
        match = MatMul(asking, told) masked = Add(match, bias) shares = Softmax(masked) read = MatMul(shares, h)
        y = MatMul(read, wo)"""
    before = encoder(end, more=", int64[batch, sequence] decoder_input_ids")
    given = feed() | {"decoder_input_ids": feed()["input_ids"][::-1].copy()}
    assert_exact(before, skipped(before), given)


@pytest.mark.parametrize(
    ("options", "culprit"),
    [
        ({"end": "m = ReduceMean<axes=[1]>(h) y = MatMul(m, wo)"}, "ReduceMean"),
        ({"end": "t = Transpose<perm=[0, 2, 1]>(h) y = Conv<pads=[1, 1]>(t, kernel)"}, "Conv"),
        ({"end": "t = Gather<axis=1>(h, unit) y = Relu(t)"}, "Gather"),
        ({"end": "at = ArgMax<axis=1>(input_ids) t = GatherND<batch_dims=1>(h, at) y = Relu(t)"}, "GatherND"),
        ({"end": "q, s, z = DynamicQuantizeLinear(h) y = DequantizeLinear(q, s, z)"}, "DynamicQuantizeLinear"),
        ({"end": "at = NonZero(h) n = Shape(at) y = Cast<to=1>(n)"}, "NonZero"),
        ({"low": -20}, "Softmax"),
    ],
    ids=lambda given: given if isinstance(given, str) else "",
)
def test_it_names_the_node_through_which_padding_reaches_an_output(options, culprit):
    with pytest.raises(RefusedError, match=f"padded tokens can reach .* through .*{culprit} node"):
        skipped(encoder(**options))


def test_a_convolution_of_states_that_the_mask_has_cleared_is_exact():
    before = encoder("kept = Mul(h, column) t = Transpose<perm=[0, 2, 1]>(kept) y = Conv<pads=[1, 1]>(t, kernel)")
    assert_exact(before, skipped(before), feed())


def test_it_needs_a_mask_and_something_to_skip():
    with pytest.raises(RefusedError, match="no attention mask"):
        skipped(decoder())
    with pytest.raises(RefusedError, match="no layer with weights"):
        skipped(skipped(encoder()))


def test_the_runtime_still_fuses_what_it_fused(tmp_path):
    def fused(proto):
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = str(tmp_path / "fused.onnx")
        ort.InferenceSession(proto.SerializeToString(), options)
        return ops(onnx.load(tmp_path / "fused.onnx"))["SkipLayerNormalization"]

    assert fused(skipped(encoder())) == fused(encoder()) == 2


def test_a_cache_is_zero_at_padded_tokens_and_serves_the_next_step():
    before = skipped(decoder("rotary", "padded"), "add-cache")
    after = skipped(before)
    ids = feed()["input_ids"]
    cache = [np.zeros((len(MASK), 2, 0, 4), np.float32)] * 2
    [expected] = run(decoder("rotary", "padded"), feed())
    for start, end in [(0, 6), (6, 9)]:
        past = dict(zip(["past_key_values.0.key", "past_key_values.0.value"], cache))
        logits, *cache = run(after, {"input_ids": ids[:, start:end], "attention_mask": MASK[:, :end], **past})
        np.testing.assert_allclose(logits, expected[:, start:end] * MASK[:, start:end, None], rtol=1e-4, atol=2e-5)
        assert np.array_equal(cache[0].any(axis=(1, 3)), MASK[:, :end])


def test_attention_is_still_fused_afterwards():
    assert ops(skipped(decoder(mask="padded"), "skip-padding,optimize"))["Attention"] == 1


# The contract


@dataclass(frozen=True)
class Promising(SkipPadding):
    """Does as skip-padding does, and promises zeros in these outputs."""

    outputs: tuple[str, ...]

    def apply(self, model, log):
        return replace(super().apply(model, log), outputs=dict.fromkeys(self.outputs, TokenAxes(0, 1)))


@dataclass(frozen=True)
class NearlyZero(SkipPadding):
    def apply(self, model, log):
        promise = super().apply(model, log)
        [zeros] = (value for value in model.graph.initializers.values() if value.shape == (1,) and value.dtype == 1)
        zeros.const_value = ir.tensor(np.float32([1e-12]))
        return promise


def test_zeros_must_be_promised_and_a_promised_zero_must_be_one():
    transform(encoder(), [Promising(("y",))])
    with pytest.raises(MismatchError, match="output 'y' differs"):
        transform(encoder(), [Promising(())])
    with pytest.raises(MismatchError, match="'y' is not 0 at a padded token"):
        transform(encoder("y = MatMul(h, gain)"), [NearlyZero()], inputs=feed(MASK[:2]), only_inputs=True)


def test_a_fault_that_only_a_row_of_no_real_token_shows_is_found(monkeypatch):
    faulty = replace(keeping.KEEPINGS[1], of_value=None)
    monkeypatch.setattr("onnx_gpt2_tools.passes.interface.padding.KEEPINGS", [faulty])
    with pytest.raises(MismatchError, match="output 'y' differs"):
        transform(encoder(MAXIMUM), "skip-padding")
