import families
import numpy as np
import onnx
import pytest
from builders import floats, model, nodes, ops, run
from precision.lowering import (
    answer,
    assert_valid_with_same_interface,
    decoder,
    kl,
    lowered,
    mlp,
    noise,
    rows,
    size,
    text_feed,
    weight,
)

from onnx_gpt2_tools import InputError, RefusedError, gpt2, protos, transform

BUDGETS = {"int8": 0.005, "int4": 0.05, "float16": 1e-4}
WAYS = [
    "int8",
    "int8:mode=weights",
    "int8:mode=dynamic",
    "int8:portable=true",
    "int8:mode=weights:portable=true",
    "int4",
    "int4:portable=true",
]


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    return onnx.load(decoder(tmp_path_factory.mktemp("decoder")))


def budget(passes):
    return BUDGETS[passes.split(":")[0]]


@pytest.mark.parametrize("passes", WAYS)
def test_a_decoder_shrinks_within_its_budget_and_stays_tied(tied, passes):
    result = transform(tied, passes)
    assert_valid_with_same_interface(tied, result.model)
    assert 0 < kl(tied, result.model, text_feed()) < budget(passes)
    assert size(result.model) < 0.36 * size(tied)
    assert (
        len(
            [
                tensor
                for tensor in result.model.graph.initializer
                if np.prod(tensor.dims) > 261 * 30 and 261 in tensor.dims
            ]
        )
        == 1
    )
    assert result.report.quality.feeds == "sampled"
    assert ("portable" not in passes) == any(node.domain for node in result.model.graph.node)


def test_the_mode_follows_the_kind_of_model(tied):
    assert ops(transform(tied, "int8").model)["MatMulNBits"] == 9
    assert ops(lowered(mlp(), "int8").model)["MatMulIntegerToFloat"] == 3
    assert ops(lowered(mlp(), "int8:mode=weights").model)["MatMulNBits"] == 3


@pytest.mark.parametrize("passes", ["int8", "int4"])
def test_loud_inputs_of_the_head_are_found_and_taken_in_float(tmp_path, passes):
    original = onnx.load(decoder(tmp_path, loud=300))
    wte = next(tensor for tensor in original.graph.initializer if "wte" in tensor.name)
    table = onnx.numpy_helper.to_array(wte).copy()
    table[:, 5] *= 0.003
    wte.CopyFrom(onnx.numpy_helper.from_array(table, wte.name))
    result = transform(original, passes, verify=False).model
    assert onnx.numpy_helper.to_array(protos.constants(result)[f"{wte.name}.outliers"]).tolist() == [5]
    assert kl(original, result, text_feed()) < budget(passes)


@pytest.mark.parametrize("passes", ["int8", "int4", "float16"])
def test_generate_runs_the_result_and_knows_its_context(tmp_path, passes):
    transform(decoder(tmp_path), passes, output=tmp_path / "small.onnx")
    assert len(gpt2.generate(tmp_path / "small.onnx", "the", 60, tokenizer=tmp_path / "hf").token_ids) == 60
    with pytest.raises((InputError, RefusedError), match="80"):
        gpt2.generate(tmp_path / "small.onnx", "the", 90, tokenizer=tmp_path / "hf")


def test_a_token_outside_the_table_still_fails(tied):
    feed = text_feed()
    feed["input_ids"][0, 0] = 261
    with pytest.raises(Exception, match="out of data bounds"):
        answer(transform(tied, "int4").model, feed)


def cancelling():
    """The second layer's two halves are large and nearly cancel, so no rounding of it will do."""
    first, half = weight(128, 64), weight(64, 128, seed=4) * 3000
    return mlp(w1=np.hstack([first, first]), w2=np.vstack([half, weight(64, 128, seed=5) - half]))


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize("passes", ["int8", "int4", "float16"])
def test_a_layer_that_would_break_the_budget_is_kept_and_named(passes, verify):
    result = lowered(cancelling(), passes, verify=verify)
    assert noise(cancelling(), result.model, {"x": floats(200, 128, seed=9)}) < budget(passes)
    assert result.report.steps[0].declined["at float32, to stay within the budget"] == ["MatMul node 'second'"]
    assert size(result.model) < 0.7 * size(cancelling())


def test_a_budget_that_nothing_fits_is_refused_and_a_smaller_one_is_kept():
    with pytest.raises(RefusedError, match="nothing worthwhile fits a budget of 1e-09"):
        lowered(mlp(), "int8:budget=1e-9")
    feed = {"x": floats(200, 128, seed=9)}
    assert (
        noise(mlp(), lowered(mlp(), "int4:budget=0.002").model, feed)
        < 0.002
        < noise(mlp(), lowered(mlp(), "int4").model, feed)
    )


@pytest.mark.parametrize("text", ["0", "-1", "nan", "inf", "much"])
def test_a_bad_budget_is_bad_usage(text):
    with pytest.raises(InputError, match="number"):
        lowered(mlp(), f"int8:budget={text}")


@pytest.mark.parametrize("passes", BUDGETS)
def test_a_model_without_weights_is_refused(passes):
    with pytest.raises(RefusedError, match="no weights"):
        lowered(model("(float[N, 128] x) => (float[N, 128] y) { y = Relu(x) }"), passes)


@pytest.mark.parametrize("passes", WAYS)
def test_a_row_depends_on_no_other(passes):
    result, batch = lowered(mlp(), passes).model, floats(3, 128) * np.float32([[1], [100], [0]])
    together = answer(result, {"x": batch})
    np.testing.assert_allclose(together[:1], answer(result, {"x": batch[:1]}), atol=1e-5)
    np.testing.assert_allclose(together[2], 0, atol=1e-20)


def random_layer(random):
    """One layer of a random kind and of awkward sizes: the model, and a feed."""
    k, n = map(int, random.choice([16, 17, 33, 64, 100], 2))
    x, ids = {"x": floats(50, k, seed=3)}, {"x": random.integers(-n, n, (5, 7))}
    image = {"x": floats(2, k, 6, 6, seed=3)}
    alpha, beta = random.choice([1.0, 0.5, -2.0]), random.choice([1.0, 0.0, 3.0])
    kinds = [
        (f"float[N, {k}] x", "y = MatMul(x, w)", (k, n), x),
        (f"float[{k}] x", "y = MatMul(x, w)", (k, n), {"x": x["x"][0]}),
        (f"float[N, {k}] x", "t = Transpose(w) i = Identity(t) y = MatMul(x, i)", (n, k), x),
        (f"float[N, {k}] x", f"y = Gemm<transB = 1, alpha = {alpha}, beta = {beta}>(x, w, b)", (n, k), x),
        (f"float[{k}, N] x", "y = Gemm<transA = 1>(x, w, b)", (k, n), {"x": x["x"].T.copy()}),
        (f"float[{k}, N] x", "y = MatMul(w, x)", (n, k), {"x": x["x"].T.copy()}),
        (f"float[N, {k}] x", "y = MatMul(x, w)", (3, k, n), x),
        (f"float[N, {k}] x", "a = MatMul(x, w) y = Gemm<transB = 1>(a, w)", (k, n), x),
        (f"float[N, {k}] x", "a = MatMul(x, w) m = ReduceMax(w) y = Mul(a, m)", (k, n), x),
        (f"float[N, {k}] x", 'y = Einsum<equation = "ik,kj->ij">(x, w)', (k, n), x),
        ("int64[N, T] x", "y = Gather(w, x)", (n, k), ids),
        ("int64[N, T] x", "y = Gather<axis = 1>(w, x)", (k, n), ids),
        ("int64[N, T] x", "t = Transpose(w) y = Gather(t, x)", (k, n), ids),
        (f"float[N, {k}, 6, 6] x", "y = Conv<pads = [1, 1, 1, 1], strides = [2, 1]>(x, w, b)", (n, k, 3, 3), image),
        (f"float[N, {k}, 6, 6] x", f"y = Conv<group = {k}>(x, w)", (k, 1, 5, 5), image),
        (f"float[N, {k}, 6, 6] x", "y = ConvTranspose(x, w, b)", (k, n, 2, 2), image),
    ]
    return [
        (
            model(
                f"({port}) => (y) {{ {body} }}",
                opset=int(random.choice([12, 13, 18, 21])),
                w=weight(*shape),
                b=floats(n) / 10,
            ),
            feed,
        )
        for port, body, shape, feed in kinds
    ]


@pytest.mark.parametrize("seed", range(8))
def test_every_kind_of_layer_keeps_its_meaning(seed):
    passes = [*WAYS, "float16"][seed]
    for original, feed in random_layer(np.random.default_rng(seed)):
        original = onnx.shape_inference.infer_shapes(original)
        result = transform(original, f"{passes}:budget=0.1", inputs=[feed], verify=False).model
        onnx.checker.check_model(result, full_check=True)
        assert 0 < noise(original, result, feed) < {"int4": 0.02, "int8": 1e-3, "float16": 1e-6}[passes.split(":")[0]]
        assert size(result) < size(original)


def test_convolutions_run_in_integers_only_on_request():
    original = model("(float[N, 16, H, W] x) => (float[N, 32, A, B] y) { y = Conv(x, w) }", w=weight(32, 16, 3, 3))
    feed = {"x": floats(4, 16, 9, 9)}
    assert ops(lowered(original, "int8", feed).model)["Conv"] == 1
    assert ops(lowered(original, "int8:mode=dynamic", feed).model)["ConvInteger"] == 1


# In turn, so that every second feed alone would never take the other branch.
BOTH_WAYS = [feed | {"flag": np.array(index % 2 == 0)} for index, feed in enumerate(rows(64, count=8))]


def branching(condition="Identity(flag)"):
    text = f"""(float[N, 64] x, bool flag) => (float[N, 64] y) {{
        chosen = {condition}
        a = If(chosen) <then_branch = yes() => (float[N, 64] b) {{ [often] b = MatMul(x, w1) }},
            else_branch = no() => (float[N, 64] c) {{ [seldom] c = MatMul(x, w2) }}>
        y = Loop(turns, true, a) <body = step(int64 i, bool go, float[N, 64] v) => (bool on, float[N, 64] w) {{
            on = Identity(go)   m = MatMul(v, w3)   w = Tanh(m)
        }}>
    }}"""
    proto = model(text, turns=3, true=True, w1=weight(64, 64), w3=weight(64, 64, seed=3))
    [inner] = [given.g for given in nodes(proto, "If")[0].attribute if given.name == "else_branch"]
    inner.initializer.append(onnx.numpy_helper.from_array(weight(64, 64, seed=2), "w2"))
    return proto


@pytest.mark.parametrize("passes", [*WAYS, "float16"])
def test_subgraphs_are_lowered(passes):
    original = branching()
    result = lowered(original, passes, BOTH_WAYS).model
    assert_valid_with_same_interface(original, result)
    assert size(result) < 0.52 * size(original)
    for flag in (True, False):
        assert 0 < noise(original, result, {"x": floats(50, 64), "flag": np.array(flag)}) < budget(passes)


@pytest.mark.parametrize("passes", BUDGETS)
def test_a_weight_that_no_feed_reaches_stays(passes):
    result = lowered(branching("Or(flag, true)"), passes, BOTH_WAYS)
    assert result.report.steps[0].declined["no feed reaches it, so it cannot be measured"] == ["MatMul node 'seldom'"]
    assert protos.constants(result.model)["w2"].data_type == onnx.TensorProto.FLOAT


@pytest.mark.parametrize("passes", BUDGETS)
def test_weights_in_functions_and_constant_nodes_are_lowered(passes):
    text = """(float[N, 64] x) => (float[N, 64] y) { y = local.Dense(x, w) }
        <domain: "local", opset_import: ["" : 17]> Dense (a, m) => (b) { b = MatMul(a, m) }"""
    original = model(text, domains=', "local" : 1')
    original.graph.node.insert(
        0, onnx.helper.make_node("Constant", [], ["w"], value=onnx.numpy_helper.from_array(weight(64, 64)))
    )
    result = lowered(original, passes, rows(64)).model
    assert size(result) <= size(original) / 2
    assert noise(original, result, {"x": floats(50, 64)}) < budget(passes)


@pytest.mark.parametrize("passes", BUDGETS)
@pytest.mark.parametrize("family", [families.decoder, families.encoder, families.cnn, families.audio])
def test_other_kinds_of_model_hold_on_feeds_written_for_them(family, passes):
    original, feeds = family()
    result = lowered(original, passes, feeds).model
    assert size(result) < size(original)
    assert noise(original, result, feeds[0]) < 2 * budget(passes)
    assert all(np.isfinite(run(result, feed)[0]).all() for feed in feeds)


@pytest.mark.parametrize("passes", BUDGETS)
def test_a_layer_that_decides_a_length_stays(passes):
    text = """(float[1, 64] x) => (float[T, 64] y) {
        [durations] a = MatMul(x, w1)   b = Abs(a)   c = Ceil(b)   total = ReduceSum(c)   d = Cast<to = 7>(total)
        length = Reshape(d, any)   shape = Concat<axis = 0>(length, one)   frame = MatMul(x, w2)   y = Expand(frame, shape)
    }"""
    original = model(text, w1=weight(64, 64), w2=weight(64, 64, seed=1), any=[-1], one=[1])
    result = lowered(original, passes, rows(64, count=16, size=1))
    assert result.report.steps[0].declined["its result decides a size"] == ["MatMul node 'durations'"]
    assert noise(original, result.model, {"x": floats(1, 64)}) < budget(passes)
