"""What each input of a model is for, read from its name and from what the graph does with it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property

import numpy as np
import onnx
from onnx import numpy_helper

from .. import protos
from ..protos.functions import flattened
from ..protos.inference import declared_types, infer
from .head_sizes import head_sizes

# Ops that pass values on, and through which of their inputs.
_FIRST_INPUT = "Reshape Cast CastLike Squeeze Unsqueeze Identity Flatten Slice Expand Transpose Tile Gather Split Clip"
_CARRIERS = dict.fromkeys(_FIRST_INPUT.split(), slice(0, 1)) | {"Where": slice(1, 3)}
_CARRIERS |= dict.fromkeys(["Concat", "Add", "Sub", "Min", "Max"], slice(None))
_APPENDED_TO = {"Concat": slice(0, 1), "Attention": slice(4, 6)}
_CACHE_VIEWS = ("Gather", "Split", "Squeeze", "Transpose", "Cast", "Identity")
_MASK_NAMES = ("attention_mask", "input_mask", "attn_mask", "mask", "padding_mask", "att_mask")
Dims = list[int | str | None]
Constants = dict[str, onnx.TensorProto]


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
    def dims(self) -> Dims | None:
        return protos.dims(self.type)

    @cached_property
    def sizes(self) -> tuple[int | None, ...]:
        """None where any size will do."""
        return tuple(dim if isinstance(dim, int) else None for dim in _assumed_dims(self.type))

    @cached_property
    def dtype(self) -> np.dtype:
        return onnx.helper.tensor_dtype_to_np_dtype(self.type.tensor_type.elem_type)

    @property
    def past_axis(self) -> int:
        """Of a cache: the axis that grows."""
        dims = self.dims or []
        dynamic = [axis for axis, dim in enumerate(dims) if not isinstance(dim, int) and axis > self.batch_axis]
        named = [axis for axis in dynamic if re.search("past|seq", str(dims[axis]).lower())]  # so may a head's size be
        return (named or dynamic or [len(dims) - 2])[-1]

    @property
    def batch_axis(self) -> int:
        stacked_keys_and_values = self.role is Role.CACHE and len(self.sizes) == 5
        return 1 if stacked_keys_and_values else 0


def lookups(model: onnx.ModelProto) -> list[Lookup]:
    """Pass a flattened model to see inside its functions."""
    makers, constants = protos.makers(model), protos.constants(model)
    inputs = {info.name for info in protos.required_inputs(model)}
    reads = [read for read in _table_reads(model, constants) if read[0] and read[2] not in constants]
    shapes: dict[str, Dims | None] = {name: [*tensor.dims] for name, tensor in constants.items()}
    if any(table not in shapes for table, _, _ in reads):
        for graph in protos.graphs(infer(model)):
            shapes = {name: protos.dims(type_) for name, type_ in declared_types(graph).items()} | shapes
    found = []
    for table, axis, indices in reads:
        shape = shapes.get(table) or []
        if -len(shape) <= axis < len(shape) and isinstance(rows := shape[axis], int):
            offsets = _offsets(indices, makers, constants)
            found.append(Lookup(table, axis, rows, {name: offsets[name] for name in offsets if name in inputs}))
    return found


def _table_reads(model: onnx.ModelProto, constants: Constants) -> Iterator[tuple[str, int, str]]:
    """The table, axis and indices of every lookup."""
    for node in protos.nodes(model):
        if node.op_type in ("Gather", "GatherBlockQuantized") and len(node.input) > 1:
            axis = next((attribute.i for attribute in node.attribute if attribute.name in ("axis", "gather_axis")), 0)
            yield node.input[0], axis, node.input[1]
        elif node.op_type == "GatherND" and len(node.input) > 1 and node.input[0] in constants:
            yield node.input[0], 0, node.input[1]
        elif node.op_type == "EmbedLayerNormalization" and len(node.input) > 4:
            yield from ((node.input[2], 0, node.input[0]), (node.input[4], 0, node.input[1]))


def _offsets(indices: str, makers: dict[str, onnx.NodeProto], constants: Constants) -> dict[str, int]:
    """The values that `indices` comes from, and what is added to each on the way."""
    offsets, pending = {indices: 0}, [indices]
    while pending:
        node = makers.get(name := pending.pop())
        if node is None or node.op_type not in _CARRIERS:
            continue
        scalars = [constants[operand] for operand in node.input if node.op_type == "Add" and operand in constants]
        added = sum(int(numpy_helper.to_array(scalar).item()) for scalar in scalars if _is_one_integer(scalar))
        for source in node.input[_CARRIERS[node.op_type]]:
            if source not in offsets:
                offsets[source] = offsets[name] + added
                pending.append(source)
    return offsets


def _is_one_integer(tensor: onnx.TensorProto) -> bool:
    return tensor.data_type in (onnx.TensorProto.INT64, onnx.TensorProto.INT32) and np.prod(tensor.dims) == 1


def describe_inputs(model: onnx.ModelProto) -> list[Input]:
    model, limits = flattened(model), dict[str, int]()
    for lookup in lookups(model):
        for name, offset in lookup.sources.items():
            limits[name] = max(1, min(limits.get(name, lookup.rows), lookup.rows - offset))
    infos = protos.required_inputs(model)
    token_dims = [dims for info in infos if info.name in limits and len(dims := _assumed_dims(info.type)) >= 2]
    extended = _extended(model) if any(len(protos.dims(info.type) or []) >= 3 for info in infos) else set()
    roles = (_role(info, info.name in limits, info.name in extended, token_dims) for info in infos)
    inputs = [Input(info.name, info.type, role, limits.get(info.name)) for info, role in zip(infos, roles)]
    return _with_head_sizes(inputs, model)


def _with_head_sizes(inputs: list[Input], model: onnx.ModelProto) -> list[Input]:
    """Some exporters give the last dim of a cache a name, though the graph takes only one size there."""
    named = {input_.name for input_ in with_role(inputs, Role.CACHE) if input_.sizes[-2:] == (None, None)}
    sizes = head_sizes(model, named) if named else {}
    return [_with_last_dim(input_, sizes[input_.name]) if input_.name in sizes else input_ for input_ in inputs]


def _with_last_dim(input_: Input, size: int) -> Input:
    dims = [*_assumed_dims(input_.type)[:-1], size]
    return replace(input_, type=onnx.helper.make_tensor_type_proto(input_.type.tensor_type.elem_type, dims))


def _assumed_dims(type_: onnx.TypeProto) -> Dims:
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
            pending += [viewed for viewed in node.input[:1] if viewed not in found]
    return found


def _role(info: onnx.ValueInfoProto, is_index: bool, is_extended: bool, token_dims: list[Dims]) -> Role:
    name, dims = str(info.name).lower(), _assumed_dims(info.type)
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
    return Role.MASK if _shaped_like(token_dims, dims, dtype) else Role.OTHER


def _shaped_like(token_dims: list[Dims], dims: Dims, dtype: str) -> bool:
    whole = "int" in dtype or dtype == "bool"
    return any(len(other) == len(dims) and (whole or other[0] == dims[0]) for other in token_dims)


def token_input(inputs: list[Input]) -> Input | None:
    """The input that carries the text: the ids of the largest table, or else ready-made embeddings."""
    sequences = [input_ for input_ in inputs if len(input_.sizes) >= 2]
    named = next((input_ for input_ in sequences if input_.name in ("input_ids", "inputs_embeds")), None)
    return named or max(with_role(sequences, Role.TOKENS), key=lambda ids: ids.limit or 0, default=None)


def with_role(inputs: Iterable[Input], role: Role) -> list[Input]:
    return [input_ for input_ in inputs if input_.role is role]


def find_mask(inputs: list[Input]) -> Input | None:
    """The input that is named as an attention mask. One that only has a mask's shape does not count."""
    by_name = {str(input_.name).lower().removesuffix(":0"): input_ for input_ in inputs}
    others = [input_ for name, input_ in by_name.items() if "mask" in name and input_.role is Role.MASK]
    return next((by_name[name] for name in _MASK_NAMES if name in by_name), others[0] if len(others) == 1 else None)


def language_model_inputs(model: onnx.ModelProto) -> list[Input]:
    """As `describe_inputs`, but ids that index another table than the text's are positions, or else token types."""
    inputs = describe_inputs(model)
    indices = with_role(inputs, Role.TOKENS)
    # Where the context is longer than the vocabulary, only the logits tell which table is the tokens'.
    widths = {shape[-1] for info in model.graph.output if (shape := protos.dims(info.type))}
    scored = [ids for ids in indices if ids.limit in widths and len(ids.sizes) != 1]
    named = any(input_.name == "input_ids" for input_ in inputs)
    text = scored[0] if len(scored) == 1 and not named else token_input(inputs)
    positions = [ids for ids in indices if text and ids is not text and "type" not in ids.name]
    return [replace(input_, role=Role.POSITIONS) if input_ in positions else input_ for input_ in inputs]


def input_by_name(name: str, dtype: np.dtype, sizes: list[int | None]) -> Input:
    """An input of a language model whose graph is not ONNX, so that only its name and type tell its role."""
    words = {"mask": Role.MASK, "pos": Role.POSITIONS, "past": Role.CACHE}
    otherwise = Role.TOKENS if dtype.kind == "i" else Role.OTHER
    role = next((role for word, role in words.items() if word in name.lower()), otherwise)
    element = onnx.TensorProto.STRING if dtype.kind == "S" else onnx.helper.np_dtype_to_tensor_dtype(dtype)
    return Input(name, onnx.helper.make_tensor_type_proto(element, sizes), role, None)
