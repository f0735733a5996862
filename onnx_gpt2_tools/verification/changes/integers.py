"""The integers that a node holds, and what each is set against. Any op may treat one as a limit, so few are exempt."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache
from typing import NamedTuple

import ml_dtypes
import numpy as np
import onnx

from ... import protos
from ..circuit import Circuit, Node
from ..feeds.pullback import GATES
from ..judges.compare import MASKING_FLOORS, is_float
from ..judges.rounding import MOVES

_ENDLESS = 2**24  # exporters write "to the end" as a number past this
_MAX_LISTED = 64  # more numbers than this are a table's contents
_RESHAPING = {"Cast", "CastLike", "Identity", "Reshape", "Squeeze", "Unsqueeze"}
# Their integers are a result's dims or are handed on, so a wrong one shows at any size. An If's are in its branches.
_EXEMPT = {"Concat", "ConstantOfShape", "Expand", "Identity", "If", "Reshape", "Shape", "Size", "Squeeze", "Tile"}
_EXEMPT |= {"Transpose", "Unsqueeze", "Where"}
_FITTED_WEIGHTS = {"Add", "Div", "Gemm", "LayerNormalization", "MatMul", "Mul", "Sub"}  # fit at every size, or at one
_AXES = ("axis", "axes")
# Attributes that name a thing, or that part a fixed dim.
_NO_LIMITS = {*_AXES, "dtype", "output_datatype", "perm", "seed", "softmax_precision", "stash_type", "to"}
_NO_LIMITS |= {"group", "hidden_size", "kv_num_heads", "num_heads", "q_num_heads", "rotary_embedding_dim"}
_INDEX_TYPES = ("int32", "int64")


class Kind(Enum):
    NUMBER = auto()  # an operand that values are compared or divided by, or the end of a narrow type
    SCALE = auto()  # an operand of float arithmetic, which is a limit only if a later node rounds
    SETTING = auto()  # an attribute or an input that says how the op works: an end, a depth, a kernel
    ROWS = auto()  # the length of a table


class _Held(NamedTuple):
    size: int
    kind: Kind
    axes: tuple[int, ...] | None = None  # of the node's first input, if it names any
    least: int = 2  # a count of 0 or 1 is on every ordinary feed's way

    @property
    def is_a_limit(self) -> bool:
        return self.least <= self.size < _ENDLESS


@dataclass(frozen=True)
class Meeting:
    """An integer that `node` holds, and the values or the dims of `subject`, which it may limit."""

    node: Node
    size: int
    kind: Kind
    subject: str
    limits_dims: bool
    axes: tuple[int, ...] | None = None


def meetings(circuit: Circuit, nodes: list[Node]) -> Iterator[Meeting]:
    for node in nodes:
        if node.op in _EXEMPT or node.proto.domain == "ai.onnx.ml":  # trees and vocabularies hold ids
            continue
        for held in dict.fromkeys(_held(circuit, node)):
            if held.is_a_limit:
                yield from _meetings_of(held, circuit, node)


def is_count(circuit: Circuit, name: str) -> bool:
    """Whether its values may be sizes, positions or indices."""
    dtype = circuit.dtype_name(name)
    return dtype in _INDEX_TYPES or (name not in circuit.data and dtype not in ("bool", "string"))


def _meetings_of(held: _Held, circuit: Circuit, node: Node) -> Iterator[Meeting]:
    operands = node.inputs[1:] if node.op in MOVES else node.inputs  # what is only moved is not looked at
    for name in operands:
        is_narrowed = node.op in ("Cast", "CastLike") and "int" in circuit.dtype_name(node.outputs[0])
        if name in circuit.dependent and (is_count(circuit, name) or is_narrowed):
            yield Meeting(node, held.size, held.kind, name, limits_dims=False, axes=held.axes)
    if held.kind in (Kind.SETTING, Kind.ROWS):
        for name in node.reads if held.axes is None else node.inputs[:1]:
            if name in circuit.dependent:
                yield Meeting(node, held.size, held.kind, name, limits_dims=True, axes=held.axes)


def _held(circuit: Circuit, node: Node) -> Iterator[_Held]:
    if node.op in ("Cast", "CastLike"):
        yield _Held(_last_whole_number(circuit.dtype_name(node.outputs[0])), Kind.NUMBER)
        return
    form = _form(node.op, node.proto.domain, circuit.versions.get(node.proto.domain, 0))
    axes = _axes(circuit, node, form)
    for name, value in node.attributes.items():
        if name not in _NO_LIMITS and isinstance(value, int | float | list):
            yield from _in_attribute(node, np.array(value), axes)
    for index, name in enumerate(node.inputs):
        is_a_shape_on_test = node.op == "Equal" and name in circuit.dependent  # for a -1 or a 0, as exporters do
        if not name or index == form.axes_input or is_a_shape_on_test:
            continue
        is_operand = index not in form.settings
        for array in _numbers_in(circuit, name):
            if is_operand or is_float(array.dtype):
                yield from _in_operand(circuit, node, array)
            elif array.dtype.name in _INDEX_TYPES:
                yield from _settings(array, axes)
        if is_operand and name not in circuit.varying and node.op not in _FITTED_WEIGHTS:
            yield from _in_dims(node, circuit.outline(name)[1], axes)


def _last_whole_number(dtype: str) -> int:
    """Up to which a type counts in ones."""
    if "int" in dtype:
        return int(ml_dtypes.iinfo(dtype).max)
    if dtype in ("float16", "bfloat16"):
        return 2 ** (ml_dtypes.finfo(dtype).nmant + 1)
    return _ENDLESS


def _in_attribute(node: Node, array: np.ndarray, axes: tuple[int, ...] | None) -> Iterator[_Held]:
    if array.dtype.kind == "i" and array.size <= _MAX_LISTED:
        yield from _settings(array, axes)
    elif array.dtype.kind == "f" and node.op in GATES:
        yield from _float_bounds(array)


def _float_bounds(array: np.ndarray) -> Iterator[_Held]:
    """A position may have been scaled down, so a bound of 1 or less counts too."""
    return (_Held(max(1, size), Kind.NUMBER, least=1) for size in _magnitudes(array[array != 0]))


def _settings(array: np.ndarray, axes: tuple[int, ...] | None) -> Iterator[_Held]:
    is_one_per_axis = axes is not None and len(axes) == array.size
    for index, value in enumerate(array.ravel().tolist()):
        yield _Held(abs(value), Kind.SETTING, (axes[index],) if axes and is_one_per_axis else axes)


def _in_operand(circuit: Circuit, node: Node, array: np.ndarray) -> Iterator[_Held]:
    if node.op in MOVES:
        return
    if not is_float(array.dtype):
        divisors = 2.0**array if node.op == "BitShift" else array
        if node.op != "Mul":  # a whole factor stretches, and sets no limit
            yield from (_Held(size, Kind.NUMBER) for size in _magnitudes(divisors))
        return
    is_masking = not circuit.varying.isdisjoint(node.inputs) and (abs(array) >= MASKING_FLOORS[-1]).any()
    if is_masking or (array <= -MASKING_FLOORS[-1]).any():
        return
    if node.op in GATES or node.op == "Mod":
        yield from _float_bounds(array)
    elif array.size == 1 and array.any():
        divisor = np.round(1 / array.astype(float)) if node.op == "Mul" else array
        yield from (_Held(size, Kind.SCALE) for size in _magnitudes(divisor))


def _magnitudes(array: np.ndarray) -> list[int]:
    return [int(abs(value)) for value in array.astype(float).flat if math.isfinite(value)]


def _numbers_in(circuit: Circuit, name: str) -> Iterator[np.ndarray]:
    """The short constants that a value is computed from, or that are moved into it beside sizes."""
    pending = [name]
    for source in pending:
        maker = circuit.maker.get(source)
        if maker is None:
            array = circuit.constant(source, _MAX_LISTED)
            if array is not None and (array.dtype.kind in "iu" or is_float(array.dtype)):
                yield array
        elif source not in circuit.varying:
            pending += [origin for origin in _origins(circuit, maker) if origin not in pending]


def _origins(circuit: Circuit, node: Node) -> list[str]:
    if node.op in _RESHAPING:
        return node.inputs[:1]
    if node.op == "Concat":
        return node.inputs
    if node.outputs[0] in circuit.dependent or node.op == "ConstantOfShape":
        return []
    return node.value_reads[:1] if node.op in MOVES else node.value_reads


def _in_dims(node: Node, dims: tuple[int | None, ...], axes: tuple[int, ...] | None) -> Iterator[_Held]:
    """Those of a weight that need not fit another input's: a kernel's extent, and a table's rows."""
    if "Conv" in node.op:
        yield from (_Held(size, Kind.SETTING) for size in dims[2:] if size)
        return
    if axes is not None:
        dims = tuple(dims[axis] for axis in axes if -len(dims) <= axis < len(dims))
    elif node.op not in MOVES:
        dims = dims[:1] if len(dims) == 2 else ()
    yield from (_Held(size, Kind.ROWS, axes) for size in dims if size)


class _Form(NamedTuple):
    """What an op's schema says of its inputs."""

    settings: frozenset[int] = frozenset()  # those of another type than the values that it works on
    axes_input: int | None = None
    default_axis: int | None = None


@cache
def _form(op: str, domain: str, opset: int) -> _Form:
    if not onnx.defs.has(op, opset, domain):
        return _Form()
    if op == "Loop":
        return _Form(settings=frozenset([0]))  # the number of turns
    schema = onnx.defs.get_schema(op, opset, domain)
    inputs = list(enumerate(schema.inputs))
    settings = frozenset(index for index, formal in inputs if formal.type_str != schema.inputs[0].type_str)
    axes_input = next((index for index, formal in inputs if formal.name in _AXES), None)
    axis = schema.attributes.get("axis")
    return _Form(settings, axes_input, axis.default_value.i if axis and axis.default_value.type else None)


def _axes(circuit: Circuit, node: Node, form: _Form) -> tuple[int, ...] | None:
    """Those along which the node works, or None if it does not say."""
    if node.op == "OneHot":  # its axis is a new one
        return ()
    named = next((node.attributes[name] for name in _AXES if name in node.attributes), form.default_axis)
    if form.axes_input is not None and (given := protos.input_at(node.proto, form.axes_input)):
        named = next(_numbers_in(circuit, given), None)
    elif named is None and node.op == "Slice":  # its lists then begin at the first axis
        starts = node.attributes.get("starts") or next(_numbers_in(circuit, protos.input_at(node.proto, 1)), [0])
        named = range(np.size(starts))
    return None if named is None else tuple(np.ravel(named).tolist())
