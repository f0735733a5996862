"""Every change is shown to be the same, or exercised, or named as unchecked."""

import shlex
from pathlib import Path

import numpy as np
import pytest
from builders import floats, inference_gpt2, legacy_gpt2, model, saved, swap_op

from onnx_gpt2_tools import MismatchError, RefusedError, assert_equivalent, transform
from onnx_gpt2_tools.runtime.process import RunFailure
from onnx_gpt2_tools.verification.program import Program

F = np.float32
ROWS = "(float[N, T] x) => (float[N, T] y)"
BRANCHES = (
    "<then_branch = a() => (float[N, T] p) { p = Mul(x, %s) }, else_branch = b() => (float[N, T] q) { q = Neg(x) }>"
)
# The text of a graph with one gap, and two ways to fill it that ordinary feeds do not tell apart.
UNLIKE = {
    "a branch that one value picks": (
        "(float[N, T] x, int64 rate) => (float[N, T] y) { c = Equal(rate, wide) y = If(c) " + BRANCHES + " }",
        "two",
        "three",
    ),
    "a length that is off by one": (
        ROWS + " { n = Shape<start = 1>(x) c = Greater(n, %s) y = If(c) " + BRANCHES % "two" + " }",
        "window",
        "longer",
    ),
    "a window": ("(float[N, T] x) => (float[N, ?] y) { y = Slice(x, zero, %s, one) }", "window", "longer"),
    "a factor past a size": (
        ROWS + " { n = Size(x) c = Greater(n, wide) f = Where(c, %s, two) y = Mul(x, f) }",
        "two",
        "three",
    ),
    "a threshold in an attribute": (ROWS + " { y = ThresholdedRelu<alpha = %s>(x) }", "500.0", "501.0"),
    "a variance that cancels": (
        "(float[N, 8] x) => (float[N, 1] y) { m = ReduceMean<axes = [1]>(x) %s }",
        "d = Sub(x, m) q = Mul(d, d) y = ReduceMean<axes = [1]>(q)",
        "q = Mul(x, x) a = ReduceMean<axes = [1]>(q) b = Mul(m, m) y = Sub(a, b)",
    ),
    "a clip far out": (ROWS + " { y = Min(x, %s) }", "high", "higher"),
    "an epsilon": (ROWS + " { a = Abs(x) b = Add(a, %s) y = Div(x, b) }", "tiny", "tinier"),
    "an underflow": (ROWS + " { %s }", "y = LogSoftmax(x)", "p = Softmax(x) y = Log(p)"),
    "a quiet channel": ("(float[N, 2] x) => (float[N, 2] y) { y = Mul(x, %s) }", "scales", "other_scales"),
    "the edge of a deep kernel": (
        "(float[1, 1, T] x) => (float[1, 1, ?] y) { a = MaxPool<kernel_shape = [1], strides = [64]>(x) "
        "y = Conv<pads = [1, 1]>(a, %s) }",
        "kernel",
        "middle",
    ),
}
ALIKE = {
    "a clip that a sigmoid never reaches": (ROWS + " { s = Sigmoid(x) y = %s }", "Min(s, two)", "Identity(s)"),
    "a difference that is undone": (ROWS + " { %s }", "a = Neg(x) y = Abs(a)", "a = Identity(x) y = Abs(a)"),
    "rounding before a step": (
        "(float[N, 300] x) => (float[N, 300] y) { %s b = Mul(a, high) y = Floor(b) }",
        "a = Div(x, three)",
        "a = Mul(x, third)",
    ),
    "half precision near zero": (
        "(float16[N] x) => (float16[N] y) { %s }",
        "y = Mul(x, x)",
        "a = Abs(x) y = Mul(a, a)",
    ),
    "a fill that is no size": (
        "(float[N, T] mask) => (bool[N, T] y) { b = Ceil(mask) f = Mul(b, fill) %s }",
        "y = Equal(f, fill)",
        "n = Neg(f) y = Equal(n, high)",
    ),
    "a triangle with no offset": (ROWS + " { %s }", "y = Trilu(x)", "a = Trilu(x) y = Trilu(a)"),
}
CONSTANTS = {"two": F(2), "three": F(3), "third": F(1 / 3), "high": F(5e4), "higher": F(6e4), "wide": 16000}
CONSTANTS |= {"tiny": F(1e-9), "tinier": F(1e-12), "zero": [0], "one": [1], "window": [512], "longer": [513]}
CONSTANTS |= {"scales": F([1e3, 1e-4]), "other_scales": F([1e3, 2e-4]), "kernel": F([[[1, 2, 3]]])}
CONSTANTS |= {"fill": F(-5e4), "middle": F([[[0, 2, 0]]])}


def pair(text, *fillings):
    return [model(text % filling, **CONSTANTS) for filling in fillings]


def replay(error):
    return shlex.split(error.report.failure.replay)[1:]


@pytest.mark.parametrize("name", UNLIKE)
def test_a_hidden_difference_is_found_and_replays(name, command):
    with pytest.raises(MismatchError) as caught:
        assert_equivalent(*pair(*UNLIKE[name]))
    assert command(*replay(caught.value)).exit_code == 1


@pytest.mark.parametrize("name", ALIKE)
def test_a_change_that_cannot_matter_is_verified(name):
    [step] = assert_equivalent(*pair(*ALIKE[name])).steps
    assert step.verdict == "verified" and not step.coverage.unchecked


def test_what_no_feed_reaches_is_unchecked_unless_the_users_feeds_are_to_decide(command, tmp_path):
    text = ROWS + " { s = Sin(x) t = ReduceProd<keepdims = 0>(s) c = Equal(t, third) y = If(c) " + BRANCHES + " }"
    first, second = (saved(proto, tmp_path / f"{index}.onnx") for index, proto in enumerate(pair(text, "two", "three")))
    with pytest.raises(RefusedError, match=r"(?s)Mul node 'p'.*--only-inputs") as caught:
        assert_equivalent(first, second)
    assert caught.value.report.steps[0].coverage.unchecked == ["Mul node 'p'"]
    np.savez(tmp_path / "feed.npz", x=floats(2, 3))
    result = command("verify", first, second, "--inputs", tmp_path / "feed.npz", "--only-inputs")
    assert result.exit_code == 0 and "your feeds alone" in result.stdout


def test_an_op_that_is_not_known_to_hide_nothing_must_be_seen_to_vary():
    text = ROWS + " { y = HardSigmoid<alpha = 1e-30, beta = %s>(x) }"
    with pytest.raises(RefusedError, match="'y' was constant on all the values tried"):
        assert_equivalent(*pair(text, "-1.0", "-2.0"))


def test_an_empty_input_beside_others_does_not_excuse_a_constant_output():
    text = """(int32[8] x, int32[0] none) => (float[8] y) {
        a = Concat<axis = 0>(x, none)   f = Cast<to = 1>(a)   y = %s
    }"""
    old, new = (model(text % f"Where(no, f, {name})", no=False, fill=F(1), fills=F([1])) for name in ("fill", "fills"))
    with pytest.raises(RefusedError, match="'y' was constant on all the values tried"):
        assert_equivalent(old, new)


def test_a_gate_on_nothing_is_verified():
    text = "(float[2, 0] x, int64[1] axes) => (float[?, ?] y) { m = ReduceMax(x, axes) y = %s }"
    old, new = (model(text % last, 18, zero=F(0)) for last in ("Relu(m)", "Max(m, zero)"))
    assert assert_equivalent(old, new).verdict == "verified"


def test_an_output_that_follows_only_sizes_is_held_to_its_limits_too():
    text = "(float[T] x) => (int64 y) { n = Size(x) y = %s }"
    with pytest.raises(RefusedError, match=r"a dim of 5,000,001 to get past the limit in Min"):
        assert_equivalent(*(model(text % last, cap=5_000_000) for last in ("Identity(n)", "Min(n, cap)")))


def test_coverage_counts_each_node_once():
    first, second = pair(ROWS + " { a = Relu(x) %s y = Tanh(b) }", "b = Add(a, a)", "b = Mul(a, two)")
    coverage = assert_equivalent(first, second).to_dict()["steps"][0]["coverage"]
    assert (coverage["identical"], coverage["exercised"], coverage["unchecked"]) == (2, 1, [])
    assert coverage["whole_model"] and not coverage["only_inputs"]


def test_coverage_leaves_out_what_stands_in_for_a_dropout():
    for step in transform(legacy_gpt2(), "opset12,dropout").report.steps:
        assert step.coverage.identical + step.coverage.exercised == step.after.nodes


def test_a_failure_says_what_sets_its_feed_apart():
    with pytest.raises(MismatchError, match=r"sets this feed apart.*a dim of 513"):
        assert_equivalent(*pair(*UNLIKE["a window"]))


def test_a_reproducer_leaves_the_weights_where_they_lie(tmp_path, scratch, command):
    path = saved(model(ROWS + " { a = MatMul(x, w) y = Tanh(a) }", w=floats(512, 512)), tmp_path / "model.onnx")
    with pytest.raises(MismatchError) as caught:
        transform(path, swap_op("Tanh", "Erf"))
    assert sum(file.stat().st_size for file in Path(scratch).rglob("*") if file.is_file()) < 50_000
    assert command(*replay(caught.value)).exit_code == 1


@pytest.mark.parametrize("name", ["model.onnx", "broken.onnx"])
def test_a_reproducer_tells_files_of_one_name_apart(tmp_path, command, name):
    paths = [tmp_path / folder / name for folder in "ab"]
    for seed, path in enumerate(paths):
        path.parent.mkdir()
        saved(model(ROWS + " { y = MatMul(x, w) }", w=floats(64, 64, seed=seed)), path)
    with pytest.raises(MismatchError) as caught:
        assert_equivalent(*paths)
    assert command(*replay(caught.value)).exit_code == 1


def test_an_unknown_op_is_verified_around():
    text = ROWS + " { a = Identity(x) b = mine.Frobnicate(a) c = Neg(b) d = Neg(c) y = Tanh(d) }"
    proto = model(text, domains=', "mine" : 1')
    [step] = transform(proto, "cleanup").report.steps
    assert step.verdict == "verified" and "no whole-model run" in str(step.coverage)
    with pytest.raises(MismatchError):
        transform(proto, swap_op("Tanh", "Erf"))
    with pytest.raises(RefusedError, match=r"(?s)custom op.*--custom-ops.*--no-verify"):
        transform(proto, swap_op("Frobnicate", "Twiddle"))


def test_the_result_must_load_under_the_default_optimiser_if_the_original_does():
    text = """(float[N, 4] x) => (float[4, N] y) {
        q = QuantizeLinear%s(x, scale, zero)   d = DequantizeLinear(q, scale, zero)   y = Transpose(d)
    }"""
    old, new = (model(text % "", opset, scale=F(0.1), zero=np.int8(0)) for opset in (19, 21))
    with pytest.raises(MismatchError, match="default optimiser"):
        assert_equivalent(old, new)


def test_transform_ends_with_a_check_under_the_default_optimiser(monkeypatch):
    usual = Program.run

    def run(program, feed, optimise=False, **options):
        outputs = usual(program, feed, optimise, **options)
        return {"y": -outputs["y"]} if optimise and "Sub" in program.source.census.ops else outputs

    monkeypatch.setattr(Program, "run", run)
    proto = model("(float[N, 4] x) => (float[N, 4] y) { y = Add(x, k) }", k=F(0))
    with pytest.raises(MismatchError, match="The passes broke the model: under ONNX Runtime's default optimiser"):
        transform(proto, swap_op("Add", "Sub"))


def test_a_feed_on_which_the_original_fails_under_the_optimiser_hides_no_other(monkeypatch):
    usual = Program.run

    def run(program, feed, optimise=False, **options):
        outputs = usual(program, feed, optimise, **options)
        is_new = "Sub" in program.source.census.ops
        return {"y": -outputs["y"]} if optimise and (is_new or len(feed["x"]) == 2) else outputs

    monkeypatch.setattr(Program, "run", run)
    old, new = (model(f"(float[N, 4] x) => (float[N, 4] y) {{ y = {op}(x, k) }}", k=F(0)) for op in ("Add", "Sub"))
    with pytest.raises(MismatchError, match="default optimiser"):
        assert_equivalent(old, new, inputs=[{"x": floats(2, 4)}, {"x": floats(3, 4)}], only_inputs=True)


def test_an_original_that_only_differs_under_the_optimiser_excuses_no_failure(monkeypatch):
    usual = Program.run

    def run(program, feed, optimise=False, **options):
        outputs = usual(program, feed, optimise, **options)
        if optimise and "Sub" in program.source.census.ops:
            raise RunFailure("no such kernel")
        return {"y": -outputs["y"]} if optimise else outputs

    monkeypatch.setattr(Program, "run", run)
    old, new = (model(f"(float[N, 4] x) => (float[N, 4] y) {{ y = {op}(x, k) }}", k=F(0)) for op in ("Add", "Sub"))
    with pytest.raises(MismatchError, match=r"default optimiser.*no such kernel"):
        assert_equivalent(old, new, inputs=[{"x": floats(2, 4)}], only_inputs=True)


def test_a_table_too_long_to_reach_the_end_of_is_not_verified():
    text = "(float[1, T, 2] x) => (float[1, T, 2] y) { n = Shape<start = 1, end = 2>(x) r = Slice(w, zero, n) y = Add(x, r) }"
    table = floats(20_000, 2)
    other = np.concatenate([table[:-1], -table[-1:]])
    with pytest.raises(RefusedError, match="row 19,999"):
        assert_equivalent(*(model(text, w=values, zero=[0]) for values in (table, other)))


def test_wrong_names_do_not_mislead_it():
    original = inference_gpt2()
    renamed = transform(original, "cleanup", verify=False).model
    names = [name for node in renamed.graph.node for name in node.output if name != "logits"]
    shifted = dict(zip(names, names[2:] + names[:2]))
    renamed.graph.ClearField("value_info")
    for node in renamed.graph.node:
        for field in (node.input, node.output):
            field[:] = [shifted.get(name, name) for name in field]
    assert assert_equivalent(original, renamed).verdict == "verified"


def test_a_mask_of_zeros_and_infinities_counts_as_exercised():
    def masking(body):
        text = f"(float[N, 8] x) => (float[N, 8] y) {{ keep = Greater(x, zero) {body} }}"
        return model(text, zero=np.float32(0), hidden=np.float32(-np.inf))

    old, new = masking("y = Where(keep, zero, hidden)"), masking("drop = Not(keep) y = Where(drop, hidden, zero)")
    assert assert_equivalent(old, new).steps[0].coverage.exercised == 2
