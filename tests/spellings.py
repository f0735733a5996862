"""Applies a spelling to a small model, and judges the result with ONNX Runtime alone."""

import numpy as np
import onnx
import onnx_ir as ir
from builders import assert_same_outputs, copy, ops

from onnx_gpt2_tools import protos
from onnx_gpt2_tools.passes.spelling import SpellOut, respell, spellings_of
from onnx_gpt2_tools.rewriting.base import Log

EDGES = np.array([np.nan, np.inf, -np.inf, 0.0, -0.0, 1.5, -2.5, 0.5, 3e38, -3e38], np.float32)


def _judged(before, edited, feeds):
    after = ir.to_proto(edited)
    onnx.checker.check_model(after, full_check=True)
    assert protos.opset(after) == protos.opset(before)
    assert_same_outputs(before, after, *feeds)
    return after


def spelled_out(before, name, *feeds):
    edited = ir.from_proto(copy(before))
    SpellOut((name,)).apply(edited, Log())
    after = _judged(before, edited, feeds)
    assert name not in ops(after)
    return after


def respelt(before, words, *feeds, log=None):
    """The model after the spelling of its last op that has these words in its name. None if that changed nothing."""
    last = before.graph.node[-1]
    op_type = f"{last.domain}.{last.op_type}" if last.domain else last.op_type
    [spelling] = [found for found in spellings_of(op_type) if words in found.name]
    edited = ir.from_proto(copy(before))
    if respell(edited, spelling, log or Log()):
        return _judged(before, edited, feeds)
    assert ops(ir.to_proto(edited)) == ops(before)
    return None


def reason_against(before, words):
    log = Log()
    assert respelt(before, words, log=log) is None
    [reason] = log.refusals
    return reason
