"""The declared dims of an attention mask."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from ...adapters import bridge
from ...errors import InputError, RefusedError
from ...graph.shapes import Shapes
from ...graph.values import all_graphs
from ...promise import NewInputDims
from ...protos.types import Dims
from ...rewriting.base import Log, Pass
from ...signature.mask_dims import mended_dims
from ...signature.roles import describe_inputs, find_mask
from ...text import listing, suggestion


@dataclass(frozen=True)
class AttentionMask(Pass):
    """Make the mask's batch follow the tokens', and its length cover the cache. Masks of rank 2 to 4 are handled.

    `input` names the mask, if it has none of the usual names.

        attention_mask[1, sequence]  ->  attention_mask[batch, past + sequence]
    """

    input: str | None = None

    def apply(self, model: ir.Model, log: Log) -> NewInputDims | None:
        inputs = describe_inputs(bridge.from_ir(model).proto)
        names = [port.name for port in inputs]
        if self.input is not None and self.input not in names:
            raise InputError(
                f"The model has no input {self.input!r}, only {listing(names)}.{suggestion(self.input, names)}"
            )
        mask = inputs[names.index(self.input)] if self.input else find_mask(inputs)
        if mask is None:
            raise RefusedError(
                f"none of its inputs ({listing(names)}) has a mask's name. Use attention-mask:input=NAME."
            )
        if not 2 <= len(mask.dims or []) <= 4:
            raise RefusedError(f"the mask {mask.name!r} must declare a rank from 2 to 4.")
        wanted = mended_dims(mask, inputs)
        if wanted is None:
            raise RefusedError(f"it has no token input for the mask {mask.name!r} to follow.")
        changed = {
            port.name: dims for port in inputs if (dims := wanted.get(port.name, port.dims)) != port.dims and dims
        }
        for value in model.graph.inputs:
            if value.name in changed and value.shape is not None:
                was, value.shape = value.shape, _with_dims(value.shape, changed[value.name])
                log.changed(f"{value.name} {was} to {value.shape}")
        old_batch, new_batch = (mask.dims or [None])[0], wanted[mask.name][0]
        freed = isinstance(old_batch, int) and not isinstance(new_batch, int)
        if changed:
            _forget_derived_shapes(model, old_batch if freed else None, new_batch)
        return NewInputDims(row_by_row=freed)


def _with_dims(shape: ir.Shape, dims: Dims) -> ir.Shape:
    return ir.Shape(dims, denotations=[shape.get_denotation(axis) for axis in range(len(dims))])


def _forget_derived_shapes(model: ir.Model, old_batch: int | str | None, batch: int | str | None) -> None:
    """Shapes worked out from the old dims would mislead a runtime's optimiser."""
    for graph in all_graphs(model):
        for value in (value for node in graph for value in node.outputs if value not in model.graph.outputs):
            value.shape = None
    shapes = Shapes(model)
    for value in model.graph.outputs if old_batch is not None else ():
        if value.shape and value.shape[0] == old_batch and (shapes.dims(value) or ())[:1] != (old_batch,):
            value.shape = _with_dims(value.shape, [batch, *value.shape[1:]])  # type: ignore[list-item]
