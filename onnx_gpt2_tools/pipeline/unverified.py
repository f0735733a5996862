"""Passes that edit one graph in turn. With no check between them, no snapshot is needed, and those take longest."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

import onnx_ir as ir

from ..adapters import bridge
from ..adapters.tensors import weight_bytes
from ..graph.values import all_nodes, full_op_type, opset
from ..report import Report
from ..report.record import Step, Summary
from ..report.summary import summarise
from ..rewriting.base import Pass
from ..storage.snapshot import Snapshot
from ..verification.validity import without_stale_shapes
from .applying import editable, is_unchanged, logged, named_in_refusals, without_cycle_collection


def run_together(
    passes: Sequence[Pass], original: Snapshot, report: Report, timeout: float | None, announce: Callable[[Pass], None]
) -> Snapshot:
    """Each pass must be one that `can_chain`."""
    start = time.perf_counter()
    with without_cycle_collection():
        model = editable(original, timeout)
        for pass_ in passes:
            announce(pass_)
            before = report.after
            report.steps.append(step := Step(str(pass_)))
            with named_in_refusals(pass_), logged(step) as log:
                pass_.apply(model, log)
            step.verdict = "unverified" if step.changes else "unchanged"
            step.after = _recounted(before, model) if step.changes else before
            step.seconds, start = time.perf_counter() - start, time.perf_counter()
        result = bridge.from_ir(model)
        if all(step.verdict == "unchanged" for step in report.steps):
            if is_unchanged(original, result):
                return original
            step.verdict = "unverified"  # a change too small to be logged
        result, notes = without_stale_shapes(original, result)
        step.after, step.notes = summarise(result), step.notes + notes
        step.seconds += time.perf_counter() - start
    return result


def _recounted(summary: Summary, model: ir.Model) -> Summary:
    ops = Counter(map(full_op_type, all_nodes(model)))
    return replace(summary, opset=opset(model), ops=dict(ops.most_common()), weight_bytes=weight_bytes(model))
