"""What each input of a model is for, read from its name and from what the graph does with it."""

from __future__ import annotations

import re
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np
import onnx
import onnx.inliner
from onnx import numpy_helper

from .. import protos
from .inference import declared_types, infer

# Ops that pass values on, and through which of their inputs.
_FIRST_INPUT = "Reshape Cast CastLike Squeeze Unsqueeze Identity Flatten Slice Expand Transpose Tile Gather Split Clip"
_CARRIERS = dict.fromkeys(_FIRST_INPUT.split(), slice(0, 1)) | {"Where": slice(1, 3)}
_CARRIERS |= dict.fromkeys(["Concat", "Add", "Sub", "Min", "Max"], slice(None))
_APPENDED_TO = {"Concat": slice(0, 1), "Attention": slice(4, 6)}
_CACHE_VIEWS = ("Gather", "Split", "Squeeze", "Transpose", "Cast", "Identity")
Dims = list[int | str | None]


class Role(Enum):
    TOKENS = auto()  # indices into a table
    POSITIONS = auto()
    MASK = auto()
    CACHE = auto()
    OTHER = auto()


@dataclass(frozen=True)
class Lookup:
    """Rows of `table` are read by indices that come from the inputs `sources`, or that the graph computes."""

    table: str
    axis: int
    rows: int
    sources: dict[str, int]  # input -> what is added to it on the way


@dataclass(frozen=True)
class Input:
    name: str
    type: onnx.TypeProto
    role: Role
    limit: int | None  # values must stay below it

    @property
    def dims(self) -> list[int | str | None] | None:
        return protos.dims(self.type)

    @property
    def past_axis(self) -> int:
        """Of a cache: the axis that grows."""
        dims = self.dims or []
        dynamic = [axis for axis, dim in enumerate(dims) if not isinstance(dim, int) and axis > self.batch_axis]
        return dynamic[-1] if dynamic else len(dims) - 2

    @property
    def batch_axis(self) -> int:
        stacked_keys_and_values = self.role is Role.CACHE and len(self.dims or []) == 5
        return 1 if stacked_keys_and_values else 0


def flattened(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model with its local functions inlined, where onnx can do that."""
    try:
        return onnx.inliner.inline_local_functions(model) if model.functions else model
    except (RuntimeError, ValueError, onnx.checker.ValidationError):
        return model


def lookups(model: onnx.ModelProto) -> list[Lookup]:
    """Pass a flattened model to see inside its functions."""
    makers = protos.makers(model)
    constants = protos.constants(model)
    inputs = {info.name for info in protos.required_inputs(model)}
    uses = []
    for node in protos.nodes(model):
        if node.op_type in ("Gather", "GatherBlockQuantized") and len(node.input) > 1:
            axis = next((each.i for each in node.attribute if each.name in ("axis", "gather_axis")), 0)
            uses.append((node.input[0], axis, node.input[1]))
        elif node.op_type == "GatherND" and len(node.input) > 1 and node.input[0] in constants:
            uses.append((node.input[0], 0, node.input[1]))
        elif node.op_type == "EmbedLayerNormalization" and len(node.input) > 4:
            uses += [(node.input[2], 0, node.input[0]), (node.input[4], 0, node.input[1])]
    uses = [use for use in uses if use[0] and use[2] not in constants]
    shapes: dict[str, list[int | str | None] | None] = {name: [*tensor.dims] for name, tensor in constants.items()}
    if any(table not in shapes for table, _, _ in uses):
        for graph in protos.graphs(infer(model)):
            shapes = {name: protos.dims(type_) for name, type_ in declared_types(graph).items()} | shapes

    def sources(indices: str) -> dict[str, int]:
        offsets, pending = {indices: 0}, [indices]
        while pending:
            node = makers.get(name := pending.pop())
            if node is None or node.op_type not in _CARRIERS:
                continue
            scalars = [constants[each] for each in node.input if node.op_type == "Add" and each in constants]
            added = sum(int(numpy_helper.to_array(each).item()) for each in scalars if _is_one_integer(each))
            for source in node.input[_CARRIERS[node.op_type]]:
                if source not in offsets:
                    offsets[source] = offsets[name] + added
                    pending.append(source)
        return {name: offset for name, offset in offsets.items() if name in inputs}

    return [
        Lookup(table, axis, rows, sources(indices))
        for table, axis, indices in uses
        if -len(shape := shapes.get(table) or []) <= axis < len(shape) and isinstance(rows := shape[axis], int)
    ]


def _is_one_integer(tensor: onnx.TensorProto) -> bool:
    return tensor.data_type in (onnx.TensorProto.INT64, onnx.TensorProto.INT32) and np.prod(tensor.dims) == 1


def describe_inputs(model: onnx.ModelProto) -> list[Input]:
    model, limits = flattened(model), dict[str, int]()
    for lookup in lookups(model):
        for name, offset in lookup.sources.items():
            limits[name] = max(1, min(limits.get(name, lookup.rows), lookup.rows - offset))
    infos = protos.required_inputs(model)
    token_dims = [dims for info in infos if info.name in limits and len(dims := _dims_or_text(info.type)) >= 2]
    extended = _extended(model) if any(len(protos.dims(info.type) or []) >= 3 for info in infos) else set()
    roles = (_role(info, info.name in limits, info.name in extended, token_dims) for info in infos)
    return [Input(info.name, info.type, role, limits.get(info.name)) for info, role in zip(infos, roles)]


def _dims_or_text(type_: onnx.TypeProto) -> Dims:
    """Ids that declare no shape are taken to be [batch, sequence]."""
    dims = protos.dims(type_)
    return [None, None] if dims is None else dims


def _extended(model: onnx.ModelProto) -> set[str]:
    """The tensors that the graph appends something to, as it does to a cache."""
    makers = protos.makers(model)
    pending = [name for node in makers.values() for name in node.input[_APPENDED_TO.get(node.op_type, slice(0))]]
    found = set()
    while pending:
        found.add(name := pending.pop())
        if (node := makers.get(name)) is not None and node.op_type in _CACHE_VIEWS:
            pending += [each for each in node.input[:1] if each not in found]
    return found


def _role(info: onnx.ValueInfoProto, is_index: bool, is_extended: bool, token_dims: list[Dims]) -> Role:
    name, dims = str(info.name).lower(), _dims_or_text(info.type)
    rank = len(dims)
    dtype = protos.dtype_name(info.type.tensor_type.elem_type)
    if "mask" in name and rank >= 2 and not is_index:
        return Role.MASK
    if "int" in dtype and re.search("position|pos_id", name) and rank >= 1:
        return Role.POSITIONS
    if is_index or ("int" in dtype and re.search("(input|token)_?ids", name)):
        return Role.TOKENS
    if (re.search("past|cache", name) or (is_extended and token_dims)) and "float" in dtype and rank >= 3:
        return Role.CACHE
    # Exporters' default names say nothing, but what is shaped like the token ids and indexes no table is likely a mask.
    whole = "int" in dtype or dtype == "bool"
    alike = any(len(each) == rank and (whole or each[0] == dims[0]) for each in token_dims)
    return Role.MASK if rank >= 2 and alike else Role.OTHER


def token_input(inputs: list[Input]) -> Input | None:
    """The input that carries the text: the ids of the largest table, or else ready-made embeddings."""
    tokens = [each for each in inputs if each.role is Role.TOKENS and len(_dims_or_text(each.type)) >= 2]
    named = [
        each for each in inputs if each.name in ("input_ids", "inputs_embeds") and len(_dims_or_text(each.type)) >= 2
    ]
    return next(iter(named), None) or max(tokens, key=lambda each: each.limit or 0, default=None)
