"""attention-mask, static-shapes, cut and extract-initializers."""

import numpy as np
import onnx
import pytest
from builders import assert_same_outputs, floats, gpt2_feed, inference_gpt2, legacy_gpt2, model, nodes, ops, run

from onnx_gpt2_tools import InputError, RefusedError, protos, transform


def dims(proto, name):
    return protos.dims(next(info.type for info in (*proto.graph.input, *proto.graph.output) if info.name == name))


def masked(mask="int64[1, S] attention_mask", ids="int64[B, S] ids", body="y = Mul(s, m)", more=""):
    name = mask.split()[-1]
    steps = f"e = Gather(table, ids) s = ReduceSum(e, last) t = Transpose<perm=[0, 2, 1]>(s) s0 = Squeeze(s, last) m = Cast<to=1>({name})"
    text = f"({ids}, {mask} {more}) => (float[?, ?] y) {{ {steps} {body.replace('(s,', '(s0,')} }}"
    return model(
        text,
        table=floats(20, 4),
        last=np.array([-1]),
        one_row=np.array([1, -1]),
        rows=np.array([0, -1]),
        first=np.array([0]),
    )


def test_a_pinned_mask_is_freed():
    result = transform(legacy_gpt2(), "strip-dropout,opset12,attention-mask")
    assert dims(result.model, "attention_mask") == ["batch", "sequence"]
    assert any(feed.inputs["attention_mask"] == "int64[3, 7]" and not feed.rejected for feed in result.report.feeds)
    assert_same_outputs(inference_gpt2(), result.model, gpt2_feed(3))


@pytest.mark.parametrize(
    ("mask", "ids", "option", "wanted"),
    [
        ("int64[1, S] input_mask", "int64[?, S] ids", "", ["batch", "S"]),
        ("int64[2, S] attention_mask", "int64[B, S] ids", "", ["B", "S"]),
        ("int64[other, S] attention_mask", "int64[B, S] ids", "", ["B", "S"]),
        ("float[1, 1, S] attn_mask", "int64[B, S] ids", "", ["B", 1, "S"]),
        ("bool[1, 1, 1, S] keep", "int64[B, S] ids", ":input=keep", ["B", 1, 1, "S"]),
    ],
)
def test_names_ranks_and_batches(mask, ids, option, wanted):
    result = transform(masked(mask, ids, "flat = Reshape(m, rows) y = Mul(s, flat)"), f"attention-mask{option}").model
    assert dims(result, mask.split()[-1]) == wanted
    assert dims(result, "ids")[0] == wanted[0]


def test_with_a_cache_the_length_is_past_plus_sequence():
    body = "p = ReduceSum<keepdims=0>(past_key, last) all = Concat<axis=1>(p, s0) y = Mul(all, m)"
    result = transform(masked(body=body, more=", float[B, P, 4] past_key"), "attention-mask").model
    assert dims(result, "attention_mask") == ["B", "P + S"]


@pytest.mark.parametrize(
    "body",
    ["flat = Reshape(m, one_row) y = Mul(s, flat)", "row = Gather(m, first) y = Mul(s, row)"],
    ids=["fails", "wrong"],
)
def test_a_hard_coded_batch_is_refused(body):
    with pytest.raises(RefusedError, match=r"(?s)hard-codes its batch.*Use dynamic-batch"):
        transform(masked(body=body), "attention-mask")
    freed, ids, mask = (
        transform(masked(body=body), "dynamic-batch").model,
        np.arange(6).reshape(3, 2),
        np.tri(3, 2, dtype=int),
    )
    expected = floats(20, 4).sum(-1)[ids] * mask
    np.testing.assert_allclose(run(freed, {"ids": ids, "attention_mask": mask})[0], expected, atol=1e-6)


def test_a_mask_that_cannot_be_found():
    with pytest.raises(RefusedError, match="attention-mask:input=NAME"):
        transform(masked("int64[1, S] keep"), "attention-mask")
    with pytest.raises(InputError, match="Did you mean 'keep'"):
        transform(masked("int64[1, S] keep"), "attention-mask:input=kep")


def test_static_shapes_let_cleanup_fold_all_shape_arithmetic():
    result = transform(inference_gpt2(), "static-shapes:batch=2:sequence=6,cleanup").model
    assert not {"Shape", "Concat", "Slice"} & ops(result).keys()
    assert dims(result, "logits") == [2, 6, 97]
    assert_same_outputs(inference_gpt2(), result, gpt2_feed(2, 6))


def test_static_shapes_with_sums_unnamed_dims_and_mislabelled_outputs():
    proto = model(
        '(float[A] a, float[?] b, float[B] c, float["A + B"] d) => (float[A] y) { y = Concat<axis=0>(a, b, c, d) }'
    )
    result = transform(proto, "static-shapes:A=2:B=3:b.0=4").model
    assert [dims(result, name) for name in "abcdy"] == [[2], [4], [3], [5], [14]]
    with pytest.raises(InputError, match="no input has a dim 'C'"):
        transform(proto, "static-shapes:C=2")


def test_cut_keeps_one_block():
    original = inference_gpt2()
    start, end = (node.input[0] for node in nodes(original, "ReduceMean")[2:6:2])
    result = transform(original, f"cut:inputs={start}:outputs={end}").model
    onnx.checker.check_model(result, full_check=True)
    assert ([info.name for info in result.graph.input], ops(result)["Softmax"], ops(result)["Tanh"]) == ([start], 0, 1)
    original.graph.output.extend(onnx.ValueInfoProto(name=name) for name in (start, end))
    _, before, after = run(original, gpt2_feed())
    np.testing.assert_array_equal(run(result, {start: before})[0], after)


def test_cut_at_one_of_a_nodes_outputs_with_colons_in_its_name():
    proto = model('(float[N, 4] x) => (float[N, 2] y) { "onnx::a:0", b = Split<axis=1>(x) y = Add("onnx::a:0", b) }')
    result = transform(proto, "cut:inputs=onnx::a:0").model
    assert [(info.name, dims(result, info.name)) for info in result.graph.input] == [
        ("x", ["N", 4]),
        ("onnx::a:0", ["N", 2]),
    ]


@pytest.mark.parametrize(
    ("options", "says"), [("outputs=hiden", "Did you mean 'hidden'"), ("inputs=y:outputs=hidden", "depends on 'y'")]
)
def test_bad_cuts(options, says):
    with pytest.raises(InputError, match=says):
        transform(model("(float[N] x) => (float[N] y) { hidden = Relu(x) y = Neg(hidden) }"), f"cut:{options}")


def test_extract_initializers_raises_ir_3_without_making_weights_overridable():
    text = "(float[2] x, float[2] w) => (float[2] y, float[2] k) { c = Constant<value=float[2]{1, 2}>() k = Constant<value=float[2]{3, 4}>() a = Add(x, c) y = Mul(a, w) }"
    result = transform(model(text, 8, w=floats(2)), "extract-initializers").model
    onnx.checker.check_model(result, full_check=True)
    assert (result.ir_version, [info.name for info in result.graph.input]) == (4, ["x"])
    assert [tensor.name for tensor in result.graph.initializer] == ["w", "c"]


def test_extract_initializers_takes_every_kind_of_value():
    kinds = ["value_int=3", "value_floats=[1.5]", 'value_string="a"', 'value_strings=["b", "c"]']
    body = " ".join(f"c{index} = Constant<{kind}>() y{index} = Identity(c{index})" for index, kind in enumerate(kinds))
    result = transform(
        model(f"() => (int64 y0, float[1] y1, string y2, string[2] y3) {{ {body} }}"), "extract-initializers"
    ).model
    assert [output.tolist() for output in run(result, {})] == [3, [1.5], "a", ["b", "c"]]
    assert ops(result) == {"Identity": 4}


def test_repair_shapes_believes_weights_that_are_declared_too():
    text = "(float[3, 8] x) => (float[3, 4] y) <int64[1] axis> { y = Slice(x, start, end, axis) }"
    proto = model(text, start=np.array([0]), end=np.array([4]), axis=np.array([1]))
    assert transform(proto, "repair-shapes").report.steps[0].verdict == "unchanged"
    proto.graph.output[0].type.tensor_type.shape.dim[1].dim_value = 9
    assert dims(transform(proto, "repair-shapes").model, "y") == [3, 4]
