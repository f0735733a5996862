"""The layers of the cache: their inputs and outputs, and the nodes that join the past to the new keys and values.

A layer has a slot for its keys and one for its values: the tensor of the old graph that is kept. Each gets an input for
the past, and an output for past and new together, the present. Both are [batch, heads, tokens, features].
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ....graph.values import full_op_type
from ..flow.building import Building
from ..flow.traced_node import TracedNode
from .fused import FUSED_OPS, KEYS, VALUES
from .marks import FoundAttention, Marks, SpeltAttention
from .pieces import TOKEN_AXIS_OF_CACHE, Pieces
from .slots import CacheSlot, best_slot, fused_slots, source_of
from .text import BATCH
from .tokens import Tokens


@dataclass
class CacheLayer:
    slots: tuple[CacheSlot, CacheSlot]  # for the keys, and for the values
    readers: list[FoundAttention]


def find_layers(tokens: Tokens) -> list[CacheLayer]:
    """Spelt attentions that read the same keys and values share a layer. A fused op extends its own."""
    layers: dict[Hashable, CacheLayer] = {}
    for attention in tokens.attending.found:
        identity: Hashable
        if isinstance(attention, SpeltAttention):
            keys, values = (best_slot(operand.value, operand.features, tokens) for operand in attention)
            identity = (keys.value, values.value)
        else:
            keys, values = fused_slots(attention, tokens)
            identity = attention
        layers.setdefault(identity, CacheLayer((keys, values), [])).readers.append(attention)
    return list(layers.values())


class _Rewiring(NamedTuple):
    node: ir.Node
    input_index: int
    value: ir.Value


class Joiner:
    """Attention reads what is built here only after `rewire`, since a trace knows nodes by their old inputs."""

    def __init__(self, tokens: Tokens, pieces: Pieces, build: Building) -> None:
        self._tokens = tokens
        self._trace = tokens.trace
        self._pieces = pieces
        self._build = build
        self._rewirings: list[_Rewiring] = []

    def join(self, layer: CacheLayer, pasts: list[ir.Value]) -> list[ir.Value]:
        """Give a layer's attentions these past keys and values, and return the present ones."""
        presents: list[ir.Value] = []
        for attention in layer.readers:  # each gets the same presents, since equal nodes are built once
            if isinstance(attention, SpeltAttention):
                presents = self._join_spelt(attention, pasts)
            else:
                presents = self._join_fused(attention, layer, pasts)
        return presents

    def rewire(self) -> None:
        for node, index, value in self._rewirings:
            self._build.set_input(node, index, value)

    # Attention that is spelt out

    def _join_spelt(self, attention: SpeltAttention, pasts: list[ir.Value]) -> list[ir.Value]:
        presents = []
        for operand, past in zip(attention, pasts):
            self._build.node = operand.product
            slot = best_slot(operand.value, operand.features, self._tokens)  # with this reader's own chain
            present, whole = self._append(slot, past)
            for node in slot.chain:
                whole = self._redone_for_whole_text(node, whole)
            self._rewirings.append(_Rewiring(operand.product, operand.index, whole))
            presents.append(present)
        return presents

    def _append(self, slot: CacheSlot, past: ir.Value) -> tuple[ir.Value, ir.Value]:
        """The present, as the cache lays it out and as the slot's tensor does."""
        build = self._build
        pieces = self._pieces
        measures = self._tokens.measures
        transposed_dims = [self._trace.dims(slot.value)[axis] for axis in slot.perm]
        needs_reshape = transposed_dims != [measures.batch, slot.heads, measures.length, slot.head_size]

        new = build.transpose(slot.value, slot.perm)
        if needs_reshape:
            new = build.reshape(new, [pieces.symbols[BATCH], slot.heads, pieces.new, slot.head_size])
        present = build.op.Concat(past, new, axis=TOKEN_AXIS_OF_CACHE)

        whole = present
        if needs_reshape:
            whole_dims = pieces.required_dims(slot.value, self._marks_of_whole(slot.value))
            whole = build.reshape(whole, [whole_dims[axis] for axis in slot.perm])
        return present, build.transpose(whole, np.argsort(slot.perm).tolist())

    def _redone_for_whole_text(self, node: ir.Node, whole: ir.Value) -> ir.Value:
        """What a node gives if it reads `whole` in place of the new tokens."""
        build = self._build
        traced = TracedNode(node, self._trace)
        if node.op_type == "Transpose":
            return build.transpose(whole, traced.permutation())
        copy = build.copy(node)
        source = source_of(node, self._tokens)
        self._pieces.fit(copy, traced, self._marks_of_whole(source), self._marks_of_whole(node.outputs[0]))
        for index, value in enumerate(node.inputs):
            if value is source:
                build.set_input(copy, index, whole)
        return copy.outputs[0]

    def _marks_of_whole(self, value: ir.Value) -> Marks:
        """Those of a tensor like `value` that holds the whole text where that holds the new tokens."""
        return Marks(whole=self._tokens.marks[value].new)

    # Fused ops

    def _join_fused(self, node: ir.Node, layer: CacheLayer, pasts: list[ir.Value]) -> list[ir.Value]:
        self._build.node = node
        fused = FUSED_OPS[full_op_type(node)]
        past_indices = (fused.past_keys, fused.past_keys + 1)
        for index, past_index, slot, past in zip((KEYS, VALUES), past_indices, layer.slots, pasts):
            rank = len(self._trace.dims(node.inputs[index]))
            new = self._as_fused_operand(slot, rank)
            if rank == 3 and not new.is_graph_input():  # onnx's inference takes a width that it does not know for 0
                new.type = past.type
                new.shape = ir.Shape([None, None, slot.heads * slot.head_size])
            self._rewirings += [_Rewiring(node, index, new), _Rewiring(node, past_index, past)]
        if fused.heads_attribute in node.attributes:
            node.attributes[fused.heads_attribute] = ir.AttrInt64(fused.heads_attribute, layer.slots[0].heads)
        node.resize_outputs(max(3, len(node.outputs)))
        return list(node.outputs[1:3])

    def _as_fused_operand(self, slot: CacheSlot, rank: int) -> ir.Value:
        """The slot's tensor as [batch, heads, tokens, features], or for rank 3 as [batch, tokens, heads * features]."""
        if not slot.perm:
            return slot.value
        heads_first = self._build.transpose(slot.value, slot.perm)
        if rank == 4:
            return heads_first
        tokens_first = self._build.transpose(heads_first, (0, 2, 1, 3))
        return self._build.op.Reshape(tokens_first, [0, 0, slot.heads * slot.head_size])
