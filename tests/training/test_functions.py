"""A plain function as the reference of an export, and the forms in which a model may be handed over."""

import io
import itertools
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import onnx
import pytest
from builders import floats, model, run

from onnx_gpt2_tools import (
    InputError,
    MismatchError,
    RefusedError,
    assert_equivalent,
    bench,
    extract,
    inject,
    inspect_model,
    transform,
)

W = floats(40, 40)


def layer():
    return model("(float[b, 40] x) => (float[b, 40] y) { p = MatMul(x, w) q = Identity(p) y = Tanh(q) }", w=W)


def two_ways(first="a", second="b"):
    text = f"(float[n, 3] {first}, float[n, 3] {second}) => (float[n, 3] less, float[n, 3] times)"
    return model(f"{text} {{ less = Sub({first}, {second}) times = Mul({first}, {second}) }}")


def mean_over_time(x):
    return x.mean(axis=1)


FORMS = {
    "bytes": lambda: layer().SerializeToString(),
    "buffer": lambda: io.BytesIO(layer().SerializeToString()),
    "result": lambda: transform(layer(), "opset18", verify=False),
    "injection": lambda: inject(layer(), {"w": W}),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_call_takes_every_form(form, tmp_path):
    source = FORMS[form]()
    assert [node.op_type for node in transform(source, "cleanup").model.graph.node] == ["MatMul", "Tanh"]
    assert assert_equivalent(source, layer()).verdict == "verified"
    assert inspect_model(source)["parameters"] == 1600
    extract(source, tmp_path / "w.npz")
    assert np.array_equal(np.load(tmp_path / "w.npz")["w"], W)
    assert not run(inject(source, {"w": 0 * W}).model, {"x": floats(2, 40)})[0].any()


def test_bench_takes_them_too():
    assert len(bench(FORMS["bytes"](), FORMS["result"](), seconds=0.01)["models"]) == 2


@pytest.mark.parametrize(
    ("source", "says"),
    [
        (b"", "is empty"),
        (b"model.onnx", "not an ONNX model"),
        (layer().SerializeToString()[:999], "truncated"),
        (len, "first argument"),
    ],
    ids=["empty", "name", "cut", "function"],
)
def test_what_is_no_model(source, says):
    with pytest.raises(InputError, match=says):
        transform(source, "cleanup")


def test_bytes_cannot_point_at_files(tmp_path):
    onnx.save(layer(), tmp_path / "m.onnx", save_as_external_data=True)
    with pytest.raises(InputError, match="which folder"):
        inspect_model((tmp_path / "m.onnx").read_bytes())


def test_the_report_claims_whole_runs_only():
    report = assert_equivalent(lambda x: np.tanh(x.astype(float) @ W), layer())
    [step] = report.steps
    assert (report.verdict, step.coverage.identical, step.coverage.exercised) == ("verified", 0, 0)
    assert step.checked == f"whole runs on {len(step.comparisons)} feeds, and no node by itself"
    assert "x [1 to 67, 40]" in step.notes[-1]


def test_a_small_fault_is_found():
    with pytest.raises(MismatchError, match="output 'y' differs") as caught:
        assert_equivalent(lambda x: np.tanh(x @ (W * 1.002)), layer())
    assert caught.value.report.verdict == "different"
    assert "baked" not in str(caught.value)


Pair = namedtuple("Pair", "times less")


@dataclass
class Parts:
    loss: object
    first: object
    rest: object


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: (a - b, a * b),
        lambda b, a: [a - b, a * b],
        lambda left, right, scale=1: {"one": left - right, "other": left * right},
        lambda left, unused=None, *, b: {"times": left * b, "less": left - b},
        lambda *both: Pair(both[0] * both[1], both[0] - both[1]),
        lambda **feed: Parts(None, feed["a"] - feed["b"], {"deep": [feed["a"] * feed["b"]]}),
        lambda feed: Parts(np.float32(1), feed["a"] - feed["b"], feed["a"] * feed["b"]),
        lambda a, b: (np.subtract(a, b), np.multiply(a, b, out=a)),
    ],
)
def test_arguments_and_results_find_their_places(function):
    assert assert_equivalent(function, two_ways()).verdict == "verified"


def test_inputs_that_were_named_in_the_wrong_order():
    with pytest.raises(MismatchError):
        assert_equivalent(lambda b, a: (b - a, a * b), two_ways())


def test_a_list_that_the_exporter_took_apart():
    assert_equivalent(lambda xs: (xs[0] - xs[1], xs[0] * xs[1]), two_ways("xs_0", "xs_1"))


A, B, LABELS = floats(5, 3), floats(5, 3, seed=1), np.arange(5)


@pytest.mark.parametrize(
    "inputs",
    [
        iter([(A, B, LABELS)]),
        iter([[(A, B), LABELS]]),
        iter([{"right": B, "left": A, "labels": LABELS}]),
        [({"b": B, "a": A}, LABELS)],
        [A, B, LABELS],
    ],
)
def test_what_loaders_yield(inputs):
    seen = []

    def reference(left, right):
        seen.append((left, right))
        return left - right, left * right

    assert_equivalent(reference, two_ways(), inputs=inputs, only_inputs=True)
    assert np.array_equal(seen, [(A, B)])


@pytest.mark.parametrize(
    ("body", "says"),
    [
        ("s = ReduceSum<keepdims=0>(x, one) y = Div(s, length)", "differs"),
        ("r = Reshape(x, shape) y = ReduceMean<axes=[1], keepdims=0>(r)", "fails"),
    ],
)
def test_a_baked_length_is_named(body, says):
    constants = {"one": [1], "length": np.float32(12), "shape": [0, 12, 4]}
    baked = model(f"(float[b, t, 4] x) => (float[b, 4] y) {{ {body} }}", **constants)
    with pytest.raises(
        MismatchError, match=rf"(?s){says}.*agrees at other sizes \(x: float32\[1, 12, 4\]\).*baked in a length"
    ):
        assert_equivalent(mean_over_time, baked)
    assert_equivalent(mean_over_time, baked, inputs=floats(2, 12, 4), only_inputs=True)


def test_a_length_that_only_long_inputs_pass():
    text = (
        "(float[b, t, 4] x) => (float[b, 4] y) { c = Slice(x, zero, end, one) y = ReduceMean<axes=[1], keepdims=0>(c) }"
    )
    with pytest.raises(MismatchError, match="2053"):
        assert_equivalent(mean_over_time, model(text, zero=[0], end=[1500], one=[1]))


def test_a_length_that_the_export_declares():
    fixed = model("(float[b, 12, 4] x) => (float[b, 4] y) { y = ReduceMean<axes=[1], keepdims=0>(x) }")
    assert "x [1 to 67, 12, 4]" in assert_equivalent(mean_over_time, fixed).steps[0].notes[-1]
    with pytest.raises(MismatchError, match="baked in a length of 12 on axis 1 of 'x', and this feed has 9"):
        assert_equivalent(mean_over_time, fixed, inputs=floats(2, 9, 4))


def test_a_reference_that_raises():
    def picky(x):
        if x.min() != 0.25:
            raise KeyError("no such row")
        return np.tanh(x @ W)

    for inputs in ((), floats(2, 40)):
        with pytest.raises(RefusedError, match="KeyError: 'no such row'") as caught:
            assert_equivalent(picky, layer(), inputs=inputs)
        assert isinstance(caught.value.__cause__, KeyError)
    report = assert_equivalent(picky, layer(), inputs=np.full((2, 40), 0.25))
    assert "only the given ones were judged" in report.steps[0].notes[0]


def test_what_cannot_be_judged_is_refused():
    counter = itertools.count(1)
    for function, export, says in [
        (lambda x: np.tanh(x @ W) + next(counter), layer(), "other answers each time"),
        (lambda x: x * np.nan, layer(), "all NaN"),
        (lambda a, b: a - b, two_ways(), "holds only 1 array"),
        (lambda x: None, layer(), "holds only 0 arrays"),
        (lambda x: x, model("(float[n] x) => (float[n] y) { y = RandomNormalLike(x) }"), "random ops"),
    ]:
        with pytest.raises(RefusedError, match=says):
            assert_equivalent(function, export)
    with pytest.raises(InputError, match=r"takes \(x, y, z\)"):
        assert_equivalent(lambda x, y, z: x, layer())


def test_a_lower_precision_is_no_excuse_but_can_be_measured():
    text = "(float[b, 40] x) => (float[b, 40] y) { h = Cast<to=10>(x) p = MatMul(h, w) y = Cast<to=1>(p) }"
    half = model(text, w=W.astype(np.float16))
    with pytest.raises(MismatchError, match="approximate=True"):
        assert_equivalent(lambda x: x @ W, half)
    assert 0 < assert_equivalent(lambda x: x @ W, half, approximate=True, inputs=floats(9, 40)).quality.loss < 0.01
    with pytest.raises(MismatchError, match="over the budget"):
        assert_equivalent(lambda x: x @ W.T, half, approximate=True, inputs=floats(9, 40))
    with pytest.raises(RefusedError, match="real data"):
        assert_equivalent(lambda x: x @ W, half, approximate=True)


def test_the_export_is_tried_in_targets_too():
    report = assert_equivalent(lambda x: np.tanh(x @ W), layer(), targets=["onnxruntime"])
    assert report.targets[0].feeds > 1
