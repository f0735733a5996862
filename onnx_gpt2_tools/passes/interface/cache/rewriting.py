"""Edits a decoder so that it reads only the new tokens, and the rest from a cache.

`Tokens` has marked each tensor that holds tokens, and has a plan for each node that they go through. Those nodes are
fitted to a piece of the text. All others go on working as for the whole text: a Shape answers as if it saw all of it,
and a mask or positions that the tokens meet are cut down to the piece.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from .... import ops
from ....graph.values import describe, is_op
from ....promise import WithCache
from ....rewriting.base import Log
from ..flow import indexing
from ..flow.building import Building
from ..flow.operands import operands
from ..flow.places import Place
from ..flow.resizing import LAST_ENTRY, set_slice_bounds, slice_bounds
from ..flow.traced_node import TracedNode
from .cutting import Cutter
from .declaring import CacheInterface
from .layers import Joiner, find_layers
from .marks import UNMARKED, Marks, TokenPlan
from .pieces import Pieces
from .switches import GUARD, Switch, find_switches, guard
from .tokens import Tokens


def rewrite(tokens: Tokens, log: Log) -> WithCache:
    model = tokens.trace.tracer.model
    text = tokens.measures.text
    switches = find_switches(tokens)
    interface = CacheInterface(tokens)
    renamed = interface.free_cache_names()
    layers = find_layers(tokens)
    pasts = [interface.add_pasts(number, layer.slots) for number, layer in enumerate(layers)]

    old_nodes = list(model.graph)
    build = Building(model)
    pieces = Pieces(tokens.measures, build, cache=pasts[0][0])
    fitter = _Fitter(tokens, pieces, build, old_nodes)
    whole_positions = fitter.extend_inputs()

    joiner = Joiner(tokens, pieces, build)
    for layer, own_pasts in zip(layers, pasts):  # first, since this copies nodes as they were traced
        presents = joiner.join(layer, own_pasts)
        for present, past, slot in zip(presents, own_pasts, layer.slots):
            interface.name_present(present, past, slot)
        log.changed("attention given a cache", len(layer.readers))
    fitter.fit_old_nodes()
    joiner.rewire()
    for switch in switches:
        guard(switch, pieces, build)

    output_axes = interface.declare()
    build.finish(*renamed)
    reads_past_positions = any(value.graph is not None for value in whole_positions)  # else they were removed as unused
    _note_limits(switches, reads_past_positions, text.fixed_length, log)
    mask = text.mask.name if text.mask else None
    guard_name = GUARD if switches else None
    return WithCache(interface.caches, text.axes, mask, output_axes, reads_past_positions, guard_name)


def _note_limits(switches: list[Switch], reads_past_positions: bool, fixed_length: int | None, log: Log) -> None:
    for switch in switches:
        log.note(
            f"past some length {describe(switch.node)} changes what is done to earlier tokens. A step that takes "
            "a cache across that length fails; feed the whole text again, with an empty cache"
        )
    if reads_past_positions:
        log.note("it reads the positions of past tokens, which are taken to count up to the first new one")
    if fixed_length:
        log.note(f"it was traced at {fixed_length:,} tokens, so past and new ones together may be no more")


class _Fitter:
    """Fits the old nodes to a piece of the text."""

    def __init__(self, tokens: Tokens, pieces: Pieces, build: Building, old_nodes: list[ir.Node]) -> None:
        self._tokens = tokens
        self._pieces = pieces
        self._build = build
        self._cutter = Cutter(tokens, pieces, build)
        self._old_nodes = dict.fromkeys(old_nodes)  # in order, and quick to look up

    def extend_inputs(self) -> list[ir.Value]:
        """Let the old nodes read positions and a mask as the old model would have been fed them.

        Returns the positions of the whole text, for each input that holds those of the new tokens.
        """
        text = self._tokens.measures.text
        values = self._tokens.trace.tracer.values
        wholes = {}
        for name in text.positions:
            axis = text.axes[name]
            wholes[name] = self._pieces.whole_positions(values[name], axis)
            self._cutter.know_part(wholes[name], Marks(new=Place(axis)), values[name])
        if text.mask and text.fixed_length:
            wholes[text.mask.name] = self._pieces.whole_mask(values[text.mask.name])
        for name, whole in wholes.items():
            self._stand_in(whole, values[name])
        return [wholes[name] for name in text.positions]

    def _stand_in(self, whole: ir.Value, fed: ir.Value) -> None:
        """Only for old nodes, and those in their subgraphs. The new ones that make `whole` go on reading `fed`."""
        for node, index in fed.uses():
            is_new = node.graph is self._build.model.graph and node not in self._old_nodes
            if is_new:
                continue
            if is_op(node, *ops.MEASURES):
                self._build.state_shape(node, self._pieces.required_dims(fed))
            else:
                node.replace_input_with(index, whole)
        self._tokens.measures.alias(whole, fed)

    def fit_old_nodes(self) -> None:
        tokens = self._tokens
        for node in self._old_nodes:
            self._build.node = node
            traced = TracedNode(node, tokens.trace)
            if node in tokens.plans:
                self._fit(traced, tokens.plans[node])
            elif node in tokens.picking_last:
                self._pick_last(traced)
            elif node in tokens.picking_last_row:  # which the new tokens have too, so no other rows need be made
                new_rows = Marks(new=Place(tokens.picking_last_row[node]))
                self._build.set_input(node, 0, self._cutter.part(traced.input(), new_rows))
            elif is_op(node, *ops.MEASURES) and node.inputs[0] in tokens.marks:
                self._build.state_shape(node, self._pieces.required_dims(traced.input()))

    def _fit(self, traced: TracedNode, plan: TokenPlan) -> None:
        """The new inputs are set last, since the trace knows only the old ones."""
        node = traced.node
        op = self._build.op
        parts = {
            index: self._cutter.part(value, plan.inputs[index])
            for index, value in operands(node).items()
            if index in plan.inputs and value not in self._tokens.marks
        }
        if plan.is_indexed:  # its indices count from the start of the text, and the data now starts after the past
            in_data = plan.inputs[0].new
            assert in_data is not None
            indices = op.Cast(parts[1], to=int(ir.DataType.INT64))
            parts[1] = op.Sub(indices, op.Mul(self._pieces.past, indexing.row_stride(traced, in_data)))
        source = self._tokens.marks.get(traced.input()) or plan.inputs.get(0, UNMARKED)
        self._pieces.fit(node, traced, source, plan.output)
        for index, part in parts.items():
            self._build.set_input(node, index, part)

    def _pick_last(self, traced: TracedNode) -> None:
        """Count from the end, since the last token of the text is the last of the piece too."""
        place = self._tokens.marks[traced.input()].new
        assert place is not None
        if traced.node.op_type == "Slice":
            bounds = slice_bounds(self._build, traced) | {place.axis: LAST_ENTRY}
            set_slice_bounds(self._build, traced.node, bounds)
        else:
            self._build.set_input(traced.node, 1, np.full(traced.dims(1), -1))
