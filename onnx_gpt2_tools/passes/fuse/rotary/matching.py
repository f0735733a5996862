"""Finds the tensor that a sum of two products rotates, and the tables of cosines and sines that it is rotated by.

Each value around the sum is taken as rows of channels, with a formula for each channel: a reading. The readings ahead
of the sum may be the result of a rotation, and those behind it may be its data or its tables.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from .... import ops
from ....graph.dims import Dims
from ....graph.values import is_op, only_reader, producer, upstream
from ....rewriting.site import Site, decline
from ..layouts import HEADS_FIRST, PACKED, TOKENS_FIRST, Layout
from .channels import FOLLOWED, REARRANGING, ChannelFormulas
from .turns import PairTurn, find_turn

_MAX_VALUES = 64  # ends the search, which would otherwise go back through the layers before


@dataclass(frozen=True)
class Reading:
    value: ir.Value
    rows: Dims
    shape: tuple[int, ...]  # of the channels; pairs of neighbours often have an axis of their own
    formulas: np.ndarray = field(compare=False)  # flat

    @property
    def width(self) -> int:
        return len(self.formulas)


@dataclass(frozen=True)
class AngleTable:
    """Where the cosine, or the sine, of each pair is found."""

    source: Reading
    columns: tuple[int, ...]
    is_negated: bool


@dataclass(frozen=True)
class Rotation:
    data: Reading
    result: Reading
    layout: Layout  # of both
    turn: PairTurn
    cos: AngleTable
    sin: AngleTable


def mixes_channels(node: ir.Node) -> bool:
    """A quick test: the node joins two products, of which one has a factor that was rearranged."""
    products = [producer(value, "Mul") for value in node.inputs]
    if len(products) != 2 or None in products:
        return False
    factors = [value for product in products if product for value in product.inputs]
    return any(producer(value, "Cast", "Neg", *REARRANGING) for value in factors)


def find_rotation(site: Site, channels: ChannelFormulas) -> Rotation | None:
    """Declines if there is a rotation that the op cannot do."""
    reasons = []
    farthest_first = _rearranged_into(site.node.outputs[0])[::-1]
    for result in _readings(site, channels, farthest_first, sums=True):
        behind = _readings(site, channels, upstream(result.value, FOLLOWED, _MAX_VALUES))
        for data in sorted(behind, key=_channel_axes):
            if len(data.rows) != len(result.rows):
                continue
            turn = find_turn(data.formulas, result.formulas)
            if turn is None:
                continue
            if not turn.is_one_angle:
                reasons.append("the two channels of a pair are not known to turn by the same angle")
            elif rotation := _with_tables(data, result, turn, behind):
                return rotation
            else:
                reasons.append("its angles are not known to be one table [batch, tokens, pairs] for all heads")
    if reasons:
        decline(f"nearly RotaryEmbedding, but {min(reasons)}")
    return None


def _rearranged_into(value: ir.Value) -> list[ir.Value]:
    """`value` and what it goes on to be part of. It may be only one half of the rotation."""
    found = [value]
    while node := only_reader(found[-1]):
        if not is_op(node, "Concat", *ops.RESHAPES) or node.graph is not value.graph:
            break
        found.append(node.outputs[0])
    return found


def _readings(site: Site, channels: ChannelFormulas, values: list[ir.Value], sums: bool = False) -> list[Reading]:
    readings = []
    for value in values:
        dims = site.dims(value) or ()
        may_have_axis_of_pairs = any(dim in (1, 2) for dim in dims[-2:])
        for axes in (1, 2) if may_have_axis_of_pairs else (1,):
            formulas = channels.of(value, axes, sums)
            if formulas is not None and formulas.size:
                readings.append(Reading(value, dims[:-axes], formulas.shape, formulas.ravel()))
    return readings


def _channel_axes(reading: Reading) -> int:
    """A reading with one needs no Reshape."""
    return len(reading.shape)


def _with_tables(data: Reading, result: Reading, turn: PairTurn, candidates: list[Reading]) -> Rotation | None:
    cos = _table(candidates, turn.cosines)
    sin = _table(candidates, turn.sines)
    if cos is None or sin is None or cos.source.rows != sin.source.rows:
        return None
    layout = _layout(data.rows, cos.source.rows)
    return None if layout is None else Rotation(data, result, layout, turn, cos, sin)


def _table(candidates: list[Reading], wanted: list[Any]) -> AngleTable | None:
    """The narrowest of the candidates that has every wanted channel, or the negative of each."""
    negated = [-formula for formula in wanted]
    for source in sorted(candidates, key=lambda reading: (reading.width, _channel_axes(reading))):
        first_places: dict[Any, int] = {}
        for place, formula in enumerate(source.formulas):
            first_places.setdefault(formula, place)
        for formulas, is_negated in ((wanted, False), (negated, True)):
            if all(formula in first_places for formula in formulas):
                return AngleTable(source, tuple(first_places[formula] for formula in formulas), is_negated)
    return None


def _layout(data_rows: Dims, angle_rows: Dims) -> Layout | None:
    """The heads lie on an axis along which the angles are all alike."""
    if len(data_rows) not in (2, 3) or len(angle_rows) > len(data_rows):
        return None
    if len(data_rows) == 2:
        return PACKED
    _, second, third = (1,) * (3 - len(angle_rows)) + angle_rows
    if second == 1:
        return HEADS_FIRST
    return TOKENS_FIRST if third == 1 else None
