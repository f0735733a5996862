"""Users' rules, the driver under them, and passes written for other libraries."""

import re
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from builders import assert_same_outputs, floats, model, nodes, ops, run, saved
from onnx_ir.passes import common

from onnx_gpt2_tools import InputError, MismatchError, RefusedError, rule, transform
from onnx_gpt2_tools.promise import WithoutDropout
from onnx_gpt2_tools.rewriting.driver import Rewrite

EXAMPLES = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/own-passes.md").read_text(), re.S)
EVERYWHERE = """(float[3] x, bool c) => (float[3] y) {
    a = Pow(x, two)
    b = If<then_branch = t () => (float[3] p) { p = Pow(a, two) }, else_branch = e () => (float[3] q) { q = Pow(a, three) }>(c)
    y = local.F(b)
}
<domain: "local", opset_import: ["" : 17]> F (u) => (v) { k = Constant<value_float = 2.0>() v = Pow(u, k) }"""


def everywhere():
    return model(EVERYWHERE, domains=', "local" : 1', two=np.float32(2), three=np.float32(3))


def relu():
    return model("(float[N, 4] x) => (float[N, 4] y) { y = Relu(x) }")


@rule("Pow")
def square_by_mul(site):
    x, exponent = site.inputs
    if site.scalar(exponent) == 2:
        return site.op.Mul(x, x)


def test_a_rule_reaches_subgraphs_and_functions_and_leaves_nothing_unused():
    result = transform(everywhere(), square_by_mul)
    assert ops(result.model) == {"Mul": 3, "Pow": 1, "If": 1, "F": 1}
    assert [tensor.name for tensor in result.model.graph.initializer] == ["three"]
    [step] = result.report.steps
    assert (step.name, step.verdict, step.changes) == ("square-by-mul", "verified", {"Pow to Mul": 3})


def test_the_manuals_examples_load_and_work(tmp_path, command):
    (tmp_path / "mine.py").write_text(
        "\n".join(text for text in EXAMPLES if re.search("^(@rule|@dataclass)", text, re.M))
    )
    source = model(
        "(float[N, 4] x) => (float[N, 4] y) { a = Pow(x, two) b = Sum(a, x) c = Neg(b) d = Neg(c) y = LeakyRelu<alpha = 0.0>(d) }",
        two=np.float32(2),
    )
    passes = "square-by-mul,sum-to-add,double-negation,leaky-to-relu,take-bytes:input=x"
    result = command(
        "transform",
        saved(source, tmp_path / "in.onnx"),
        "--load",
        tmp_path / "mine.py",
        "-p",
        passes,
        "-o",
        tmp_path / "out.onnx",
    )
    assert result.exit_code == 0, result.stderr
    assert ops(onnx.load(tmp_path / "out.onnx")) == {"Div": 1, "Mul": 1, "Add": 1, "Relu": 1}
    assert "square-by-mul\n    Pow(x, 2)  ->  Mul(x, x)" in command("passes", "--load", tmp_path / "mine.py").stdout


def test_a_rule_from_an_entry_point(tmp_path, monkeypatch):
    (tmp_path / "rule_for_test.py").write_text(EXAMPLES[0])
    (tmp_path / "rules-1.dist-info").mkdir()
    (tmp_path / "rules-1.dist-info/METADATA").write_text("Name: rules\nVersion: 1\n")
    (tmp_path / "rules-1.dist-info/entry_points.txt").write_text(
        "[onnx_gpt2_tools.passes]\nsquare = rule_for_test:square_by_mul\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert ops(transform(everywhere(), "square").model)["Mul"] == 3
    with pytest.raises(InputError, match="It takes none"):
        transform(everywhere(), "square:times=2")


def test_a_one_value_constant_that_raises_the_rank_is_no_scalar():
    source = model("(float[3] x) => (float[1, 3] y) { y = Pow(x, two) }", two=np.full((1, 1), 2, np.float32))
    assert transform(source, square_by_mul).report.steps[0].verdict == "unchanged"


def test_a_rule_is_repeated_on_what_it_makes():
    @rule("Pow")
    def peel(site):
        power = site.scalar(site.inputs[1])
        return site.x if power == 1 else site.op.Mul(site.x, site.op.Pow(site.x, site.like(power - 1)))

    assert ops(transform(model("(float[3] x) => (float[3] y) { y = Pow(x, n) }", n=np.float32(4)), peel).model) == {
        "Mul": 3
    }


@pytest.mark.parametrize(
    "function", [lambda site: site.op.Relu(site.x), lambda site: site.op.Relu(site.op.Relu(site.x))]
)
def test_a_rule_that_never_comes_to_rest_is_refused(function):
    with pytest.raises(RefusedError, match="never comes to rest"):
        transform(relu(), rule("Relu")(function), verify=False)


def test_the_driver_sees_for_itself_whether_anything_changed():
    @rule("Relu")
    def only_talks(site):
        site.space.log.changed("nothing")
        site.op.Add(site.x, 1.0)

    @rule("Sum")
    def edits_quietly(site):
        site.node.op_type = "Add"

    assert transform(relu(), only_talks).report.steps[0].verdict == "unchanged"
    result = transform(model("(float[3] x) => (float[3] y) { y = Sum(x, x) }"), edits_quietly)
    assert result.report.steps[0].changes == {"Sum rewritten": 1}


def test_a_rule_declines_with_its_reason_and_builds_in_any_domain():
    @rule("Gelu")
    def fast_gelu(site):
        result = site.op.FastGelu(site.x, domain="com.microsoft")
        site.require(site.attribute("approximate") == "tanh", "it is exact")
        return result

    result = transform(
        model('(float[9] x) => (float[9] y) { a = Gelu(x) y = Gelu<approximate = "tanh">(a) }', 20), fast_gelu
    )
    assert ops(result.model) == {"Gelu": 1, "FastGelu": 1}
    assert result.report.steps[0].declined == {"it is exact": ["Gelu node 'a'"]}


def test_a_rule_asks_for_shapes_and_builds_several_outputs():
    @rule("Relu")
    def by_halves(site):
        if site.dims()[1] == 4:
            return site.op.Concat(*map(site.op.Relu, site.op.Split(site.x, axis=1, outputs=2)), axis=1)

    assert ops(transform(relu(), by_halves).model) == {"Split": 1, "Relu": 2, "Concat": 1}


@pytest.mark.parametrize(
    "function, error, words",
    [
        (lambda site: site.op.Abs(site.x), MismatchError, "broke the model"),
        (lambda site: site.op.Abs(site.node.outputs[0]), RefusedError, "own output"),
        (lambda site: [None], RefusedError, "nothing in place of output 0"),
        (lambda site: site.inputs[3], RefusedError, r"at Relu node 'y', on line \d+, it raised IndexError"),
        (lambda site: site.op.Abs(site), RefusedError, "input is a value.* not a Site"),
        (lambda site: "Abs", RefusedError, "returned a str"),
        (lambda site: True, RefusedError, "returned a bool"),
    ],
)
def test_a_wrong_rule_is_caught(function, error, words):
    with pytest.raises(error, match=words):
        transform(relu(), rule("Relu")(function))


def test_a_misspelt_op_is_noted():
    [step] = transform(relu(), rule("Relux", "Abs", "local.F")(lambda site: site.x)).report.steps
    assert [note.split()[0] for note in step.notes] == ["'Relux'"]


def test_a_question_about_an_omitted_input_is_not_about_the_first():
    @rule("Clip")
    def asks(site):
        assert (site.dims(), site.dims(site.input(1))) == ((3,), None)
        site.rank(site.input(1))

    [step] = transform(model("(float[3] x) => (float[3] y) { y = Clip(x) }"), asks).report.steps
    assert step.declined == {"an input is left out": ["Clip node 'y'"]}


@pytest.mark.parametrize("opset", [11, 13, 18])
def test_axes_are_built_in_the_form_that_the_opset_has(opset):
    @rule("Relu")
    def through_a_new_axis(site):
        return site.op.ReduceMax(site.op.Unsqueeze(site.op.Max(site.x, 0.0), axes=[1]), axes=[1], keepdims=0)

    result = transform(model("(float[3] x) => (float[3] y) { y = Relu(x) }", opset), through_a_new_axis).model
    assert run(result, {"x": np.float32([-1, 0, 2])})[0].tolist() == [0, 0, 2]


def test_a_rule_without_its_ops_gets_a_clear_error():
    with pytest.raises(InputError, match="names the ops"):
        rule(lambda site: None)


def test_an_onnx_ir_pass_is_verified_like_any_other(tmp_path, command):
    class Breaks(ir.passes.InPlacePass):
        def call(self, editable):
            editable.graph[0].op_type = "Abs"
            return ir.passes.PassResult(editable, modified=False)

    source = model("(float[N, 4] x) => (float[N, 4] y) { a = Relu(x) b = Relu(x) y = Add(a, b) }")
    assert ops(transform(source, common.CommonSubexpressionEliminationPass()).model)["Relu"] == 1
    with pytest.raises(MismatchError, match="breaks broke the model"):
        transform(source, [Breaks()])
    (tmp_path / "mine.py").write_text(
        "from onnx_ir.passes import common\nmerge = common.CommonSubexpressionEliminationPass()\n"
    )
    assert (
        command(
            "transform", saved(source, tmp_path / "in.onnx"), "--load", tmp_path / "mine.py", "-p", "merge"
        ).exit_code
        == 0
    )


def test_an_onnx_ir_pass_that_returns_a_copy_keeps_the_weights_on_disk():
    class RoundTrip(ir.passes.FunctionalPass):
        def call(self, editable):
            copy = ir.from_proto(ir.to_proto(editable))
            copy.doc_string = "copied"
            return ir.passes.PassResult(copy, modified=True)

    source = model("(float[N, 64] x) => (float[N, 64] y) { y = MatMul(x, w) }", w=floats(64, 64))
    result = transform(source, RoundTrip()).model
    assert result.doc_string == "copied"
    assert_same_outputs(source, result, {"x": floats(2, 64)}, atol=0)


@pytest.mark.interop
def test_an_onnxscript_rule_is_verified_like_any_other():
    from onnxscript.rewriter import RewriteRule, RewriteRuleSet

    right = RewriteRule(lambda op, x: op.Relu(x), lambda op, x: op.LeakyRelu(x, alpha=0.0))
    assert (
        ops(transform(relu(), right).model) == ops(transform(relu(), RewriteRuleSet([right])).model) == {"LeakyRelu": 1}
    )
    with pytest.raises(MismatchError):
        transform(relu(), RewriteRule(lambda op, x: op.Relu(x), lambda op, x: op.Abs(x)))


def test_an_inlined_call_leaves_its_name_and_doc_string():
    source = everywhere()
    source.graph.node[-1].name, source.graph.node[-1].doc_string = "last call", "squares it"
    last = nodes(transform(source, "inline-functions").model, "Pow")[1]
    assert (last.name, last.doc_string, last.output[0]) == ("last call", "squares it", "y")


@pytest.mark.parametrize("passes", ["inline-functions", "opset13"])
def test_a_graph_that_a_call_passes_is_inlined_at_each_use(passes):
    source = model(
        """(float[2] x, bool c) => (float[2] y) {
            y = local.F<branch = t () => (float[2] r) { k = Constant<value_floats = [1.0, 2.0]>() r = Add(k, k) }>(x, c)
        }
        <domain: "local", opset_import: ["" : 17]> F <branch> (p, c) => (q) {
            u = If<then_branch: graph = @branch, else_branch = e () => (float[2] n) { n = Neg(p) }>(c)
            v = If<then_branch: graph = @branch, else_branch = e () => (float[2] a) { a = Abs(p) }>(c)
            q = Mul(u, v)
        }""",
        domains=', "local" : 1',
    )
    result = transform(source, passes).model
    assert [run(result, {"x": np.float32([3, -1]), "c": np.array(c)})[0].tolist() for c in (True, False)] == [
        [4, 16],
        [-9, 1],
    ]


def test_a_new_value_does_not_take_a_name_from_a_subgraph():
    @rule("Relu", "Abs")
    def spelt_out(site):
        if site.node.op_type == "Relu":
            return site.op.Identity(site.op.Max(site.x, 0.0))
        return site.producer(site.x, "Identity").x

    source = model(
        """(float[2] x, bool c) => (float[2] y) {
            r = Relu(x)
            b = If<then_branch = t () => (float[2] p) { y = Abs(r) p = Neg(y) }, else_branch = e () => (float[2] q) { q = Neg(r) }>(c)
            y = Neg(b)
        }"""
    )
    result = transform(source, spelt_out).model
    assert run(result, {"x": np.float32([3, -1]), "c": np.array(True)})[0].tolist() == [3, 0]


def test_folding_honours_the_time_limit():
    source = model("(float[1] x) => (float[N, M] y) { a = MatMul(w, w) y = Add(x, a) }", w=floats(1500, 1500))
    [step] = transform(source, "fold-constants", verify=False, timeout=0.001).report.steps
    assert "--timeout" in next(iter(step.declined))


def test_an_attention_mask_is_padded_even_if_its_dim_shares_the_keys_name():
    source = model(
        "(float[1, 1, 2, 4] q, float[1, 1, S, 4] k, float[1, 1, S, 4] v, float[2, S] mask) => (float[1, 1, 2, 4] y) { y = Attention(q, k, v, mask) }",
        24,
    )
    feed = {
        "q": floats(1, 1, 2, 4),
        "k": floats(1, 1, 5, 4, seed=1),
        "v": floats(1, 1, 5, 4, seed=2),
        "mask": floats(2, 3),
    }
    short = feed | {name: feed[name][:, :, :3] for name in "kv"}
    np.testing.assert_allclose(
        run(transform(source, "opset22", verify=False).model, feed)[0], run(source, short)[0], atol=1e-6
    )


def test_a_rewrite_that_makes_a_promise_is_still_repeated():
    class DropOneDropout(Rewrite):
        def rewrite(self, space):
            if node := next(space.nodes("Dropout"), None):
                space.editor.replace(node, node.inputs[0])
            return WithoutDropout()

    original = model("(float[4] x) => (float[4] y) { a = Dropout(x) b = Dropout(a) c = Dropout(b) y = Relu(c) }")
    assert ops(transform(original, [DropOneDropout()]).model) == {"Relu": 1}
