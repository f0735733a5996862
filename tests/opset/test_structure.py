"""Subgraphs, functions, metadata and the IR version."""

import onnx
import pytest
from opset.support import converted, listing, model, ops, refusal, same

from onnx_gpt2_tools.rewriting.base import Log

CALLS = """(float[2,3] x) => (float[1,3] y, float[2,1] z, float[1,1] w) {
    y = local.Outer<over=[0]>(x)  z = local.Outer<over=[1]>(x)  w = local.Outer(x) }
    FUNCTION Outer<over>(a) => (b) { c = local.Inner<axes: ints = @over>(a) b = local.Plain(c) }
    FUNCTION Inner<axes>(a) => (b) { b = ReduceMean<axes: ints = @axes>(a) }
    FUNCTION Plain(a) => (b) { b = Relu(a) }"""


def names(source):
    return [function.name for function in source.functions]


def test_nodes_inside_branches_and_loops():
    text = """(float[2,3,4] x, bool c) => (float[2,3,4] y) <int64 n={2}> {
        y = Loop<body=again (int64 i, bool go, float[2,3,4] a) => (bool on, float[2,3,4] b) { on = Identity(go)
            b = If<then_branch=yes () => (float[2,3,4] t) { t = Softmax(a) },
                   else_branch=no () => (float[2,3,4] e) { e = Clip<min=0.5>(x) }>(c) }>(n, "", x) }"""
    newer = same(model(10, text), 21, {"c": True}, {"c": False})
    same(newer, 11, {"c": True}, {"c": False})


def test_a_function_is_split_only_where_its_calls_need_different_bodies():
    result = same(model(17, CALLS), 18)
    assert names(result) == ["Outer", "Outer_1", "Outer_2", "Inner", "Inner_1", "Inner_2", "Plain"]
    assert names(same(result, 15)) == names(result)


def test_a_reference_that_no_rule_reads_stays_one():
    text = """(float[2,3] x) => (float[?,?] y, float[?] z) { y = local.F<keep=1>(x) z = local.F<keep=0>(x) }
        FUNCTION F<keep>(a) => (b) { b = ReduceMean<axes=[0], keepdims: int = @keep>(a) }"""
    [function] = same(model(17, text), 18).functions
    assert [attribute.ref_attr_name for attribute in function.node[-1].attribute] == ["keep"]


def test_a_function_called_with_two_types():
    text = """(float[2] x, double[2] d) => (float[?] y, double[?] e) { y = local.F(x) e = local.F(d) }
        FUNCTION F(a) => (b) { b = Pad<pads=[1,1], value=0.5>(a) }"""
    assert names(same(model(10, text), 15)) == ["F", "F_1"]


def test_constant_and_missing_arguments_are_seen_inside_a_function():
    text = """(float[2,3] x) => (float[2,1] y, float[1,1] z) <int64[1] last={1}> { y = local.F(x, last) z = local.F(x) }
        FUNCTION F(a, axes) => (b) { b = ReduceMax(a, axes) }"""
    same(model(18, text), 17)
    same(model(18, text), 11)


def test_a_function_that_is_never_called_is_converted_or_named():
    text = (
        "(float[2] x) => (float[2] y) { y = local.F(x) } FUNCTION F(a) => (b) { b = Relu(a) } FUNCTION G<k>(a) => (b) "
    )
    assert names(same(model(17, text + "{ b = ReduceMean<axes=[0]>(a) }"), 18)) == ["F", "G"]
    assert "set by the caller" in refusal(model(17, text + "{ b = ReduceMean<axes: ints = @k>(a) }"), 18)


def test_functions_are_inlined_for_an_ir_version_without_them():
    log = Log()
    result = same(model(17, CALLS), 13)
    converted(model(17, CALLS), 13, log)
    assert (result.ir_version, names(result)) == (7, [])
    assert "Outer, Inner, Plain" in log.notes[0]


@pytest.mark.parametrize("callee", ["F", "G"])
def test_attribute_defaults_are_spelt_out_before_ir_9(callee):
    text = f"""(float[9] x) => (float[9] y) {{ a = local.{callee}(x) y = local.{callee}<slope=0.7>(a) }}
        FUNCTION F<slope: float = 0.3>(a) => (b) {{ b = LeakyRelu<alpha: float = @slope>(a) }}"""
    if callee == "G":
        text += " FUNCTION G<slope: float = 0.2>(a) => (b) { b = local.F<slope: float = @slope>(a) }"
    result = same(model(19, text), 17)
    assert result.ir_version == 8
    assert not any(function.attribute_proto for function in result.functions)


def test_overloads_are_renamed_before_ir_10():
    text = """(float[9] x) => (float[9] y) { a = local.F(x) y = local.F(a) }
        FUNCTION F(a) => (b) { b = Neg(a) } FUNCTION F(a) => (b) { b = Relu(a) }"""
    source = model(21, text)
    source.graph.node[1].overload = source.functions[1].overload = "clamp"
    assert names(same(source, 19)) == ["F", "F_clamp"]


@pytest.mark.parametrize(
    ("opset", "node", "target"), [(11, "Softmax", 21), (21, "Gelu", 11), (21, "Softmax<axis=0>", 11)]
)
def test_a_rewritten_node_keeps_its_name_and_metadata(opset, node, target):
    source = model(opset, f"(float[A,B,C] x) => (float[A,B,C] y) {{ [mine] t = {node}(x) y = Neg(t) }}", ir_version=10)
    source.graph.node[0].doc_string = "why"
    source.graph.node[0].metadata_props.add(key="scope", value="layer.0")
    [heir] = [node for node in same(source, target).graph.node if node.output == ["t"]]
    assert (heir.name, heir.doc_string, heir.metadata_props[0].value) == ("mine", "why", "layer.0")


def test_new_constants_are_shared_and_spent_ones_removed():
    text = "(float[2] x) => (float[1,1,2] y) { a = Unsqueeze<axes=[0]>(x) y = Unsqueeze<axes=[0]>(a) }"
    newer = same(model(11, text), 13)
    assert len(newer.graph.initializer) == 1
    assert listing(same(newer, 11)) == listing(model(11, text))


def test_ir_3_weights_do_not_become_inputs():
    text = "(float[2] x, float[2] w) => (float[2] y) <float[2] w={1,2}> { a = Add(x, w) y = Clip<min=0.0>(a) }"
    result = same(model(8, text, ir_version=3), 13)
    assert ([info.name for info in result.graph.input], result.ir_version) == (["x"], 7)


@pytest.mark.parametrize(("target", "version"), [(11, 6), (13, 7), (17, 8), (19, 9), (22, 10), (23, 11)])
def test_the_ir_version_follows_the_opset(target, version):
    for opset in (10, 24):
        assert same(model(opset, "(float[2] x) => (float[2] y) { y = Relu(x) }"), target).ir_version == version


def test_a_type_that_the_older_ir_version_lacks_is_refused():
    source = model(21, "(float[2] x, int4[2] packed) => (float[2] y) { y = Relu(x) }")
    message = refusal(source, 17)
    assert "'packed': IR version 8 has no type int4" in message
    assert message.endswith("is 21.")


def test_another_domain_keeps_the_ir_version_up_only_if_it_is_used():
    source = model(21, "(float[2] x) => (float[2] y) { y = Relu(x) }")
    source.opset_import.add(domain="ai.onnx.ml", version=4)
    assert same(source, 13).ir_version == 7
    source.graph.node[0].CopyFrom(onnx.helper.make_node("Binarizer", ["x"], ["y"], domain="ai.onnx.ml"))
    assert same(source, 13).ir_version == 9


def test_operators_of_onnx_runtime_are_left_alone():
    text = "(float[2] x) => (float[2] y) { a = TrainableDropout<seed=3>(x) y = SimplifiedLayerNormalization(a, x) }"
    assert listing(converted(model(10, text), 21)) == listing(model(10, text))


def test_the_same_input_gives_the_same_bytes():
    for target in (11, 21):
        assert len({converted(model(17, CALLS), target).SerializeToString() for _ in range(3)}) == 1
    assert ops(converted(model(17, CALLS), 11)) == ["ReduceMean", "Relu"] * 3
