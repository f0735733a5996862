"""With no data to measure on: stores each weight in fewer bits, and has the graph turn it back into floats.

No other value is rounded, so none can overflow or be clipped. In place of a loss, the pass promises a precision for
each row and each column of every weight. A weight gets the smallest rounding that keeps that promise, unless it is one
of the few for which 8 bits are known to be a risk.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import onnx_ir as ir

from ...adapters import bridge
from ...adapters.tensors import on_disk
from ...closeness import WAY_TO_MEASURE, RoundedWeights
from ...graph.editor import Editor
from ...graph.values import constant_tensor, defined_values, nested_graphs
from ...rewriting.base import Log
from ...rewriting.inlining import inline_functions
from .eligible import no_weights, worth_shrinking
from .risks import Risk, risky_weights
from .scaling import Rounded, Scaler, restore
from .storing import replace_weight, store
from .weights import Weight

# The largest error of a row or column, as a share of its root mean square. A value in float16 is off by 0.05% at most,
# and a usual row in 8 bits by 0.6%.
PRECISIONS = {"float16": 0.001, "int8": 0.02}


def round_weights(model: ir.Model, pass_name: str, log: Log) -> RoundedWeights:
    """`pass_name` is one of PRECISIONS."""
    flat = _inlined(model) if model.functions else model
    weights = worth_shrinking(flat, log)
    risks = risky_weights(flat, weights)
    rounded: list[tuple[ir.Value, Weight]] = []

    def round_each() -> Iterator[dict[str, ir.Tensor]]:
        """One at a time, so that each is on disk before the next is made."""
        for value, weight in _with_own_values(model, weights, log):
            if rounding := _choose_rounding(weight, pass_name, risks.get(weight), log):
                rounded.append((value, weight))
                yield rounding.parts()

    all_parts = on_disk(round_each())
    if not rounded:
        raise no_weights(model, pass_name, log)
    editor = Editor(model)
    for (value, weight), parts in zip(rounded, all_parts):
        stored = store(editor, value, weight.tensor, parts)
        compute = partial(restore, stored=stored, shape=weight.shape)
        replace_weight(editor, value, weight.tensor.dtype, compute, keep_name=True)  # the verifier finds it by that
    log.note(
        "only weights were rounded, since there is no real data to measure a loss on. The file is smaller, and no "
        f"faster. For a measured and faster result: {WAY_TO_MEASURE}"
    )
    return RoundedWeights(PRECISIONS[pass_name])


def _inlined(model: ir.Model) -> ir.Model:
    """Local functions stay as they are, so what they do with a weight is read from a copy."""
    copy = bridge.to_ir(bridge.from_ir(model))
    inline_functions(copy, Log())
    return copy


def _with_own_values(model: ir.Model, weights: list[Weight], log: Log) -> list[tuple[ir.Value, Weight]]:
    """Each weight with the value that holds it in this model, since it may have been found in an inlined copy."""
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
            log.declined(weight.layer, "its weight lies in a local function; run inline-functions first")
    return found


def _choose_rounding(weight: Weight, pass_name: str, risk: Risk | None, log: Log) -> Rounded | None:
    """None if it stays as it is."""
    if risk and not risk.allows_16_bits:
        log.declined(weight.layer, f"as it was, since {risk.reason}")
        return None
    rounding = _smallest_rounding(weight, "float16" if risk else pass_name)
    if rounding is None:
        log.declined(weight.layer, "as it was, since no smaller form keeps its precision")
        return None
    log.changed(f"weight to {rounding.codes.dtype}")
    if rounding.codes.dtype != pass_name:
        reason = risk.reason if risk else "8 bits would be too coarse, or no smaller"
        log.declined(weight.layer, f"at float16, since {reason}")
    return rounding


def _smallest_rounding(weight: Weight, dtype: str) -> Rounded | None:
    """That keeps the precision which is promised for `dtype`. Where 8 bits do not, 16 may."""
    scaler = Scaler(weight)
    for rounded in _roundings(scaler, dtype):
        if rounded.size < weight.tensor.nbytes and scaler.worst_error(rounded) <= PRECISIONS[dtype]:
            return rounded
    return None


def _roundings(scaler: Scaler, dtype: str) -> Iterator[Rounded]:
    """From the smallest. Each is only computed when it is asked for."""
    if dtype == "int8":
        for block in scaler.blocks:
            yield from scaler.in_8_bits(block)
    yield from scaler.in_16_bits()
