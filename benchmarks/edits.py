"""For commands.py: the unchecked scripts that people write for the common edits, and two models for them."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


def write_head(source, path):
    """It reads the model's first output, in the model's own opset, since onnx.compose takes no other."""
    model = onnx.load(source, load_external_data=False)
    states = model.graph.output[0]
    width = states.type.tensor_type.shape.dim[-1].dim_value
    weight = numpy_helper.from_array(np.random.default_rng(0).standard_normal((width, 2), np.float32), "head")
    scores = helper.make_tensor_value_info("scores", TensorProto.FLOAT, [None, None, 2])
    node = helper.make_node("MatMul", [states.name, "head"], ["scores"])
    graph = helper.make_graph([node], "head", [states], [scores], [weight])
    onnx.save(helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version), path)


def write_in_float16(source, path):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    onnx.save(convert_float_to_float16(onnx.load(source)), path)


def join(first, second, path):
    import onnx.compose

    a = onnx.load(first)
    b = onnx.load(second)
    onnx.save(onnx.compose.merge_models(a, b, [(a.graph.output[0].name, b.graph.input[0].name)]), path)


def pool(source, path):
    """The mean by the mask, in ops that every opset from 12 on writes alike."""
    model = onnx.load(source)
    graph = model.graph
    graph.node.extend(
        [
            helper.make_node("Cast", ["attention_mask"], ["real"], to=TensorProto.FLOAT),
            helper.make_node("LpNormalization", ["real"], ["shares"], p=1),
            helper.make_node("Einsum", ["shares", graph.output[0].name], ["pooled"], equation="bt,btw->bw"),
        ]
    )
    graph.output[0].CopyFrom(helper.make_tensor_value_info("pooled", TensorProto.FLOAT, [None, None]))
    onnx.save(model, path)


def take_pixels(source, path):
    model = onnx.load(source)
    graph = model.graph
    graph.initializer.append(numpy_helper.from_array(np.float32(255), "brightest"))
    graph.node.insert(0, helper.make_node("Div", ["levels", "brightest"], [graph.input[0].name]))
    graph.node.insert(0, helper.make_node("Cast", ["pixels"], ["levels"], to=TensorProto.FLOAT))
    graph.input[0].name = "pixels"
    graph.input[0].type.tensor_type.elem_type = TensorProto.UINT8
    onnx.save(model, path)


def rename_batch(source, path):
    model = onnx.load(source)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "rows"
    onnx.save(model, path)


def float32(source, path):
    model = onnx.load(source)
    graph = model.graph
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    for tensor in (*graph.initializer, *(attribute.t for attribute in attributes)):
        if tensor.data_type == TensorProto.FLOAT16:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
    for attribute in attributes:
        if attribute.name == "to" and attribute.i == TensorProto.FLOAT16:
            attribute.i = TensorProto.FLOAT
    for info in (*graph.input, *graph.output, *graph.value_info):
        if info.type.tensor_type.elem_type == TensorProto.FLOAT16:
            info.type.tensor_type.elem_type = TensorProto.FLOAT
    onnx.save(model, path)
