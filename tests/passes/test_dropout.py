import numpy as np
import onnx
import onnx_ir as ir
import pytest
from builders import Edit, floats, legacy_gpt2, model, nodes, ops, run, value

from onnx_gpt2_tools import MismatchError, RefusedError, transform
from onnx_gpt2_tools.passes.dropout import Dropout
from onnx_gpt2_tools.rewriting.base import Log

ONES = np.ones((50, 200), np.float32)


def legacy(body, inputs="", opset=10, **weights):
    return model(f"(float[N, M] x {inputs}) => (float[N, M] y) {{ {body} }}", opset, **weights)


@pytest.mark.parametrize(
    ("proto", "feed", "ratio"),
    [
        (legacy("r = Constant<value=float[1]{0.25}>() y = TrainableDropout(x, r)"), {}, 0.25),
        (legacy("y = TrainableDropout(x, r)", r=np.float32([0.25])), {}, 0.25),
        (legacy("y = TrainableDropout(x, r)", opset=12, r=np.float64([[0.25]])), {}, 0.25),
        (legacy("y = TrainableDropout(x, r)", r=np.float16(0.25)), {}, 0.25),
        (
            legacy("r = Sub(one, keep) y = TrainableDropout(x, r)", ", float[1] keep", one=np.float32(1)),
            {"keep": np.float32([0.75])},
            0.25,
        ),
        (legacy("y = TrainableDropout(x, r)", ", float r"), {"r": np.array(0.25, "f")}, 0.25),
        (legacy("y = TrainableDropout(x, r)", ", float[1] r", r=np.float32([0.9])), {"r": np.float32([0.25])}, 0.25),
        (legacy("y = TrainableDropout<unknown=3>(x)", opset=9), {}, 0.5),
    ],
    ids=["constant", "initializer", "double", "half", "computed", "input", "overridable", "absent"],
)
def test_the_result_drops_at_the_old_ratio(proto, feed, ratio):
    result = transform(proto, "dropout").model
    onnx.checker.check_model(result, full_check=True)
    [y] = run(result, {"x": ONES, **feed})
    assert (y == 0).mean() == pytest.approx(ratio, abs=0.03)
    assert y.max() == pytest.approx(1 / (1 - ratio))


def test_seeds_and_masks_are_kept_and_no_seed_is_added():
    body = "a, mask = TrainableDropout<seed=7>(x, r) b = TrainableDropout(x, r) c = TrainableDropout(x, r)"
    text = f"(float[N, M] x) => (float[N, M] a, bool[N, M] mask, float[N, M] b, float[N, M] c, float[1] s) {{ {body} s = Neg(r) }}"
    result = transform(model(text, 10, r=np.float32([0.5])), "dropout").model
    assert [[attribute.i for attribute in node.attribute] for node in nodes(result, "Dropout")] == [[7], [], []]
    a, mask, b, c, shared = run(result, {"x": ONES})
    assert np.array_equal(a != 0, mask) and not np.array_equal(b, c) and shared.shape == (1,)


def test_inside_subgraphs_and_functions():
    proto = model(
        """(float[N, M] x, bool c) => (float[N, M] y) {
            k = Clip<min=-0.5>(x)
            y = If(c) <then_branch = t () => (float[N, M] a) { a = TrainableDropout(k, r) },
                       else_branch = e () => (float[N, M] b) { b = local.Drop(k, r) }>
        }
        <domain: "local", opset_import: ["" : 10]> Drop (a, p) => (b) { b = TrainableDropout<seed=3>(a, p) }""",
        opset=10,
        ir_version=8,
        domains=', "local" : 1',
        r=np.float32([0.5]),
    )
    result = transform(proto, "dropout").model
    onnx.checker.check_model(result, full_check=True)
    for branch in (True, False):
        assert set(np.unique(run(result, {"x": -ONES, "c": np.array(branch)})[0])) == {-1, 0}


@pytest.mark.parametrize("passes", ["opset12,dropout", "dropout,opset12"])
def test_either_order_gives_a_valid_training_graph(passes):
    result = transform(legacy_gpt2(), passes).model
    onnx.checker.check_model(result, full_check=True)
    settings = [[value(result, name).item() for name in node.input[1:]] for node in nodes(result, "Dropout")]
    assert settings == [[np.float32(0.1), True]] * 7
    assert (result.ir_version, result.opset_import[0].version) == (7, 12)


@pytest.mark.parametrize(
    "mistake", [lambda node: node.resize_inputs(2), lambda node: node.attributes.add(ir.AttrInt64("seed", 0))]
)
def test_the_old_scripts_mistakes_would_be_caught(mistake):
    def convert(model):
        Dropout().apply(model, Log())
        mistake(next(node for node in model.graph if node.op_type == "Dropout"))

    with pytest.raises(MismatchError, match="random ops changed"):
        transform(legacy_gpt2(layers=1), Edit(convert))


def test_a_ratio_out_of_range_is_refused():
    with pytest.raises(RefusedError, match=r"not one value in \[0, 1\)"):
        transform(legacy("y = TrainableDropout(x, r)", r=np.float32(1.5)), "dropout")


@pytest.mark.parametrize(
    ("opset", "node", "mask_type"),
    [
        (10, "TrainableDropout(x, r)", "bool"),
        (13, "Dropout(x, r, on)", "bool"),
        (9, "Dropout(x)", "float"),
        (7, "Dropout(x)", "float"),
    ],
)
def test_strip_dropout_gives_the_inference_graph(opset, node, mask_type):
    text = f"(float[N, M] x) => (float[N, M] y, {mask_type}[N, M] mask) {{ y, mask = {node} }}"
    result = transform(model(text, opset, 4, r=np.float32(0.5), on=True), "strip-dropout").model
    y, mask = run(result, {"x": floats(2, 3)})
    assert not any("Dropout" in op for op in ops(result))
    assert np.array_equal(y, floats(2, 3)) and mask.all()


def test_a_function_whose_ratio_one_call_leaves_out():
    text = """(float[N, M] x) => (float[N, M] y, float[N, M] z) { y = local.Drop(x, r) z = local.Drop(x) }
        <domain: "local", opset_import: ["" : 12]> Drop (a, p) => (b) { b = TrainableDropout(a, p) }"""
    result = transform(model(text, 12, 8, ', "local" : 1', r=np.float32([0.2])), "dropout").model
    assert [output.max() for output in run(result, {"x": ONES})] == [1.25, 2]
