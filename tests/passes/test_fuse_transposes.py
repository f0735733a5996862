"""Transposes that move through other ops until they cancel."""

import math
import random

import numpy as np
import onnx
import pytest
from builders import assert_same_outputs, floats, model, nodes, ops, run
from onnx import helper, numpy_helper

from onnx_gpt2_tools import transform

LAST = "Transpose<perm=[0, 2, 3, 1]>"
FIRST = "Transpose<perm=[0, 3, 1, 2]>"
WEIGHTS = {"w": floats(4, 4, 1, 1), "gain": floats(4, seed=1), "shift": floats(4, seed=2), "wide": floats(9, 1, 1, 4)}
WEIGHTS |= {"pads": [0, 1, 2, 0, 0, 3, 0, 0], "one": [1], "last": [-1], "space": [1, 2], "eps": np.float32(1e-5)}
WEIGHTS |= {"w2": floats(4, 4, 1, 1, seed=3)}
WEIGHTS |= {"two": np.float32(2), "starts": np.int32([0, 1]), "ends": np.int32([9, 3]), "halves": [2, 2]}
FEED = {"x": floats(1, 4, 5, 6)}


def built(body, outputs="float[?, ?, ?, ?] y", opset=17):
    return model(f"(float[N, 4, H, W] x) => ({outputs}) {{ {body} }}", opset, **WEIGHTS)


def optimized(original, passes="optimize"):
    result = transform(original, passes, verify=False).model
    onnx.checker.check_model(result, full_check=True)
    assert_same_outputs(original, result, FEED)
    return result


def test_scales_fold_once_the_transposes_around_them_have_cancelled():
    body = f"c = Conv(x, w) t = {LAST}(c) m = Mul(t, gain) a = Add(m, shift) r = Relu(a) f = {FIRST}(r) y = Conv(f, w2)"
    assert ops(transform(built(body), "optimize").model) == {"Conv": 2, "Relu": 1}


def test_residual_blocks_keep_one_transpose_for_an_output_that_is_channels_last():
    body = f"r0 = {LAST}(x)"
    for at in range(3):
        body += f" f{at} = {FIRST}(r{at}) c{at} = Conv(f{at}, w) t{at} = {LAST}(c{at})"
        body += f" a{at} = Add(t{at}, r{at}) r{at + 1} = Relu(a{at})"
    assert ops(optimized(built(body, "float[?, ?, ?, 4] r3"))) == {"Conv": 3, "Add": 3, "Relu": 3, "Transpose": 1}


@pytest.mark.parametrize(
    "between",
    [
        "u = Pad(t, pads)",
        "u = Slice(t, starts, ends)",
        "a, b = Split<axis=3>(t, halves) u = Concat<axis=1>(b, a)",
        "u = Softmax(t)",
        "m = ReduceMean<axes=[1, 2]>(t) s = Sigmoid(m) u = Mul(t, s)",
        "k = Greater(t, gain) u = Where(k, t, shift)",
        "r = Relu(t) dims = Shape(r) ones = Expand(two, dims) back = " + FIRST + "(ones) u = Identity(r)",
    ],
)
def test_a_pair_cancels_around(between):
    original = built(f"t = {LAST}(x) {between} y = {FIRST}(u)")
    assert "Transpose" not in ops(optimized(original))


def test_a_pair_cancels_around_a_reduction_that_drops_an_axis():
    body = f"t = {LAST}(x) s = ReduceSum<keepdims=0>(t, one) y = Transpose<perm=[0, 2, 1]>(s)"
    assert ops(optimized(built(body, "float[?, 4, ?] y"))) == {"ReduceSum": 1}


def test_a_shape_does_not_keep_a_transpose():
    original = built(
        f"t = {LAST}(x) r = Relu(t) y = {FIRST}(r) s = Shape<start=1>(r)", "float[?, 4, ?, ?] y, int64[3] s"
    )
    assert "Transpose" not in ops(optimized(original, "fuse-transposes"))


@pytest.mark.parametrize(
    ("body", "outputs"),
    [
        (f"t = {LAST}(x) y = Relu(t)", ""),
        (f"t = {LAST}(x) r = Add(t, wide) y = Transpose<perm=[3, 0, 1, 2]>(r)", "t"),
        (f"t = {LAST}(x) n = Conv(x, w) u = {LAST}(n) a = Add(t, u) y = Add(a, wide)", "a t u"),
        (f"t = {LAST}(x) m = ReduceMax<axes=[0, 1, 2], keepdims=0>(t) y = Mul(t, m)", ""),
        (f"t = {LAST}(x) d = RandomUniformLike<seed=1.0>(t) y = {FIRST}(d)", ""),
    ],
    ids=["alone", "still needed", "all needed", "operand of a lower rank", "random"],
)
def test_nothing_moves_if_no_transpose_would_go(body, outputs):
    original = built(body, ", ".join(f"float[?, ?, ?, ?] {name}" for name in ["y", *outputs.split()]))
    assert not transform(original, "fuse-transposes", verify=False).report.steps[0].changes


def test_two_small_transposes_do_not_become_a_large_one():
    text = "(float[1, 8] a, float[8, 1] b) => (float[8, 8] y) { s = Transpose(a) t = Transpose(b) y = Add(s, t) }"
    result = transform(model(text), "fuse-transposes").model
    assert [node.op_type for node in result.graph.node] == ["Transpose", "Transpose", "Add"]


def test_a_norm_keeps_its_axis_until_it_is_fused():
    norm = """m = ReduceMean<axes=[-1]>(t) d = Sub(t, m) q = Pow(d, two) v = ReduceMean<axes=[-1]>(q) e = Add(v, eps)
        s = Sqrt(e) n = Div(d, s) u = Mul(n, gain)"""
    result = optimized(built(f"t = {LAST}(x) {norm} y = {FIRST}(u)", opset=13))
    assert ops(result) == {"Transpose": 2, "LayerNormalization": 1}


def test_a_branch_reads_the_layout_that_it_read_before():
    branch = "g () => (float[?, ?, ?, ?] {0}) {{ {0} = {1}(r) }}".format
    body = f"""t = {LAST}(x) r = Relu(t) y = {FIRST}(r) peak = ReduceMax<keepdims=0>(x) high = Greater(peak, two)
        z = If(high) <then_branch = {branch("a", "Neg")}, else_branch = {branch("b", FIRST)}>"""
    result = optimized(built(body, "float[?, ?, ?, ?] y, float[?, ?, ?, ?] z"), "fuse-transposes")
    assert nodes(result, "Relu")[0].input == ["x"]


class RandomGraph:
    """Ops on tensors of 2, 3 and 4 entries an axis, with many Transposes by one perm and by its inverse."""

    def __init__(self, seed):
        self.chance = random.Random(seed)
        self.opset = self.chance.choice([9, 11, 13, 18])
        self.perm = self.chance.sample(range(4), 4)
        self.feed = {"x": floats(*self.chance.choice([(2, 3, 4, 2), (3, 3, 3, 3), (1, 2, 3, 4)]), seed=seed)}
        self.shapes = {"x": self.feed["x"].shape}
        self.nodes = []
        self.constants = []
        steps = [self.transpose] * 5 + [self.unary, self.binary, self.binary, self.with_constant]
        steps += [self.pad, self.slice, self.concat, self.split, self.reduce, self.softmax, self.unmovable]
        for _ in range(self.chance.randint(5, 22)):
            self.chance.choice(steps)(self.chance.choice(list(self.shapes)[-3:]))

    def model(self):
        read = {name for node in self.nodes for name in node.input}
        names = [name for name in list(self.shapes)[1:] if name not in read or self.chance.random() < 0.05]
        inputs, outputs = (
            [helper.make_tensor_value_info(name, 1, self.shapes[name]) for name in among] for among in (["x"], names)
        )
        graph = helper.make_graph(self.nodes, "g", inputs, outputs, self.constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=8)

    def add(self, op_type, inputs, *shapes, **attributes):
        outputs = [f"v{len(self.shapes) + index}" for index in range(len(shapes))]
        self.nodes.append(helper.make_node(op_type, inputs, outputs, **attributes))
        self.shapes.update(zip(outputs, map(tuple, shapes)))

    def add_with_lists(self, op_type, x, shape, input_since, lists, **attributes):
        if self.opset < input_since:
            self.add(op_type, [x], shape, **lists, **attributes)
        else:
            self.add(op_type, [x, *map(self.constant, lists.values())], shape, **attributes)

    def constant(self, array):
        self.constants.append(numpy_helper.from_array(np.asarray(array), f"c{len(self.constants)}"))
        return self.constants[-1].name

    def axis(self, x):
        rank = len(self.shapes[x])
        return self.chance.randrange(-rank if self.opset >= 11 else 0, rank)

    def resized(self, x, axis, size):
        shape = list(self.shapes[x])
        shape[axis] = size
        return shape

    def transpose(self, x):
        rank = len(self.shapes[x])
        perm = self.chance.sample(range(rank), rank)
        if rank == 4:
            perm = self.chance.choice([perm, *[self.perm, np.argsort(self.perm).tolist()] * 3])
        self.add("Transpose", [x], [self.shapes[x][axis] for axis in perm], perm=perm)

    def unary(self, x):
        self.add(self.chance.choice(["Relu", "Tanh", "Neg"]), [x], self.shapes[x])

    def binary(self, x):
        own = self.shapes[x]
        fitting = [
            name
            for name, shape in self.shapes.items()
            if all(1 in pair or pair[0] == pair[1] for pair in zip(own[::-1], shape[::-1]))
        ]
        other = self.chance.choice(fitting)
        self.add(self.chance.choice(["Add", "Sub", "Max"]), [other, x], np.broadcast_shapes(own, self.shapes[other]))

    def with_constant(self, x):
        shape = [self.chance.choice([1, size]) for size in self.shapes[x]][self.chance.randrange(4) :]
        self.add(self.chance.choice(["Mul", "PRelu"]), [x, self.constant(floats(*shape))], self.shapes[x])

    def pad(self, x):
        rank = len(self.shapes[x])
        pads = [self.chance.choice([0, 0, 1]) for _ in range(2 * rank)]
        shape = [size + pads[axis] + pads[rank + axis] for axis, size in enumerate(self.shapes[x])]
        self.add_with_lists("Pad", x, shape, 11, {"pads": pads}, mode=self.chance.choice(["constant", "edge"]))

    def slice(self, x):
        axis = self.chance.choice([0, self.axis(x)])
        size = self.chance.randint(1, self.shapes[x][axis])
        lists = {"starts": [-size], "ends": [99]} | ({"axes": [axis]} if axis else {})
        self.add_with_lists("Slice", x, self.resized(x, axis, size), 10, lists)

    def concat(self, x):
        other = self.chance.choice([name for name, shape in self.shapes.items() if shape == self.shapes[x]])
        axis = self.axis(x)
        self.add("Concat", [x, other], self.resized(x, axis, 2 * self.shapes[x][axis]), axis=axis)

    def split(self, x):
        axis = self.axis(x)
        if self.shapes[x][axis] % 2 == 0:
            half = self.resized(x, axis, self.shapes[x][axis] // 2)
            self.add("Split", [x], half, half, axis=axis, num_outputs=2 if self.opset >= 18 else None)

    def reduce(self, x):
        axis = self.axis(x)
        keeps = len(self.shapes[x]) <= 2 or self.chance.random() < 0.6
        shape = np.zeros(self.shapes[x]).sum(axis, keepdims=keeps).shape
        self.add_with_lists("ReduceMean", x, shape, 18, {"axes": [axis]}, keepdims=int(keeps))

    def softmax(self, x):
        self.add("Softmax", [x], self.shapes[x], axis=self.axis(x))

    def unmovable(self, x):
        size = self.shapes[x][-1]
        self.add("MatMul", [x, self.constant(floats(size, size) / size)], self.shapes[x])


def transposed_entries(proto):
    inferred = onnx.shape_inference.infer_shapes(proto, strict_mode=True).graph
    shapes = {value.name: value.type.tensor_type.shape.dim for value in (*inferred.value_info, *inferred.output)}
    return sum(math.prod(dim.dim_value for dim in shapes[node.output[0]]) for node in nodes(proto, "Transpose"))


def check_random_graph(seed):
    """True if anything moved."""
    graph = RandomGraph(seed)
    original = graph.model()
    if seed % 2:
        original = transform(original, "cleanup", verify=False).model
    result = transform(original, "fuse-transposes", verify=False)
    moved = result.model
    for expected, actual in zip(run(original, graph.feed), run(moved, graph.feed), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5, rtol=1e-5, strict=True, err_msg=f"seed {seed}")
    assert transposed_entries(moved) <= transposed_entries(original), seed
    assert (ops(moved) - ops(original)).keys() <= {"Identity"}, seed
    has_moved = bool(result.report.steps[0].changes)
    assert (ops(moved)["Transpose"] < ops(original)["Transpose"]) == has_moved, seed
    return has_moved


def test_random_graphs_keep_their_outputs_and_transpose_less():
    assert sum(map(check_random_graph, range(120))) > 30
