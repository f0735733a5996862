"""What each input of a model is for, its role, read from its name and from what the graph does with it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property

import numpy as np
import onnx

from .. import protos
from ..protos.functions import flattened
from ..protos.types import Dims
from . import names
from .head_sizes import head_sizes
from .lookups import lookups

_APPENDED_TO = {"Concat": slice(0, 1), "Attention": slice(4, 6)}  # by op: the inputs that come before the new entries
_CACHE_VIEWS = ("Gather", "Split", "Squeeze", "Transpose", "Cast", "Identity")  # what may lie between it and a cache
_MIN_CACHE_RANK = 3  # batch, tokens and width; most have heads too
_STACKED_CACHE_RANK = 5  # keys and values in one tensor: [2, batch, heads, tokens, width]


class Role(Enum):
    TOKENS = auto()  # indices into a table
    POSITIONS = auto()  # each token's place in its text
    MASK = auto()  # 1 at real tokens, and 0 at padding
    CACHE = auto()  # the keys or values of the tokens that earlier runs read
    OTHER = auto()


@dataclass(frozen=True)
class Input:
    name: str
    type: onnx.TypeProto
    role: Role
    limit: int | None  # values must stay below it

    @property
    def dims(self) -> Dims | None:
        """As declared. None if even the rank is not."""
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
        """Of a cache: the axis that grows. A head's size may be free too, so a telling name counts first."""
        dims = self.dims or []
        free = [axis for axis, dim in enumerate(dims) if not isinstance(dim, int) and axis > self.batch_axis]
        likeliest = [axis for axis in free if names.suggests_past_dim(dims[axis])] or free
        return likeliest[-1] if likeliest else len(dims) - 2

    @property
    def batch_axis(self) -> int:
        return 1 if self.role is Role.CACHE and len(self.sizes) == _STACKED_CACHE_RANK else 0

    @property
    def is_guessed_mask(self) -> bool:
        """Whether it is taken for a mask only because it is shaped like the token ids."""
        return self.role is Role.MASK and not names.suggests_mask(self.name)


def describe_inputs(model: onnx.ModelProto) -> list[Input]:
    """Those that have no default."""
    model = flattened(model)
    infos = protos.required_inputs(model)
    limits = _limits(model)
    index_dims = [_assumed_dims(info.type) for info in infos if info.name in limits]
    token_dims = [dims for dims in index_dims if len(dims) >= 2]
    may_have_cache = any(len(protos.dims(info.type) or []) >= _MIN_CACHE_RANK for info in infos)
    extended = _extended(model) if may_have_cache else set()
    inputs = []
    for info in infos:
        role = _role(info, info.name in limits, info.name in extended, token_dims)
        inputs.append(Input(info.name, info.type, role, limits.get(info.name)))
    return _with_head_sizes(inputs, model)


def _limits(model: onnx.ModelProto) -> dict[str, int]:
    """For each input that indexes tables, the first value that is past the end of one."""
    limits: dict[str, int] = {}
    for lookup in lookups(model):
        for name, offset in lookup.sources.items():
            limit = min(limits.get(name, lookup.rows), lookup.rows - offset)
            limits[name] = max(1, limit)
    return limits


def _with_head_sizes(inputs: list[Input], model: onnx.ModelProto) -> list[Input]:
    """Some exporters give the last dim of a cache a name, though the graph takes only one size there."""
    unsized = {port.name for port in with_role(inputs, Role.CACHE) if port.sizes[-2:] == (None, None)}
    sizes = head_sizes(model, unsized) if unsized else {}
    return [_with_last_dim(port, sizes[port.name]) if port.name in sizes else port for port in inputs]


def _with_last_dim(port: Input, size: int) -> Input:
    dims = [*_assumed_dims(port.type)[:-1], size]
    return replace(port, type=onnx.helper.make_tensor_type_proto(port.type.tensor_type.elem_type, dims))


def _assumed_dims(type_: onnx.TypeProto) -> Dims:
    """Ids that declare no shape are taken to be [batch, sequence]."""
    dims = protos.dims(type_)
    return [None, None] if dims is None else dims


def _extended(model: onnx.ModelProto) -> set[str]:
    """The tensors that the graph appends something to, as it does to a cache."""
    makers = protos.makers(model)
    appenders = (node for node in makers.values() if node.op_type in _APPENDED_TO)
    pending = [name for node in appenders for name in node.input[_APPENDED_TO[node.op_type]]]
    found = set()
    while pending:
        name = pending.pop()
        found.add(name)
        node = makers.get(name)
        if node is not None and node.op_type in _CACHE_VIEWS:
            pending += [viewed for viewed in node.input[:1] if viewed not in found]
    return found


def _role(info: onnx.ValueInfoProto, is_index: bool, is_extended: bool, token_dims: list[Dims]) -> Role:
    """`token_dims` holds the dims of each input of rank 2 or more that indexes a table."""
    dims = _assumed_dims(info.type)
    dtype = protos.dtype_name(info.type.tensor_type.elem_type)
    is_integer = "int" in dtype
    if names.suggests_mask(info.name) and len(dims) >= 2 and not is_index:
        return Role.MASK
    if names.suggests_positions(info.name) and is_integer and dims:
        return Role.POSITIONS
    if is_index or (names.suggests_token_ids(info.name) and is_integer):
        return Role.TOKENS
    may_be_cache = names.suggests_cache_input(info.name) or (is_extended and token_dims)
    if may_be_cache and "float" in dtype and len(dims) >= _MIN_CACHE_RANK:
        return Role.CACHE
    # Exporters' default names say nothing, but what is shaped like the token ids and indexes no table is likely a mask.
    # A float must share their batch too.
    is_whole = is_integer or dtype == "bool"
    if any(len(ids) == len(dims) and (is_whole or ids[0] == dims[0]) for ids in token_dims):
        return Role.MASK
    return Role.OTHER


def with_role(inputs: Iterable[Input], role: Role) -> list[Input]:
    return [port for port in inputs if port.role is role]


def token_input(inputs: list[Input]) -> Input | None:
    """The input that carries the text: the one that is named so, or else the ids of the largest table."""
    sequences = [port for port in inputs if len(port.sizes) >= 2]
    for port in sequences:
        if port.name in names.TEXT_INPUTS:
            return port
    return max(with_role(sequences, Role.TOKENS), key=lambda ids: ids.limit or 0, default=None)


def find_mask(inputs: list[Input]) -> Input | None:
    """The input that is named as an attention mask. One that only has a mask's shape does not count."""
    by_name = {names.canonical(port.name): port for port in inputs}
    for name in names.ATTENTION_MASKS:
        if name in by_name:
            return by_name[name]
    others = [port for port in with_role(by_name.values(), Role.MASK) if not port.is_guessed_mask]
    return others[0] if len(others) == 1 else None


def language_model_inputs(model: onnx.ModelProto) -> list[Input]:
    """As `describe_inputs`, but ids that index another table than the text's are positions, or else token types."""
    inputs = describe_inputs(model)
    text = _text_input(inputs, model)
    if text is None:
        return inputs
    other_ids = [ids for ids in with_role(inputs, Role.TOKENS) if ids is not text]
    positions = {ids.name for ids in other_ids if not names.suggests_token_types(ids.name)}
    return [replace(port, role=Role.POSITIONS) if port.name in positions else port for port in inputs]


def _text_input(inputs: list[Input], model: onnx.ModelProto) -> Input | None:
    """Where the context is longer than the vocabulary, only the logits' width tells which table is the tokens'."""
    if any(port.name == names.TEXT_IDS for port in inputs):
        return token_input(inputs)
    output_dims = (protos.dims(info.type) for info in model.graph.output)
    widths = {dims[-1] for dims in output_dims if dims}
    scored = [ids for ids in with_role(inputs, Role.TOKENS) if ids.limit in widths and len(ids.sizes) != 1]
    return scored[0] if len(scored) == 1 else token_input(inputs)


def input_by_name(name: str, dtype: np.dtype, sizes: list[int | None]) -> Input:
    """An input of a language model whose graph is not ONNX, so that only its name and type tell its role."""
    element = onnx.TensorProto.STRING if dtype.kind == "S" else onnx.helper.np_dtype_to_tensor_dtype(dtype)
    return Input(name, onnx.helper.make_tensor_type_proto(element, sizes), _role_by_name(name, dtype), None)


def _role_by_name(name: str, dtype: np.dtype) -> Role:
    if names.suggests_mask(name):
        return Role.MASK
    if names.suggests_positions_loosely(name):
        return Role.POSITIONS
    if names.suggests_past(name):
        return Role.CACHE
    return Role.TOKENS if dtype.kind == "i" else Role.OTHER
