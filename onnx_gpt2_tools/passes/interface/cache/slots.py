"""Finds the best tensor to keep of an attention's keys or values, and puts the cache in there."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ....graph.values import RESHAPES, attribute, full_op_type, input_at, is_op, producer
from ..flow.building import Building, Size
from ..flow.lanes import Traced, lanes
from ..flow.places import Place, operands, places_after_reshape
from .fused import FUSED
from .pieces import Pieces
from .text import BATCH
from .tokens import Marks, Tokens

_MOVES = ("Transpose", "Expand", "Tile", "Identity", "Cast", *RESHAPES)


@dataclass(frozen=True)
class Slot:
    """A tensor to keep, and the nodes that lead from it to where it is read."""

    value: ir.Value
    perm: tuple[int, ...]  # to [batch, any axes of heads, tokens, size]
    heads: int
    size: int
    chain: tuple[ir.Node, ...]


def best_slot(value: ir.Value, features: int, tokens: Tokens) -> Slot:
    """Before heads are repeated and, where it can be, in the cache's own layout and before any scaling."""
    options = list(_slots(value, features, tokens))
    return min(reversed(options), key=lambda slot: (slot.heads, len(slot.perm) != 4, slot.perm != (0, 1, 2, 3)))


def _slots(value: ir.Value, features: int, tokens: Tokens) -> Iterator[Slot]:
    measures, chain = tokens.measures, list[ir.Node]()
    while (marks := tokens.marks.get(value)) and marks.new and marks.new.is_alone:
        dims = tokens.trace.dims(value)
        rest = [axis for axis in range(len(dims)) if axis not in (marks.new.axis, features)]
        rest.sort(key=lambda axis: (not measures.grows(value, axis, BATCH), dims[axis] != measures.batch))
        heads = math.prod(dims[axis] for axis in rest) // measures.batch
        yield Slot(value, (*rest[:1], *sorted(rest[1:]), marks.new.axis, features), heads, dims[features], tuple(chain))
        node = value.producer()
        if node is None or not _only_moves(at := Traced(node, tokens.trace), tokens):
            return
        if (before := _axis_before(at, features, tokens)) is None:
            return
        chain.insert(0, node)
        value, features = _source(node, tokens), before


def _source(node: ir.Node, tokens: Tokens) -> ir.Value:
    return next(value for value in node.inputs if value in tokens.marks)


def _only_moves(at: Traced, tokens: Tokens) -> bool:
    """Or repeats, or scales."""
    node, source = at.node, _source(at.node, tokens)
    others = [value for value in node.inputs if value is not source and value is not None]
    if any(other in tokens.marks for other in others) or math.prod(at.trace.dims(source)) > math.prod(at.result):
        return False
    if is_op(node, "Mul", "Div"):
        return all(math.prod(at.trace.dims(other)) == 1 for other in others)
    if is_op(node, "Gather"):
        return node.inputs[0] is source and not tokens.steps[node].is_indexed
    return is_op(node, *_MOVES) or (is_op(node, "Concat") and not others)


def _axis_before(at: Traced, axis: int, tokens: Tokens) -> int | None:
    """Where the node's input has this axis of its output."""
    node, source = at.node, _source(at.node, tokens)
    dims = at.trace.dims(source)
    if is_op(node, *RESHAPES):
        found = places_after_reshape(Place(axis), at.result[axis], at.result, dims)
        return next((place.axis for place in reversed(found) if place.is_alone), None)
    index = node.inputs.index(source)
    found_axes = (lane.inputs.get(index, -1) for lane in lanes(node, at.trace) or () if lane.outputs[0] == axis)
    return next((before for before in found_axes if before >= 0 and dims[before] == at.result[axis]), None)


def fused_slots(node: ir.Node, tokens: Tokens) -> list[Slot]:
    """For the keys and the values. If their heads are merely repeated, a standard Attention can do that by itself."""
    given = []
    for value in (operands(node)[index] for index in (1, 2)):
        dims = tokens.trace.dims(value)
        heads = dims[1] if len(dims) == 4 else attribute(node, FUSED[full_op_type(node)].heads)
        given.append(Slot(value, (), heads, dims[-1] // (1 if len(dims) == 4 else heads), ()))
    mask_heads = tokens.trace.dims(input_at(node, 3))[-3:-2]
    if node.domain or mask_heads not in ((), (1,)):  # ONNX Runtime before 1.25 fails on such a mask beside groups
        return given
    keys, values = (_before_repeating(slot, tokens) for slot in given)
    return [keys, values] if keys and values and keys.heads == values.heads else given


def _before_repeating(given: Slot, tokens: Tokens) -> Slot | None:
    trace, split = tokens.trace, given.value
    while len(trace.dims(split)) == 3 and (merge := producer(split, "Reshape", "Expand", "Identity")):
        split = operands(merge)[0]
    if len(dims := trace.dims(split)) != 4 or dims[-1] != given.size or split not in tokens.marks:
        return None
    slot = best_slot(split, 3, tokens)
    if slot.heads == given.heads or len(slot.perm) != 4:
        return None
    few, many = trace.contents([slot.value, given.value])
    many = many if many.ndim == 4 else many.reshape(*many.shape[:2], given.heads, -1).swapaxes(1, 2)
    repeated = np.repeat(few.transpose(slot.perm), given.heads // slot.heads, axis=1)
    return slot if few.dtype == many.dtype and np.array_equal(repeated, many) else None


def fused_operand(slot: Slot, rank: int, build: Building) -> ir.Value:
    """The slot's tensor, as an Attention with inputs of this rank reads it."""
    if not slot.perm:
        return slot.value
    value = build.transpose(slot.value, slot.perm)
    return (
        value if rank == 4 else build.op.Reshape(build.transpose(value, (0, 2, 1, 3)), [0, 0, slot.heads * slot.size])
    )


def join(slot: Slot, past: ir.Value, tokens: Tokens, pieces: Pieces, build: Building) -> tuple[ir.Value, ir.Value]:
    """The new cache, and what the end of the slot's chain gives for all tokens."""
    trace, batch = tokens.trace, pieces.symbols[BATCH]
    dims = [trace.dims(slot.value)[axis] for axis in slot.perm]
    is_regrouped = dims != [tokens.measures.batch, slot.heads, tokens.measures.length, slot.size]
    new = build.transpose(slot.value, slot.perm)
    if is_regrouped:
        new = build.reshape(new, [batch, slot.heads, pieces.new, slot.size])
    whole = present = build.op.Concat(past, new, axis=2)
    if is_regrouped:
        sizes: list[Size] = pieces.sure_dims(slot.value, _all_tokens(slot.value, tokens))
        whole = build.reshape(whole, [sizes[axis] for axis in slot.perm])
    whole = build.transpose(whole, np.argsort(slot.perm).tolist())
    for node in slot.chain:
        at = Traced(node, trace)
        if node.op_type == "Transpose":
            whole = build.transpose(whole, at.attribute("perm", range(at.rank())[::-1]))
            continue
        copy, source = build.copy(node), _source(node, tokens)
        pieces.fit(copy, at, _all_tokens(source, tokens), _all_tokens(node.outputs[0], tokens))
        for index in (index for index, value in enumerate(node.inputs) if value is source):
            build.set_input(copy, index, whole)
        whole = copy.outputs[0]
    return present, whole


def _all_tokens(value: ir.Value, tokens: Tokens) -> Marks:
    return Marks(whole=tokens.marks[value].new)
