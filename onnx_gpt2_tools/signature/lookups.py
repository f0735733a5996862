"""Where a model looks rows up in a table, such as an embedding, and which inputs pick the rows.

That tells token ids from other integers, and the table's length is the limit that they must stay below.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import onnx
from onnx import numpy_helper

from .. import ops, protos
from ..protos.inference import declared_types, infer

# Ops through which indices are followed back, each with the inputs that it passes on.
_CARRIERS = {
    **dict.fromkeys(ops.MOVES_OF_FIRST_INPUT | ops.CASTS | {"Clip"}, slice(0, 1)),
    **dict.fromkeys(["Concat", "Add", "Sub", "Min", "Max"], slice(None)),
    "Where": slice(1, 3),
}
_Constants = dict[str, onnx.TensorProto]


@dataclass(frozen=True)
class Lookup:
    """Rows of `table` are read by indices that come from the inputs `sources`, or that the graph computes."""

    table: str
    axis: int
    rows: int
    sources: dict[str, int]  # input -> what is added to it on the way


class _Read(NamedTuple):
    table: str
    axis: int
    indices: str


def lookups(model: onnx.ModelProto) -> list[Lookup]:
    """Those in tables of a known length. Pass a flattened model to see inside its functions."""
    makers = protos.makers(model)
    constants = protos.constants(model)
    inputs = {info.name for info in protos.required_inputs(model)}
    reads = [read for read in _reads(model, constants) if read.table and read.indices not in constants]
    shapes: dict[str, protos.Dims | None] = {name: [*tensor.dims] for name, tensor in constants.items()}
    if any(read.table not in shapes for read in reads):  # inference is slow, and most tables are stored
        for graph in protos.graphs(infer(model)):
            shapes = {name: protos.dims(type_) for name, type_ in declared_types(graph).items()} | shapes
    found = []
    for table, axis, indices in reads:
        shape = shapes.get(table) or []
        rows = shape[axis] if -len(shape) <= axis < len(shape) else None
        if isinstance(rows, int):
            offsets = _offsets(indices, makers, constants)
            found.append(Lookup(table, axis, rows, {name: offsets[name] for name in offsets if name in inputs}))
    return found


def _reads(model: onnx.ModelProto, constants: _Constants) -> Iterator[_Read]:
    for node in protos.nodes(model):
        if node.op_type in ("Gather", "GatherBlockQuantized") and len(node.input) > 1:
            axis = next((attribute.i for attribute in node.attribute if attribute.name in ("axis", "gather_axis")), 0)
            yield _Read(node.input[0], axis, node.input[1])
        elif node.op_type == "GatherND" and len(node.input) > 1 and node.input[0] in constants:
            yield _Read(node.input[0], 0, node.input[1])
        elif node.op_type == "EmbedLayerNormalization" and len(node.input) > 4:
            token_ids, type_ids, token_table, _, type_table = node.input[:5]
            yield _Read(token_table, 0, token_ids)
            yield _Read(type_table, 0, type_ids)


def _offsets(indices: str, makers: dict[str, onnx.NodeProto], constants: _Constants) -> dict[str, int]:
    """The values that `indices` comes from, and what is added to each on the way."""
    offsets = {indices: 0}
    pending = [indices]
    while pending:
        name = pending.pop()
        node = makers.get(name)
        if node is None or node.op_type not in _CARRIERS:
            continue
        offset = offsets[name] + _added_by(node, constants)
        for source in node.input[_CARRIERS[node.op_type]]:
            if source not in offsets:
                offsets[source] = offset
                pending.append(source)
    return offsets


def _added_by(node: onnx.NodeProto, constants: _Constants) -> int:
    if node.op_type != "Add":
        return 0
    terms = [constants[name] for name in node.input if name in constants]
    return sum(int(numpy_helper.to_array(term).item()) for term in terms if _is_one_integer(term))


def _is_one_integer(tensor: onnx.TensorProto) -> bool:
    return tensor.data_type in (onnx.TensorProto.INT64, onnx.TensorProto.INT32) and math.prod(tensor.dims) == 1
