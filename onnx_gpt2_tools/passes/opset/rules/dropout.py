"""Dropout, which could not drop anything before opset 12."""

from __future__ import annotations

import onnx_ir as ir

from ....rewriting.site import Replacement, Site, require


def dropout_10(s: Site) -> Replacement:
    """The mask had the data's type, and is now bool."""
    if s.uses(1):
        output, mask = s.copy([s.x])
        return (output, s.cast(mask, s.dtype()))
    if len(s.node.outputs) > 1:
        s.node.resize_outputs(1)
    return None


def dropout_12(s: Site) -> None:
    s.set_inputs(s.x, s.pop("ratio") if "ratio" in s.node.attributes else None)
    if s.uses(1):
        s.space.log.note("An inference Dropout's mask is all true. ONNX Runtime gave all false before opset 12.")


def dropout_before_12(s: Site) -> Replacement:
    mode, ratio = s.input(2), s.constant(s.input(1))
    training = s.constant(mode)
    require(mode is None or (training is not None and not training.any()), "older opsets have no training mode")
    s.set(seed=None, ratio=None if ratio is None else float(ratio.item()))
    s.set_inputs(s.x)
    if s.uses(1):  # runtimes disagree on the old mask
        mask = s.op.ConstantOfShape(s.op.Shape(s.x), value=ir.tensor([True]))
        return (*s.copy([s.x], 1), mask)
    return None
