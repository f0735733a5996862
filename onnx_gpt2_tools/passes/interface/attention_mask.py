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
from ...signature.roles import Input, describe_inputs, find_mask
from ...text import listing, suggestion


@dataclass(frozen=True)
class AttentionMask(Pass):
    """Make the mask's batch follow the tokens', and its length cover the cache. Masks of rank 2 to 4 are handled.

    `input` names the mask, if it is none of attention_mask, input_mask, attn_mask, mask, padding_mask and att_mask. An
    unnamed batch dim is named `batch`. If the tokens' batch is fixed, the mask gets that size. A graph that hard-codes
    its batch is refused; finding that out takes a run, so --no-verify does not.

        attention_mask[1, sequence]  ->  attention_mask[batch, past + sequence]
    """

    input: str | None = None

    def apply(self, model: ir.Model, log: Log) -> NewInputDims | None:
        inputs = describe_inputs(bridge.from_ir(model).proto)
        mask = self._find_mask(inputs)
        if mask.dims is None or not 2 <= len(mask.dims) <= 4:
            raise RefusedError(f"the mask {mask.name!r} must declare a rank from 2 to 4.")
        wanted = mended_dims(mask, inputs)
        if wanted is None:
            raise RefusedError(f"it has no token input for the mask {mask.name!r} to follow.")

        declared = {port.name: port.dims for port in inputs}
        changed = {name: dims for name, dims in wanted.items() if dims and dims != declared[name]}
        for value in model.graph.inputs:
            if value.name in changed and value.shape is not None:
                old_shape = value.shape
                value.shape = _with_dims(old_shape, changed[value.name])
                log.changed(f"{value.name} {old_shape} to {value.shape}")

        old_batch = mask.dims[0]
        new_batch = wanted[mask.name][0]
        is_batch_freed = isinstance(old_batch, int) and not isinstance(new_batch, int)
        if changed:
            _forget_inner_shapes(model)
            if is_batch_freed:
                _free_batch_of_outputs(model, old_batch, new_batch)
        return NewInputDims(row_by_row=is_batch_freed)

    def _find_mask(self, inputs: list[Input]) -> Input:
        ports = {port.name: port for port in inputs}
        if self.input is not None and self.input not in ports:
            raise InputError(
                f"The model has no input {self.input!r}, only {listing(ports)}.{suggestion(self.input, ports)}"
            )
        mask = ports[self.input] if self.input else find_mask(inputs)
        if mask is None:
            raise RefusedError(
                f"none of its inputs ({listing(ports)}) has a mask's name. Use attention-mask:input=NAME."
            )
        return mask


def _with_dims(shape: ir.Shape, dims: Dims) -> ir.Shape:
    return ir.Shape(dims, denotations=[shape.get_denotation(axis) for axis in range(len(dims))])


def _forget_inner_shapes(model: ir.Model) -> None:
    """Shapes worked out from the old dims would mislead a runtime's optimiser."""
    for graph in all_graphs(model):
        for node in graph:
            for value in node.outputs:
                if value not in model.graph.outputs:
                    value.shape = None


def _free_batch_of_outputs(model: ir.Model, old_batch: int | str | None, new_batch: int | str | None) -> None:
    """Of those that declare the old batch as their first dim, unless that dim stays whatever is fed."""
    shapes = Shapes(model)
    for value in model.graph.outputs:
        if not value.shape or value.shape[0] != old_batch:
            continue
        inferred = shapes.dims(value)
        if not inferred or inferred[0] != old_batch:
            value.shape = _with_dims(value.shape, [new_batch, *value.shape[1:]])  # type: ignore[list-item]
