import json

import numpy as np
import onnx
import pytest
from builders import floats, model, ops, run, saved

from onnx_gpt2_tools import InputError, MismatchError, RefusedError, join, protos
from onnx_gpt2_tools.passes.opset.converter import Converter
from onnx_gpt2_tools.pipeline import joining

X = floats(3, 4)


def body(opset=17, dims="N, 4", **options):
    text = f"(float[{dims}] x) => (float[{dims}] y) {{ [layer] t = MatMul(x, w) y = Tanh(t) }}"
    return model(text, opset, w=floats(4, 4), **options)


def head(opset=17, takes="float[N, 4] x", **options):
    text = f"({takes}) => (float[N, 2] y) {{ [layer] t = MatMul(x, w) y = Softmax(t) }}"
    return model(text, opset, w=floats(4, 2, seed=1), **options)


def interface(proto):
    ends = (proto.graph.input, proto.graph.output)
    return [{info.name: protos.dims(info.type) for info in infos} for infos in ends]


def assert_runs_as_in_turn(joined, first, second, x=X):
    onnx.checker.check_model(joined, full_check=True)
    [between] = run(first, {"x": x})
    np.testing.assert_allclose(run(joined, {"x": x})[0], run(second, {"x": between})[0], atol=1e-6, strict=True)


def test_one_of_each_is_joined_by_position_though_every_name_clashes():
    result = join(body(), head())
    assert_runs_as_in_turn(result.model, body(), head())
    assert interface(result.model) == [{"x": ["N", 4]}, {"y": ["N", 2]}]
    assert result.report.verdict == "verified"
    assert str(result.report.steps[0].coverage) == "4 identical, 0 exercised"


def test_what_is_not_connected_stays_and_an_input_of_both_is_fed_once():
    first = model("(float[B, S] x, float[B, S] mask) => (float[B, S] h, float[B, S] y) { h = Mul(x, mask) y = Neg(x) }")
    second = model(
        "(float[N, T] mask, float[N, T] h, float[N, S] z) => (float[N, T] y, float[N, S] x)"
        "{ y = Sub(h, mask) x = Abs(z) }"
    )
    joined = join(first, second).model
    inputs, outputs = interface(joined)
    assert inputs == {"x": ["B", "S"], "mask": ["B", "S"], "z": ["B", "S_1"]}
    assert outputs == {"y": ["B", "S"], "x_1": ["B", "S_1"], "y_1": ["B", "S"]}
    mask, z = floats(3, 4, seed=1), floats(3, 7)
    for actual, wanted in zip(run(joined, {"x": X, "mask": mask, "z": z}), [X * mask - mask, abs(z), -X], strict=True):
        np.testing.assert_array_equal(actual, wanted)


TWO_OUTPUTS = "(float[N, 4] x) => (float[N, 4] p, float[N, 4] q) { p = Neg(x) q = Abs(x) }"
TWO_INPUTS = "(float[N, 4] u, float[N, 4] v) => (float[N, 4] y) { d = Sub(u, v) y = Add(d, u) }"


@pytest.mark.parametrize(
    ("connect", "wanted"),
    [({"p": "v", "q": "u"}, 2 * abs(X) + X), (["p=u", "q=v"], -2 * X - abs(X)), ([("q", "u"), ("q", "v")], abs(X))],
)
def test_connect(connect, wanted):
    joined = join(model(TWO_OUTPUTS), model(TWO_INPUTS), connect=connect).model
    np.testing.assert_allclose(run(joined, {"x": X})[0], wanted, atol=1e-6)


def test_an_encoder_and_a_decoder_keep_their_own_texts():
    table = floats(9, 4)
    encoder = model("(int64[B, S] input_ids) => (float[B, S, 4] h) { h = Gather(table, input_ids) }", table=table)
    text = """(int64[B, T] input_ids, float[B, S, 4] states) => (float[B, T, 4] y)
        { e = Gather(table, input_ids) most = ReduceMax<axes=[1]>(states) y = Add(e, most) }"""
    decoder = model(text, table=table)
    [y] = run(join(encoder, decoder).model, {"input_ids": np.array([[1]]), "input_ids_1": np.array([[2, 3]])})
    np.testing.assert_array_equal(y, [table[[2, 3]] + table[1]])
    assert list(interface(join(encoder, decoder, connect="input_ids=input_ids").model)[0]) == ["input_ids"]


def test_an_input_of_the_first_can_feed_one_of_another_name():
    joined = join(body(), model(TWO_INPUTS), connect="x=v").model
    assert list(interface(joined)[0]) == ["x"]
    np.testing.assert_allclose(run(joined, {"x": X})[0], 2 * run(body(), {"x": X})[0] - X, atol=1e-6)


@pytest.mark.parametrize(
    ("connect", "says"),
    [
        ((), r"(?s)--connect OUTPUT=INPUT.*A gives p: float32\[N, 4\], q.*B takes u"),
        ("p", "takes OUTPUT=INPUT"),
        ("pp=u", "A has no output 'pp'.*Did you mean 'p'"),
        ("p=x", "B has no input 'x'"),
        (["p=u", "q=u"], "feeds 'u' twice"),
    ],
)
def test_bad_connections(connect, says):
    with pytest.raises(InputError, match=says):
        join(model(TWO_OUTPUTS), model(TWO_INPUTS), connect=connect)


@pytest.mark.parametrize(
    ("takes", "says"),
    [("double[N, 4]", "types differ"), ("float[N, 1, 4]", "ranks differ"), ("float[N, 5]", "4 in one")],
)
def test_a_mismatch_names_both_sides(takes, says):
    with pytest.raises(InputError, match=rf"Output 'y' of A, float32\[N, 4\], cannot feed input 'x' of B, .*{says}"):
        join(body(), head(takes=f"{takes} x"), verify=False)


def test_inputs_of_one_name_must_be_of_one_type():
    first = model("(float[N] x, int64[N] mask) => (float[N] h) { m = Cast<to=1>(mask) h = Mul(x, m) }")
    with pytest.raises(InputError, match=r"'mask' of A, int64\[N\].*'mask' of B, float32\[N\].*rename:mask"):
        join(first, model("(float[N] states, float[N] mask) => (float[N] y) { y = Mul(states, mask) }"))


def test_a_size_that_the_second_fixes_is_fixed_or_checked():
    rigid = model("(float[1, 4] x) => (float[1, K] y) { y = Reshape(x, row) }", row=[1, -1])
    assert interface(join(body(), rigid).model)[0] == {"x": [1, 4]}
    halving = model("(float[N, 4] x) => (float[M, 4] y) { y = Slice(x, o, far, o, two) }", o=[0], far=[99], two=[2])
    joined = join(halving, rigid).model
    np.testing.assert_array_equal(run(joined, {"x": X[:2]})[0], X[:1])
    with pytest.raises(Exception, match="Reshape"):  # and not a row of 8
        run(joined, {"x": X})


@pytest.mark.parametrize(("ours", "theirs"), [(11, 17), (17, 11), (8, 13)])
def test_opsets(ours, theirs):
    text = "(float[N, 2, 2] x) => (float[N, 2, 2] y) { y = Softmax<axis=1>(x) }"  # its meaning changed in 13
    first, second = model(text, ours), model(text, theirs)
    result = join(first, second)
    assert protos.opset(result.model) == max(ours, theirs)
    assert_runs_as_in_turn(result.model, first, second, floats(3, 2, 2))
    assert [step.verdict for step in result.report.steps] == ["verified", "verified"]


def test_the_newer_model_goes_down_if_the_older_cannot_go_up(monkeypatch):
    convert = Converter.run

    def only_down(self):
        if self.target > self.source:
            raise RefusedError("no way up")
        convert(self)

    monkeypatch.setattr(Converter, "run", only_down)
    assert protos.opset(join(body(13), head(17)).model) == 13
    with pytest.raises(RefusedError, match=r"(?s)A: no way up.*B: .*downgrades stop"):
        join(body(9), head(17))


def test_weights_that_are_listed_as_inputs_are_not_shared():
    first, second = body(), head()
    for proto, dims in ((first, [4, 4]), (second, [4, 2])):
        proto.graph.input.append(onnx.helper.make_tensor_value_info("w", onnx.TensorProto.FLOAT, dims))
    joined = join(first, second).model
    assert list(interface(joined)[0]) == ["x", "w", "w_1"]
    assert_runs_as_in_turn(joined, first, second)
    first.ir_version = 3
    assert list(interface(join(first, second).model)[0]) == ["x", "w"]


def test_a_default_can_be_fed_and_an_input_can_be_an_output():
    first = model("(float[4] x) => (float[4] x, float[4] gain) { gain = Neg(x) }")
    second = model("(float[4] x, float[4] gain) => (float[4] y, float[4] gain) { y = Mul(x, gain) }", gain=floats(4))
    y, gain = run(join(first, second).model, {"x": X[0]})
    np.testing.assert_array_equal([y, gain], [-(X[0] ** 2), -X[0]])


def test_an_output_whose_dim_is_mislabelled_does_not_mislead_the_runtime():
    first = model("(float[N] x) => (float[N] y) { a = Neg(x) b = Abs(a) c = Tanh(b) y = Concat<axis = 0>(c, x) }")
    second = model("(float[M] u) => (float[M] v) { p = Neg(u) q = Exp(p) v = Neg(q) }")
    x = floats(3)
    [joined] = run(join(first, second).model, {"x": x})
    np.testing.assert_allclose(joined, -np.exp(-np.concatenate([np.tanh(abs(x)), x])), rtol=1e-5)


def test_other_domains():
    def scaler(version):
        text = "(float[N, 4] x) => (float[N, 4] y) { y = ai.onnx.ml.Scaler<scale=[2.0], offset=[1.0]>(x) }"
        return model(text, domains=f', "ai.onnx.ml": {version}')

    joined = join(scaler(1), scaler(3)).model
    assert {entry.domain: entry.version for entry in joined.opset_import} == {"": 17, "ai.onnx.ml": 3}
    assert_runs_as_in_turn(joined, scaler(1), scaler(3))
    old = '(int64[N] x) => (string[N] y) { y = ai.onnx.ml.LabelEncoder<classes_strings=["a"]>(x) }'
    new = '(string[N] x) => (int64[N] y) { y = ai.onnx.ml.LabelEncoder<keys_strings=["a"], values_int64s=[1]>(x) }'
    with pytest.raises(RefusedError, match="LabelEncoder node 'y' of A has no form in version 2"):
        join(model(old, domains=', "ai.onnx.ml": 1'), model(new, domains=', "ai.onnx.ml": 2'))


def test_a_second_model_without_the_standard_opset():
    first = model("(float[N, 4] x) => (float[M, 4] y) { y = Concat<axis=0>(x, x) }")
    text = "(float[2, 4] x) => (float[2, 4] y) { y = ai.onnx.ml.Scaler<scale=[2.0], offset=[0.0]>(x) }"
    second = model(text, domains=', "ai.onnx.ml": 1')
    del second.opset_import[0]
    joined = join(first, second).model
    assert protos.opset(joined) == 17
    np.testing.assert_array_equal(run(joined, {"x": X[:1]})[0], 2 * X[[0, 0]])


def with_function(op, opset=17):
    text = f"""(float[N, 4] x) => (float[N, 4] y) {{ y = local.Outer(x) }}
        <domain: "local", opset_import: ["local": 1]> Outer (a) => (b) {{ b = local.Inner(a) }}
        <domain: "local", opset_import: ["": {opset}]> Inner (a) => (b) {{ b = {op}(a) }}"""
    return model(text, opset, ir_version=8, domains=', "local": 1')


def test_functions_of_one_name_stay_apart():
    first, second = with_function("Exp", 15), with_function("Sin")
    joined = join(first, second).model
    assert len(joined.functions) == 4
    assert_runs_as_in_turn(joined, first, second)


def with_branch(seed):
    """No feed takes its first branch."""
    text = """(float[N, 4] x) => (float[N, 4] y) { size = Size(x) rare = Equal(size, many) y = If(rare) <
        then_branch = a () => (float[N, 4] t) { t = Add(x, w) }, else_branch = b () => (float[N, 4] t) { t = Sin(x) }> }"""
    return model(text, w=floats(4, seed=seed), many=np.int64(4000))


def test_names_in_subgraphs():
    second = with_branch(1)
    for first in (body(), with_branch(2)):
        assert_runs_as_in_turn(join(first, second).model, first, second, floats(1000, 4))


def test_random_ops_draw_alike_in_the_check():
    noisy = model("(float[N, 4] x) => (float[N, 4] y) { n = RandomNormalLike(x) y = Add(x, n) }")
    joined = join(noisy, noisy).model
    assert ops(joined)["RandomNormalLike"] == 2
    assert not any(node.attribute for node in joined.graph.node)


def plant(monkeypatch, fault):
    merge = joining.merge

    def faulty(first, *others):
        merge(first, *others)
        fault(first.graph)

    monkeypatch.setattr(joining, "merge", faulty)


def swap_operands(graph):
    node = next(node for node in graph if node.op_type == "Sub")
    u, v = node.inputs
    node.replace_input_with(0, v)
    node.replace_input_with(1, u)


def read_the_other_weight(graph):
    graph.initializers["w_1"].replace_all_uses_with(graph.initializers["w"])


def choose_the_least(graph):
    graph[-1].op_type = "ArgMin"


@pytest.mark.parametrize(
    ("first", "second", "fault"),
    [
        (
            model(TWO_OUTPUTS),
            model("(float[N, 4] p, float[N, 4] q) => (float[N, 4] y) { y = Sub(p, q) }"),
            swap_operands,
        ),
        (body(), model("(float[N, 4] x) => (float[N, 4] y) { y = MatMul(x, w) }", w=X.T @ X), read_the_other_weight),
        (body(), model("(float[N, 4] x) => (int64[N, 1] y) { y = ArgMax<axis=1>(x) }"), choose_the_least),
        (body(), head(), lambda graph: graph.outputs.append(graph[0].outputs[0])),
    ],
)
def test_a_wrong_join_is_caught_and_nothing_is_written(monkeypatch, tmp_path, first, second, fault):
    plant(monkeypatch, fault)
    with pytest.raises(MismatchError, match="differs from the two in turn") as caught:
        join(first, second, output=tmp_path / "out.onnx")
    assert caught.value.report.verdict == "different"
    assert not list(tmp_path.iterdir())


def test_a_wrong_join_in_a_branch_that_no_feed_takes_is_not_verified(monkeypatch):
    plant(monkeypatch, read_the_other_weight)
    with pytest.raises(RefusedError, match="output 'y' of B are not shown to be the same"):
        join(with_branch(1), with_branch(2))


def test_a_wrong_change_of_opset_is_caught_where_the_second_model_hides_it(monkeypatch):
    convert = Converter.run

    def faulty(self):
        convert(self)
        next(node for node in self.model.graph if node.op_type == "Clip").op_type = "Max"

    monkeypatch.setattr(Converter, "run", faulty)
    first = model("(float[N, 4] x) => (float[N, 4] y) { y = Clip<min=-1.0, max=1.0>(x) }", 10)
    with pytest.raises(MismatchError, match="opset17 of A"):
        join(first, model("(float[N, 4] x) => (int64 y) { y = Size(x) }"))


def test_the_command_with_external_data_of_one_name(tmp_path, command):
    paths = []
    for seed, name in enumerate(("first", "second")):
        (tmp_path / name).mkdir()
        proto = model("(float[N, 64] x) => (float[N, 64] y) { y = MatMul(x, w) }", w=floats(64, 64, seed=seed))
        paths.append(saved(proto, tmp_path / name / "model.onnx", save_as_external_data=True, location="weights"))
    x = floats(2, 64)
    np.savez(tmp_path / "feed.npz", x=x)
    out, report = tmp_path / "out.onnx", tmp_path / "report.json"
    done = command(
        "join", *paths, "-o", out, "--inputs", tmp_path / "feed.npz", "--report", report, "--for", "reference"
    )
    assert done.exit_code == 0, done.stderr
    np.testing.assert_allclose(run(out, {"x": x})[0], x @ floats(64, 64) @ floats(64, 64, seed=1), atol=1e-3)
    assert (tmp_path / "out.onnx.data").stat().st_size == 2 * 64 * 64 * 4
    found = json.loads(report.read_text())
    assert (found["verdict"], found["feeds"][0]["name"]) == ("verified", str(tmp_path / "feed.npz"))
    assert [target["target"] for target in found["targets"]] == ["reference"]

    assert "unverified" in command("join", *paths, "-o", tmp_path / "one.onnx", "--single-file", "--no-verify").stdout
    assert not (tmp_path / "one.onnx.data").exists()
    assert command("join", *paths, "-o", paths[1]).exit_code == 2
    with pytest.raises(InputError, match="part of the input"):
        join(*paths, verify=False).save(paths[1])
