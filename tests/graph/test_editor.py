import numpy as np
import onnx
import onnx_ir as ir
from builders import model, run

from onnx_gpt2_tools import Editor
from onnx_gpt2_tools.graph.values import attributes, use_count

X = {"x": np.array([-1, 2], np.float32)}


def editing(text, **options):
    editable = ir.from_proto(model(text, **options))
    return Editor(editable), list(editable.graph)


def finished(editor):
    proto = ir.to_proto(editor.model)
    onnx.checker.check_model(proto, full_check=True)
    return proto


def test_a_new_node_takes_over_the_names_and_metadata():
    editor, [node] = editing("(float[2] x) => (float[2] y) { [doubling] y = Add(x, x) }")
    node.doc_string, node.metadata_props["origin"] = "doc", "line 1"
    editor.replace(node, editor.before(node).Mul(node.inputs[0], 2.0))
    [new] = finished(editor).graph.node
    assert (new.op_type, new.name, new.output[0], new.doc_string, new.metadata_props[0].value) == (
        "Mul",
        "doubling",
        "y",
        "doc",
        "line 1",
    )


def test_an_output_keeps_its_name_when_an_input_stands_for_it():
    editor, [first, second] = editing("(float[2] x) => (float[2] y) { n = Neg(x) y = Neg(n) }")
    editor.replace(second, first.inputs[0])
    editor.remove_if_unused(first.outputs[0])
    assert [(node.op_type, *node.input, *node.output) for node in finished(editor).graph.node] == [
        ("Identity", "x", "y")
    ]


def test_names_are_fresh_even_against_those_in_subgraphs():
    editor, _ = editing(
        "(bool c, float[2] x) => (float[2] y) { y = If<then_branch = t () => (float[2] a) { a = Neg(x) }, else_branch = e () => (float[2] a_1) { a_1 = Abs(x) }>(c) }"
    )
    assert [editor.fresh_name(hint) for hint in ("a", "a", "b")] == ["a_2", "a_3", "b"]


def test_constants_are_typed_shared_and_made_again_once_removed():
    editor, [node] = editing("(float[2] x) => (float[2] y) { y = Neg(x) }")
    made = [editor.constant(value, node) for value in ([1, 2], [1, 2], 0.0, -0.0, True, np.float16(1))]
    assert made[0] is made[1] and made[2] is not made[3]
    assert [value.dtype.name for value in made[1:]] == ["INT64", "FLOAT", "FLOAT", "BOOL", "FLOAT16"]
    editor.remove_if_unused(made[0])
    assert editor.constant([1, 2], node).graph is editor.model.graph


def test_a_function_gets_constant_nodes_and_the_imports_it_needs():
    editor, _ = editing(
        '(float[2] x) => (float[2] y) { y = local.F(x) } <domain: "local", opset_import: ["" : 17]> F (a) => (b) { b = Neg(a) }',
        domains=', "local" : 1',
    )
    [[node]] = editor.model.functions.values()
    op = editor.before(node)
    editor.replace(node, op.Gelu(op.Mul(node.inputs[0], 100.0), domain="com.microsoft"))
    proto = finished(editor)
    assert not proto.graph.initializer
    np.testing.assert_allclose(run(proto, X)[0], [0, 200], atol=1e-6)


def test_a_new_weight_does_not_make_those_of_ir_3_overridable():
    editor, [node] = editing("(float[2] x, float[2] w) => (float[2] y) { y = Add(x, w) }", opset=8, w=X["x"])
    editor.constant(1.0, node)
    assert (editor.model.ir_version, [value.name for value in editor.model.graph.inputs]) == (4, ["x"])


def test_the_shortcuts_into_onnx_ir_agree_with_its_public_interface():
    _, [node] = editing("(float[2] x) => (float[4] y) { y = Concat<axis = 0>(x, x) }")
    assert use_count(node.inputs[0]) == len(node.inputs[0].uses()) == 2
    assert list(attributes(node)) == list(node.attributes.values())
