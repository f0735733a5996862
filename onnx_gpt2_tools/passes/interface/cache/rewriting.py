"""Edits a decoder so that it reads only the new tokens, and the rest from a cache."""

from __future__ import annotations

import re
from collections.abc import Hashable, Sequence

import numpy as np
import onnx_ir as ir

from ....errors import RefusedError
from ....graph.shapes import Shapes
from ....graph.values import all_graphs, defined_values, describe, full_op_type, is_op
from ....promise import WithCache
from ....rewriting.base import Log
from ..flow import indexing
from ..flow.building import Building, relabel
from ..flow.lanes import Traced
from ..flow.places import operands
from .fused import FUSED
from .pieces import Pieces
from .slots import Slot, best_slot, fused_operand, fused_slots, join
from .switches import GUARD, find_switches, guard
from .tokens import Marks, Operand, Step, Tokens

Edit = tuple[ir.Node, int, ir.Value]  # an input to set
_PAST = "past"
_BATCH = "batch_size"  # in an empty cache, transformers.js sets a dim of any other name to 0
_END = 2**63 - 1
_CACHE_NAME = re.compile(r"(past_key_values|present)\.\d+\.(key|value)")


class CacheRewriter:
    def __init__(self, tokens: Tokens, log: Log) -> None:
        self._tokens, self._text, self._trace, self._log = tokens, tokens.measures.text, tokens.trace, log
        self._model = tokens.trace.tracer.model
        self._graph, self._shapes = self._model.graph, Shapes(self._model)
        declared = self._text.tokens.dims or []
        self._old_batch = 1 if self._text.batch_axis is None else declared[self._text.batch_axis]
        self._batch = self._old_batch if isinstance(self._old_batch, int) else _BATCH
        self._length = name if isinstance(name := declared[self._text.axis], str) else "sequence"
        self._presents: dict[str, ir.Value] = {}
        self._pasts: list[ir.Value] = []

    def rewrite(self) -> WithCache:
        tokens, nodes = self._tokens, list(self._graph)
        switches = find_switches(tokens)
        dropped = self._free_names()
        layers = self._layers()
        self._build = Building(self._model)
        self._pieces = Pieces(tokens, self._build, self._pasts[0])
        self._extend_inputs(nodes)
        edits = [self._cache_layer(*layer) for layer in layers]  # from the nodes as they were traced
        for node in nodes:
            self._build.node = node
            if node in tokens.steps:
                self._fit(Traced(node, self._trace), tokens.steps[node])
            elif node in tokens.picking_last:
                self._pick_last(Traced(node, self._trace))
            elif is_op(node, "Shape", "Size") and node.inputs[0] in tokens.marks:
                self._build.state_shape(node, self._pieces.sure_dims(node.inputs[0]))
        for node, index, value in (edit for layer in edits for edit in layer):
            self._build.set_input(node, index, value)
        for switch in switches:
            guard(switch, self._pieces, self._build)
            self._log.note(
                f"past some length {describe(switch.node)} changes what is done to earlier tokens. A step that takes "
                "a cache across that length fails; feed the whole text again, with an empty cache"
            )
        outputs = self._declare_outputs()
        self._rename_batch()
        self._declare_inputs()
        self._forget_lengths()
        self._build.finish(*dropped)
        is_counted = any(history.graph is not None for history in self._pieces.histories)
        if is_counted:
            self._log.note("it reads the positions of past tokens, which are taken to count up to the first new one")
        if self._text.fixed_length:
            self._log.note(
                f"it was traced at {self._text.fixed_length:,} tokens, so past and new ones together may be no more"
            )
        caches = {str(past.name): name for past, name in zip(self._pasts, self._presents)}
        mask = self._text.mask.name if self._text.mask else None
        return WithCache(caches, self._text.axes, mask, outputs, is_counted, guard=GUARD if switches else None)

    def _free_names(self) -> list[ir.Value]:
        """A decoder may give the cache of its first step, and take none. Those outputs now cover the past too."""
        clashing = [value for name, value in self._trace.tracer.values.items() if _CACHE_NAME.fullmatch(name)]
        for value in clashing:
            if value.is_graph_input():
                raise RefusedError(f"it has a cache already, in its input {value.name!r}.")
            if value.is_graph_output():
                self._graph.outputs.remove(value)
            value.name = f"{value.name}_new"
        return clashing

    def _layers(self) -> list[tuple[list[ir.Node | tuple[Operand, Operand]], Slot, Slot, int]]:
        """Attentions that read the same keys and values share a layer of the cache."""
        layers: dict[Hashable, tuple[list[ir.Node | tuple[Operand, Operand]], Slot, Slot, int]] = {}
        for attention in self._tokens.attentions:
            if isinstance(attention, ir.Node):
                keys, values = fused_slots(attention, self._tokens)
            else:
                keys, values = (best_slot(operands(of.node)[of.index], of.features, self._tokens) for of in attention)
            key = attention if isinstance(attention, ir.Node) else (keys.value, values.value)
            if key not in layers:
                layers[key] = [], keys, values, len(layers)
                self._pasts += [self._past(len(layers) - 1, "key", keys), self._past(len(layers) - 1, "value", values)]
            layers[key][0].append(attention)
        return list(layers.values())

    def _past(self, layer: int, kind: str, slot: Slot) -> ir.Value:
        if (type_ := self._shapes.type(slot.value)) is None:
            type_ = ir.TensorType(ir.DataType.from_numpy(self._trace.content(slot.value).dtype))
        shape = ir.Shape([self._batch, slot.heads, _PAST, slot.size])
        self._graph.inputs.append(past := ir.Value(name=f"past_key_values.{layer}.{kind}", type=type_, shape=shape))
        return past

    def _extend_inputs(self, nodes: list[ir.Node]) -> None:
        text, values, pieces, original = self._text, self._trace.tracer.values, self._pieces, set(nodes)
        wholes = {name: pieces.with_history(values[name], text.axes[name]) for name in text.positions}
        if text.mask and text.fixed_length:
            wholes[text.mask.name] = pieces.filled_out(values[text.mask.name])
        for name, whole in wholes.items():
            readers = [
                (node, index)
                for node, index in values[name].uses()
                if node in original or node.graph is not self._graph
            ]
            measuring = [node for node, _ in readers if is_op(node, "Shape", "Size")]
            for node in measuring:
                self._build.state_shape(node, pieces.sure_dims(values[name]))
            pieces.stand_in_for(values[name], whole, [reader for reader in readers if reader[0] not in measuring])

    def _cache_layer(
        self, attentions: list[ir.Node | tuple[Operand, Operand]], keys: Slot, values: Slot, layer: int
    ) -> list[Edit]:
        """Returns the inputs that are to be set once nothing more is asked of the trace."""
        pasts, edits = self._pasts[2 * layer : 2 * layer + 2], list[Edit]()
        for attention in attentions:
            self._log.changed("attention given a cache")
            if isinstance(attention, ir.Node):
                presents = self._cache_fused(attention, (keys, values), pasts, edits)
            else:
                presents = [self._cache_operand(operand, past, edits) for operand, past in zip(attention, pasts)]
        for present, past, slot in zip(presents, pasts, (keys, values)):
            present.name, present.type = str(past.name).replace("past_key_values", "present"), past.type
            present.shape = ir.Shape([self._batch, slot.heads, f"{_PAST} + {self._length}", slot.size])
            self._presents[present.name] = present
        return edits

    def _cache_operand(self, operand: Operand, past: ir.Value, edits: list[Edit]) -> ir.Value:
        self._build.node = operand.node
        slot = best_slot(operands(operand.node)[operand.index], operand.features, self._tokens)
        present, whole = join(slot, past, self._tokens, self._pieces, self._build)
        edits.append((operand.node, operand.index, whole))
        return present

    def _cache_fused(
        self, node: ir.Node, slots: Sequence[Slot], pasts: list[ir.Value], edits: list[Edit]
    ) -> list[ir.Value]:
        self._build.node, form = node, FUSED[full_op_type(node)]
        for index, (slot, past) in enumerate(zip(slots, pasts)):
            dims = self._trace.dims(node.inputs[1 + index])
            edits += [
                (node, 1 + index, new := fused_operand(slot, len(dims), self._build)),
                (node, form.past + index, past),
            ]
            if (
                len(dims) == 3 and not new.is_graph_input()
            ):  # onnx's inference takes a width that it does not know for 0
                new.type, new.shape = past.type, ir.Shape([None, None, slot.heads * slot.size])
        if form.heads in node.attributes:
            node.attributes[form.heads] = ir.AttrInt64(form.heads, slots[0].heads)
        node.resize_outputs(max(3, len(node.outputs)))
        return list(node.outputs[1:3])

    def _fit(self, at: Traced, step: Step) -> None:
        node, build = at.node, self._build
        parts = {
            index: self._pieces.part(value, step.inputs[index])
            for index, value in operands(node).items()
            if index in step.inputs and value not in self._tokens.marks
        }
        if step.is_indexed and (data := step.inputs[0].new):
            indices = build.op.Cast(parts[1], to=int(ir.DataType.INT64))
            parts[1] = build.op.Sub(indices, build.op.Mul(self._pieces.past, indexing.row_steps(at, data)))
        self._pieces.fit(
            node, at, self._tokens.marks.get(operands(node)[0]) or step.inputs.get(0, Marks()), step.output
        )
        for index, value in parts.items():
            build.set_input(node, index, value)

    def _pick_last(self, at: Traced) -> None:
        place = self._tokens.marks[operands(at.node)[0]].new
        assert place is not None
        if at.node.op_type != "Slice":
            self._build.set_input(at.node, 1, np.full(at.dims(1), -1))
        else:
            self._build.set_bounds(at.node, self._build.bounds(at) | {place.axis: [-1, _END, 1]})

    def _declare_outputs(self) -> dict[str, tuple[int, int | None]]:
        axes = {}
        for value in self._graph.outputs:
            marks = self._tokens.marks.get(value, Marks())
            if not all(place.is_alone for place in marks.places().values()):
                raise RefusedError(f"its output {value.name!r} has no axis for the tokens alone, as a cache needs.")
            if marks.new:
                axes[str(value.name)] = marks.new.axis, marks.whole.axis if marks.whole else None
                relabel(value, marks.new.axis, self._length)
            if marks.whole:
                relabel(value, marks.whole.axis, f"{_PAST} + {self._length}")
        self._graph.outputs.extend(self._presents.values())
        return axes

    def _rename_batch(self) -> None:
        if not isinstance(self._old_batch, str):
            return
        for value in (value for graph in all_graphs(self._model) for value in defined_values(graph)):
            for axis, dim in enumerate(value.shape or ()):
                if str(dim) == self._old_batch:
                    relabel(value, axis, _BATCH)

    def _forget_lengths(self) -> None:
        """Dims that were declared for the whole text would mislead a runtime's optimiser."""
        for value in self._tokens.varying:
            if value.shape is not None and not (value.is_graph_input() or value.is_graph_output()):
                marked = {place.axis for place in self._tokens.marks.get(value, Marks()).places().values()}
                value.shape = ir.Shape(
                    [
                        dim if isinstance(dim, int) and axis not in marked else None
                        for axis, dim in enumerate(value.shape)
                    ]
                )

    def _declare_inputs(self) -> None:
        text, values = self._text, self._trace.tracer.values
        for name, axis in text.axes.items():
            relabel(values[name], axis, self._length)
        if text.batch_axis is not None:
            relabel(values[text.tokens.name], text.batch_axis, self._batch)
        if text.mask:
            relabel(values[text.mask.name], len(text.mask.sizes) - 1, f"{_PAST} + {self._length}")
