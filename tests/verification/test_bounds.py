"""Every value that ONNX Runtime gives lies within the bounds that the verifier derives."""

import math

import numpy as np
import onnx
import pytest
from builders import floats, model, session

from onnx_gpt2_tools.storage.snapshot import Snapshot
from onnx_gpt2_tools.verification import soundness
from onnx_gpt2_tools.verification.changes import bounds
from onnx_gpt2_tools.verification.changes.bounds import Bounds
from onnx_gpt2_tools.verification.circuit import Circuit

F = np.float32
SIZE = 64
# Each step reads the operands a, b and c, which are all [1, 4, 4, 4].
ELEMENTWISE = "Abs Ceil Cos Erf Exp Floor Gelu HardSigmoid HardSwish Identity Log Mish Neg Reciprocal Relu Round Sigmoid Sign Sin Softplus Softsign Sqrt Tanh"
ALONG_AXES = "GlobalAveragePool GlobalMaxPool Hardmax LogSoftmax LpNormalization Softmax Trilu ArgMax ArgMin Flatten Transpose Shape Size NonZero"
FLOAT_STEPS = [f"y = {op}(a)" for op in f"{ELEMENTWISE} {ALONG_AXES}".split()]
FLOAT_STEPS += [f"y = Reduce{kind}(a, last)" for kind in ("L1", "L2", "Max", "Mean", "Min", "Sum", "SumSquare")]
FLOAT_STEPS += [f"y = {op}(a, b)" for op in ("Add", "Sub", "Mul", "Div", "MatMul", "Less", "Greater", "Mod<fmod = 1>")]
FLOAT_STEPS += [f"y = {op}(a, b, c)" for op in ("Sum", "Mean", "Max", "Min", "Concat<axis = 1>")]
FLOAT_STEPS += [f"y = Cast<to = {element}>(a)" for element in (2, 3, 6, 7, 9, 10, 11)]
FLOAT_STEPS += [
    "y = Mul(a, a)",
    "y = Pow(a, two)",
    "y = Pow(a, three)",
    "low = ReduceMin<keepdims = 0>(b) high = ReduceMax<keepdims = 0>(c) y = Clip(a, low, high)",
    "t = Less(a, b) y = Not(t)",
    "t = Greater(a, b) y = Where(t, b, c)",
    "t = Less(a, b) f = Cast<to = 1>(t) y = Sub(c, f)",
    "y = CumSum(a, axis)",
    "y, places = TopK(a, pair)",
    "y, rest = Split<axis = 1, num_outputs = 2>(a)",
    "y, mask = Dropout(a)",
    "y = Pad(a, pads)",
    "y = Pad(a, pads, three)",
    "y = MaxPool<kernel_shape = [2, 2]>(a)",
    "y = AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1], count_include_pad = 1>(a)",
    'y = Resize<mode = "linear">(a, "", scales)',
    'y = Resize<mode = "cubic">(a, "", scales)',
    'y = Resize<mode = "linear", coordinate_transformation_mode = "tf_crop_and_resize", extrapolation_value = 99.0>(a, roi, scales)',
    "y = MatMul(a, matrix)",
    "y = MatMul(a, bias)",
    "m = Flatten<axis = 3>(a) y = Gemm(m, matrix, bias)",
    "m = Flatten<axis = 3>(a) y = Gemm<transB = 1>(m, matrix, bias)",
    "m = Flatten<axis = 3>(a) y = Gemm<alpha = 9.0>(m, matrix, bias)",
    "m = Flatten<axis = 3>(a) y = Gemm<beta = 99.0>(m, matrix, bias)",
    "y = Conv<pads = [1, 1, 1, 1]>(a, kernel, bias)",
    "p = ReduceMax<keepdims = 0>(a) q = ReduceMin<keepdims = 0>(b) t = Less(p, q) "
    "y = If(t) <then_branch = g1() => (float[1, 4, 4, 4] u) { u = Neg(b) }, else_branch = g2() => (float[1, 4, 4, 4] v) { v = Abs(c) }>",
]
INTEGER_STEPS = [f"y = {op}(a, b)" for op in ("Add", "Sub", "Mul", "Max", "Min")]
INTEGER_STEPS += ["y = Neg(a)", "y = Abs(a)", "y = Mul(a, a)", "y = Cast<to = 2>(a)", "y = Cast<to = 9>(a)"]
INTEGER_STEPS += [f"d = Max(b, least) y = {op}(a, d)" for op in ("Div", "Mod", "Mod<fmod = 1>")]
WEIGHTS = {"two": F(2), "three": F(3), "axis": 3, "last": [3], "pair": [2], "pads": [0, 0, 0, 1] * 2}
WEIGHTS |= {"scales": F([1, 1, 2, 2]), "roi": F([0, 0, -1, -1, 1, 1, 2, 2]), "bias": floats(4)}
WEIGHTS |= {"matrix": floats(4, 4) * F([[9], [1], [1], [1]]), "kernel": floats(4, 4, 3, 3)}


def inner_values(proto, feeds):
    """All that each tensor of the main graph holds on these feeds."""
    exposed = onnx.ModelProto.FromString(proto.SerializeToString())
    names = [name for node in proto.graph.node for name in node.output]
    exposed.graph.ClearField("output")
    exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    runner = session(exposed)
    runs = [runner.run(None, feed) for feed in feeds]
    return {name: np.concatenate([np.ravel(run[index]) for run in runs]) for index, name in enumerate(names)}


def assert_within_bounds(proto, feeds, slack=0.0):
    derived = Bounds(Circuit(Snapshot(proto)))
    for name, values in inner_values(proto, feeds).items():
        low, high = derived.of(name)
        finite = values[np.isfinite(values)].astype(float)
        margin = slack * np.maximum(1, np.abs(finite))
        assert ((low <= finite + margin) & (finite - margin <= high)).all(), (
            name,
            low,
            high,
            finite.min(),
            finite.max(),
        )


def on_random_operands(steps, dtype, ends, seed):
    """One graph of all the steps, whose operands are clipped to random intervals; and feeds that get to their ends."""
    random = np.random.default_rng(seed)
    lines = [f"{name} = Clip(x{name}, {name}_low, {name}_high)" for name in "abc"]
    limits = {}
    for name in "abc":
        limits[f"{name}_low"], limits[f"{name}_high"] = np.sort(random.choice(ends, 2)).astype(dtype)
    element = "float" if dtype is F else np.dtype(dtype).name
    inputs = ", ".join(f"{element}[1, 4, 4, 4] x{name}" for name in "abc")
    proto = model(f"({inputs}) => ({element} a) {{ {' '.join(lines)} }}", 20, least=dtype(1), **limits, **WEIGHTS)
    for number, step in enumerate(steps):
        nodes = model(f"() => () {{ {step} }}", 20).graph.node
        own = {name: f"{name} of step {number}: {step}" for node in nodes for name in node.output}
        for node in nodes:
            node.input[:] = [own.get(name, name) for name in node.input]
            node.output[:] = [own[name] for name in node.output]
        proto.graph.node.extend(nodes)
    far = min(1e3, np.iinfo(dtype).max) if dtype is not F else 1e3
    draws = [lambda: random.choice([-far, far], SIZE), lambda: random.uniform(min(ends), max(ends), SIZE)] * 3
    draws += [lambda: np.full(SIZE, random.choice([-far, far]))] * 8
    return proto, [{f"x{name}": draw().astype(dtype).reshape(1, 4, 4, 4) for name in "abc"} for draw in draws]


@pytest.mark.parametrize("seed", range(24))
def test_each_rule_holds_for_floats(seed):
    # The kernels approximate, and add up in an order of their own.
    assert_within_bounds(*on_random_operands(FLOAT_STEPS, F, [-9, -2.5, -1, -0.3, 0, 0.4, 1, 2, 7.5], seed), slack=1e-5)


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64])
def test_each_rule_holds_for_integers(dtype):
    steps = [
        step for step in INTEGER_STEPS if dtype is not np.int8 or step.startswith(("y = Neg", "y = Abs", "y = Cast"))
    ]
    for seed in range(16):
        assert_within_bounds(*on_random_operands(steps, dtype, [-128, -7, -1, 0, 1, 3, 12, 127], seed))


def test_every_op_with_a_rule_of_its_own_is_among_the_steps():
    tested = {node.op_type for step in FLOAT_STEPS for node in model(f"() => () {{ {step} }}", 20).graph.node}
    others = {op for op in soundness.FIXED_BOUNDS if soundness.FIXED_BOUNDS[op] != (0, 1)} - {"NonMaxSuppression"}
    assert bounds._RULES.keys() | soundness.RISING.keys() | others <= tested


BYTES = {"x": np.arange(256, dtype=np.uint8)}
SPREAD = {"x": np.linspace(-50, 50, 256, dtype=F)}
TRAPS = {
    "bytes that wrap around": ("(uint8[256] x) => (uint8[256] y) { y = Add(x, k) }", np.uint8(100), BYTES),
    "a product that overflows": (
        "(uint8[256] x) => (int32[256] y) { a = Cast<to = 6>(x) y = Mul(a, k) }",
        np.int32(2**24),
        BYTES,
    ),
    "a product that rounds up to a step": (
        "(float[256] x) => (float[256] y) <float ten = {10}> { a = Min(x, k) b = Mul(a, ten) y = Floor(b) }",
        F(0.7),
        SPREAD,
    ),
    "a cast that rounds down": (
        "(float[256] x) => (float16[256] y) { a = Max(x, k) y = Cast<to = 10>(a) }",
        F(0.1),
        SPREAD,
    ),
    "a NaN among the constants": ("(float[256] x) => (bool[2, 256] y) { y = Less(x, k) }", F([[np.nan], [5]]), SPREAD),
    "weights that a cast enlarges": (
        "(float[256] x) => (float y) { b = Cast<to = 9>(k) w = Cast<to = 1>(b) a = Sigmoid(x) y = MatMul(a, w) }",
        np.full(256, 0.01, F),
        SPREAD,
    ),
    "the lowest int8 as a weight": (
        "(float[256] x) => (float y) { w = Cast<to = 1>(k) a = Sigmoid(x) y = MatMul(a, w) }",
        np.full(256, -128, np.int8),
        SPREAD,
    ),
}


@pytest.mark.parametrize("name", TRAPS)
def test_bounds_allow_for_how_a_type_really_computes(name):
    text, constant, feed = TRAPS[name]
    assert_within_bounds(model(text, k=constant), [feed])


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("a = Sigmoid(x) b = Tanh(x) y = Sub(a, b)", (-1, 2)),
        ("a = Tanh(x) y = Mul(a, a)", (0, 1)),
        ("a = Relu(x) b = Neg(a) y = Exp(b)", (0, 1)),
        ("a = Sigmoid(x) y = Selu(a)", (-math.inf, math.inf)),
        ("y = mine.Sigmoid(x)", (-math.inf, math.inf)),
    ],
)
def test_bounds_are_tight_where_there_is_a_rule_and_open_where_there_is_none(body, expected):
    proto = model(f"(float[N] x) => (float[N] y) {{ {body} }}", domains=', "mine" : 1')
    assert Bounds(Circuit(Snapshot(proto))).of("y") == expected
