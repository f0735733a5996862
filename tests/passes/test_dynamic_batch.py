"""dynamic-batch, against the original on the rows in groups of its own size."""

import itertools
from collections import Counter
from dataclasses import dataclass

import numpy as np
import onnx
import pytest
from builders import floats, gpt2_feed, inference_gpt2, model, nodes, ops, run, session

from onnx_gpt2_tools import InputError, MismatchError, RefusedError, protos, transform
from onnx_gpt2_tools.passes.interface.batch import DynamicBatch

END = 2**63 - 1


def traced(text, size, opset=18, **constants):
    """B stands for the traced size. Tuples are the dims of random weights, and functions are given the size."""
    given = {name: value(size) if callable(value) else value for name, value in constants.items()}
    arrays = {name: floats(*value) if isinstance(value, tuple) else np.asarray(value) for name, value in given.items()}
    return model(text.replace("[B", f"[{size}").replace(" B,", f" {size},"), opset, **arrays)


def declared(proto):
    return {info.name: protos.dims(info.type) for info in (*proto.graph.input, *proto.graph.output)}


def rows_for(proto, count, length=5):
    random, feed = np.random.default_rng(count), {}
    for info in protos.required_inputs(proto):
        dims = [count if dim == "batch" else dim if isinstance(dim, int) else length for dim in protos.dims(info.type)]
        is_float = info.type.tensor_type.elem_type == onnx.TensorProto.FLOAT
        feed[info.name] = random.standard_normal(dims).astype("f") if is_float else random.integers(0, 3, dims)
    return feed


def assert_takes_any_batch(old, new, size):
    """Each row gives what it gave in a group of copies of itself."""
    onnx.checker.check_model(new, full_check=True)
    axes = {name: dims.index("batch") for name, dims in declared(new).items() if "batch" in dims}
    before = session(old)
    for count, optimised in ((1, False), (3, False), (5, True)):
        feed = rows_for(new, count, length=4 + count)
        groups = [
            before.run(
                None, {name: x.take([row] * size, axes[name]) if name in axes else x for name, x in feed.items()}
            )
            for row in range(count)
        ]
        for info, actual, parts in zip(new.graph.output, session(new, optimised).run(None, feed), zip(*groups)):
            axis = axes[info.name]
            rows = [part.take([0], axis) if part.ndim == actual.ndim else part[None] for part in parts]
            np.testing.assert_allclose(actual, np.concatenate(rows, axis), rtol=1e-4, atol=1e-4, strict=True)


MODELS = {
    "flatten": (
        "(float[B, 4, 4] x) => (float[B, 4] y) { f = Reshape(x, flat) y = MatMul(f, w) }",
        {"flat": lambda b: [b, -1], "w": (16, 4)},
    ),
    "heads, with the tokens first": (
        """(float[B, 4, 16] x) => (float[B, 4, 16] y) {
            t = Transpose<perm=[1, 0, 2]>(x) h = Reshape(t, heads) q = Transpose<perm=[1, 0, 2]>(h)
            k = Transpose<perm=[1, 2, 0]>(h) s = MatMul(q, k) b = Add(s, bias) p = Softmax(b) m = MatMul(p, q)
            u = Transpose<perm=[1, 0, 2]>(m) f = Reshape(u, flat) g = Gemm(f, w) r = Reshape(g, back)
            y = Transpose<perm=[1, 0, 2]>(r) }""",
        {
            "heads": lambda b: [4, b * 4, 4],
            "flat": lambda b: [4 * b, 16],
            "back": lambda b: [4, b, 16],
            "bias": lambda b: np.tile(floats(4, 4, 4), (b, 1, 1)),
            "w": (16, 16),
        },
    ),
    "class token": (
        "(float[B, 3, 4] x) => (float[B, 4, 4] y) { y = Concat<axis=1>(token, x) }",
        {"token": lambda b: np.tile(floats(1, 1, 4), (b, 1, 1))},
    ),
    "computed class token, free length": (
        """(float[B, T, 4] x) => (float[B, U, 4] y) { n = Shape<end=1>(x) dims = Concat<axis=0>(n, ones)
            all = Expand(token, dims) c = Concat<axis=1>(all, x) s = Shape(c) f = Reshape(c, flat) g = MatMul(f, w)
            y = Reshape(g, s) }""",
        {"token": (1, 1, 4), "ones": [1, 1], "flat": [-1, 4], "w": (4, 4)},
    ),
    "recurrent state": (
        """(float[B, 5, 3] x) => (float[1, B, 2] y) {
            t = Transpose<perm=[1, 0, 2]>(x) all, y = GRU<hidden_size=2>(t, w, r, , , state) }""",
        {"w": (1, 6, 3), "r": (1, 6, 2), "state": lambda b: np.tile(floats(1, 1, 2), (1, b, 1))},
    ),
    "resize": (
        '(float[B, 2, 2, 2] x) => (float[B, 2, 4, 4] y) { y = Resize<mode="linear">(x, , , sizes) }',
        {"sizes": lambda b: [b, 2, 4, 4]},
    ),
    "a slice that ends at the batch": (
        "(float[B, 6] x) => (float[B, 2] y) { y = Slice(x, starts, ends) }",
        {"starts": [0, 2], "ends": lambda b: [b, 4]},
    ),
    "two batches stacked": (
        """(float[B, 3] x) => (float[B, 3] y) { n = Neg(x) both = Concat<axis=0>(x, n, x) e = Exp(both)
            a, rest = Split(e, parts) b = Slice(rest, zero, one_batch) y = Sub(a, b) }""",
        {"parts": lambda b: [b, 2 * b], "zero": [0], "one_batch": lambda b: [b]},
    ),
    "the last token, by a flat index": (
        """(float[B, 3, 2] x) => (float[B, 2] y) {
            s = ReduceSum<keepdims=0>(x, two) last = ArgMax<axis=1, keepdims=0>(s) f = Reshape(x, flat) index = Add(last, starts) y = Gather(f, index) }""",
        {"flat": [-1, 2], "two": [2], "starts": lambda b: np.arange(b) * 3},
    ),
    "indexed by row": (
        "(float[B, 3] x) => (float[B, 2] y) { y = GatherND(x, index) }",
        {"index": lambda b: [[[row, 2], [row, -3]] for row in range(b)]},
    ),
    "assigned by row": (
        "(float[B, 3] x) => (float[B, 4, 3] y) { y = ScatterND(zeros, index, x) }",
        {"index": lambda b: [[row, 2] for row in range(b)], "zeros": lambda b: np.zeros((b, 4, 3), "f")},
    ),
    "squeezed without axes": (
        "(float[B, 3, 1] x) => (float[B, 3] y) { s = Squeeze(x) e = Exp(s) y = Reshape(e, back) }",
        {"back": lambda b: [b, 3]},
    ),
    "a gain as long as the batch": (
        "(float[B, 3, B, 2] x, float[B] gain) => (float[B, 3, B, 2] y) { g = Unsqueeze(gain, one) y = Mul(x, g) }",
        {"one": [1]},
    ),
    "a squeeze that is written as an If": (
        """(float[B, 1] x) => (float[B] y) { dim = Shape<start=1>(x) is_one = Equal(dim, one)
            y = If(is_one) <then_branch = a() => (float[B] s) { s = Squeeze(x, one) },
                else_branch = b() => (float[B] t) { t = ReduceSum<keepdims=0>(x, one) }> }""",
        {"one": [1]},
    ),
    "a loop over the tokens": (
        """(float[B, 5, 3] x) => (float[B, 3] y, float[5, B, 3] all) {
            y, all = Loop(five, , zeros) <body = g(int64 i, bool go, float[B, 3] h) => (bool on, float[B, 3] next,
                float[B, 3] seen) { on = Identity(go) t = Gather<axis=1>(x, i) s = Add(t, h) f = Reshape(s, flat)
                e = Tanh(f) next = Reshape(e, back) seen = Neg(next) }> }""",
        {"five": 5, "zeros": lambda b: np.zeros((b, 3), "f"), "flat": lambda b: [b * 3], "back": lambda b: [b, 3]},
    ),
    "a scan": (
        """(float[B, 5, 3] x) => (float[B, 5, 3] y) {
            last, y = Scan(zeros, x) <num_scan_inputs=1, scan_input_axes=[1], scan_output_axes=[1],
                body = g(float[B, 3] h, float[B, 3] t) => (float[B, 3] next, float[B, 3] seen) {
                    next = Add(h, t) seen = Softmax(next) }> }""",
        {"zeros": lambda b: np.zeros((b, 3), "f")},
    ),
    "a switch that all rows share": (
        """(float[B, 2, 3] x, int64 mode) => (float[B, 6] y) { is_on = Cast<to=9>(mode)
            y = If(is_on) <then_branch = a() => (float[B, 6] s) { s = Reshape(x, flat) },
                else_branch = b() => (float[B, 6] t) { t = Identity(zeros) }> }""",
        {"flat": lambda b: [b, 6], "zeros": lambda b: np.zeros((b, 6), "f")},
    ),
}


@pytest.mark.parametrize("size", [1, 2, 4])
@pytest.mark.parametrize("name", MODELS)
def test_what_holds_the_batch_is_freed(name, size):
    text, constants = MODELS[name]
    old = traced(text, size, **constants)
    new = transform(old, "dynamic-batch").model
    assert (ops(new)["Loop"], ops(new)["Scan"]) == (ops(old)["Loop"], ops(old)["Scan"])
    assert_takes_any_batch(old, new, size)


ONE_ROW = {
    "a transpose that became a reshape": ("r = Reshape(x, a) t = Softmax<axis=0>(r) y = Reshape(t, b)", [1, 3, 2]),
    "vectors": ("v = Reshape(x, flat) m = MatMul(v, w) p = Softmax<axis=0>(m) y = Reshape(p, b)", [1, 3, 2]),
    "flattened without the batch": ("r = Squeeze(x, first) f = Flatten<axis=0>(r) y = Softmax(f)", [1, 6]),
    "scalars": ("v = Reshape(x, flat) s = Gather(v, two) y = Mul(x, s)", [1, 2, 3]),
    "the first row": ("r = Gather(x, zero) t = Transpose(r) y = Unsqueeze(t, first)", [1, 3, 2]),
    "broadcast against tokens": ("m = ReduceMean<keepdims=0>(x, second) y = Sub(x, m)", [1, 2, 3]),
    "an output without the batch": ("r = Squeeze(x, first) y = ReduceSum<keepdims=0>(r, first)", [3]),
}


@pytest.mark.parametrize("name", ONE_ROW)
def test_code_that_was_written_for_one_row(name):
    body, dims = ONE_ROW[name]
    constants = {
        "a": [3, 2],
        "b": [1, 3, 2],
        "flat": [-1],
        "w": (6, 6),
        "two": 2,
        "zero": 0,
        "first": [0],
        "second": [1],
    }
    old = traced(f"(float[1, 2, 3] x) => (float{dims} y) {{ {body} }}", 1, **constants)
    assert_takes_any_batch(old, transform(old, "dynamic-batch").model, 1)


def random_model(seed, size):
    """A chain of ops that keep the rows apart, written for one batch size. Each dim is a list of factors."""
    random, lines, constants = np.random.default_rng(seed), ["v0 = Identity(x)"], {}
    dims = [["B"], [2], [3], [2]]

    def sizes(dims):
        return [int(np.prod([size if factor == "B" else factor for factor in dim])) for dim in dims]

    def add(op, *arrays):
        names = [f"c{len(constants) + number}" for number in range(len(arrays))]
        constants.update(zip(names, map(np.asarray, arrays)))
        lines.append(f"v{len(lines)} = " + op.format(*names, x=f"v{len(lines) - 1}"))

    def regroup(groups):
        target = sizes(groups)
        target[random.integers(len(target))] = -1
        add("Reshape({x}, {0})", target if random.random() < 0.5 else sizes(groups))
        return groups

    for _ in range(8):
        free = [axis for axis, dim in enumerate(dims) if "B" not in dim and (size > 1 or sizes(dims)[axis] > 1)]
        kind, axis = int(random.integers(9)), int(random.choice(free or [-1]))
        if kind < 2 or not free:
            factors = [factor for dim in dims for factor in dim]
            cuts = [0, *sorted(random.integers(0, len(factors) + 1, random.integers(4))), len(factors)]
            dims = regroup([factors[start:end] for start, end in itertools.pairwise(cuts)])
        elif kind == 2:
            perm = random.permutation(len(dims)).tolist()
            add(f"Transpose<perm={perm}>({{x}})")
            dims = [dims[axis] for axis in perm]
        elif kind in (3, 4):
            factors = [factor for dim in dims for factor in dim]
            table = floats(*(1 if factor == "B" else factor for factor in factors), seed=seed)
            table = np.broadcast_to(table, sizes([[factor] for factor in factors])).reshape(sizes(dims))
            add("Add({x}, {0})" if kind == 3 else f"Concat<axis={axis}>({{0}}, {{x}})", table)
            dims[axis] = [2] * (kind == 4) + dims[axis]
        elif kind == 5:
            add(f"Softmax<axis={axis}>({{x}})")
        elif kind == 6:
            add("ReduceMax({x}, {0})", [axis])
            lines.append(f"v{len(lines)} = Sub(v{len(lines) - 2}, v{len(lines) - 1})")
        elif kind == 7 and len(dims) - 1 in free:
            add("MatMul({x}, {0})", floats(sizes(dims)[-1], 2, seed=seed))
            dims[-1] = [2]
        else:
            add(f"Gather<axis={axis}>({{x}}, {{0}})", [-1, 0, 0])
            dims[axis] = [3]
    dims = regroup([[factor] for dim in dims for factor in dim])
    perm = sorted(range(len(dims)), key=lambda axis: dims[axis] != ["B"])
    result = sizes([dims[axis] for axis in perm])
    lines.append(f"y = Transpose<perm={perm}>(v{len(lines) - 1})")
    return model(f"(float[{size}, 2, 3, 2] x) => (float{result} y) {{ {' '.join(lines)} }}", 18, **constants)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_random_chains(size):
    for seed in range(25):
        old = random_model(seed, size)
        assert_takes_any_batch(old, transform(old, "dynamic-batch", verify=False).model, size)


@pytest.mark.parametrize(
    ("body", "size", "says"),
    [
        ("[mean] m = ReduceMean(x, first) y = Sub(x, m)", 4, "not independent: ReduceMean node 'mean'"),
        ("[mean] m = ReduceMean(x, first) y = Sub(x, m)", 1, "not independent: ReduceMean node 'mean'"),
        ("m = ReduceMax(x) y = Div(x, m)", 1, "not independent: ReduceMax"),
        ("y = Softmax<axis=0>(x)", 2, "not independent: Softmax"),
        ("t = Transpose(x) g = MatMul(x, t) y = MatMul(g, x)", 1, "not independent: MatMul"),
        ("t = Transpose(x) y = Add(x, t)", 4, "not independent: Add"),
        ("r = Gather(x, first) y = Add(x, r)", 4, "not independent: Gather"),
        ("y = Gather(x, swap)", 2, "not independent: Gather"),
        ("y = Add(x, table)", 4, "not independent of their place in the batch: Add"),
        (
            "n = Cast<to=7>(x) m = Add(n, numbers) y = Cast<to=1>(m)",
            4,
            "not independent of their place in the batch: Add",
        ),
        ("q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z)", 1, "one scale from all of them"),
        (
            """r = Gather(x, first) v = Gather<axis=1>(r, first) c = Cast<to=9>(v) y = If(c) <
                then_branch = a() => (float[B, 4] s) { s = Neg(x) }, else_branch = b() => (float[B, 4] t) { t = Abs(x) }>""",
            1,
            "not independent: they decide together what If",
        ),
        ("r = RandomNormal<shape=[1, 4]>() y = Add(x, r)", 1, "RandomNormal .* all rows would share"),
    ],
)
def test_rows_that_are_not_independent_are_refused_without_verification(body, size, says):
    constants = {"first": [0], "swap": [1, 0], "table": (4, 4), "numbers": np.arange(4)[:, None]}
    with pytest.raises(RefusedError, match=says):
        transform(
            traced(f"(float[B, 4] x) => (float[B, 4] y) {{ {body} }}", size, **constants), "dynamic-batch", verify=False
        )


def test_an_index_cannot_reach_into_another_row():
    text = (
        "(float[B, 3] x, int64[B] last) => (float[B] y) { f = Reshape(x, flat) i = Add(last, starts) y = Gather(f, i) }"
    )
    constants = {"flat": [-1], "starts": lambda b: np.arange(b) * 3}
    new, x = transform(traced(text, 1, **constants), "dynamic-batch").model, floats(2, 3)
    assert run(new, {"x": x, "last": np.array([-1, 0])})[0].tolist() == [x[0, 2], x[1, 0]]
    with pytest.raises(Exception, match="out of data bounds"):
        run(new, {"x": x, "last": np.array([3, 0])})
    with pytest.raises(RefusedError, match="not independent, since their order"):  # in which it could
        transform(traced(text, 2, **constants), "dynamic-batch")


def test_a_broadcast_number_has_no_batch():
    old = traced("(float[1, 3] x, float[1] heat) => (float[1, 3] y) { y = Div(x, heat) }", 1)
    assert declared(transform(old, "dynamic-batch").model) == {"x": ["batch", 3], "heat": [1], "y": ["batch", 3]}


STATEFUL = """(float[5, B, 3] x, float[1, B, 2] state) => (float[1, B, 2] y) {
    all, y = GRU<hidden_size=2>(x, w, r, , , state) }"""


@pytest.mark.parametrize("options", ["axis=1", "inputs=x.1+state.-2", "inputs=x+state:axis=1"])
def test_options_name_inputs_and_axes(options):
    old = traced(STATEFUL, 2, w=(1, 6, 3), r=(1, 6, 2))
    assert_takes_any_batch(old, transform(old, f"dynamic-batch:{options}").model, 2)
    assert declared(transform(old, f"dynamic-batch:{options}:dim=n").model)["y"] == [1, "n", 2]


@pytest.mark.parametrize("size", [1, 2])
def test_a_state_has_its_batch_on_its_second_axis(size):
    text = STATEFUL.replace("5, B,", "B, 5,").replace("all, y", "t = Transpose<perm=[1, 0, 2]>(x) all, y")
    old = traced(text.replace(">(x, w", ">(t, w"), size, w=(1, 6, 3), r=(1, 6, 2))
    new = transform(old, "dynamic-batch").model
    assert declared(new)["state"] == [1, "batch", 2]
    assert_takes_any_batch(old, new, size)


@pytest.mark.parametrize(
    ("options", "error", "says"),
    [
        ("", RefusedError, "taken to be axis 0 of 'x'.*inputs=NAME.AXIS"),
        (":inputs=x.1", RefusedError, "its own part of 'state'"),
        (":inputs=stat", InputError, "Did you mean 'state'"),
        (":inputs=x.3", InputError, "no axis 3"),
        (":inputs=x+state.1", InputError, "unlike batch sizes, 2, 5"),
        (":dim=8", InputError, "static-shapes"),
    ],
)
def test_wrong_options(options, error, says):
    with pytest.raises(error, match=says):
        transform(traced(STATEFUL, 2, w=(1, 6, 3), r=(1, 6, 2)), f"dynamic-batch{options}")


@pytest.mark.parametrize("before", ["cleanup", "optimize"])
def test_one_fixed_size_becomes_another(before):
    static = transform(inference_gpt2(), f"static-shapes:batch=2:sequence=6,{before}", verify=False).model
    new = transform(static, "dynamic-batch,static-shapes:batch=8").model
    assert declared(new)["logits"] == [8, 6, 97]
    np.testing.assert_allclose(run(new, gpt2_feed(8))[0], run(inference_gpt2(), gpt2_feed(8))[0], atol=2e-5)


@pytest.mark.parametrize("name", ["flatten", "resize"])
def test_a_batch_that_is_only_labelled_as_free(name):
    text, constants = MODELS[name]
    old = traced(text.replace("[B", "[N"), 1, **constants)
    new = transform(old, "dynamic-batch").model
    assert_takes_any_batch(old, new, 1)
    assert transform(new, "dynamic-batch").report.steps[0].verdict == "unchanged"


def test_a_classifier_that_gives_maps():
    text = """(float[1, 2] x) => (int64[1] label, seq(map(int64, float)) chances) {
        label, scores = ai.onnx.ml.LinearClassifier<coefficients=[1.0, 0.0, 0.0, 1.0], classlabels_ints=[0, 1],
            intercepts=[0.0, 0.0]>(x)
        chances = ai.onnx.ml.ZipMap<classlabels_int64s=[0, 1]>(scores) }"""
    new = transform(model(text, domains=', "ai.onnx.ml" : 3'), "dynamic-batch").model
    labels, chances = run(new, {"x": np.array([[1, 2], [4, 3]], "f")})
    assert (labels.tolist(), chances) == ([1, 0], [{0: 1, 1: 2}, {0: 4, 1: 3}])


def test_an_old_opset_is_kept():
    text, constants = MODELS["class token"]
    old = traced(text, 1, opset=9, **constants)
    new = transform(old, "dynamic-batch").model
    assert protos.opset(new) == 9
    assert_takes_any_batch(old, new, 1)


@dataclass(frozen=True)
class Careless(DynamicBatch):
    """Right at one row, and at no more."""

    def apply(self, model, log):
        promise = super().apply(model, log)
        next(node for node in model.graph if node.op_type == "ReduceSum").resize_inputs(1)
        return promise


def test_each_given_row_is_tried_in_other_company_and_few_twice():
    old = traced("(float[B, 4] x) => (float[B, 4] y) { y = Tanh(x) }", 1)
    feeds = [{"x": np.full((1, 4), row, np.float32)} for row in range(20)]
    tried = transform(old, "dynamic-batch", inputs=feeds, only_inputs=True).report.feeds
    shapes = Counter(feed.inputs["x"] for feed in tried)
    assert shapes == {"float32[1, 4]": 20, "float32[3, 4]": 4, "float32[2, 4]": 4}


def test_verification_runs_other_batch_sizes():
    old = traced("(float[B, 4] x) => (float[B, 4] y) { s = ReduceSum(x, last) y = Sub(x, s) }", 1, last=[1])
    result = transform(old, "dynamic-batch", inputs=[{"x": floats(1, 4)}], only_inputs=True)
    assert {feed.inputs["x"] for feed in result.report.feeds} == {"float32[1, 4]", "float32[2, 4]", "float32[3, 4]"}
    assert len(nodes(result.model, "ReduceSum")) == 1
    with pytest.raises(MismatchError, match=r"float32\[3, 4\]"):
        transform(old, [Careless()])
