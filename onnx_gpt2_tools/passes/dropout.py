"""Dropout in training graphs: bringing it up to date, and taking it out."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ..errors import RefusedError
from ..graph.editor import Editor
from ..graph.values import all_nodes, constant, describe, inferred_types, input_at, is_op, is_used, opset
from ..promise import WithoutDropout
from ..rewriting.base import Log, Pass
from .inline_functions import InlineFunctions
from .opset import convert

_FIRST_OPSET_WITH_TRAINING_MODE = 12


@dataclass(frozen=True)
class Dropout(Pass):
    """Replace ONNX Runtime's retired TrainableDropout with a standard Dropout in training mode.

    Each node keeps its ratio, seed and mask output. A model below opset 12 is upgraded to 12.

        TrainableDropout(x, [0.1])  ->  Dropout(x, 0.1, true)
    """

    def apply(self, model: ir.Model, log: Log) -> None:
        if not any(is_op(node, "TrainableDropout") for node in all_nodes(model)):
            return
        if _a_call_omits_a_ratio(model):
            InlineFunctions().apply(model, log)
        if opset(model) < _FIRST_OPSET_WITH_TRAINING_MODE:
            convert(model, _FIRST_OPSET_WITH_TRAINING_MODE, log)
        editor = Editor(model)
        for node in all_nodes(model):
            if not is_op(node, "TrainableDropout"):
                continue
            old_ratio = input_at(node, 1)
            ratio = _scalar_ratio(node, editor)
            node.op_type = "Dropout"
            node.resize_inputs(3)
            node.replace_input_with(1, ratio)
            node.replace_input_with(2, editor.constant(True, node))
            editor.remove_if_unused(old_ratio)
            for name in [name for name in node.attributes if name != "seed"]:
                del node.attributes[name]
                log.note(f"dropped the attribute {name!r}, which the old kernel ignored and Dropout does not allow")
            log.changed("TrainableDropout to Dropout")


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


def _scalar_ratio(node: ir.Node, editor: Editor) -> ir.Value:
    """The old op took any one-value tensor; Dropout takes only a scalar."""
    ratio = input_at(node, 1)
    if ratio is None:
        return editor.constant(0.5, node)  # the old kernel's default, whatever its schema said
    if (known := constant(ratio)) is not None:
        if known.size != 1 or not 0 <= known.item() < 1:
            raise RefusedError(f"{describe(node)} has the ratio {known.flat[:4]}, which is not one value in [0, 1).")
        return ratio if known.ndim == 0 else editor.constant(known.reshape(()), node)
    if ratio.is_graph_input() and ratio.shape is not None and ratio.shape.rank() == 0:
        return ratio
    return editor.before(node).Reshape(ratio, np.zeros(0, np.int64))


@dataclass(frozen=True)
class StripDropout(Pass):
    """Remove every dropout, which leaves the inference graph. A mask that is read becomes all true.

    MatMul(Dropout(x, 0.1, true), w)  ->  MatMul(x, w)
    """

    def apply(self, model: ir.Model, log: Log) -> WithoutDropout:
        editor = Editor(model)
        for node in all_nodes(model):
            if not is_op(node, "Dropout", "TrainableDropout"):
                continue
            data, *settings = node.inputs
            mask = None
            if len(node.outputs) > 1 and is_used(node.outputs[1]):
                mask = keep_all(node, editor)
            editor.replace(node, data, mask)
            editor.remove_if_unused(*settings)
            log.changed(f"{node.op_type} removed")
        return WithoutDropout()


def keep_all(node: ir.Node, editor: Editor) -> ir.Value:
    """The mask of a dropout that drops nothing."""
    op, data, version = editor.before(node), node.inputs[0], opset(editor.model)
    if version >= 10:
        return op.ConstantOfShape(op.Shape(data), value=ir.Tensor(np.array([True])))
    everywhere = op.Not(op.Less(data, data))
    if node.op_type == "TrainableDropout":
        return everywhere
    # Before opset 10 the mask has the data's type.
    known = inferred_types(editor.model).get(data)  # type: ignore[arg-type]
    if known is None or known.type is None:
        raise RefusedError(f"the type of the mask of {describe(node)} is unknown.")
    return op.Cast(everywhere, to=int(known.type.dtype or 0))
