"""The inputs and outputs of a decoder that gets a cache, and the dims that its tensors declare.

Inputs for the tokens now hold only the new ones, and the mask covers the past too. Each layer's keys and values gain
an input and an output, under the names that Optimum gives them.
"""

from __future__ import annotations

import onnx_ir as ir

from ....errors import RefusedError
from ....graph.shapes import Shapes
from ....graph.values import all_graphs, defined_values
from ....signature.names import cache_names, is_standard_cache_name
from ..flow.building import declare_dim
from .marks import UNMARKED
from .slots import CacheSlot
from .tokens import Tokens

_KINDS = ("key", "value")
_PAST_DIM = "past"
_BATCH_DIM = "batch_size"  # in an empty cache, transformers.js sets a dim of any other name to 0
OutputAxes = dict[str, tuple[int, int | None]]  # by name, the axis of the new tokens, and that of the whole text


class CacheInterface:
    def __init__(self, tokens: Tokens) -> None:
        self._tokens = tokens
        self._text = tokens.measures.text
        self._values = tokens.trace.tracer.values
        self._model = tokens.trace.tracer.model
        self._shapes = Shapes(self._model)
        self._presents: list[ir.Value] = []
        self.caches: dict[str, str] = {}  # each new input, with the output that is fed to it in the next run

        declared = self._text.tokens.dims or []
        batch_axis = self._text.batch_axis
        self._old_batch = 1 if batch_axis is None else declared[batch_axis]
        self._batch = self._old_batch if isinstance(self._old_batch, int) else _BATCH_DIM
        old_length = declared[self._text.token_axis]
        self._new_length = old_length if isinstance(old_length, str) else "sequence"
        self._whole_length = f"{_PAST_DIM} + {self._new_length}"

    def free_cache_names(self) -> list[ir.Value]:
        """Rename the tensors that have a cache's name, and return them.

        A decoder may give the cache of its first step, and take none. Those outputs make way for the new ones.
        """
        clashing = [value for name, value in self._values.items() if is_standard_cache_name(name)]
        for value in clashing:
            if value.is_graph_input():
                raise RefusedError(f"it has a cache already, in its input {value.name!r}.")
            if value.is_graph_output():
                self._model.graph.outputs.remove(value)
            value.name = f"{value.name}_new"
        return clashing

    def add_pasts(self, layer: int, slots: tuple[CacheSlot, CacheSlot]) -> list[ir.Value]:
        """The inputs for a layer's keys and values."""
        pasts = []
        for kind, slot in zip(_KINDS, slots):
            past_name, present_name = cache_names(layer, kind)
            self.caches[past_name] = present_name
            shape = ir.Shape([self._batch, slot.heads, _PAST_DIM, slot.head_size])
            pasts.append(ir.Value(name=past_name, type=self._type_of(slot.value), shape=shape))
        self._model.graph.inputs.extend(pasts)
        return pasts

    def _type_of(self, value: ir.Value) -> ir.TypeProtocol:
        inferred = self._shapes.type(value)
        return inferred or ir.TensorType(ir.DataType.from_numpy(self._tokens.trace.content(value).dtype))

    def name_present(self, present: ir.Value, past: ir.Value, slot: CacheSlot) -> None:
        """It becomes an output in `declare`."""
        present.name = self.caches[str(past.name)]
        present.type = past.type
        present.shape = ir.Shape([self._batch, slot.heads, self._whole_length, slot.head_size])
        self._presents.append(present)

    def declare(self) -> OutputAxes:
        """Once the graph is edited. Returns where the old outputs have the tokens."""
        output_axes = self._declare_old_outputs()
        self._model.graph.outputs.extend(self._presents)
        self._rename_batch()
        self._declare_old_inputs()
        self._forget_inner_lengths()
        return output_axes

    def _declare_old_outputs(self) -> OutputAxes:
        output_axes = {}
        for value in self._model.graph.outputs:
            marks = self._tokens.marks.get(value, UNMARKED)
            if not all(place.is_alone for place in marks.places().values()):
                raise RefusedError(f"its output {value.name!r} has no axis for the tokens alone, as a cache needs.")
            whole_axis = marks.whole.axis if marks.whole else None
            if marks.new:
                output_axes[str(value.name)] = (marks.new.axis, whole_axis)
                declare_dim(value, marks.new.axis, self._new_length)
            if whole_axis is not None:
                declare_dim(value, whole_axis, self._whole_length)
        return output_axes

    def _rename_batch(self) -> None:
        if not isinstance(self._old_batch, str):
            return
        for graph in all_graphs(self._model):
            for value in defined_values(graph):
                for axis, dim in enumerate(value.shape or ()):
                    if str(dim) == self._old_batch:
                        declare_dim(value, axis, _BATCH_DIM)

    def _declare_old_inputs(self) -> None:
        text = self._text
        for name, axis in text.axes.items():
            declare_dim(self._values[name], axis, self._new_length)
        if text.batch_axis is not None:
            declare_dim(self._values[text.tokens.name], text.batch_axis, self._batch)
        if text.mask:
            declare_dim(self._values[text.mask.name], len(text.mask.sizes) - 1, self._whole_length)

    def _forget_inner_lengths(self) -> None:
        """Dims that were declared for the whole text would mislead a runtime's optimiser."""
        for value in self._tokens.varying:
            if value.shape is None or value.is_graph_input() or value.is_graph_output():
                continue
            token_axes = self._tokens.marks.get(value, UNMARKED).axes()
            kept = [
                dim if isinstance(dim, int) and axis not in token_axes else None for axis, dim in enumerate(value.shape)
            ]
            value.shape = ir.Shape(kept)
