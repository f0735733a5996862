"""How hard a region is tried: on how many kinds of made-up values, and on how large ones.

A region is a place where two graphs differ, with an old and a new side. The kinds are those of `feeds/hard.py`, such as
zeros, ties or values near 1000. The most telling come first, so a number says which are used.
"""

from __future__ import annotations

import math

from ...ops.masking import MASKING
from ...runtime.builds import is_older_than
from ..circuit import Node
from ..feeds.hard import FLOATS
from ..judges.compare import arrays_in, is_float
from ..judges.rounding import precision
from ..soundness import LINEAR, ONLY_MOVING
from .parts import RegionInputs, value_count
from .regions import Region, Side

ALL_KINDS = len(FLOATS)
FEW_KINDS = 4  # ordinary, tiny and large values, and the graph's own constants
_KINDS_FOR_MOVES = 1  # ordinary values, which are all distinct
_KINDS_FOR_SUMS = 2  # and tiny ones, beside which an offset stands out
# Past either of these, each run takes long enough that a region gets only a few kinds.
_LARGE_INPUT_VALUES = 1 << 18
_LARGE_WEIGHT_VALUES = 1 << 22
# The scale of made-up values where large ones would part two right sides.
_QUIET = 3.0
_QUIET_FOR_HALF_PRECISION = 10.0


def is_large(inputs: RegionInputs) -> bool:
    return value_count(inputs) > _LARGE_INPUT_VALUES


def kinds_needed(region: Region, real: RegionInputs, is_grown: bool) -> int:
    """`real` is what a feed gives the region. It `is_grown` if its sides are known to differ somewhere inside."""
    if not is_grown and _reads_only_floats(region, real):
        changed = region.changed_on_contents
        if all(node.full_op in ONLY_MOVING for _, node in changed):
            return _KINDS_FOR_MOVES
        if all(_is_linear(side, node) for side, node in changed):
            return _KINDS_FOR_SUMS
    old = region.old
    weight_values = sum(math.prod(old.circuit.constants[name].dims) for name in old.constants)
    if is_large(real) or weight_values > _LARGE_WEIGHT_VALUES:
        return FEW_KINDS
    return ALL_KINDS


def _reads_only_floats(region: Region, real: RegionInputs) -> bool:
    """Integers may be indices, on which even a move acts in no linear way."""
    return all(is_float(array.dtype) for number in region.old.read for array in arrays_in(real.get(number)))


def _is_linear(side: Side, node: Node) -> bool:
    if node.full_op == "Mul":
        has_fixed_factor = not side.circuit.varying.issuperset(node.inputs)
        return has_fixed_factor
    return node.full_op in LINEAR


def loudest(region: Region) -> float:
    """The largest scale that made-up values may have."""
    # A masking constant is meant to dwarf the attention scores, and masks nothing beside scores as large as itself.
    if region.attends and any(_has_masking_constant(side) for side in region.sides):
        return _QUIET
    # Before 1.27, ONNX Runtime's kernel takes a variance as E[x^2] - E[x]^2, which loses digits far from zero.
    # The optimiser of those releases gives that kernel to the spelt-out form too, so the user sees no change.
    if region.changes_any(["LayerNormalization"]) and is_older_than(1, 27):
        return _QUIET
    if is_half_precision(region):  # which soon overflows
        return _QUIET_FOR_HALF_PRECISION
    return math.inf


def is_half_precision(region: Region) -> bool:
    return precision(region.old.circuit, region.old.nodes) in ("float16", "bfloat16")


def _has_masking_constant(side: Side) -> bool:
    return any(abs(value) >= MASKING for value in float_scalars(side))


def float_scalars(side: Side) -> list[float]:
    """The side's constants that are one float each."""
    scalars = (side.circuit.constant(name, max_values=1) for name in side.constants)
    return [value.item() for value in scalars if value is not None and value.size and is_float(value.dtype)]
