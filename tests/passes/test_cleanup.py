import numpy as np
import onnx
import pytest
from builders import assert_same_outputs, floats, gpt2_feed, inference_gpt2, model, nodes, ops, run, session, value
from onnx import helper

from onnx_gpt2_tools import transform

X = "(float[B, S, 8] x) => (float[] y)"


def cleaned(proto, passes="cleanup"):
    result = transform(proto, passes)
    assert transform(result.model, passes, verify=False).report.steps[-1].verdict == "unchanged"
    assert result.model.opset_import == proto.opset_import
    return result.model


def ints(**arrays):
    return {name: np.array(numbers, np.int64) for name, numbers in arrays.items()}


WEIGHTS = {"w": floats(8, 8), "bias": floats(8), "one": np.float32(1), "zero": np.float32(0), "yes": True}
WEIGHTS |= ints(i0=0, i1=1, four=4, v0=[0], v1=[1], heads=[2, 4], flat=[-1, 8], width=[8], end=[2**63 - 1])
LEADING = "s = Shape(x) b = Gather(s, i0) n = Gather(s, i1) bu = Unsqueeze(b, v0) nu = Unsqueeze(n, v0)"
SIMPLIFIED = {
    "shape chain": (f"{LEADING} t = Concat<axis=0>(bu, nu, heads) y = Reshape(x, t)", "Reshape"),
    "gemm": (
        f"{LEADING} t = Concat<axis=0>(bu, nu, width) f = Reshape(x, flat) g = Gemm<transB=1>(f, w, bias) y = Reshape(g, t)",
        "MatMul Add",
    ),
    "no-ops": (
        "a = Identity(x) b = Cast<to=1>(a) c = Dropout(b) d = Mul(one, c) e = Slice(d, v0, end) s = Shape(x) f = Expand(e, s) y = Relu(f)",
        "Relu",
    ),
    "transposes": ("a = Transpose<perm=[1, 0, 2]>(x) b = Transpose<perm=[0, 2, 1]>(a) y = Transpose(b)", "Transpose"),
    "unsqueezes": ("a = Unsqueeze(x, v1) y = Unsqueeze(a, v0)", "Unsqueeze"),
    "there and back": ("a = Unsqueeze(x, v1) b = Squeeze(a, v1) y = Relu(b)", "Relu"),
    "common work": ("a = Add(x, bias) b = Add(bias, x) y = Div(a, b)", "Add Div"),
    "constants": ("a = Exp(bias) t = Transpose(w) b = MatMul(a, t) y = Mul(x, b)", "Mul"),
    "dead": ("a = Cos(x) b = MatMul(a, w) y = Relu(x)", "Relu"),
    "sequence": (
        "s = SplitToSequence<axis=2>(x, four) a = SequenceAt(s, i0) b = SequenceAt(s, i1) y = Sub(a, b)",
        "Split Sub",
    ),
    "constant if": (
        "r = Relu(x) c = Not(yes) y = If(c) <then_branch = t () => (float[] a) { a = Sin(r) }, else_branch = e () => (float[] a) <float k = {3}> { a = Mul(r, k) }>",
        "Relu Mul",
    ),
}
KEPT = {
    "plus zero, which clears the sign of -0.0": ("a = Add(x, zero) y = Relu(a)", "Add Relu"),
    "a tiny epsilon": ("e = Constant<value_float=1e-30>() a = Add(x, e) y = Relu(a)", "Add Relu"),
    "random ops": (
        "a = RandomNormalLike(bias) b = RandomNormalLike(bias) y = Sum(x, a, b)",
        "RandomNormalLike RandomNormalLike Sum",
    ),
    "training dropout": (
        'a = Dropout(bias, "", yes) b = Dropout(bias, "", yes) y = Sum(x, a, b)',
        "Dropout Dropout Sum",
    ),
    "quantisation": (
        "q = QuantizeLinear(bias, one) d = DequantizeLinear(q, one) y = Mul(x, d)",
        "QuantizeLinear DequantizeLinear Mul",
    ),
    "a fold that would bloat": (
        "s = Constant<value_ints=[512, 512]>() c = Expand(one, s) m = ReduceSum<keepdims=0>(x) y = Mul(c, m)",
        "Expand ReduceSum Mul",
    ),
    "a tied weight": ("a = MatMul(x, w) t = Transpose(w) y = MatMul(a, t)", "MatMul Transpose MatMul"),
    "a reversing slice": (
        "m = Constant<value_ints=[-1]>() e = Constant<value_ints=[-9]>() y = Slice(x, m, e, m, m)",
        "Slice",
    ),
    "a lossy cast and back": ("h = Cast<to=6>(x) y = Cast<to=1>(h)", "Cast Cast"),
}


@pytest.mark.parametrize("name", SIMPLIFIED | KEPT)
def test_what_is_left(name):
    body, left = (SIMPLIFIED | KEPT)[name]
    proto = model(f"{X} {{ {body} }}", **WEIGHTS)
    proto.graph.output[0].type.tensor_type.ClearField("shape")
    assert [node.op_type for node in cleaned(proto).graph.node] == left.split()


@pytest.mark.parametrize("shape", [(0, 3, 8), (2, 0, 8), (2, 3, 8)])
def test_a_folded_target_still_takes_empty_tensors(shape):
    proto = model(f"{X} {{ {SIMPLIFIED['shape chain'][0]} }}", **WEIGHTS)
    assert_same_outputs(proto, cleaned(proto), {"x": floats(*shape)})


def test_dims_are_not_equal_because_they_share_a_name():
    proto = model(
        "(float[N] a, float[N] b) => (float[?] y, int64[1] gap) { s = Shape(a) t = Shape(b) gap = Sub(t, s) e = Expand(a, t) y = Neg(e) }"
    )
    assert_same_outputs(proto, transform(proto, "cleanup", verify=False).model, {"a": floats(1), "b": floats(4)})


def test_stale_declared_shapes_are_not_believed():
    proto = model("(float[N] x) => (int64[1] y) <float[1] a> { a = Relu(x) y = Shape(a) }")
    assert run(cleaned(proto), {"x": floats(5)})[0] == [5]


def test_folding_follows_the_runtime():
    text = "() => (int64[2] q, int64[2] r, float[2] h) { q = Div(n, d) r = Mod(n, d) h = Round(halves) }"
    result = cleaned(model(text, halves=np.float32([0.5, 2.5]), **ints(n=[-7, 2**53 + 3], d=[2, 1])))
    assert [output.tolist() for output in run(result, {})] == [[-3, 2**53 + 3], [1, 0], [0, 2]]
    assert ops(result) == {"Constant": 3}


def test_one_node_that_cannot_be_folded_does_not_stop_the_rest():
    text = """(float[2] x, bool c) => (float[2] y) { e = Exp(w)
        y = If(c) <then_branch = t () => (float[2] a) { a = Gather(w, far) }, else_branch = f () => (float[2] b) { b = Mul(x, e) }> }"""
    result = transform(model(text, w=floats(2), **ints(far=[7, 8])), "cleanup")
    assert ops(result.model) == {"If": 1, "Gather": 1, "Mul": 1}
    assert "cannot fold" in next(iter(result.report.steps[0].declined))


def test_defaults_and_signed_zeros_are_not_merged():
    text = "(float[2] x, float[2] gain) => (float[2] y) { e = Exp(gain) p = Div(x, plus) m = Div(x, minus) s = Sign(p) t = Sign(m) y = Sum(e, s, t, twin) }"
    result = cleaned(model(text, gain=floats(2), twin=floats(2), plus=np.zeros(2, "f"), minus=-np.zeros(2, "f")))
    assert {tensor.name for tensor in result.graph.initializer} == {"gain", "twin", "plus", "minus"}


def test_large_weights_that_differ_in_one_value_are_not_merged():
    other = floats(300, 300)
    other[171, 5] += 1
    text = "(float[N, 300] x) => (float[N, 300] y) { p = MatMul(x, a) q = MatMul(p, b) y = MatMul(q, c) }"
    result = transform(model(text, a=floats(300, 300), b=other, c=floats(300, 300)), "cleanup", verify=False).model
    assert [node.input[1] for node in result.graph.node] == ["a", "b", "a"]


def test_a_transposed_head_is_tied_again():
    text = "(int64[B, S] ids) => (float[B, S, 500] y) { e = Gather(table, ids) y = MatMul(e, head) }"
    result = cleaned(model(text, table=floats(500, 16), head=floats(500, 16).T))
    assert [tensor.name for tensor in result.graph.initializer] == ["table"]


def test_every_output_keeps_its_name():
    text = "(float[N] x, float[N] idle) => (float[N] same, float[N] a, float[N] b, float[2] k) { same = Identity(x) a = Relu(x) b = Relu(x) k = Neg(w) }"
    proto = model(text, w=floats(2))
    result = cleaned(proto)
    assert (result.graph.input, result.graph.output) == (proto.graph.input, proto.graph.output)


def test_gpt2_and_skipping_a_member():
    result = cleaned(inference_gpt2())
    assert len(result.graph.node) < 130 and not nodes(result, "Gemm")
    assert value(result, nodes(result, "Reshape")[0].input[1]).tolist() == [0, 0, 2, 8]
    assert_same_outputs(inference_gpt2(), result, gpt2_feed(), gpt2_feed(1, 1))
    assert ops(cleaned(inference_gpt2(), "cleanup:skip=gemm-to-matmul+merge-nodes"))["Gemm"] == 8


def test_a_clean_ir_3_model_is_left_alone():
    proto = model("(float[2] x, float[2] w) => (float[2] y) { y = Mul(x, w) }", 8, w=floats(2))
    assert transform(proto, "cleanup").model == proto


def test_a_graph_deeper_than_the_stack_in_reverse_order():
    chain = [
        helper.make_node(("Identity", "Neg")[index % 2], [f"v{index}"], [f"v{index + 1}"]) for index in range(6000)
    ]
    ends = [[helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["N"])] for name in ("v0", "v6000")]
    proto = helper.make_model(
        helper.make_graph(chain[::-1], "deep", *ends), opset_imports=[helper.make_opsetid("", 17)]
    )
    assert ops(transform(proto, "cleanup", verify=False).model) == {"Neg": 3000}


def test_a_range_whose_bounds_become_constant_vectors_still_loads():
    proto = model("(float[N, 3] x) => (int64[?] y) { n = Abs(v1) y = Range(i0, n, i1) }", **WEIGHTS)
    assert run(cleaned(proto), {"x": floats(2, 3)})[0].tolist() == [0]


@pytest.mark.parametrize(
    "node",
    ["MaxPool<kernel_shape=[2], strides=[2], pads=[1, 1], ceil_mode=1>(x)", 'Resize(x, "", scales)'],
)
def test_sizes_that_the_runtime_rounds_its_own_way_are_not_folded(node):
    proto = model(f"(float[1, 10, 5] x) => (int64[3] y) {{ r = {node} y = Shape(r) }}", scales=np.float32([1, 0.7, 1]))
    assert_same_outputs(proto, transform(proto, "cleanup", verify=False).model, {"x": floats(1, 10, 5)})


def test_a_dropout_that_folds_to_off_is_removed():
    proto = model(
        "(float[N] x) => (float[N] y) { off = Not(yes) d = Dropout(x, half, off) y = Relu(d) }",
        yes=True,
        half=np.float32(0.5),
    )
    assert ops(cleaned(proto)) == {"Relu": 1}


def test_running_statistics_are_not_merged_with_equal_weights():
    text = "(float[N, 2] x) => (float[N, 2] y, float[2] m, float[2] v) { y, m, v = BatchNormalization<training_mode=1>(x, scale, bias, mean, variance) }"
    ones, zeros = np.ones(2, "f"), np.zeros(2, "f")
    assert len(cleaned(model(text, scale=ones, bias=zeros, mean=zeros, variance=ones)).graph.initializer) == 4


def test_a_constant_output_that_an_old_constant_node_cannot_hold_is_left():
    proto = model("() => (bool[2] y) { y = Not(flags) }", opset=7, ir_version=4, flags=[True, False])
    assert run(transform(proto, "cleanup").model, {})[0].tolist() == [False, True]


def test_a_slice_past_the_end_of_a_table_stays_empty():
    text = """(float[N, 8] x, float[P] past) => (int64[2] y) { p = Shape(past) n = Shape<end=1>(x) e = Add(p, n)
        rows = Slice(w, p, e) a = Add(x, rows) y = Shape(a) }"""
    result = cleaned(model(text, w=floats(8, 8)))
    assert [run(result, {"x": floats(1, 8), "past": floats(past)})[0][0] for past in (7, 8)] == [1, 0]


@pytest.mark.parametrize("count", ["found = NonZero(z) n = Shape<start=1>(found)", "s = Shape(z) n = Div(s, two)"])
def test_a_computed_zero_in_a_target_still_copies(count):
    text = f"(float[N, 2] x, float[M] z) => (int64[2] y) {{ {count} t = Concat<axis=0>(n, two) r = Reshape(x, t) y = Shape(r) }}"
    result = cleaned(model(text, **ints(two=[2])))
    assert run(result, {"x": floats(3, 2), "z": np.zeros(1, "f")})[0].tolist() == [3, 2]


def test_a_zero_from_an_empty_input_still_copies_beside_a_minus_one():
    text = """(float[B, S, 8] x) => (float[?, ?] y) { b = Shape<end=1>(x) s = Shape<start=1, end=2>(x) n = Mul(b, s)
        t = Concat<axis=0>(n, rest) y = Reshape(x, t) }"""
    assert run(cleaned(model(text, **ints(rest=[-1]))), {"x": floats(3, 0, 8)})[0].shape == (3, 0)


def test_a_folded_target_takes_an_empty_slice_under_the_optimiser():
    text = """(float[N, 4, W] x) => (float[?, ?, ?] y) { rest = Slice(x, v1, end, v0) s = Shape(rest)
        c = Gather(s, v1) w = Gather(s, two) h = Div(w, two) t = Concat<axis=0>(v0, c, h, two) r = Reshape(rest, t)
        y = ReduceSum<keepdims=0>(r, two) }"""
    result = cleaned(model(text, **ints(v0=[0], v1=[1], two=[2], end=[2**63 - 1])))
    assert session(result, optimised=True).run(None, {"x": floats(1, 4, 6)})[0].shape == (0, 4, 2)


@pytest.mark.parametrize(
    ("constant", "x", "y"),
    [
        ("c = Mul(big, big)", 2**-10, 256),
        ("c = Mul(tiny, tiny)", 2**14, 2**-14),
        ("c = Cast<to=10>(wide)", 2**-10, 256),
    ],
)
def test_float16_is_not_folded_out_of_its_range(constant, x, y):
    weights = {"big": np.float16(2**9), "tiny": np.float16(2**-14), "wide": np.float32(2**18)}
    proto = model(f"(float16[1] x) => (float16[1] y) {{ {constant} y = Mul(x, c) }}", **weights)
    assert run(transform(proto, "cleanup", verify=False).model, {"x": np.float16([x])})[0] == [y]


def test_float16_is_folded_where_it_is_exact():
    proto = model("(float16[1] x) => (float16[1] y) { r = Sqrt(c) n = Neg(r) y = Mul(x, n) }", c=np.float16(64))
    assert ops(cleaned(proto)) == {"Mul": 1}


def test_merged_reshapes_of_int8_values_load_in_a_default_session():
    text = """(float[N, 4] x) => (float[?, 2] y) { q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z)
        f = Flatten<axis=0>(d) y = Reshape(f, pairs) }"""
    result = cleaned(model(text, 21, s=np.float32(0.5), z=np.int8(3), **ints(pairs=[-1, 2])))
    [y] = session(result, optimised=True).run(None, {"x": np.float32([[-1.1, 0.4, 2, 99]])})
    assert y.tolist() == [[-1, 0.5], [2, 62]]
