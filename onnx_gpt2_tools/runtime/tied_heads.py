"""A tied head is MatMul(x, Transpose(table)). Run as written, it would copy the whole table on every feed.

So the verifier's ONNX Runtime gets one FusedMatMul in its place. No other runtime has that op, or gets it.
"""

from __future__ import annotations

import onnx

from .. import protos
from ..storage.snapshot import Snapshot

_ORT_DOMAIN = "com.microsoft"
_COSTLY_BYTES = 16 << 20  # a smaller table is copied in a few milliseconds


def with_transposes_in_matmul(model: Snapshot) -> Snapshot:
    tables = _transposed_tables(model.proto)
    if not tables:
        return model
    result = model.copy()
    graph = result.proto.graph
    for node in graph.node:
        if _is_standard(node, "MatMul", inputs=2) and node.input[1] in tables:
            node.op_type = "FusedMatMul"
            node.domain = _ORT_DOMAIN
            node.input[1] = tables[node.input[1]]
            node.attribute.append(onnx.helper.make_attribute("transB", 1))
    read = {name for node in graph.node for name in protos.reads(node)} | {info.name for info in graph.output}
    for index, node in reversed(list(enumerate(graph.node))):
        if node.op_type == "Transpose" and node.output[0] in tables and node.output[0] not in read:
            del graph.node[index]
    if all(entry.domain != _ORT_DOMAIN for entry in result.proto.opset_import):
        result.proto.opset_import.add(domain=_ORT_DOMAIN, version=1)
    return result


def _transposed_tables(model: onnx.ModelProto) -> dict[str, str]:
    """The large float32 matrices that are transposed, by the name of the result."""
    large = {tensor.name for tensor in model.graph.initializer if _is_large_matrix(tensor)}
    if not large:
        return {}
    large -= {info.name for info in protos.feedable_inputs(model)}
    return {
        node.output[0]: node.input[0]
        for node in model.graph.node
        if _is_standard(node, "Transpose", inputs=1)
        and node.input[0] in large
        and all(attribute.ints == [1, 0] for attribute in node.attribute)
    }


def _is_large_matrix(tensor: onnx.TensorProto) -> bool:
    is_matrix = len(tensor.dims) == 2 and tensor.data_type == onnx.TensorProto.FLOAT
    return is_matrix and protos.byte_count(tensor) > _COSTLY_BYTES


def _is_standard(node: onnx.NodeProto, op_type: str, inputs: int) -> bool:
    return (node.op_type, node.domain, len(node.input), len(node.output)) == (op_type, "", inputs, 1)
