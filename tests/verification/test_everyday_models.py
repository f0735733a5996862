"""Ordinary models that need no feed from the user, and whose own flaws are not blamed on a pass."""

import shlex

import numpy as np
import onnx
import pytest
from builders import assert_same_outputs, floats, model, ops, run

from onnx_gpt2_tools import MismatchError, assert_equivalent, protos, transform
from onnx_gpt2_tools.storage.snapshot import Snapshot
from onnx_gpt2_tools.verification.validity import without_stale_shapes

ML = ', "ai.onnx.ml" : 1'


@pytest.mark.parametrize("passes", ["cleanup", "opset21"])
def test_dims_stored_as_minus_one(passes):
    text = """(float[-1, 3, -1, -1] x) => (float[-1, 3, -1] y) {
        s = Shape(x)   b = Slice(s, zero, two)   t = Concat<axis = 0>(b, rest)   y = Reshape(x, t)
    }"""
    proto = model(text, opset=11, zero=[0], two=[2], rest=[-1])
    result = transform(proto, passes).model
    onnx.checker.check_model(result, full_check=True)
    assert_same_outputs(proto, result, {"x": floats(2, 3, 4, 5)})


def test_a_wrong_declaration_that_an_earlier_error_hid():
    text = """(float[N, 2] x) => (string[1, N] label, seq(map(string, float[1])) scores) {
        names = Constant<value = string[2] {"a", "b"}>()   best = ArgMax<axis = 1>(x)
        label = ai.onnx.ml.ArrayFeatureExtractor(names, best)
        scores = ai.onnx.ml.ZipMap<classlabels_strings = ["a", "b"]>(x)
    }"""
    result = transform(model(text, opset=7, domains=ML), "opset13").model
    assert run(result, {"x": np.float32([[1, 2]])})[1] == [{"a": 1, "b": 2}]


def test_a_waveform_that_crashes_the_runtime_when_it_has_no_whole_frame():
    text = """(float[B, T] wave) => (int64[1] y) {
        length = Shape<start = 1>(wave)   frames = Div(length, hop)   same = Identity(frames)   y = Div(length, same)
    }"""
    assert ops(transform(model(text, hop=[400]), "cleanup").model)["Identity"] == 0


@pytest.mark.parametrize("passes", ["static-shapes:C=7:T=1234", "cleanup,static-shapes:C=7:T=1234"])
def test_a_model_that_runs_only_at_the_sizes_being_pinned(passes):
    proto = model("(float[C, T] x) => (float[?] y) { a = Identity(x) y = Reshape(a, size) }", size=[7 * 1234])
    assert transform(proto, passes).report.after.inputs == {"x": "float32[7, 1234]"}


def test_dims_that_share_a_name_are_pinned_by_place():
    proto = model('(float[B, "?", "?"] x) => (float[B, "?", "?"] y) { y = Relu(x) }')
    report = transform(proto, "static-shapes:x.1=6:x.2=24").report
    assert (report.after.outputs, report.steps[0].notes) == ({"y": "float32[B, 6, 24]"}, ["still dynamic: B"])


def test_a_cut_between_inputs_that_share_a_dim_name():
    proto = model("(float[N, 4] x, float[N, 4] u) => (float[N, 4] y) { b = Tanh(x) c = Add(b, u) y = Mul(c, x) }")
    feed = {name: floats(3, 4, seed=seed) for seed, name in enumerate("xub")}
    [y] = run(transform(proto, "cut:inputs=b").model, feed)
    np.testing.assert_allclose(y, (feed["b"] + feed["u"]) * feed["x"])


@pytest.mark.parametrize(
    ("key", "words", "swapped"),
    [
        ("string", 'string_vocabulary = ["a", "b"]', 'string_vocabulary = ["b", "a"]'),
        ("int64", "int64_vocabulary = [40, 50]", "int64_vocabulary = [40, 51]"),
    ],
)
def test_map_inputs(key, words, swapped, command):
    text = "(map(%s, float) x) => (float[1, 2] y) { v = ai.onnx.ml.DictVectorizer<%s>(x) i = Identity(v) y = Neg(i) }"
    first, second = (model(text % (key, vocabulary), domains=ML) for vocabulary in (words, swapped))
    assert transform(first, "cleanup").report.steps[0].verdict == "verified"
    with pytest.raises(MismatchError) as caught:
        assert_equivalent(first, second)
    assert command(*shlex.split(caught.value.report.failure.replay)[1:]).exit_code == 1


def test_a_right_declaration_is_not_made_to_follow_a_wrong_inference():
    text = """(float[B, S, 4] x, bool flag) => (float[?, ?] y) {
        a = If(flag) <then_branch = t() => (float[] p) { p = Slice(x, zero, end, two) }, else_branch = e() => (float[] q) { q = Neg(x) }>
        dims = Shape(x)   rows = Gather(dims, zero)   length = Gather(dims, one)
        others = Shape(a)   width = Slice(others, two, three)   merged = Mul(length, width)
        target = Concat<axis = 0>(rows, merged)   r = Reshape(a, target)   keep = Constant<value = bool[1] {1}>()
        y = Compress<axis = 0>(r, keep)
    }"""
    constants = {"zero": [0], "one": [1], "two": [2], "three": [3], "end": [-1]}
    before = model("(float[B, S] x) => (float[?, ?] y) { y = Relu(x) }")
    mended, notes = without_stale_shapes(Snapshot(before), Snapshot(model(text, opset=23, **constants)))
    assert (protos.describe_type(mended.proto.graph.output[0].type), notes) == ("float32[?, ?]", [])
