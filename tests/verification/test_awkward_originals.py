"""Originals that exporters really write, and that once got no feed or a false alarm."""

import numpy as np
import pytest
from builders import floats, model, swap_op

from onnx_gpt2_tools import MismatchError, assert_equivalent, transform
from onnx_gpt2_tools.signature.convention import Convention
from onnx_gpt2_tools.signature.roles import describe_inputs

F = np.float32


def merged(norm, factor=1.0):
    """Both branches call something 'n', and the first amplifies rounding, since it takes away a large mean."""
    text = f"""(float[N, 64] x, bool cached) => (float[N, 64] y, float[N, 64] z) {{ y, z = If(cached) <
        then_branch = a() => (float[N, 64] p, float[N, 64] u) {{
            s = Add(x, offset)   {norm}   p = Mul(n, factor)   u = Neg(x)
        }},
        else_branch = b() => (float[N, 64] q, float[N, 64] v) {{
            n = Size(x)   s = Add(n, n)   d = Cast<to = 1>(s)   q = Mul(x, d)   v = Abs(x)
        }}>
    }}"""
    return model(text, offset=F(10), epsilon=F(1), factor=F(factor), ones=np.ones(64, F))


SPELT_OUT = """m = ReduceMean<axes = [-1]>(s)   d = Sub(s, m)   e = Mul(d, d)   w = ReduceMean<axes = [-1]>(e)
    t = Add(w, epsilon)   r = Sqrt(t)   n = Div(d, r)"""
FUSED = "n = LayerNormalization<epsilon = 1.0>(s, ones)"


def test_rounding_is_allowed_for_inside_branches_that_share_names():
    [step] = assert_equivalent(merged(SPELT_OUT), merged(FUSED)).steps
    assert step.verdict == "verified" and "rounding alone" in step.notes[0]
    with pytest.raises(MismatchError):
        assert_equivalent(merged(SPELT_OUT), merged(FUSED, factor=1.001))


def test_a_feed_is_found_for_a_model_that_crashes_on_less_than_a_frame():
    """A Scan over no frames ends ONNX Runtime's process."""
    text = """(float[N, T] x) => (float[N, ?, 100] y) {
        n = Shape<start = 1>(x)   spare = Mod(n, window)   end = Sub(n, spare)   whole = Slice(x, first, end, second)
        frames = Reshape(whole, framed)
        s = Scan<num_scan_inputs = 1, scan_input_axes = [1], scan_output_axes = [1],
            body = b(float[N, 100] frame) => (float[N, 100] copy) { copy = Abs(frame) }>(frames)
        y = Tanh(s)
    }"""
    original = model(text, window=[500], first=[0], second=[1], framed=[0, -1, 100])
    with pytest.raises(MismatchError, match="broke the model"):
        transform(original, swap_op("Tanh", "Erf"))


def decoder(attention, **weights):
    cache = "float[B, 2, past_length, head_size]"
    text = f"""(int64[B, S] input_ids, int64[B, T] attention_mask, {cache} past_key, {cache} past_value)
        => (float[B, S, ?] logits, float[B, 2, T, ?] present_key, float[B, 2, T, ?] present_value) {{
        x = Gather(words, input_ids)   {attention}   logits = Tanh(mixed)
    }}"""
    return model(text, domains=', "com.microsoft" : 1', words=floats(50, 96), **weights)


def grouped(operands, width):
    attention = f"""q = MatMul(x, w)   kv = MatMul(x, wkv)
        count = ReduceSum<keepdims = 0>(attention_mask, second)   less = Sub(count, one)   last = Cast<to = 6>(less)
        dims = Shape(attention_mask)   length = Gather(dims, one)   total = Cast<to = 6>(length)
        mixed, present_key, present_value = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2>(
            {operands}, past_key, past_value, last, total)"""
    return decoder(attention, w=floats(96, width) / 10, wkv=floats(96, 48) / 10, second=[1], one=1)


def appended():
    attention = """split = Reshape(x, heads)   new = Transpose<perm = [0, 2, 1, 3]>(split)   mixed = Neg(x)
        present_key = Concat<axis = 2>(past_key, new)   present_value = Concat<axis = 2>(past_value, new)"""
    return decoder(attention, heads=[0, 0, 2, 48])


@pytest.mark.parametrize(
    ("make", "size"),
    [(lambda: grouped("q, , ", 192), 24), (lambda: grouped("q, kv, kv", 96), 24), (appended, 48)],
    ids=["packed", "apart", "appended"],
)
def test_a_head_size_that_has_a_name_is_read_from_the_graph(make, size):
    original = make()
    assert [port.sizes for port in describe_inputs(original)[2:]] == [(None, 2, None, size)] * 2
    assert Convention.of_onnx(original, "it").feed(np.zeros((1, 3), int))["past_key"].shape == (1, 2, 0, size)
    with pytest.raises(MismatchError, match="broke the model"):
        transform(original, swap_op("Tanh", "Erf"))


def listed(inputs, gain=2):
    return model(f"(float[N, 4] x{inputs}) => (float[N, 4] y) {{ y = MatMul(x, w) }}", w=floats(4, 4) * F(gain))


def test_frozen_weights_are_only_noted_unless_the_check_is_strict():
    original = listed(", float[4, 4] w")
    [step] = assert_equivalent(original, listed("")).steps
    assert step.verdict == "verified" and "frozen: 'w'" in step.notes[0]
    with pytest.raises(MismatchError, match="lost 'w'"):
        assert_equivalent(original, listed(""), strict=True)
    with pytest.raises(MismatchError, match="output 'y' differs"):
        assert_equivalent(original, listed("", gain=3))
