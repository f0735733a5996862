"""Dropout in training graphs: bringing it up to date, and taking it out."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ..errors import RefusedError
from ..graph.values import all_nodes, describe, input_at, is_op, opset
from ..promise import WithoutDropout
from ..rewriting.base import Log, Pass
from ..rewriting.inlining import inline_functions
from ..rewriting.rules import rule
from ..rewriting.site import Replacement, Site
from ..rewriting.workspace import Workspace
from .opset import convert

_FIRST_OPSET_WITH_TRAINING_MODE = 12


@dataclass(frozen=True)
class Dropout(Pass):
    """Replace ONNX Runtime's retired TrainableDropout with a standard Dropout in training mode.

    Each node keeps its ratio, seed and mask output. No seed is added, since nodes with one seed would draw the same
    mask. Without a ratio it uses 0.5, as the old kernel did. A model below opset 12 is upgraded to 12.

        TrainableDropout(x, [0.1])  ->  Dropout(x, 0.1, true)
    """

    can_chain = True

    def apply(self, model: ir.Model, log: Log) -> None:
        if not any(is_op(node, "TrainableDropout") for node in all_nodes(model)):
            return
        if _a_call_omits_a_ratio(model):
            inline_functions(model, log)
        if opset(model) < _FIRST_OPSET_WITH_TRAINING_MODE:
            convert(model, _FIRST_OPSET_WITH_TRAINING_MODE, log)
        _to_standard_dropout.rewrite(Workspace(model, log))


@rule("TrainableDropout")
def _to_standard_dropout(site: Site) -> None:
    site.change = "TrainableDropout to Dropout"
    site.set_inputs(site.x, _scalar_ratio(site), True)
    site.node.op_type = "Dropout"
    for name in [name for name in site.node.attributes if name != "seed"]:
        del site.node.attributes[name]
        site.space.log.note(f"dropped the attribute {name!r}, which the old kernel ignored and Dropout does not allow")


def _a_call_omits_a_ratio(model: ir.Model) -> bool:
    """One function body cannot both read a ratio and supply the default."""
    for call in all_nodes(model):
        function = model.functions.get(call.op_identifier())
        for index, value in enumerate(function.inputs if function else ()):
            if input_at(call, index) is None and any(
                is_op(node, "TrainableDropout") or node.op_identifier() in model.functions for node in value.consumers()
            ):
                return True
    return False


def _scalar_ratio(site: Site) -> ir.Value:
    """The old op took any one-value tensor; Dropout takes only a scalar."""
    ratio = site.input(1)
    if ratio is None:
        return site.const(0.5)  # the old kernel's default, whatever its schema said
    if (known := site.constant(ratio)) is not None:
        if known.size != 1 or not 0 <= known.item() < 1:
            raise RefusedError(
                f"{describe(site.node)} has the ratio {known.flat[:4]}, which is not one value in [0, 1)."
            )
        return ratio if known.ndim == 0 else site.const(known.reshape(()))
    if ratio.is_graph_input() and ratio.shape is not None and ratio.shape.rank() == 0:
        return ratio
    return site.op.Reshape(ratio, np.zeros(0, np.int64))


@dataclass(frozen=True)
class StripDropout(Pass):
    """Remove every dropout, which leaves the inference graph. A mask that is read becomes all true.

    MatMul(Dropout(x, 0.1, true), w)  ->  MatMul(x, w)
    """

    can_chain = True

    def apply(self, model: ir.Model, log: Log) -> WithoutDropout:
        _without_dropout.rewrite(Workspace(model, log))
        return WithoutDropout()


@rule("Dropout", "TrainableDropout")
def _without_dropout(site: Site) -> Replacement:
    site.change = f"{site.node.op_type} removed"
    return site.x, _keep_all(site) if site.uses(1) else None


def _keep_all(site: Site) -> ir.Value:
    """The mask of a dropout that drops nothing."""
    op, data = site.op, site.x
    if site.opset >= 10:
        return op.ConstantOfShape(op.Shape(data), value=ir.Tensor(np.array([True])))
    everywhere = op.Not(op.Less(data, data))
    if site.node.op_type == "TrainableDropout":
        return everywhere
    if site.type(data) is None:  # before opset 10 the mask has the data's type
        raise RefusedError(f"the type of the mask of {describe(site.node)} is unknown.")
    return op.Cast(everywhere, to=int(site.dtype(data)))
