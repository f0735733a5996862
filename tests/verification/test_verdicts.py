import numpy as np
import onnx
import pytest
from builders import copy, floats, inference_gpt2, model, nodes
from onnx import numpy_helper

from onnx_gpt2_tools import InputError, MismatchError, RefusedError, assert_equivalent, protos, transform


def pair(signature, first, second, **weights):
    return (model(f"{signature} {{ {body} }}", **weights) for body in (first, second))


ONE = "(float[N, M] x) => (float[N, M] y)"
DIFFERENT = {
    "only when dims are unequal": (ONE, "y = Identity(x)", "t = Transpose(x) s = Shape(x) y = Reshape(t, s)"),
    "only at size 1": ("(float[N, M] x) => (float[] y)", "y = Squeeze(x)", "y = Identity(x)"),
    "only at zero": (
        ONE,
        "e = Constant<value_float=1e-10>() a = Abs(x) s = Add(a, e) y = Div(x, s)",
        "a = Abs(x) y = Div(x, a)",
    ),
    "only for large values": (ONE, "y = Identity(x)", "m = Constant<value_float=6.0>() y = Min(x, m)"),
    "only when a bool is true": (
        "(float[2] x, bool c) => (float[2] y)",
        "n = Neg(x) y = Where(c, n, x)",
        "y = Identity(x)",
    ),
    "only when a bool is false": (
        "(float[2] x, bool c) => (float[2] y)",
        "n = Neg(x) y = Where(c, x, n)",
        "y = Identity(x)",
    ),
    "only when two bools differ": ("(bool a, bool b) => (bool y)", "y = And(a, b)", "y = Or(a, b)"),
    "only when like-named dims differ": ("(float[N] a, float[N] b) => (int64[1] y)", "y = Shape(a)", "y = Shape(b)"),
    "only with an optional": (
        "(optional(float[2]) o) => (bool y)",
        "y = OptionalHasElement(o)",
        "y = Constant<value=bool{0}>()",
    ),
    "in a sequence": ("(seq(float[N]) s) => (seq(float[N]) y)", "y = Identity(s)", "y = SequenceErase(s)"),
    "in bfloat16": (
        "(bfloat16[N] x) => (bfloat16[N] y)",
        "y = Identity(x)",
        "f = Cast<to=1>(x) n = Neg(f) y = Cast<to=16>(n)",
    ),
    "in strings": ("(string[N] x) => (string[] y)", "y = Identity(x)", "y = Concat<axis=0>(x, x)"),
    "only with an empty cache": (
        "(float[B, 2, P, 4] past_key) => (int64 y)",
        "y = Size(past_key)",
        "s = Size(past_key) one = Constant<value_int=1>() y = Max(s, one)",
    ),
    "only for bright pixels": (
        "(uint8[N, M] x) => (uint8[N, M] y)",
        "y = Identity(x)",
        "m = Constant<value=uint8{100}>() y = Min(x, m)",
    ),
    "only for large integers": (
        "(int64[N] x) => (int64[N] y)",
        "y = Identity(x)",
        "h = Cast<to=10>(x) y = Cast<to=7>(h)",
    ),
    "only when the first and fourth bools differ": (
        "(bool a, bool b, bool c, bool d) => (bool y)",
        "y = Identity(a)",
        "y = Identity(d)",
    ),
    "behind two generators": (
        ONE,
        "a = RandomNormalLike(x) b = RandomNormalLike(x) c = Sub(a, b) y = Add(x, c)",
        "a = RandomNormalLike(x) b = RandomNormalLike(x) c = Sub(a, b) y = Sub(x, c)",
    ),
    "beside an input that is always empty": (
        "(float[0] e, float[N] x) => (float[N] y)",
        "y = Identity(x)",
        "y = Neg(x)",
    ),
    "by failing": (ONE, "y = Identity(x)", "s = Constant<value_ints=[1, 1]>() y = Reshape(x, s)"),
    "beside masking constants": (
        "(float[N, 8] x, bool[N, 8] c) => (float[N, 8] y)",
        "m = Constant<value_float=-1e30>() y = Where(c, x, m)",
        "m = Constant<value_float=-1e30>() n = Neg(x) y = Where(c, n, m)",
    ),
    "at a tiny scale": (
        ONE,
        "k = Constant<value_float=1e-12>() y = Mul(x, k)",
        "k = Constant<value_float=2e-12>() y = Mul(x, k)",
    ),
}


@pytest.mark.parametrize("name", DIFFERENT)
def test_models_that_differ(name):
    first, second = pair(*DIFFERENT[name])
    assert assert_equivalent(first, first).verdict == "verified"
    with pytest.raises(MismatchError):
        assert_equivalent(first, second)


def test_a_default_that_became_a_constant():
    first, second = pair(
        "(float[2] x, float[2] w) => (float[2] y)", "y = Mul(x, w)", "y = Mul(x, k)", w=floats(2), k=floats(2)
    )
    with pytest.raises(MismatchError):
        assert_equivalent(first, second)


@pytest.mark.parametrize(
    ("signature", "says"),
    [
        ("(float[N] renamed) => (float[N] y) { y = Neg(renamed) }", "lost 'x'"),
        ("(float[N] x) => (float[N] z) { z = Neg(x) }", "gained 'z'"),
        ("(double[N] x) => (double[N] y) { y = Neg(x) }", "float64"),
    ],
)
def test_a_changed_interface(signature, says):
    with pytest.raises(MismatchError, match=says):
        assert_equivalent(model("(float[N] x) => (float[N] y) { y = Neg(x) }"), model(signature))


def with_constant(proto, old, new):
    result = copy(proto)
    tensor = next(
        each for each in protos.tensors(result) if not each.dims and numpy_helper.to_array(each) == np.float32(old)
    )
    tensor.CopyFrom(numpy_helper.from_array(np.float32(new), tensor.name))
    return result


@pytest.mark.parametrize(("old", "new", "node"), [(1e-5, 1e-6, "Add"), (0.044715, 0.045, "Mul")])
def test_a_changed_coefficient_is_traced_to_its_node(old, new, node):
    original = inference_gpt2()
    changed = with_constant(original, old, new)
    for each in changed.graph.node:  # names are not needed to line the graphs up
        each.output[:] = [name if name == "logits" else f"other_{name}" for name in each.output]
        each.input[:] = [f"other_{name}" if "_out" in name else name for name in each.input]
    with pytest.raises(MismatchError, match=f"first part at {node} node") as caught:
        assert_equivalent(original, changed)
    first = caught.value.report.failure.first_node
    assert any(name in protos.constants(changed) for name in first.inputs)
    assert first.error > first.tolerance


def test_users_can_set_tolerances():
    original = inference_gpt2()
    changed = with_constant(original, 0.044715, 0.045)
    assert assert_equivalent(original, changed, atol=0.1).verdict == "verified"
    with pytest.raises(MismatchError):
        assert_equivalent(original, transform(original, "opset23,fuse").model, atol=0, rtol=0)
    with pytest.raises(InputError, match="atol"):
        assert_equivalent(original, original, atol=float("nan"))


def test_a_lost_padding_or_causal_mask():
    original = inference_gpt2(layers=1)
    for op_type, kept in (("Where", 1), ("Add", 0)):
        broken = copy(original)
        softmax_input = nodes(broken, "Softmax")[0].input[0]
        node = next(each for each in nodes(broken, op_type) if op_type == "Where" or each.output[0] == softmax_input)
        node.input[:], node.op_type = [node.input[kept]], "Identity"
        with pytest.raises(MismatchError):
            assert_equivalent(original, broken)


def lookup(table, scale=1.0, signature="int64[B, S] ids"):
    text = f"({signature}) => (float[] y) {{ e = Gather(table, ids) y = Mul(e, k) }}"
    return model(text, table=table, k=np.float32(scale))


@pytest.mark.parametrize("signature", ["int64[B, S] ids", "int64[1, 2] ids"])
def test_one_changed_row_of_a_large_table_is_found_even_under_a_rescale(signature):
    table = floats(50_000, 4)
    changed = table.copy()
    changed[31_337] += 0.01
    assert assert_equivalent(lookup(table, 2, signature), lookup(table * 2, 1, signature)).verdict == "verified"
    for other in (lookup(changed, 2, signature), lookup(changed * 2, 1, signature)):
        with pytest.raises(MismatchError, match="aimed feed"):
            assert_equivalent(lookup(table, 2, signature), other)


def test_a_late_row_of_a_table_whose_positions_the_graph_counts():
    def positions(table):
        return model(
            """(float[B, S, 4] x) => (float[B, S, 4] y) <int64 zero = {0}, int64 one = {1}> {
                shape = Shape(x) length = Gather(shape, one) range = Range(zero, length, one)
                rows = Gather(table, range) y = Add(x, rows)
            }""",
            table=table,
        )

    changed = floats(1024, 4)
    changed[900] = 0
    with pytest.raises(MismatchError, match="901"):
        assert_equivalent(positions(floats(1024, 4)), positions(changed))


def test_half_precision_inside_widens_only_the_outputs_behind_it():
    signature = "(float[N, 64] x) => (float[N, 64] y, float[N, 64] z)"
    half = "h = Cast<to=10>(x) a = Tanh(h) y = Cast<to=1>(a)"
    first, second = pair(signature, f"{half} z = Tanh(x)", "y = Tanh(x) z = Tanh(x)")
    assert assert_equivalent(first, second).verdict == "verified"
    with pytest.raises(MismatchError, match="'z'"):
        assert_equivalent(first, model(f"{signature} {{ {half} t = Tanh(x) z = Mul(t, k) }}", k=np.float32(1.001)))


RANDOM = "(float[N, 8] x) => (float[N, 8] y) <float r = {0.1}, float q = {0.2}, bool on = {1}, bool off = {0}>"
TRAINING = "a = Dropout<seed=1>(x, r, on) b = MatMul(a, w) y = Dropout<seed=2>(b, r, on)"


@pytest.mark.parametrize(
    "other",
    [
        "a = Dropout<seed=1>(x, q, on) b = MatMul(a, w) y = Dropout<seed=2>(b, r, on)",
        "a = Dropout<seed=1>(x, r, off) b = MatMul(a, w) y = Dropout<seed=2>(b, r, on)",
        "a = Dropout(x, r, on) b = MatMul(a, w) y = Dropout<seed=2>(b, r, on)",
        "a = Dropout<seed=2>(x, r, on) b = MatMul(a, w) y = Dropout<seed=1>(b, r, on)",
        "b = MatMul(x, w) a = Dropout<seed=1>(b, r, on) y = Dropout<seed=2>(a, r, on)",
        "b = MatMul(x, w) y = Dropout<seed=2>(b, r, on)",
    ],
    ids=["ratio", "mode", "seed lost", "seeds swapped", "moved", "removed"],
)
def test_each_dropout_must_survive_as_it_was(other):
    first, second = pair(RANDOM, TRAINING, other, w=floats(8, 8))
    assert assert_equivalent(first, copy(first)).verdict == "verified"
    with pytest.raises(MismatchError):
        assert_equivalent(first, second)


@pytest.mark.parametrize(
    "second", ["b = Identity(a)", "b = RandomNormalLike<scale=2.0>(x)", "b = RandomUniformLike(x)"]
)
def test_each_generator_must_survive_as_it_was(second):
    bodies = (f"a = RandomNormalLike(x) {each} y = Add(a, b)" for each in ("b = RandomNormalLike(x)", second))
    first, other = pair(ONE, *bodies)
    assert assert_equivalent(first, copy(first)).verdict == "verified"
    with pytest.raises(MismatchError, match="random ops changed"):
        assert_equivalent(first, other)


def test_outputs_that_are_all_nan_verify_nothing():
    broken = model(f"{ONE} {{ z = Sub(x, x) y = Div(z, z) }}")
    with pytest.raises(RefusedError, match="all NaN"):
        assert_equivalent(broken, broken)


def test_strict_also_holds_b_to_the_declared_dims():
    first = model(f"{ONE} {{ y = Neg(x) }}")
    second = onnx.ModelProto.FromString(first.SerializeToString().replace(b"\x12\x01N", b"\x12\x01K"))
    assert assert_equivalent(first, second).verdict == "verified"
    with pytest.raises(MismatchError, match="changed from"):
        assert_equivalent(first, second, strict=True)


def test_a_changed_row_behind_a_transpose_and_in_a_padded_vocabulary():
    table = floats(5000, 4)
    changed = np.concatenate([table, np.zeros((56, 4), "f")])
    changed[3131] += 0.01
    transposed = model(
        "(int64[B, S] ids) => (float[] y) { t = Transpose(stored) y = Gather(t, ids) }", stored=changed.T
    )
    with pytest.raises(MismatchError, match="aimed feed"):
        assert_equivalent(lookup(table), transposed)


def test_rounding_that_the_original_amplifies_is_no_alarm_but_a_fault_of_that_size_elsewhere_is():
    signature = "(float[N, 64] x) => (float[N, 64] y) <float offset = {10}, float k = {1.00003}>"
    centre = "s = Add(x, offset) m = ReduceMean<axes=[-1]>(s) d = Sub(s, m)"
    spelt_out = model(
        f"{signature} {{ {centre} q = Mul(d, d) v = ReduceMean<axes=[-1]>(q) e = Add(v, k) r = Sqrt(e) y = Div(d, r) }}"
    )
    [step] = transform(spelt_out, "fuse").report.steps
    assert step.verdict == "verified" and "rounding alone" in step.notes[0]
    with pytest.raises(MismatchError):
        assert_equivalent(*pair(signature, "y = MatMul(x, w)", "p = MatMul(x, w) y = Mul(p, k)", w=floats(64, 64)))
