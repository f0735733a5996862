"""The members of `cleanup` for convolutional and recurrent models, and local functions. Results must be exact."""

import itertools

import numpy as np
import onnx
import pytest
from builders import floats, model, nodes, ops, run

from onnx_gpt2_tools import transform

END = 2**63 - 1


def untyped(text, opset=18, **weights):
    proto = model(text, opset, domains=', "my" : 1' * ("my." in text), **weights)
    for output in proto.graph.output:
        output.type.tensor_type.ClearField("shape")
    return proto


def cleaned(proto, *feeds, verify=False, atol=0):
    result = transform(proto, "cleanup", verify=verify)
    for feed in feeds:
        for expected, actual in zip(run(proto, feed), run(result.model, feed), strict=True):
            np.testing.assert_allclose(actual, expected, rtol=0, atol=atol, strict=True)
    return result


def reasons(result):
    return " ".join(result.report.steps[0].declined)


PADS = {"w": floats(2, 2, 3, 3), "p": [0, 0, 1, 0, 0, 0, 1, 1], "low": np.float32(-np.inf), "one": np.float32(1)}
PADS |= {"crop": [0, 0, -1, 0, 0, 0, 1, 1], "wide": [0, 0, 3, 0, 0, 0, 0, 0], "some": [1, 2], "last": [-1]}
KERNEL = "kernel_shape=[3, 3]"


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("a = Pad(x, p) y = Conv<pads=[1, 0, 2, 0], strides=[2, 2]>(a, w)", ""),
        ('a = Pad(x, some, "", last) y = Conv<auto_pad="VALID">(a, w)', ""),
        (f"a = Pad(x, p) b = Conv(a, w) c = AveragePool<{KERNEL}>(a) y = Add(b, c)", ""),
        (f"a = Pad(x, p) y = LpPool<{KERNEL}>(a)", ""),
        (f"a = Pad(x, p, low) y = MaxPool<{KERNEL}, pads=[1, 1, 0, 0]>(a)", ""),
        (f"r = Relu(x) a = Pad(r, p) y = MaxPool<{KERNEL}>(a)", ""),
        (f"a = Pad(x, p) y = MaxPool<{KERNEL}>(a)", "may be a window's maximum"),
        (f"a = Pad(x, p) y = AveragePool<{KERNEL}, pads=[1, 1, 1, 1]>(a)", "does not count its own"),
        (f"a = Pad(x, p) y = AveragePool<{KERNEL}, ceil_mode=1, strides=[2, 2]>(a)", "ceil_mode"),
        (f"a = Pad(x, wide) y = AveragePool<{KERNEL}>(a)", "smaller than its kernel"),
        ("a = Pad(x, p, one) y = Conv(a, w)", "pads with 1"),
        ("a = Pad(x, crop) y = Conv(a, w)", "crops"),
        ('a = Pad<mode="reflect">(x, p) y = Conv(a, w)', "reflect mode"),
        ('a = Pad(x, p) y = Conv<auto_pad="SAME_UPPER">(a, w)', "its own padding"),
        ("a = Pad(x, p) b = Conv<pads=[1, 1, 1, 1]>(a, w) y = Add(a, b)", "needed elsewhere"),
    ],
)
def test_pads(body, reason):
    proto = untyped(f"(float[N, 2, 6, 7] x) => (float[] y) {{ {body} }}", **PADS)
    result = cleaned(proto, {"x": floats(2, 2, 6, 7)}, verify=not reason, atol=2e-6)
    assert ops(result.model)["Pad"] == bool(reason)
    assert reason in reasons(result) if reason else not reasons(result)


def test_a_pool_still_takes_an_input_that_is_empty_until_padded():
    text = "(float[1, 1, L] x) => (float[] y) { a = Pad(x, p) y = AveragePool<kernel_shape=[2]>(a) }"
    assert "may be empty" in reasons(cleaned(untyped(text, p=[0, 0, 1, 0, 0, 1]), {"x": floats(1, 1, 0)}))


@pytest.mark.parametrize("dims", ["A, B", "7, 5"])
def test_random_pairs_of_slices(dims):
    random, count, weights, lines = np.random.default_rng(0), 150, {}, []
    for name in itertools.product("st", range(count)):
        name = "{}{}".format(*name)
        choices = [[0, 0, 1, 2, 9, -2], [END, END, 0, 3, 6, -1, -3], [0, 1, -1], [1, 1, 1, 2, 3, -1]]
        weights |= {f"{name}_{at}": [random.choice(options)] for at, options in enumerate(choices)}
        source = f"x{name[1:]}" if name[0] == "s" else f"s{name[1:]}"
        lines.append(f"{name} = Slice({source}, {name}_0, {name}_1, {name}_2, {name}_3)")
    inputs, outputs = (
        ", ".join(form.format(at) for at in range(count)) for form in (f"float[{dims}] x{{}}", "float[] t{}")
    )
    proto = untyped(f"({inputs}) => ({outputs}) {{ {' '.join(lines)} }}", **weights)
    shapes = [(7, 5), (1, 2), (0, 3), (12, 11)] if dims == "A, B" else [(7, 5)]
    result = cleaned(proto, *({f"x{at}": floats(*shape) for at in range(count)} for shape in shapes))
    assert ops(result.model)["Slice"] < 1.5 * count  # most pairs merge; reversals of one axis do not


def test_slices_merge_in_old_opsets_and_only_if_the_first_then_goes():
    first = "a = Slice<starts=[1], ends=[4], axes=[0]>(x) y = Slice<starts=[1], ends=[3], axes=[1]>(a)"
    for rest, left in (("Slice<starts=[1], ends=[2], axes=[0]>(a)", ["x", "x"]), ("Relu(a)", ["x", "a"])):
        proto = untyped(f"(float[A, B] x) => (float[] y, float[] z) {{ {first} z = {rest} }}", 9)
        assert [node.input[0] for node in nodes(cleaned(proto, {"x": floats(5, 5)}).model, "Slice")] == left


TYPES = {"bool": 9, "int8": 3, "uint8": 2, "int32": 6, "int64": 7, "float16": 10, "float": 1, "double": 11}


@pytest.mark.parametrize("source", TYPES)
def test_every_pair_of_casts_keeps_its_values(source):
    pairs = list(itertools.product(TYPES, TYPES))
    outputs = ", ".join(f"{last}[] {middle}_{last}" for middle, last in pairs)
    body = " ".join(f"to_{middle} = Cast<to={TYPES[middle]}>(x)" for middle in TYPES)
    body += " ".join(f" {middle}_{last} = Cast<to={TYPES[last]}>(to_{middle})" for middle, last in pairs)
    values = np.array([0, 1, -1, 127, 200, 2049, 2**24 + 1, 2**53 + 1] if "int" in source else [0, 1, 0.3, 100.7])
    feed = {"x": values.astype(onnx.helper.tensor_dtype_to_np_dtype(TYPES[source]))}
    result = cleaned(untyped(f"({source}[N] x) => ({outputs}) {{ {body} }}"), feed).model
    [back] = [node for node in result.graph.node if node.output[0] == f"double_{source}"]
    assert back.op_type == ("Cast" if source == "int64" else "Identity")


SMALL = {"v0": [0], "v1": [1], "row": floats(6), "split": [0, 2, 3, 4]}
SMALL |= {"w": floats(1, 6, 6), "r": floats(1, 6, 2), "state": [1, 4, 2], "zero": np.float32(0), "one": np.float32(1)}


@pytest.mark.parametrize(
    ("body", "left"),
    [
        ("n = Neg(x) a = Concat<axis=-1>(x, n) y = Concat<axis=2>(a, x)", "Neg Concat"),
        ("a = Concat<axis=0>(x, x) y = Concat<axis=1>(a, a)", "Concat Concat"),
        ("a = ReduceSum<keepdims=0>(x, v1) y = Unsqueeze(a, v1)", "ReduceSum"),
        ("a = ReduceMax(x, v1) y = Squeeze(a, v1)", "ReduceMax"),
        ("a = ReduceSum<keepdims=0>(x, v1) y = Unsqueeze(a, v0)", "ReduceSum Unsqueeze"),
        ('s = Shape(x) z = Resize<mode="linear">(x, "", "", s) y = Neg(z)', "Neg"),
        ('s = Constant<value_floats=[1.0, 1.0, 1.0]>() z = Resize(x, "", s) y = Neg(z)', "Neg"),
        ('s = Constant<value_floats=[1.0, 1.0, 1.1]>() z = Resize(x, "", s) y = Neg(z)', "Resize Neg"),
        ("s = Shape(x) e = Expand(row, s) y = Sub(e, x)", "Sub"),
        ("s = Shape(x) e = Expand(row, s) y = Sub(e, row)", "Shape Expand Sub"),
        (
            "a = Transpose<perm=[0, 2, 1]>(x) b = Reshape(a, split) y = Transpose<perm=[0, 1, 3, 2]>(b)",
            "Reshape Transpose",
        ),
        ("a = Transpose(x) b = Unsqueeze(a, v1) y = Transpose<perm=[3, 1, 2, 0]>(b)", "Reshape"),
        ('h = Expand(zero, state) y = GRU<hidden_size=2>(x, w, r, "", "", h)', "GRU"),
        ('h = Expand(one, state) y = GRU<hidden_size=2>(x, w, r, "", "", h)', "GRU"),
    ],
)
def test_what_is_left(body, left):
    proto = untyped(f"(float[N, 4, 6] x) => (float[] y) {{ {body} }}", **SMALL)
    result = cleaned(proto, {"x": floats(3, 4, 6)}, verify=True).model
    assert [node.op_type for node in result.graph.node] == left.split()
    assert all(len(node.input) == (3 if "zero" in body else 6) for node in nodes(result, "GRU"))


def test_a_small_generated_constant_is_stored():
    text = "(float[1] x) => (float[] y) { c = ConstantOfShape<value=float[1] {2}>(s) y = Mul(x, c) }"
    assert ops(cleaned(untyped(text, s=[64, 64]), {"x": floats(1)}).model) == {"Mul": 1}


FUNCTION = '<domain: "my", opset_import: ["" : 18, "my" : 1]>'


def test_functions_are_cleaned_with_what_all_their_calls_agree_on():
    proto = untyped(f"""(float[N, 6] x) => (float[] y) {{ a = my.Outer(x) y = my.Outer(a) }}
        {FUNCTION} Outer (v) => (w) {{ i = Identity(v) w = my.Inner(i) }}
        {FUNCTION} Inner (v) => (w) {{ dead = Cos(v) c = Cast<to=1>(v) k = Constant<value_float=4.0>() r = Sqrt(k)
            s = Shape(c) same = Reshape(c, s) a = Sin(same) b = Sin(same) m = Mul(a, r) w = Add(m, b) }}""")
    result = cleaned(proto, {"x": floats(3, 6)}, verify=True).model
    assert ops(result) == {"Outer": 2, "Inner": 1, "Constant": 1, "Sin": 1, "Mul": 1, "Add": 1}
    assert transform(result, "cleanup", verify=False).report.steps[0].verdict == "unchanged"


def test_what_differs_between_calls_stays_in_a_function():
    proto = untyped(f"""(float[2, 3] x, int32[3, 3] n) => (float[] y, float[] z)
        {{ y = my.F<perm=[0, 1], slope=0.5>(x) z = my.F<perm=[1, 0], slope=2.0>(n) }}
        {FUNCTION} F <perm, slope> (v) => (w) {{ c = Cast<to=1>(v) a = Transpose<perm: ints = @perm>(c)
            b = Transpose<perm=[1, 0]>(a) s = Shape<end=1>(v) f = Cast<to=1>(s) k = Constant<value_float=-1.0>()
            l = LeakyRelu<alpha: float = @slope>(k) j = Constant<value_float: float = @slope>() e = Exp(j)
            w = Sum(b, f, l, e) }}""")
    feed = {"x": floats(2, 3), "n": np.arange(9, dtype=np.int32).reshape(3, 3)}
    assert ops(cleaned(proto, feed, verify=True).model) == ops(proto)


def test_a_function_that_only_hands_on_its_input_or_a_constant_keeps_its_outputs():
    proto = untyped(f"""(float[N] x) => (float[] y, float[] z, float[] u) {{ y, z, u = my.F(x) }}
        {FUNCTION} F (v) => (a, b, c) {{ i = Identity(v) a = Identity(i) k = Constant<value_float=4.0>() b = Sqrt(k) c = Sqrt(k) }}""")
    assert not ops(cleaned(proto, {"x": floats(3)}, verify=True).model)["Sqrt"]
