"""Spellings: how they are applied, those that ONNX's definitions give, the declarations, and the `spell-out` pass."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from builders import assert_same_outputs, floats, model, ops
from spellings import EDGES, respelt, spelled_out

from onnx_gpt2_tools import InputError, RefusedError, protos, transform
from onnx_gpt2_tools.passes.spelling import DECLARATIONS, respell, spellings_of
from onnx_gpt2_tools.rewriting.base import Log

TWO_CHECKS = "(float[N] x) => (bool[N] y) { a = IsNaN(x) n = Neg(x) b = IsNaN(n) y = And(a, b) }"


def test_respell_keeps_names_and_takes_only_the_nodes_that_are_picked():
    edited = ir.from_proto(model(TWO_CHECKS))
    log = Log()
    [by_equal] = [spelling for spelling in spellings_of("IsNaN") if "Equal" in spelling.name]
    assert respell(edited, by_equal, log, lambda node: node.outputs[0].name == "b") == 1
    makers = {node.outputs[0].name: node.op_type for node in edited.graph}
    assert (makers["a"], makers["b"]) == ("IsNaN", "Not")
    assert log.changes == {"IsNaN as Not(Equal(x, x))": 1}


def test_spell_out_is_a_verified_pass():
    before = model(TWO_CHECKS)
    after = transform(before, "spell-out:ops=IsNaN+Einsum").model
    assert "IsNaN" not in ops(after)
    assert_same_outputs(before, after, {"x": EDGES})


def test_an_op_that_shares_its_rule_with_a_named_one_stays():
    before = model("(float[2] x) => (int64 n, int64[1] dims) { n = Size(x) dims = Shape(x) }")
    assert ops(spelled_out(before, "Size", {"x": floats(2)}))["Shape"] == 1


def test_subgraphs_and_functions_are_reached():
    before = model(
        """(float[N] x, bool c) => (bool[N] y) {
            y = If(c) <then_branch = a () => (bool[N] t) { t = IsNaN(x) },
                       else_branch = b () => (bool[N] e) { e = local.Check(x) }>
        }
        <domain: "local", opset_import: ["" : 17]> Check (v) => (r) { r = IsNaN(v) }""",
        domains=', "local" : 1',
    )
    after = spelled_out(before, "IsNaN", *({"x": EDGES, "c": np.array(c)} for c in (True, False)))
    assert len(after.functions) == 1


def test_a_function_is_inlined_if_only_its_call_tells_enough():
    before = model(
        """(float[N] x) => (float[N] y) { y = local.Leak <a = 0.25> (x) }
        <domain: "local", opset_import: ["" : 17]> Leak <a> (v) => (r) { r = LeakyRelu <alpha: float = @a> (v) }""",
        domains=', "local" : 1',
    )
    assert not spelled_out(before, "LeakyRelu", {"x": EDGES}).functions


@pytest.mark.parametrize(
    ("opset", "node"),
    [
        (14, "Trilu <upper = 0> (x)"),
        (14, "HardSwish(x)"),
        (17, "LayerNormalization(x, w, w)"),
        (20, "Gelu(x)"),
        (18, "Mish(x)"),
        (13, "Softmax <axis = 1> (x)"),
        (21, "Softmax <axis = 1> (x)"),
        (18, "Selu(x)"),
        (23, "RMSNormalization(x, w)"),
        (23, "Attention <q_num_heads = 2, kv_num_heads = 2, is_causal = 1> (x, x, x)"),
    ],
)
def test_an_op_goes_by_its_definition_or_its_older_form(opset, node):
    before = model(f"(float[N, L, 4] x) => (float[N, L, 4] y) {{ y = {node} }}", opset, w=floats(4))
    after = spelled_out(before, before.graph.node[0].op_type, {"x": floats(2, 3, 4)}, {"x": floats(1, 5, 4)})
    assert "CastLike" not in ops(after)


def test_an_older_form_is_no_change_if_it_is_the_same_node():
    text = """(float[N] x) => (float[M] y) {{ y = Pad <mode = "{}"> (x, pads) }}"""
    name = "Pad as before opset 19"
    wrapped = respelt(model(text.format("wrap"), 19, pads=[2, 1]), name, {"x": floats(4)})
    assert "Pad" not in ops(wrapped)
    assert respelt(model(text.format("edge"), 19, pads=[2, 1]), name) is None


@pytest.mark.parametrize(
    ("opset", "op_type", "reason"),
    [(17, "Sin", "no way to write it"), (9, "IsNaN", r"Equal takes no tensor\(float\) in opset 9")],
)
def test_a_refusal_names_the_node_and_the_reason(opset, op_type, reason):
    before = model(f"(float[N] x) => (float[N] y) {{ [odd] t = {op_type}(x) y = Cast <to = 1> (t) }}", opset)
    with pytest.raises(RefusedError, match=f"{op_type} node 'odd': {reason}"):
        spelled_out(before, op_type)


def test_an_unknown_name_gets_a_suggestion():
    with pytest.raises(InputError, match=r"'Einsun' is no standard op.*Einsum"):
        transform(model(TWO_CHECKS), "spell-out:ops=Einsun")


def declared(proto, words):
    [change] = [change for change in DECLARATIONS if words in change.name]
    edited = ir.from_proto(proto)
    assert change(edited, Log())
    assert not change(edited, Log())
    return ir.to_proto(edited)


def test_two_dims_share_a_name_only_if_they_are_proved_equal():
    before = model("(float[?, dim_0] a, float[?, dim_0] b) => (float[?, ?] y) { y = Concat <axis = 0> (a, b) }")
    graph = declared(before, "name").graph
    dims = [list(protos.dims(info.type)) for info in (*graph.input, *graph.output)]
    assert dims == [["dim_1", "dim_0"], ["dim_2", "dim_0"], ["dim_3", "dim_0"]]


def test_inner_shapes_go_and_the_ir_version_falls():
    before = onnx.shape_inference.infer_shapes(model(TWO_CHECKS, 13, ir_version=10))
    assert not declared(before, "inner").graph.value_info
    assert declared(before, "IR version").ir_version == 7
