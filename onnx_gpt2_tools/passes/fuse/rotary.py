"""Rotary position embeddings: each pair of a head's channels is turned by an angle that depends on the token."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import partial
from itertools import takewhile
from typing import Any

import numpy as np
import onnx_ir as ir

from ...graph.dims import Dims
from ...graph.editor import Builder
from ...graph.polynomial import Polynomial, terms
from ...graph.values import RESHAPES, is_op, only_reader, producer, upstream
from ...rewriting.rules import rule
from ...rewriting.site import Replacement, Site, decline
from .channels import FOLLOWED, Channels
from .heads import HEADS_FIRST, JOINED, PACKED, TOKENS_FIRST, Heads, Layout, cheapest
from .picks import PICKING
from .target import require_op, require_unshared

_MAX_PATTERN = 64


@dataclass(frozen=True)
class _Turn:
    """For each pair (a, b): a * cos - b * sin, and b * cos + a * sin."""

    start: int  # of the head, among the channels of a tensor that may be wider
    interleaved: bool
    cosines: list[Any]
    sines: list[Any]
    is_one_angle: bool  # both channels of each pair are known to use the same cosine and sine


@dataclass(frozen=True)
class _Reading:
    """A value, taken as rows of channels. Pairs of neighbours often have an axis of their own."""

    value: ir.Value
    rows: Dims
    shape: tuple[int, ...]  # of the channels
    formulas: np.ndarray = field(compare=False)  # flat

    def flattened(self, op: Builder) -> ir.Value:
        target = [0] * len(self.rows) + [len(self.formulas)]
        return self.value if len(self.shape) == 1 else op.Reshape(self.value, target)


@dataclass(frozen=True)
class _Table:
    source: _Reading
    columns: tuple[int, ...]
    is_negated: bool


@rule("Add", "Sub", in_functions=False)
def fuse_rotary(site: Site) -> Replacement:
    """Replace a rotation of halves or of neighbours, in all or part of each head, by the op (opset 23).

    x * cos + Concat(-x[32:], x[:32]) * sin  ->  RotaryEmbedding(x, cos[:32], sin[:32])
    """
    if not _mixes_channels(site):
        return None
    site.shapes.trust()
    [channels] = site.space.shared.setdefault(Channels, [Channels(site.shapes)])
    reasons = []
    for result in _readings(site, channels, _rearranged_into(site.node.outputs[0])[::-1], sums=True):
        behind = _readings(site, channels, upstream(result.value, FOLLOWED, _MAX_PATTERN))
        for data in sorted(behind, key=_channel_axes):
            if len(data.rows) != len(result.rows) or not (turn := _turn(data.formulas, result.formulas)):
                continue
            cos, sin = _table(behind, turn.cosines), _table(behind, turn.sines)
            layout = _layout(data, cos, sin) if cos and sin else None
            if cos and sin and layout and turn.is_one_angle:
                given = Heads.of(site.shapes, _head(site, data, result, turn), layout)
                return _build(site, given, result, turn.interleaved, cos, sin)
            reasons.append(_reason(turn))
    return decline(f"nearly RotaryEmbedding, but {min(reasons)}") if reasons else None


def _readings(site: Site, channels: Channels, values: list[ir.Value], sums: bool = False) -> list[_Reading]:
    return [
        _Reading(value, (site.dims(value) or ())[:-count], found.shape, found.ravel())
        for value in values
        for count in ((1, 2) if {site.dim(value, -1), site.dim(value, -2)} & {1, 2} else (1,))
        if (found := channels.of(value, count, sums)) is not None and found.size
    ]


def _channel_axes(reading: _Reading) -> int:
    """A reading with one needs no Reshape."""
    return len(reading.shape)


def _mixes_channels(site: Site) -> bool:
    """A quick test: the node joins two products, of which one has a factor that was rearranged."""
    products = [node for value in site.inputs if (node := producer(value, "Mul"))]
    factors = (value for node in products for value in node.inputs)
    return len(products) == 2 and any(producer(value, "Cast", "Neg", *PICKING, *RESHAPES) for value in factors)


def _reason(turn: _Turn) -> str:
    if not turn.is_one_angle:
        return "the two channels of a pair are not known to turn by the same angle"
    return "its angles are not known to be one table [batch, tokens, pairs] for all heads"


def _rearranged_into(value: ir.Value) -> list[ir.Value]:
    found = [value]
    while (node := only_reader(found[-1])) and is_op(node, "Concat", *RESHAPES) and node.graph is value.graph:
        found.append(node.outputs[0])
    return found


def _turn(data: np.ndarray, result: np.ndarray) -> _Turn | None:
    """How the first channels of a head in `data` are turned, if `result` is that and keeps the rest."""
    read = {number for key in terms(result[0]) for number in key}
    start = next((place for place, formula in enumerate(data) if read.issuperset(*terms(formula))), len(data))
    if len(data := data[start : start + len(result)]) < len(result):
        return None
    width = len(np.trim_zeros(data != result, "b"))
    if not width or width % 2:
        return None
    orders = {False: np.arange(width).reshape(2, -1), True: np.arange(width).reshape(-1, 2).T}
    for interleaved, (firsts, seconds) in orders.items():
        lower = _of_pairs(result[firsts], data[firsts], -data[seconds])
        if lower and (upper := _of_pairs(result[seconds], data[seconds], data[firsts])):
            return _Turn(start, interleaved, [cos for cos, _ in lower], [sin for _, sin in lower], lower == upper)
    return None


def _of_pairs(formulas: np.ndarray, own: np.ndarray, others: np.ndarray) -> list[list[Any]]:
    """The weights of each formula, if every one has them."""
    found = list(takewhile(bool, map(_weights, formulas, own, others)))
    return found if len(found) == len(formulas) else []


def _weights(formula: Any, own: Any, other: Any) -> list[Any]:
    """The u and v for which `formula` is own * u + other * v. Empty if there are none."""
    found = []
    for channel in (own, other):
        [((number,), sign)] = terms(channel).items()
        found += [
            Polynomial({(key[key[0] == number],): factor * sign})
            for key, factor in terms(formula).items()
            if len(key) == 2 and number in key
        ]
    return found if len(found) == 2 and formula == own * found[0] + other * found[1] else []


def _table(candidates: list[_Reading], wanted: list[Any]) -> _Table | None:
    """The narrowest of the candidates that has every wanted channel, or the negative of each."""
    signed = wanted, [-formula for formula in wanted]
    for source in sorted(candidates, key=lambda reading: (len(reading.formulas), _channel_axes(reading))):
        places = {formula: place for place, formula in reversed(list(enumerate(source.formulas)))}
        for is_negated, formulas in enumerate(signed):
            if all(formula in places for formula in formulas):
                return _Table(source, tuple(places[formula] for formula in formulas), bool(is_negated))
    return None


def _layout(data: _Reading, cos: _Table, sin: _Table) -> Layout | None:
    """The heads lie on an axis along which the angles are all alike."""
    rows = cos.source.rows
    if rows != sin.source.rows or len(data.rows) not in (2, 3) or len(rows) > len(data.rows):
        return None
    if len(data.rows) == 2:
        return PACKED
    rows = (1,) * (3 - len(rows)) + rows
    return HEADS_FIRST if rows[1] == 1 else TOKENS_FIRST if rows[2] == 1 else None


def _head(site: Site, data: _Reading, result: _Reading, turn: _Turn) -> ir.Value:
    """Moves the site to the result. Queries, keys and values may lie side by side in `data`."""
    require_unshared("RotaryEmbedding", data.value, result.value)
    require_op(site, "RotaryEmbedding", 23, site.shapes[result.value].dtype)
    site.change = "RotaryEmbedding fused"
    site.move_to(result.value)
    whole, size = data.flattened(site.op), len(result.formulas)
    return whole if size == len(data.formulas) else site.op.Slice(whole, [turn.start], [turn.start + size], [-1])


def _build(site: Site, given: Heads, result: _Reading, interleaved: bool, cos: _Table, sin: _Table) -> ir.Value:
    op, is_joined = site.op, isinstance(given.sizes["h"], int) and cheapest(given.behind(), JOINED).cost(JOINED) <= 1
    layout = JOINED if is_joined else HEADS_FIRST
    data = cheapest(given.behind(), layout).build(op, layout)
    rows = result.rows[0], result.rows[given.layout.index("t")]
    [cosines], [sines] = (
        site.once((table, given.layout, rows), partial(_per_token, site, table, given.layout, data))
        for table in (cos, sin)
    )
    if not site.shapes.symbols.covers((given.sizes["b"], given.sizes["t"]), rows):  # the kernel broadcasts nothing
        batch, tokens = site.size(cosines, 0), site.size(cosines, 1)
        data = op.Expand(data, op.Concat(batch, *([] if is_joined else [[1]]), tokens, [1], axis=0))
    width = 2 * len(cos.columns)
    is_partial = width != given.sizes["d"]
    # ONNX Runtime 1.23 asks for the heads of any partial rotation.
    states_heads = is_joined or (is_partial and isinstance(given.sizes["h"], int))
    fused = op.RotaryEmbedding(
        data,
        cosines,
        sines,
        interleaved=1 if interleaved else None,
        num_heads=given.sizes["h"] if states_heads else None,
        rotary_embedding_dim=width if is_partial else None,
    )
    turned = replace(given, sizes=given.sizes | dict(zip("bt", rows))).restore(op, fused, layout)
    return turned if len(result.shape) == 1 else op.Reshape(turned, [0] * len(result.rows) + [*result.shape])


def _per_token(site: Site, table: _Table, layout: Layout, data: ir.Value) -> list[ir.Value]:
    """The table as [batch, tokens, pairs], with a row for each of the op's input `data`."""
    op, source = site.op, table.source
    value = source.flattened(op)
    if table.columns != tuple(range(len(source.formulas))):
        value = op.Gather(value, list(table.columns), axis=-1)
    if "h" in layout and (axis := layout.index("h") - len(layout)) >= -len(source.rows) - 1:
        value = op.Squeeze(value, [axis])
    value = op.Neg(value) if table.is_negated else value
    dims = site.dims(data) or ()
    if site.shapes.symbols.covers((site.dims(value) or ())[:-1], (dims[0], dims[-2])):
        return [value]
    return [op.Expand(value, op.Concat(site.size(data, 0), site.size(data, -2), [1], axis=0))]
