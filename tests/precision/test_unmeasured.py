"""With no real data, weights are rounded and nothing is claimed of the outputs."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from builders import Edit, floats, model, ops, saved, session
from precision.lowering import assert_valid_with_same_interface, mlp, noise, size, weight

from onnx_gpt2_tools import MismatchError, RefusedError, assert_equivalent, transform
from onnx_gpt2_tools.closeness import RoundedWeights

PRECISIONS = {"float16": 0.001, "int8": 0.02}


def as_loaded(proto, name="w"):
    """The weight that the runtime computes."""
    probe = onnx.utils.Extractor(onnx.shape_inference.infer_shapes(proto)).extract_model([], [name])
    return session(probe).run(None, {})[0]


def worst_line(old, new):
    old, new = (values.astype(float).reshape(len(values), -1) for values in (old, new))
    return max((np.linalg.norm(new - old, axis=axis) / np.linalg.norm(old, axis=axis)).max() for axis in (0, 1))


@pytest.mark.parametrize("passes", PRECISIONS)
@pytest.mark.parametrize("seed", range(6))
def test_each_row_and_column_keeps_its_precision_however_their_sizes_differ(passes, seed):
    random = np.random.default_rng(seed)
    k, n = map(int, random.choice([48, 97, 256, 300], 2))
    values = random.standard_t([50, 3][seed % 2], (k, n))
    w = np.float32(values * 10 ** random.uniform(-6, 6, (k, 1)) * 10 ** random.uniform(-6, 6, n))
    original = model(f"(float[N, {k}] x) => (float[N, {n}] y) {{ y = MatMul(x, w) }}", w=w)
    result = transform(original, passes)
    assert_valid_with_same_interface(original, result.model)
    found = worst_line(w, as_loaded(result.model))
    assert 0 < found <= PRECISIONS[passes]
    assert result.report.steps[0].rounding.largest_error == pytest.approx(found, rel=1e-3)
    assert size(result.model) < 0.6 * size(original)


@pytest.mark.parametrize(("passes", "share"), [("float16", 0.51), ("int8", 0.28), ("int8:mode=weights", 0.28)])
def test_the_command_claims_no_loss_and_says_how_to_measure_one(tmp_path, command, passes, share):
    result = command("transform", saved(mlp(), tmp_path / "m.onnx"), "-p", passes, "--report", tmp_path / "r.html")
    assert result.exit_code == 0 and "budget" not in result.stdout
    assert all(words in result.stdout for words in ("No loss was measured", "onnx-gpt2 record", "--inputs"))
    assert "no real data" in (tmp_path / "r.html").read_text()
    small = onnx.load(tmp_path / "m_transformed.onnx")
    assert size(small) < share * size(mlp()) and ops(small)["MatMul"] == 3
    assert noise(mlp(), small, {"x": floats(50, 128)}) < 1e-4


@pytest.mark.parametrize("passes", ["int4", "int8:budget=0.005", "float16:budget=1", "int8:mode=dynamic"])
def test_what_needs_a_measured_loss_is_refused(tmp_path, command, passes):
    result = command("transform", saved(mlp(), tmp_path / "m.onnx"), "-p", passes)
    assert result.exit_code == 3 and "onnx-gpt2 record" in result.stderr and "--inputs" in result.stderr
    assert not (tmp_path / "m_transformed.onnx").exists()


def test_closeness_is_not_judged_without_data():
    with pytest.raises(RefusedError, match=r"real data.*--inputs"):
        assert_equivalent(mlp(), mlp(), approximate=True)


def test_a_classifier_of_text_is_no_language_model():
    text = "(int64[B, S] input_ids) => (float[B, 2] logits) { e = Gather(table, input_ids) m = ReduceMean<axes = [1], keepdims = 0>(e) logits = MatMul(m, w) }"
    assert transform(model(text, table=floats(90, 64), w=weight(64, 2)), "int8").report.quality is None


@pytest.mark.parametrize("passes", PRECISIONS)
def test_a_spectrogram_of_loud_sound_stays_finite_and_its_filters_get_16_bits(passes):
    turns = np.outer(np.arange(1, 65), np.arange(256)) * 2 * np.pi / 256
    text = """(float[1, 1, T] x) => (float[1, 64, F] y) {
        a = Conv<strides = [128]>(x, cos)   b = Conv<strides = [128]>(x, sin)   p = Mul(a, a)   q = Mul(b, b)   s = Add(p, q)   y = Log(s)
    }"""
    bases = {"cos": np.cos(turns), "sin": np.sin(turns)}
    bases = {name: np.float32(basis * np.hanning(256))[:, None] for name, basis in bases.items()}
    in_16_bits = model(text, **{name: np.float32(np.float16(basis)) for name, basis in bases.items()})
    feed = {"x": np.float32(20_000 * np.sin(np.arange(4096) * 0.2) + 30 * floats(1, 1, 4096))}
    original = model(text, **bases)
    assert noise(original, transform(original, passes).model, feed) < 1.5 * noise(original, in_16_bits, feed)


def test_a_folded_standardiser_keeps_its_classes():
    spreads = np.geomspace(0.01, 1e5, 16, dtype="f")
    means = spreads * 9
    w = weight(16, 256) / spreads[:, None]
    text = "(float[N, 16] x) => (float[N, 3] y) { a = Gemm(x, w, b) h = Relu(a) y = MatMul(h, v) }"
    original = model(text, w=w, b=-means @ w, v=weight(256, 3))
    feeds = [{"x": floats(300, 16, seed=seed) * spreads + means} for seed in range(3)]
    assert noise(original, transform(original, "int8").model, feeds[0]) < 1e-4
    measured = transform(original, "int8", inputs=feeds[1:]).model
    assert noise(original, measured, feeds[0]) < 0.005 and size(measured) < 0.6 * size(original)


@pytest.mark.parametrize("passes", ["optimize,int8,optimize", "float16,cleanup", "float16,int8", "int8,opset21"])
def test_it_composes_and_stays_small(passes):
    result = transform(mlp(), passes).model
    assert size(result) <= 0.51 * size(mlp()) and noise(mlp(), result, {"x": floats(50, 128)}) < 1e-4


@pytest.mark.parametrize("passes", PRECISIONS)
def test_weights_of_subgraphs_functions_and_old_files_are_rounded(passes):
    branching = model("""(float[N, 64] x, bool flag) => (float[N, 64] y) {
        y = If(flag) <then_branch = yes() => (float[N, 64] a) { a = MatMul(x, w) }, else_branch = no() => (float[N, 64] b) { b = MatMul(x, w) }>
    }""")
    for seed, branch in enumerate(branching.graph.node[0].attribute):
        branch.g.initializer.append(onnx.numpy_helper.from_array(weight(64, 64, seed=seed), "w"))
    calling = model(
        """(float[N, 64] x, bool flag) => (float[N, 64] y) { y = local.Dense(x, w) }
        <domain: "local", opset_import: ["" : 17]> Dense (a, m) => (b) { b = MatMul(a, m) }""",
        domains=', "local" : 1',
        w=weight(64, 64),
    )
    text = "(float[N, 64] x, bool flag, float[64, 64] w) => (float[N, 64] y) { y = MatMul(x, w) }"
    for original in (branching, calling, model(text, opset=7, ir_version=3, w=weight(64, 64))):
        result = transform(original, passes).model
        assert size(result) < 0.51 * size(original)
        for flag in (True, False):
            assert 0 < noise(original, result, {"x": floats(50, 64), "flag": np.array(flag)}) < 1e-4


def test_weights_that_are_listed_as_inputs_name_the_way_on():
    listed = model("(float[N, 64] x, float[64, 64] w) => (float[N, 64] y) { y = MatMul(x, w) }", w=weight(64, 64))
    with pytest.raises(RefusedError, match="freeze-weights,int8"):
        transform(listed, "int8")


def _spoil_a_column(model):
    values = model.graph.initializers["w2"].const_value.numpy().copy()
    values[:, 7] *= 1.03
    model.graph.initializers["w2"].const_value = ir.tensor(values)


def _swap_an_op(model):
    model.graph.node("second").outputs[0].consumers()[0].op_type = "Abs"


def _swap_two_weights(model):
    model.graph.node("third").replace_input_with(1, model.graph.initializers["w1"])


def _make_a_weight_from_the_input(model):
    old = model.graph.initializers.pop("w3")
    old.name = "old"
    model.graph.register_initializer(old)
    peak = ir.node("ReduceMax", [model.graph.inputs[0]], {"keepdims": 0})
    capped = ir.node("Min", [old, peak.outputs[0]])
    peak.outputs[0].name, capped.outputs[0].name = "peak", "w3"
    model.graph.node("third").prepend([peak, capped])
    model.graph.node("third").replace_input_with(1, capped.outputs[0])


@pytest.mark.parametrize(
    ("fault", "says"),
    [
        (_spoil_a_column, "a row or a column of 'w2' is off by 3.00%"),
        (_swap_an_op, "more than its weights changed: Relu"),
        (_swap_two_weights, "more than its weights changed: MatMul node 'third'"),
        (_make_a_weight_from_the_input, "a weight now depends on 'x'"),
    ],
)
def test_the_promise_is_verified(fault, says):
    with pytest.raises(MismatchError, match=says):
        transform(mlp(), Edit(lambda model: fault(model) or RoundedWeights(0.02)))


def test_a_branch_may_name_its_result_as_the_model_does():
    """Optimum's merged decoders do."""
    text = """(float[N, 64] x, bool flag) => (float[N, 64] y) {
        y = If(flag) <then_branch = yes() => (float[N, 64] y) { y = MatMul(x, w) }, else_branch = no() => (float[N, 64] y) { y = Neg(x) }>
    }"""
    assert transform(model(text, w=weight(64, 64)), "int8").report.steps[0].rounding.weights == 1


@pytest.mark.parametrize("passes", ["int8", "optimize,int8", "float16"])
def test_a_layer_whose_result_is_standardised_from_a_huge_offset_stays(passes):
    w = weight(16, 64)
    text = "(float[N, 16] x) => (float[N, 64] y) { a = MatMul(x, w) b = BatchNormalization(a, one, zero, mean, one) c = Relu(b) y = MatMul(c, v) }"
    original = model(text, w=w, v=weight(64, 64), mean=300 * w.sum(0), one=np.ones(64, "f"), zero=np.zeros(64, "f"))
    assert noise(original, transform(original, passes).model, {"x": floats(200, 16) + 300}) < 1e-4


@pytest.mark.parametrize("passes", PRECISIONS)
def test_a_table_of_ids_stays_and_each_refusal_has_its_reason(passes):
    lookup = "(int64[N] x) => (int64[N, 8] y) { a = Gather(w, x) y = Cast<to = 7>(a) }"
    with pytest.raises(RefusedError, match="whole numbers"):
        transform(model(lookup, w=np.arange(4000, dtype="f").reshape(500, 8)), passes)
    with pytest.raises(RefusedError, match="holds a NaN"):
        transform(mlp(**{f"w{index}": np.full((128, 128), np.inf, "f") for index in (1, 2, 3)}), passes, verify=False)
    with pytest.raises(RefusedError, match="Start from the original"):
        transform(transform(mlp(), "int8").model, passes)
