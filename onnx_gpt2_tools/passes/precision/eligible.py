"""Which of a model's weights a pass may lower. Those that it must leave are named in the log, with the reason."""

from __future__ import annotations

import onnx_ir as ir

from ... import ops
from ...errors import RefusedError
from ...graph.values import walk
from ...ops.masking import ABSORBING
from ...rewriting.base import Log
from ...text import listing
from .storing import holds_codes, holds_scales
from .weights import Weight, find_weights, inputs_read

# A weight below either limit saves too little for the risk.
_MIN_VALUES = 256
_MIN_SHARE = 0.01  # of the mean size of the model's weights


def lowerable(model: ir.Model, log: Log) -> list[Weight]:
    """Without those whose results decide a size, such as a sound's length. Outputs of two sizes cannot be compared."""
    sizing = _nodes_that_decide_a_size(model)
    weights = []
    for weight in find_weights(model):
        sizing_layers = [use.node for use in weight.uses if use.node in sizing]
        if sizing_layers:
            log.declined(sizing_layers[0], "its result decides a size")
        elif weight.kinds == {"lookup"} and _holds_whole_numbers(weight):
            log.declined(weight.layer, "its table holds whole numbers, such as ids")
        else:
            weights.append(weight)
    return weights


def _nodes_that_decide_a_size(model: ir.Model) -> set[ir.Node]:
    pending: list[ir.Value | None] = []
    for node in walk(model.graph):
        if node.op_type in ops.SIZE_INPUTS:
            pending += node.inputs[ops.SIZE_INPUTS[node.op_type]]
    found: set[ir.Node] = set()
    while pending:
        value = pending.pop()
        maker = value.producer() if value else None
        if maker is not None and maker not in found:
            found.add(maker)
            pending += inputs_read(maker)
    return found


def _holds_whole_numbers(weight: Weight) -> bool:
    values = weight.tensor.numpy()
    if not (values[-1] % 1 == 0).all():  # one row spares nearly every table a full reading
        return False
    return bool((values % 1 == 0).all()) and weight.peak > 1


def worth_shrinking(model: ir.Model, log: Log) -> list[Weight]:
    """The lowerable weights that are worth storing as codes and scales."""
    candidates = [weight for weight in lowerable(model, log) if not holds_scales(weight.value)]
    total = sum(weight.size for weight in candidates)
    least_size = max(_MIN_VALUES, _MIN_SHARE * total / max(1, len(candidates)))
    weights = []
    for weight in candidates:
        if weight.size < least_size:
            continue
        if weight.peak < ABSORBING:
            weights.append(weight)
        else:  # no scale would suit both that value and the rest
            log.declined(weight.layer, "its weight holds a NaN, an infinity or a masking constant")
    return weights


def no_weights(model: ir.Model, pass_name: str, log: Log) -> RefusedError:
    """The refusal of a pass that found nothing to lower."""
    defaults = [value.const_value for value in model.graph.inputs if value.is_initializer()]
    if any(tensor is not None and len(tensor.shape) > 1 for tensor in defaults):
        return RefusedError(
            "its weights are listed as inputs, so a caller could replace them. "
            f"If none does, use --passes freeze-weights,{pass_name}."
        )
    if any(map(holds_codes, model.graph.initializers.values())):
        return RefusedError("it has no weights that are not rounded already. Start from the original model.")
    reasons = "".join(f" It left {listing(nodes, 1)}: {reason}." for reason, nodes in log.refusals.items())
    return RefusedError(f"it has no weights of float32 or float16 that {pass_name} would make smaller.{reasons}")
