"""With no data to measure on: stores each weight in fewer bits, and has the graph turn it back into floats.

No other value is rounded, so none can overflow or be clipped.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain

import onnx_ir as ir

from ...adapters import bridge
from ...adapters.tensors import on_disk
from ...closeness import WAY_TO_MEASURE, RoundedWeights
from ...graph.editor import Editor
from ...graph.values import constant_tensor, defined_values, nested_graphs
from ...rewriting.base import Log
from ...rewriting.inlining import inline_functions
from .risks import Risk, risky_weights
from .scaling import Rounded, Scaler, restore
from .weights import FLOAT, Weight, no_weights, store, worth_shrinking

# Of each row and column. A value in float16 is off by 0.05% at most, and a usual row in 8 bits by 0.6%.
PRECISIONS = {"float16": 0.001, "int8": 0.02}


def round_weights(model: ir.Model, kind: str, log: Log) -> RoundedWeights:
    """`kind` is one of PRECISIONS."""
    flat = _inlined(model) if model.functions else model
    weights = worth_shrinking(flat, log)
    risky = risky_weights(flat, weights)
    rounded: list[tuple[ir.Value, Weight]] = []

    def tensors() -> Iterator[dict[str, ir.Tensor]]:
        for value, weight in _own_values(model, weights, log):
            if (rounding := _rounding(weight, kind, risky.get(weight), log)) is None:
                continue
            rounded.append((value, weight))
            yield rounding.tensors()

    stored = on_disk(tensors())
    if not rounded:
        raise no_weights(model, kind, log)
    editor = Editor(model)
    for (value, weight), parts in zip(rounded, stored):
        _install(editor, value, weight.tensor, parts)
    log.note(
        "only weights were rounded, since there is no real data to measure a loss on. The file is smaller, and no "
        f"faster. For a measured and faster result: {WAY_TO_MEASURE}"
    )
    return RoundedWeights(PRECISIONS[kind])


def _inlined(model: ir.Model) -> ir.Model:
    """Local functions stay as they are, so what they do with a weight is read from a copy."""
    copy = bridge.to_ir(bridge.from_ir(model))
    inline_functions(copy, Log())
    return copy


def _own_values(model: ir.Model, weights: list[Weight], log: Log) -> list[tuple[ir.Value, Weight]]:
    """Each weight with the value that holds it in this model, of which it may come from an inlined copy."""
    if not model.functions:
        return [(weight.value, weight) for weight in weights]
    values = (value for graph in nested_graphs(model.graph) for value in defined_values(graph))
    constants = [value for value in values if constant_tensor(value) is not None]
    found = []
    for weight in weights:
        namesakes = [value for value in constants if value.name == weight.value.name]
        if len(namesakes) == 1:
            found.append((namesakes[0], weight))
        else:
            log.declined(weight.uses[-1].node, "its weight lies in a local function; run inline-functions first")
    return found


def _rounding(weight: Weight, kind: str, risk: Risk | None, log: Log) -> Rounded | None:
    layer = weight.uses[-1].node
    if risk and not risk.allows_16_bits:
        log.declined(layer, f"as it was, since {risk.reason}")
        return None
    rounding = _smallest_rounding(weight, "float16" if risk else kind)
    if rounding is None:
        log.declined(layer, "as it was, since no smaller form keeps its precision")
        return None
    log.changed(f"weight to {rounding.codes.dtype}")
    if rounding.codes.dtype != kind:
        log.declined(layer, f"at float16, since {risk.reason if risk else '8 bits would be too coarse, or no smaller'}")
    return rounding


def _smallest_rounding(weight: Weight, kind: str) -> Rounded | None:
    """That keeps the precision. Where 8 bits do not, 16 may."""
    scaler = Scaler(weight)
    blocks = scaler.blocks if kind == "int8" else []
    for rounded in chain(*map(scaler.in_8_bits, blocks), scaler.in_16_bits()):
        if rounded.size < weight.tensor.nbytes and scaler.worst_error(rounded) <= PRECISIONS[kind]:
            return rounded
    return None


def _install(editor: Editor, old: ir.Value, tensor: ir.TensorProtocol, parts: dict[str, ir.TensorProtocol]) -> None:
    """The nodes' result takes over the weight's name."""
    assert old.graph is not None
    stored = store(editor, old, tensor, parts)
    op = editor.before(old.producer() or old.graph[0])
    new = restore(op, stored, tensor.shape.numpy())
    editor.redirect(old, new if tensor.dtype == FLOAT else op.Cast(new, to=int(tensor.dtype)))
    editor.remove_if_unused(old)
