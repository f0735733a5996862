"""The integers that a node holds, and the values that each is set against.

A node may act otherwise once a size, a position or an index passes one of its integers: a Slice's end, a divisor, the
rows of a table, the top of a narrow type. Ordinary feeds are too small to show that. So every integer is listed here
with each value that it may limit, as a *meeting*. Whether that value really grows with the feed is measured later.
"""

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

from ... import ops, protos
from ...ops.masking import MASKING
from ..circuit import Circuit, Node
from ..feeds.pullback import GATES
from ..judges.compare import is_float
from ..soundness import WITH_FITTED_WEIGHTS, WITHOUT_LIMITS

Axes = tuple[int, ...] | None  # of a node's first input; None if the node does not say along which it works

_ENDLESS = 2**24  # exporters write "to the end" as a number past this
_MAX_LISTED = 64  # more numbers than this are a table's contents
_HANDING_ON = ops.CASTS | ops.RESHAPES | {"Identity"}
_INDEX_TYPES = ("int32", "int64")
_AXIS_NAMES = ("axis", "axes")
_NAMING_ATTRIBUTES = {*_AXIS_NAMES, "dtype", "output_datatype", "perm", "seed", "softmax_precision", "stash_type", "to"}
# These part a fixed dim.
_WIDTH_ATTRIBUTES = {"group", "hidden_size", "kv_num_heads", "num_heads", "q_num_heads", "rotary_embedding_dim"}


class IntegerUse(Enum):
    """What an integer is to its node."""

    OPERAND = auto()  # values are compared with it or divided by it; or it is the end of a narrow type
    SCALE = auto()  # an operand of float arithmetic, which is a limit only if a later node rounds
    SETTING = auto()  # an attribute or an input that says how the op works: an end, a depth, a kernel
    ROWS = auto()  # the length of a table


@dataclass(frozen=True)
class Meeting:
    """An integer that `node` holds, and the value that it may limit."""

    node: Node
    size: int  # the integer's magnitude
    use: IntegerUse
    subject: str
    limits_dims: bool  # the subject's dims, and not its contents
    axes: Axes = None


class _Integer(NamedTuple):
    size: int
    use: IntegerUse
    axes: Axes = None
    least_limit: int = 2  # a count of 0 or 1 is on every ordinary feed's way

    @property
    def may_be_a_limit(self) -> bool:
        return self.least_limit <= self.size < _ENDLESS


def meetings(circuit: Circuit, nodes: list[Node]) -> Iterator[Meeting]:
    for node in nodes:
        if node.full_op in WITHOUT_LIMITS or node.proto.domain == ops.ML_DOMAIN:  # trees and vocabularies hold ids
            continue
        for integer in dict.fromkeys(_integers(circuit, node)):
            if integer.may_be_a_limit:
                yield from _meetings_of(integer, circuit, node)


def is_count(circuit: Circuit, name: str) -> bool:
    """Whether its values may be sizes, positions or indices."""
    dtype = circuit.dtype_name(name)
    if dtype in _INDEX_TYPES:
        return True
    return name not in circuit.data and dtype not in ("bool", "string")


def _meetings_of(integer: _Integer, circuit: Circuit, node: Node) -> Iterator[Meeting]:
    def meeting(subject: str, limits_dims: bool) -> Meeting:
        return Meeting(node, integer.size, integer.use, subject, limits_dims, integer.axes)

    casts_to_integers = node.op in ops.CASTS and "int" in circuit.dtype_name(node.outputs[0])
    for name in _set_against(integer, circuit, node):
        if name in circuit.dependent and (casts_to_integers or is_count(circuit, name)):
            yield meeting(name, limits_dims=False)
    if integer.use in (IntegerUse.SETTING, IntegerUse.ROWS):
        measured = node.reads if integer.axes is None else node.inputs[:1]
        for name in measured:
            if name in circuit.dependent:
                yield meeting(name, limits_dims=True)


def _set_against(integer: _Integer, circuit: Circuit, node: Node) -> list[str]:
    """The values whose contents the node looks at, less those that are about other axes than the integer is."""
    if node.op not in ops.MOVES:
        return node.inputs
    settings = node.inputs[1:]  # the first input is only moved
    if node.op != "Slice" or integer.axes is None:
        return settings
    axes = _working_axes(circuit, node, _schema_of(circuit, node))
    parts = [part for setting in settings for part in _parts_by_axis(circuit, node, setting, axes)]
    return [name for name, its_axes in parts if its_axes is None or set(its_axes) & set(integer.axes)]


# --- Where a node holds integers. ---


def _integers(circuit: Circuit, node: Node) -> Iterator[_Integer]:
    if node.op in ops.CASTS:
        yield _Integer(_last_whole_number(circuit.dtype_name(node.outputs[0])), IntegerUse.OPERAND)
        return
    schema = _schema_of(circuit, node)
    axes = _working_axes(circuit, node, schema)
    yield from _in_attributes(node, axes)
    for index, name in enumerate(node.inputs):
        is_a_shape_on_test = node.op == "Equal" and name in circuit.dependent  # for a -1 or a 0, as exporters do
        if not name or index == schema.axes_input or is_a_shape_on_test:
            continue
        if index in schema.setting_inputs:
            for part, its_axes in _parts_by_axis(circuit, node, name, axes):
                yield from _in_input(circuit, node, part, is_setting=True, axes=its_axes)
        else:
            yield from _in_input(circuit, node, name, is_setting=False, axes=axes)


def _parts_by_axis(circuit: Circuit, node: Node, setting: str, axes: Axes) -> list[tuple[str, Axes]]:
    """A Slice's list has one entry for each axis. Where a Concat joins those entries, each is about its axis alone."""
    maker = circuit.maker.get(setting)
    if node.op != "Slice" or axes is None or maker is None or maker.op != "Concat":
        return [(setting, axes)]
    lengths = [circuit.outline(part).dims for part in maker.inputs]
    if lengths != [(1,)] * len(axes):
        return [(setting, axes)]
    return [(part, (axis,)) for part, axis in zip(maker.inputs, axes)]


def _last_whole_number(dtype: str) -> int:
    """Up to which a type counts in ones."""
    if "int" in dtype:
        return int(ml_dtypes.iinfo(dtype).max)
    if dtype in ("float16", "bfloat16"):
        return 2 ** (ml_dtypes.finfo(dtype).nmant + 1)
    return _ENDLESS


def _in_attributes(node: Node, axes: Axes) -> Iterator[_Integer]:
    for name, value in node.attributes.items():
        if name in _NAMING_ATTRIBUTES or name in _WIDTH_ATTRIBUTES or not isinstance(value, int | float | list):
            continue
        array = np.array(value)
        if array.dtype.kind == "i" and array.size <= _MAX_LISTED:
            yield from _as_settings(array, axes)
        elif array.dtype.kind == "f" and node.op in GATES:
            yield from _as_thresholds(array)


def _in_input(circuit: Circuit, node: Node, name: str, is_setting: bool, axes: Axes) -> Iterator[_Integer]:
    for array in _short_constants_in(circuit, name):
        if not is_setting or is_float(array.dtype):
            yield from _as_operands(circuit, node, array)
        elif array.dtype.name in _INDEX_TYPES:
            yield from _as_settings(array, axes)
    is_weight = not is_setting and name not in circuit.varying
    if is_weight and node.full_op not in WITH_FITTED_WEIGHTS:
        yield from _in_weight_dims(node, circuit.outline(name).dims, axes)


def _as_settings(array: np.ndarray, axes: Axes) -> Iterator[_Integer]:
    sizes = [abs(value) for value in array.ravel().tolist()]
    if axes is not None and len(axes) == len(sizes):  # one for each axis
        return (_Integer(size, IntegerUse.SETTING, (axis,)) for size, axis in zip(sizes, axes))
    return (_Integer(size, IntegerUse.SETTING, axes) for size in sizes)


def _as_thresholds(array: np.ndarray) -> Iterator[_Integer]:
    """A position may have been scaled down, so a float of 1 or less counts too."""
    for size in _magnitudes(array[array != 0]):
        yield _Integer(max(1, size), IntegerUse.OPERAND, least_limit=1)


def _as_operands(circuit: Circuit, node: Node, array: np.ndarray) -> Iterator[_Integer]:
    if node.op in ops.MOVES:
        return
    if not is_float(array.dtype):
        if node.op != "Mul":  # a whole factor stretches, and sets no limit
            operands = 2.0**array if node.op == "BitShift" else array
            yield from (_Integer(size, IntegerUse.OPERAND) for size in _magnitudes(operands))
    elif _is_masking(circuit, node, array):
        return
    elif node.op in GATES or node.op == "Mod":
        yield from _as_thresholds(array)
    elif array.size == 1 and array.any():
        divisor = np.round(1 / array.astype(float)) if node.op == "Mul" else array
        yield from (_Integer(size, IntegerUse.SCALE) for size in _magnitudes(divisor))


def _is_masking(circuit: Circuit, node: Node, constant: np.ndarray) -> bool:
    """A large negative float is never a size. A large positive one may be, unless it meets the inputs' contents."""
    if (constant <= -MASKING).any():
        return True
    meets_contents = not circuit.varying.isdisjoint(node.inputs)
    return meets_contents and bool((constant >= MASKING).any())


def _magnitudes(array: np.ndarray) -> list[int]:
    return [int(abs(value)) for value in array.astype(float).flat if math.isfinite(value)]


def _in_weight_dims(node: Node, dims: tuple[int | None, ...], axes: Axes) -> Iterator[_Integer]:
    """Those that need not fit another input's: a kernel's extent, and a table's rows."""
    if "Conv" in node.op:
        return (_Integer(size, IntegerUse.SETTING) for size in dims[2:] if size)
    if axes is not None:
        lengths = [dims[axis] for axis in axes if -len(dims) <= axis < len(dims)]
    elif node.op in ops.MOVES:
        lengths = list(dims)
    elif len(dims) == 2:
        lengths = [dims[0]]
    else:
        lengths = []
    return (_Integer(length, IntegerUse.ROWS, axes) for length in lengths if length)


def _short_constants_in(circuit: Circuit, name: str) -> Iterator[np.ndarray]:
    """Those that a value is computed from, or that are moved into it beside sizes."""
    pending = [name]
    for source in pending:  # it grows as it is gone through
        maker = circuit.maker.get(source)
        if maker is None:
            array = circuit.constant(source, _MAX_LISTED)
            if array is not None and (array.dtype.kind in "iu" or is_float(array.dtype)):
                yield array
        elif source not in circuit.varying:
            pending += [origin for origin in _origins(circuit, maker) if origin not in pending]


def _origins(circuit: Circuit, node: Node) -> list[str]:
    """The inputs whose constants count as the result's."""
    if node.op in _HANDING_ON:
        return node.inputs[:1]
    if node.op == "Concat":
        return node.inputs
    # A node that computes with sizes has meetings of its own. ConstantOfShape's input only gives the result's dims.
    if node.outputs[0] in circuit.dependent or node.op == "ConstantOfShape":
        return []
    return node.value_reads[:1] if node.op in ops.MOVES else node.value_reads


# --- What an op's schema tells. ---


class _Schema(NamedTuple):
    setting_inputs: frozenset[int] = frozenset()  # those of another type than the values that it works on
    axes_input: int | None = None
    default_axis: int | None = None


def _schema_of(circuit: Circuit, node: Node) -> _Schema:
    return _read_schema(node.op, node.proto.domain, circuit.versions.get(node.proto.domain, 0))


@cache
def _read_schema(op_type: str, domain: str, opset: int) -> _Schema:
    if not onnx.defs.has(op_type, opset, domain):
        return _Schema()
    if op_type == "Loop":
        return _Schema(setting_inputs=frozenset([0]))  # the number of turns
    inputs = onnx.defs.get_schema(op_type, opset, domain).inputs
    setting_inputs = frozenset(index for index, formal in enumerate(inputs) if formal.type_str != inputs[0].type_str)
    axes_input = next((index for index, formal in enumerate(inputs) if formal.name in _AXIS_NAMES), None)
    return _Schema(setting_inputs, axes_input, ops.default_axis(op_type, opset))


def _working_axes(circuit: Circuit, node: Node, schema: _Schema) -> Axes:
    if node.op == "OneHot":  # its axis is a new one
        return ()
    axes_input = "" if schema.axes_input is None else protos.input_at(node.proto, schema.axes_input)
    if axes_input:
        return _as_axes(next(_short_constants_in(circuit, axes_input), None))
    for name in _AXIS_NAMES:
        if name in node.attributes:
            return _as_axes(node.attributes[name])
    if node.op == "Slice":  # its lists then begin at the first axis
        starts = node.attributes.get("starts")
        if not starts:
            starts = next(_short_constants_in(circuit, protos.input_at(node.proto, 1)), [0])
        return tuple(range(np.size(starts)))
    return _as_axes(schema.default_axis)


def _as_axes(named: int | list[int] | np.ndarray | None) -> Axes:
    return None if named is None else tuple(np.ravel(named).tolist())
