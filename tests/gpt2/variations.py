"""Edits that turn our ONNX graph into the kinds that exporters write. Each takes a ModelProto and changes it."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


def varied(source, target, *edits):
    model = onnx.load(source)
    for edit in edits:
        edit(model)
    onnx.save(model, target)
    return target


def node(model, op_type, inputs, output, **attributes):
    """Appended, as the graph is sorted when it is read."""
    names = [operand if isinstance(operand, str) else constant(model, operand) for operand in inputs]
    model.graph.node.append(helper.make_node(op_type, names, [output], **attributes))
    return output


def constant(model, value):
    name = f"added_{len(model.graph.node)}_{len(model.graph.initializer)}"
    model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    return name


def take(entries, name):
    return entries.pop([entry.name for entry in entries].index(name))


def find(model, op_type):
    return [node for node in model.graph.node if node.op_type == op_type]


def rename(model, old, new):
    for node in model.graph.node:
        for names in (node.input, node.output):
            names[:] = [new if name == old else name for name in names]


def anonymous(model):
    for index, tensor in enumerate(model.graph.initializer):
        rename(model, tensor.name, str(index))
        tensor.name = str(index)
    model.graph.initializer.reverse()


def transposed(model):
    for tensor in [weight for weight in model.graph.initializer if ".c_" in weight.name and len(weight.dims) == 2]:
        name = tensor.name
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).T, f"{name}.T"))
        node(model, "Transpose", [tensor.name], name)


def merged(model):
    first = {}
    for tensor in list(model.graph.initializer):
        if (twin := first.setdefault((*tensor.dims, tensor.raw_data), tensor.name)) != tensor.name:
            node(model, "Identity", [twin], take(model.graph.initializer, tensor.name).name)


def copied_head(model):
    [head] = find(model, "Gemm")
    table = next(tensor for tensor in model.graph.initializer if tensor.name == head.input[1])
    head.op_type, head.input[1] = "MatMul", constant(model, numpy_helper.to_array(table).T)
    del head.attribute[:]


def no_head(model):
    [flatten] = find(model, "Flatten")
    take(model.graph.output, "logits")
    model.graph.output.append(helper.make_tensor_value_info(flatten.input[0], TensorProto.FLOAT, None))
    del model.graph.node[list(model.graph.node).index(flatten) :]


def dropout(op_type):
    def edit(model):
        [flatten] = find(model, "Flatten")
        mode = [np.True_] if op_type == "Dropout" else []
        flatten.input[0] = node(model, op_type, [flatten.input[0], np.float32(0.1), *mode], "dropped")

    return edit


def typed(**types):
    def edit(model):
        for info in model.graph.input:
            if info.name in types:
                rename(model, info.name, f"{info.name}/wide")
                node(model, "Cast", [info.name], f"{info.name}/wide", to=TensorProto.INT64)
                info.type.tensor_type.elem_type = types[info.name]

    return edit


def fixed(only=None, **sizes):
    if "past_sequence_length" in sizes:
        sizes["past_sequence_length + sequence_length"] = sizes["past_sequence_length"] + sizes["sequence_length"]

    def edit(model):
        for info in model.graph.input:
            for dim in info.type.tensor_type.shape.dim:
                if dim.dim_param in sizes and only in (None, info.name):
                    dim.dim_value = sizes[dim.dim_param]

    return edit


def ids_alone(model):
    take(model.graph.input, "attention_mask")
    take(model.graph.input, "position_ids")
    shape = node(model, "Shape", ["input_ids"], "ids_shape")
    node(model, "Expand", [np.int64(1), shape], "attention_mask")
    length = node(model, "Gather", [shape, np.int64(1)], "ids_length")
    node(model, "Range", [np.int64(0), length, np.int64(1)], "position_ids")


def stacked_cache(model):
    for layer in range(len(find(model, "Attention"))):
        halves = []
        for index, kind in enumerate(("key", "value")):
            info = take(model.graph.input, f"past_key_values.{layer}.{kind}")
            node(model, "Gather", [f"past_{layer}", np.int64(index)], info.name)
            present = take(model.graph.output, f"present.{layer}.{kind}").name
            halves.append(node(model, "Unsqueeze", [present, np.int64([0])], f"{present}/half"))
        dims = [2, *(dim.dim_param or dim.dim_value for dim in info.type.tensor_type.shape.dim)]
        model.graph.input.append(helper.make_tensor_value_info(f"past_{layer}", TensorProto.FLOAT, dims))
        stacked = node(model, "Concat", halves, f"present_{layer}", axis=0)
        model.graph.output.insert(0, helper.make_tensor_value_info(stacked, TensorProto.FLOAT, None))


def last_token(model):
    rename(model, "logits", "every")
    node(model, "Gather", ["every", np.int64(-1)], "logits", axis=1)
    model.graph.output[0].type.tensor_type.ClearField("shape")


def two_branches(model):
    """As Optimum merges the graphs with and without a past."""
    graph, branches = model.graph, {}
    for side in ("then_branch", "else_branch"):
        inner = onnx.ModelProto(graph=helper.make_graph(graph.node, side, [], graph.output))
        for info in inner.graph.output:
            rename(inner, info.name, f"{side}/{info.name}")
            info.name = f"{side}/{info.name}"
        branches[side] = inner.graph
    del graph.node[:]
    graph.node.append(helper.make_node("If", ["use_cache_branch"], [info.name for info in graph.output], **branches))
    graph.input.append(helper.make_tensor_value_info("use_cache_branch", TensorProto.BOOL, [1]))
