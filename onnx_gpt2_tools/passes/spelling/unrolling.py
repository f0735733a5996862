"""Ops that take one step after another along an axis, with each step written out. The axis must have a fixed length."""

from __future__ import annotations

import onnx_ir as ir

from ...graph.functions import splice
from ...rewriting.site import Replacement, Site
from .axes import fixed_length
from .spelling import spelling

MAX_STEPS = 256  # each costs nodes, and a graph of many thousands is slow to load everywhere


@spelling("a running sum or product step by step", "CumSum", "CumProd")
def running_total(site: Site) -> Replacement:
    """CumProd([a, b, c])  ->  Concat(a, a * b, a * b * c)

    The order is the op's own. A MatMul with a triangle would be shorter, but turns an infinity into NaN.
    """
    axis = site.fixed(1, "axis")[0] % site.rank()
    is_sum = site.node.op_type == "CumSum"
    combine = site.op.Add if is_sum else site.op.Mul
    steps = _steps(site, site.x, axis, backwards=site.attribute("reverse"))
    entries = [site.op.Slice(site.x, [step], [step + 1], [axis]) for step in steps]
    totals = entries[:1]
    for entry in entries[1:]:
        totals.append(combine(totals[-1], entry))
    if site.attribute("exclusive"):
        neutral = site.op.Expand(site.like(0 if is_sum else 1), site.op.Shape(entries[0]))
        totals = [neutral, *totals[:-1]]
    if site.attribute("reverse"):
        totals.reverse()
    return site.op.Concat(*totals, axis=axis)


@spelling("Scan step by step", "Scan")
def scan(site: Site) -> Replacement:
    """Its inputs are the first states and then the scanned tensors, and its outputs the last states and then stacks."""
    site.require(site.source >= 9, "before opset 9 it has a batch axis; opset11 takes that away")
    body = site.attribute("body")
    scanned_count = site.attribute("num_scan_inputs")
    states = site.inputs[:-scanned_count]
    scanned = site.inputs[-scanned_count:]
    stack_count = len(body.outputs) - len(states)

    axes = site.attribute("scan_input_axes", [0] * scanned_count)
    directions = site.attribute("scan_input_directions", [0] * scanned_count)
    entries = [
        [site.op.Gather(value, step, axis=axis) for step in _steps(site, value, axis, backwards)]
        for value, axis, backwards in zip(scanned, axes, directions)
    ]
    rows = []
    for step_entries in zip(*entries):
        results = _one_step(site, body, [*states, *step_entries])
        rows.append(results[len(states) :])
        states = results[: len(states)]

    axes = site.attribute("scan_output_axes", [0] * stack_count)
    directions = site.attribute("scan_output_directions", [0] * stack_count)
    stacks = []
    for column, axis, backwards in zip(zip(*rows), axes, directions):
        parts = [site.op.Unsqueeze(value, axes=[axis]) for value in (reversed(column) if backwards else column)]
        stacks.append(site.op.Concat(*parts, axis=axis))
    return [*states, *stacks]


def _one_step(site: Site, body: ir.Graph, inputs: list[ir.Value]) -> list[ir.Value | None]:
    nodes, results = splice(site.space.editor, site.node, body.clone(allow_outer_scope_values=True), inputs)
    site.added += nodes
    return results


def _steps(site: Site, value: ir.Value, axis: int, backwards: int) -> range:
    length = fixed_length(site, value, axis)
    site.require(0 < length <= MAX_STEPS, f"it takes {length} steps, and only 1 to {MAX_STEPS} are written out")
    return range(length)[::-1] if backwards else range(length)
