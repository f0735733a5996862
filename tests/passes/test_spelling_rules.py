"""Each spelling against ONNX Runtime, and the nodes that it declines."""

import numpy as np
import onnx
import pytest
from builders import floats, model, nodes, ops, run, value
from onnx import helper
from spellings import EDGES, reason_against, respelt, spelled_out

from onnx_gpt2_tools import transform


def single(node, opset=17, weights=None, **inputs):
    """A model of a few nodes that end in `y`. Each input is given as its type, and inference finds the output's."""
    listed = ", ".join(f"{kind} {name}" for name, kind in inputs.items())
    proto = model(f"({listed}) => () {{ {node} }}", opset, **(weights or {}))
    proto.graph.output.extend(helper.make_empty_tensor_value_info(name) for name in proto.graph.node[-1].output)
    proto = onnx.shape_inference.infer_shapes(proto, data_prop=True)
    del proto.graph.value_info[:]
    return proto


def test_flat_bias():
    before = single("y = Add(b, x)", weights={"b": floats(1, 1, 4)}, x="float[N, 3, 4]")
    after = spelled_out(before, "flat-bias", {"x": floats(2, 3, 4)})
    assert value(after, after.graph.node[0].input[0]).shape == (4,)
    widening = single("y = Add(x, b)", weights={"b": floats(1, 1, 4)}, x="float[N, 4]")
    assert "rank" in reason_against(widening, "bias")


@pytest.mark.parametrize("slope", [0.25, -3.0, 0.0])
def test_prelu(slope):
    before = single("y = PRelu(x, s)", weights={"s": np.float32([slope])}, x="float[N]")
    after = spelled_out(before, "PRelu", {"x": floats(9)})
    with np.errstate(all="ignore"):  # older releases of ONNX Runtime give NaN for an infinity
        np.testing.assert_array_equal(run(after, {"x": EDGES})[0], np.where(EDGES < 0, EDGES * slope, EDGES))


@pytest.mark.parametrize("direction", ["LEFT", "RIGHT"])
@pytest.mark.parametrize(("kind", "opset"), [("uint8", 17), ("uint32", 17), ("int8", 28), ("int32", 28), ("int64", 28)])
def test_bit_shift(kind, opset, direction):
    limits = np.iinfo(kind)
    x = np.array([limits.min, limits.min + 5, 0, 1, 77, limits.max], kind)[:, None]
    amounts = np.arange(-2, limits.bits + 2) if opset == 28 else np.arange(limits.bits)
    before = single(f'y = BitShift <direction = "{direction}"> (x, n)', opset, x=f"{kind}[6, 1]", n=f"{kind}[N]")
    spelled_out(before, "BitShift", {"x": x, "n": amounts.astype(kind)})


def test_de_morgan():
    before = single("y = And(a, b)", a="bool[2, 1]", b="bool[2]")
    spelled_out(before, "And", {"a": np.array([[True], [False]]), "b": np.array([True, False])})


def test_a_fence_stands_only_between_two_nodes_and_only_once():
    after = respelt(single("t = Tanh(x) y = Mul(t, x)", x="float[N]"), "fused", {"x": EDGES})
    assert [node.op_type for node in after.graph.node] == ["Tanh", "Identity", "Mul"]
    assert respelt(after, "fused") is None


def test_dropout_goes_only_if_it_is_not_training():
    def dropout(ratio, training):
        weights = {"r": np.float32(ratio), "t": training}
        return single("y, mask = Dropout(x, r, t)", weights=weights, x="float[N]")

    spelled_out(dropout(0.5, False), "Dropout", {"x": floats(5)})
    assert "training" in reason_against(dropout(0.5, True), "drops nothing")


def test_allowzero_stays_where_a_dim_can_be_0():
    text = "found = NonZero(x) to = Shape(found) flat = Reshape(found, all) y = Reshape <allowzero = 1> (flat, to)"
    assert "may be 0" in reason_against(single(text, weights={"all": [-1]}, x="float[N]"), "allowzero")


@pytest.mark.parametrize("axis", [0, 1, 2, 3, -1])
def test_flatten(axis):
    before = single(f"y = Flatten <axis = {axis}> (x)", x="float[A, B, C]")
    spelled_out(before, "Flatten", *({"x": floats(*dims)} for dims in [(2, 3, 4), (0, 3, 4), (2, 3, 0)]))


def test_squeeze_and_shape_need_fixed_dims():
    after = spelled_out(single("y = Squeeze(x)", x="float[1, 3, 1]"), "unnamed-axes", {"x": floats(1, 3, 1)})
    assert value(after, after.graph.node[0].input[1]).tolist() == [0, 2]
    spelled_out(single("y = Shape <start = 1> (x)", x="float[N, 3]"), "Shape", {"x": floats(2, 3)})
    assert "free dim" in reason_against(single("y = Shape(x)", x="float[N, 3]"), "fixed dims")


def test_far_ends():
    weights = {"starts": [0, 1, 0], "ends": [1000, 1000, 2]}
    before = single("y = Slice(x, starts, ends)", weights=weights, x="float[N, 3, M]")
    after = spelled_out(before, "far-ends", {"x": floats(2, 3, 4)}, {"x": floats(1001, 3, 1)}, {"x": floats(0, 3, 4)})
    assert ops(after)["Min"] == 2


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect"])
@pytest.mark.parametrize("pads", [[-1, 2, 1, -2], [0, -1, -1, 0]])
def test_negative_pads(mode, pads):
    before = single(f'y = Pad <mode = "{mode}"> (x, pads)', weights={"pads": pads}, x="float[N, M]")
    assert ops(spelled_out(before, "negative-pads", {"x": floats(4, 6)}))["Slice"] == 1


def test_a_crop_may_reach_into_the_padding():
    before = single("y = Pad(x, pads, fill)", weights={"pads": [-4, 2], "fill": np.float32(7)}, x="float[N]")
    assert run(spelled_out(before, "negative-pads"), {"x": floats(3)})[0].tolist() == [7]


def test_computed_pads_of_either_sign():
    before = single("y = Pad(x, pads, fill)", weights={"fill": np.float32(7)}, x="float[N, M]", pads="int64[4]")
    feeds = [{"x": floats(3, 5), "pads": np.int64(pads)} for pads in ([1, 0, 2, 3], [-1, 2, 1, -2], [-4, -2, 2, -3])]
    assert ops(respelt(before, "computed pads", *feeds))["Slice"] == 3


def test_gather_nd():
    before = single("y = GatherND(x, at)", x="float[A, B, 2]", at="int64[N, 2]")
    feeds = [{"x": floats(3, 4, 2), "at": at} for at in (np.array([[2, 1], [-1, -4], [0, -1]]), np.zeros((0, 2), int))]
    spelled_out(before, "GatherND", *feeds)


@pytest.mark.parametrize("time_axis", [0, 1])
def test_reverse_sequence(time_axis):
    node = f"y = ReverseSequence <time_axis = {time_axis}, batch_axis = {1 - time_axis}> (x, n)"
    before = single(node, x="float[A, B, 2]", n="int64[N]")
    spelled_out(before, "ReverseSequence", {"x": floats(4, 4, 2), "n": np.array([4, 1, 3, 2])})


@pytest.mark.parametrize("options", ["", "<exclusive = 1>", "<reverse = 1>", "<exclusive = 1, reverse = 1>"])
@pytest.mark.parametrize(("op_type", "opset"), [("CumSum", 11), ("CumProd", 26)])
def test_running_totals(op_type, opset, options):
    before = single(f"y = {op_type} {options} (x, axis)", opset, {"axis": -1}, x="float[N, 5]")
    spelled_out(before, op_type, {"x": floats(3, 5)}, {"x": EDGES.reshape(2, 5)}, {"x": floats(0, 5)})


@pytest.mark.parametrize(("length", "reason"), [("N", "no fixed length"), (1000, "1000 steps")])
def test_a_free_or_long_axis_is_not_unrolled(length, reason):
    assert reason in reason_against(single("y = CumSum(x, a)", weights={"a": 0}, x=f"float[{length}]"), "running")


def test_scan():
    node = """last, y = Scan <num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
                              scan_output_axes = [-1], scan_output_directions = [1],
        body = step (float[N] state, float[N] entry) => (float[N] next, float[N] shown) {
            scaled = Mul(state, first)   next = Add(scaled, entry)   shown = Neg(next)
        }> (first, x)"""
    spelled_out(single(node, first="float[N]", x="float[N, 3]"), "Scan", {"first": floats(2), "x": floats(2, 3)})


@pytest.mark.parametrize(
    ("options", "inputs"),
    [
        ('mode = "linear", antialias = 1', '"", "", sizes'),
        ('mode = "cubic", antialias = 1', '"", scales'),
        ('mode = "cubic", exclude_outside = 1, cubic_coeff_a = -0.5', '"", scales'),
        ('mode = "linear", coordinate_transformation_mode = "align_corners"', '"", scales'),
        ('mode = "nearest", keep_aspect_ratio_policy = "not_larger"', '"", "", sizes'),
        ('mode = "linear", keep_aspect_ratio_policy = "not_smaller"', '"", "", sizes'),
        ('mode = "linear", coordinate_transformation_mode = "tf_crop_and_resize", extrapolation_value = 9.0',
         'roi, "", sizes'),
    ],
)  # fmt: skip
def test_resize(options, inputs):
    weights = {"sizes": [3, 11], "scales": np.float32([0.6, 1.7]), "roi": np.float32([0.2, -0.1, 0.9, 1.3])}
    before = single(f"y = Resize <axes = [2, 3], {options}> (x, {inputs})", 18, weights, x="float[N, 2, 8, 7]")
    spelled_out(before, "Resize", {"x": floats(3, 2, 8, 7)})


def test_resize_keeps_an_infinity_where_it_is_and_needs_fixed_axes():
    node = 'y = Resize <mode = "linear", antialias = 1> (x, "", scales)'
    weights = {"scales": np.float32([1, 1, 0.4, 0.4])}
    x = floats(1, 1, 10, 10)
    x[0, 0, 0, 0] = np.inf
    after = spelled_out(single(node, 18, weights, x="float[1, 1, 10, 10]"), "Resize")
    assert np.flatnonzero(~np.isfinite(run(after, {"x": x})[0])).tolist() == [0]
    assert "no fixed length" in reason_against(single(node, 18, weights, x="float[1, 1, H, W]"), "weighted")


@pytest.mark.parametrize("options", ["p = 3, pads = [1, 0, 1, 2]", 'auto_pad = "SAME_LOWER", strides = [2, 2]'])
def test_lp_pool(options):
    before = single(f"y = LpPool <kernel_shape = [2, 3], {options}> (x)", x="float[N, 2, H, W]")
    spelled_out(before, "LpPool", {"x": floats(2, 2, 5, 6)})


def test_col2im():
    node = "y = Col2Im <pads = [1, 0, 0, 1], strides = [2, 1], dilations = [1, 2]> (x, image, block)"
    before = single(node, 18, {"image": [5, 6], "block": [3, 2]}, x="float[N, 12, 10]")
    spelled_out(before, "Col2Im", {"x": floats(2, 12, 10)})


def test_a_reduction_of_nothing_is_a_constant():
    before = single("y = ReduceMax <axes = [1]> (x)", x="float[2, 0]")
    assert ops(spelled_out(before, "empty-reductions", {"x": floats(2, 0)})) == {"Constant": 1}


@pytest.mark.parametrize(("left", "right"), [([3], [3]), ([3], [2, 3, 4]), ([2, 4, 3], [3])])
def test_vector_products(left, right):
    before = single("y = MatMul(a, b)", a=f"float{left}", b=f"float{right}")
    assert ops(spelled_out(before, "vector-products", {"a": floats(*left), "b": floats(*right)}))["Squeeze"] == 1


def test_float16_and_short_integers_are_computed_wider():
    mean = single("y = ReduceMean(x)", x="float16[N]")
    assert ops(spelled_out(mean, "float16-arithmetic", {"x": np.full(64, 6e4, np.float16)}))["Cast"] == 2
    product = single("y = Mul(x, x)", x="int8[N]")
    assert ops(respelt(product, "short integers", {"x": np.int8([-128, 100, 3])}))["Cast"] >= 2


def test_int64_becomes_int32_only_where_the_values_fit():
    text = "dims = Shape(x) y = Mul(dims, factor)"
    after = spelled_out(single(text, weights={"factor": -3}, x="float[A, B]"), "int64", {"x": floats(2, 5)})
    assert value(after, nodes(after, "Mul")[0].input[1]).dtype == np.int32
    assert "fit int32" in reason_against(single(text, weights={"factor": 2**20}, x="float[A, B]"), "int64")
    assert "fit int32" in reason_against(single("y = Add(x, x)", x="int64[2]"), "int64")


def test_positions_and_masks_fit_int32():
    text = """n = Size(mask)   steps = Range(zero, n, one)   kept = Cast <to = 7> (mask)
              moved = Add(steps, n)   y = Mul(moved, kept)"""
    before = single(text, weights={"zero": 0, "one": 1}, mask="bool[N]")
    after = onnx.shape_inference.infer_shapes(spelled_out(before, "int64", {"mask": np.array([True, False, True])}))
    types = {info.name: info.type.tensor_type.elem_type for info in after.graph.value_info}
    assert {types[nodes(after, op_type)[0].output[0]] for op_type in ("Add", "Mul")} == {onnx.TensorProto.INT32}


def test_counts_of_a_mask_fit_int32():
    text = "kept = Cast <to = 7> (mask)   rows = ReduceSum(kept, last)   y = CumSum(rows, zero)"
    before = single(text, weights={"last": [1], "zero": 0}, mask="bool[B, N]")
    after = spelled_out(before, "int64", {"mask": floats(3, 5) > 0})
    assert value(after, nodes(after, "CumSum")[0].input[1]).dtype == np.int32
    assert "fit int32" in reason_against(single("y = CumSum(x, zero)", weights={"zero": 0}, x="int64[N]"), "int64")


def test_dims_that_no_arithmetic_proves_equal_are_cut_to_fit():
    feed = {"a": floats(2, 1, 3), "b": floats(2, 1, 3, seed=1)}
    inputs = {"a": "float[A, B, 3]", "b": "float[C, D, 3]"}
    assert ops(respelt(single("y = Concat <axis = -1> (a, b)", **inputs), "cut to the dims", feed))["Slice"] == 1
    assert respelt(single("y = Concat <axis = 0> (a, a)", **inputs), "cut to the dims") is None
    assert ops(respelt(single("to = Shape(b) y = Reshape(a, to)", **inputs), "cut to the number", feed))["Slice"] == 1
    spelled_out(single("y = Squeeze(a, axes)", weights={"axes": [-2]}, **inputs), "Squeeze", feed)


def test_a_size_scales_a_tensor_as_a_number():
    before = single("n = Shape(x) y = Mul(x, n)", x="int64[N]")
    assert ops(respelt(before, "plain number", {"x": np.array([2**40, -7, 3])}))["Cast"] == 2


def random_einsum(random):
    """An equation, and the dims of its operands. One letter may stand twice in an operand, or broadcast from 1."""
    sizes = dict(zip("abcdE", random.integers(1, 5, 5).tolist()))
    has_ellipsis = random.random() < 0.3
    terms = []
    shapes = []
    for _ in range(random.integers(1, 4)):
        letters = random.choice(list(sizes), random.integers(1, 5), replace=random.random() < 0.2).tolist()
        hidden = [int(random.choice([1, size])) for size in (2, 3)] if has_ellipsis else []
        terms.append("..." * has_ellipsis + "".join(letters))
        shapes.append([*hidden, *(sizes[letter] for letter in letters)])
    used = sorted(set(filter(str.isalpha, "".join(terms))))
    result = "".join(random.permutation(used)[: random.integers(0, len(used) + 1)])
    ending = "" if random.random() < 0.2 else "->" + "..." * has_ellipsis + result
    return ",".join(terms) + ending, shapes


@pytest.mark.parametrize("seed", range(60))
def test_random_einsums_agree_with_numpy(seed):
    random = np.random.default_rng(seed)
    equation, shapes = random_einsum(random)
    feed = {f"x{index}": random.integers(-3, 4, shape).astype(np.float32) for index, shape in enumerate(shapes)}
    expected = np.einsum(equation, *feed.values())
    inputs = []
    for name, term in zip(feed, equation.split("->")[0].split(",")):
        has_diagonal = any(term.count(letter) > 1 for letter in filter(str.isalpha, term))
        dims = [str(dim) if has_diagonal or random.random() < 0.6 else "?" for dim in feed[name].shape]
        inputs.append(f"float[{', '.join(dims)}] {name}")
    result = f"float[{', '.join('?' * expected.ndim)}]" if expected.ndim else "float"
    text = f'({", ".join(inputs)}) => ({result} y) {{ y = Einsum <equation = "{equation}"> ({", ".join(feed)}) }}'
    after = spelled_out(model(text, int(random.choice([12, 18]))), "Einsum")
    np.testing.assert_array_equal(run(after, feed)[0], expected, strict=True)


@pytest.mark.parametrize("dims", [(2, 3, 4), (0, 3, 4), (2, 0, 4), (2, 3, 0)])
def test_attention_scores_are_one_matmul_at_any_size(dims):
    before = single('y = Einsum <equation = "bqd,bkd->bqk"> (q, k)', q="float[B, Q, D]", k="float[B, K, D]")
    after = spelled_out(before, "Einsum")
    q = floats(*dims)
    k = floats(*dims, seed=1)
    expected = np.einsum("bqd,bkd->bqk", q, k)  # ONNX Runtime's own Einsum crashes on an empty batch
    np.testing.assert_allclose(run(after, {"q": q, "k": k})[0], expected, atol=1e-5, strict=True)
    assert ops(after) == {"Transpose": 1, "MatMul": 1}


@pytest.mark.parametrize("seed", range(24))
def test_random_recurrences_run_forwards(seed):
    random = np.random.default_rng(seed)
    op_type, gates = [("RNN", 1), ("GRU", 3), ("LSTM", 4)][seed % 3]
    directions = 1 + seed % 2
    weights = {
        "w": floats(directions, 3 * gates, 4, seed=1),
        "r": floats(directions, 3 * gates, 3, seed=2),
        "b": floats(directions, 6 * gates, seed=3),
        "h": floats(directions, 2, 3, seed=4),
        "c": floats(directions, 2, 3, seed=5),
        "p": floats(directions, 9, seed=6),
        "lengths": np.int32([3, 2]),
    }
    optional = ["b", "lengths", "h", "c", "p"] if op_type == "LSTM" else ["b", "lengths", "h"]
    inputs = ", ".join(name if random.random() < 0.5 else '""' for name in optional)
    outputs = "y, last_h, last_c" if op_type == "LSTM" else "y, last_h"
    count = directions * {"RNN": 1, "GRU": 2, "LSTM": 3}[op_type]
    activations = ", ".join(f'"{name}"' for name in random.choice(["Tanh", "Sigmoid", "Softsign"], count))
    options = f'hidden_size = 3, direction = "{"reverse" if directions == 1 else "bidirectional"}"'
    if random.random() < 0.5:
        options += f", activations = [{activations}]"
    before = single(f"{outputs} = {op_type} <{options}> (x, w, r, {inputs})", 14, weights, x="float[T, 2, 4]")
    after = spelled_out(before, "reverse-recurrences", {"x": floats(5, 2, 4)}, {"x": floats(3, 2, 4)})
    assert ops(after)[op_type] == directions
    assert not any(given.name == "direction" for node in nodes(after, op_type) for given in node.attribute)


def test_a_recurrence_that_gives_only_its_last_state():
    weights = {"w": floats(2, 3, 4), "r": floats(2, 3, 3)}
    text = """(float[T, 2, 4] x) => (float[2, 2, 3] h) {
        "", h = RNN <hidden_size = 3, direction = "bidirectional"> (x, w, r) }"""
    assert ops(transform(model(text, **weights), "spell-out:ops=reverse-recurrences").model)["RNN"] == 2


@pytest.mark.parametrize(("p", "axis"), [(1, 0), (2, -1)])
def test_lp_normalization(p, axis):
    before = single(f"y = LpNormalization <p = {p}, axis = {axis}> (x)", x="float[N, 3]")
    spelled_out(before, "LpNormalization", {"x": 1e-6 * floats(4, 3)}, {"x": np.zeros((2, 3), np.float32)})


@pytest.mark.parametrize("dims", [(1, 1), (2, 2), (4, 3, 3)])
def test_det(dims):
    spelled_out(single("y = Det(x)", x=f"float{list(dims)}"), "Det", {"x": floats(*dims)})
    assert "rows" in reason_against(single("y = Det(x)", x="float[4, 4]"), "Det")


@pytest.mark.parametrize("axis", ["", "<axis = 0>", "<axis = -1>"])
def test_compress(axis):
    before = single(f"y = Compress {axis} (x, keep)", weights={"keep": [True, False, True]}, x="float[N, 4]")
    spelled_out(before, "Compress", {"x": floats(3, 4)})


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_one_hot(axis):
    weights = {"depth": 4, "values": np.float32([-1, 3])}
    before = single(f"y = OneHot <axis = {axis}> (x, depth, values)", weights=weights, x="int64[N, 3]")
    spelled_out(before, "OneHot", {"x": np.array([[0, 3, 4], [-1, -4, -5]])})


@pytest.mark.parametrize(("window", "shape"), [("", ""), (", pads = [1, 0, 1, 0]", ""), ("", ", shape")])
def test_max_unpool(window, shape):
    text = f"y = MaxUnpool <kernel_shape = [2, 2], strides = [2, 2] {window}> (x, at {shape})"
    before = single(text, weights={"shape": [1, 2, 5, 5]}, x="float[N, 2, 2, 2]", at="int64[N, 2, 2, 2]")
    before.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [None] * 4))
    spelled_out(before, "MaxUnpool", {"x": floats(1, 2, 2, 2), "at": 2 * np.arange(8).reshape(1, 2, 2, 2)})


def test_bit_cast():
    before = single("y = BitCast <to = 2> (x)", 26, x="int8[N]")
    spelled_out(before, "BitCast", {"x": np.int8([-128, -1, 0, 127])})
    assert "integer" in reason_against(single("y = BitCast <to = 1> (x)", 26, x="int32[N]"), "between integers")


@pytest.mark.parametrize("dims", [(4, 5), (3, 4, 2)])
@pytest.mark.parametrize("mode", ["linear", "nearest"])
@pytest.mark.parametrize(("padding", "corners"), [("zeros", 0), ("zeros", 1), ("border", 0)])
def test_grid_sample(dims, mode, padding, corners):
    rank = len(dims)
    text = f'y = GridSample <mode = "{mode}", padding_mode = "{padding}", align_corners = {corners}> (x, grid)'
    before = single(text, 20, x=f"float[N, 3, {str(dims)[1:-1]}]", grid=f"float[N, M, {'2, ' * (rank - 1)} {rank}]")
    spelled_out(before, "GridSample", {"x": floats(2, 3, *dims), "grid": floats(2, 5, *[2] * (rank - 1), rank)})


@pytest.mark.parametrize(("op", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_implied_states(op, gates):
    weights = {"w": floats(2, 3 * gates, 2), "r": floats(2, 3 * gates, 3)}
    text = f'y = {op} <hidden_size = 3, direction = "bidirectional"> (x, w, r)'
    after = spelled_out(single(text, weights=weights, x="float[T, N, 2]"), "implied-states", {"x": floats(4, 5, 2)})
    assert all(nodes(after, op)[0].input[5:]) and len(nodes(after, op)[0].input) > 5


@pytest.mark.parametrize(("mode", "shortest"), [("TF", 1), ("TF", 2), ("IDF", 1), ("TFIDF", 1)])
@pytest.mark.parametrize("dims", [(1,), (30,), (3, 20)])
def test_tf_idf(mode, shortest, dims):
    columns = [3, 0, 4, 1, 2] if mode == "TF" else [0, 1, 2, 3, 4]
    text = f"""y = TfIdfVectorizer <mode = "{mode}", min_gram_length = {shortest}, max_gram_length = 3,
        max_skip_count = 2, ngram_counts = [0, 2, 6], pool_int64s = [0, 2, 0, 1, 2, 2, 1, 0, 2],
        ngram_indexes = {columns}, weights = [0.5, 2.0, 3.0, 5.0, 7.0]> (x)"""
    before = single(text, x="int32[T]" if len(dims) == 1 else "int32[N, T]")
    spelled_out(before, "TfIdfVectorizer", {"x": np.random.default_rng(0).integers(0, 3, dims, np.int32)})


@pytest.mark.parametrize(
    ("op", "rest", "dims", "result"),
    [
        ("Binarizer", "<threshold = 0.5> (x)", [2, 3], [2, 3]),
        ("Scaler", "<offset = [1.0, 2.0, 3.0], scale = [0.5, 2.0, -1.0]> (x)", [2, 3], [2, 3]),
        ("ArrayFeatureExtractor", "(x, at)", [4, 3], [4, 2]),
        ("ArrayFeatureExtractor", "(x, at)", [3], [1, 2]),
    ],
)
def test_classical_ops(op, rest, dims, result):
    text = f"(float{dims} x) => (float{result} y) {{ y = ai.onnx.ml.{op} {rest} }}"
    after = respelt(model(text, domains=', "ai.onnx.ml" : 1', at=[2, 0]), op, {"x": floats(*dims)})
    assert op not in ops(after)


def test_the_scale_of_zeros():
    before = single("y, scale, zero = DynamicQuantizeLinear(x)", x="float[N]")
    after = respelt(before, "scale of 1", {"x": floats(6)}, {"x": np.zeros(3, np.float32)})
    assert ops(after)["Where"] == 1


def test_a_raised_threshold_keeps_the_same_boxes():
    weights = {"most": [5], "iou": np.float32([0.5])}
    before = single("y = NonMaxSuppression(b, s, most, iou)", weights=weights, b="float[1, 3, 4]", s="float[1, 1, 3]")
    feed = {"b": np.float32([[[0, 0, 1, 4], [0, 0, 1, 2], [0, 0, 1, 3]]]), "s": np.float32([[[3, 2, 1]]])}
    after = respelt(before, "last bit", feed)
    assert value(after, after.graph.node[-1].input[3]) > 0.5 and run(after, feed)[0][:, 2].tolist() == [0, 1]


@pytest.mark.parametrize(("opset", "axis"), [(11, -1), (13, 0), (18, 1)])
def test_log_softmax(opset, axis):
    before = single(f"y = LogSoftmax <axis = {axis}> (x)", opset, x="float[N, 3, 2]")
    assert respelt(before, "ReduceLogSumExp", {"x": floats(2, 3, 2)}, {"x": 300 * floats(2, 3, 2)})


def test_softplus():
    spelled_out(single("y = Softplus(x)", x="float[N]"), "Softplus", {"x": EDGES}, {"x": 20 * floats(9)})
