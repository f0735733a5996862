"""Builds the one additive mask that Attention takes, once for all the layers that mask alike."""

from __future__ import annotations

from dataclasses import replace
from itertools import dropwhile
from typing import Any

import numpy as np
import onnx_ir as ir

from ...graph.dims import Dim
from ...rewriting.site import Site
from .scores import ScoreStep


def shared_mask(site: Site, steps: list[ScoreStep], query: ir.Value, key: ir.Value, past: ir.Value | None) -> ir.Value:
    """`query`, `key` and `past` are the Attention's inputs, each with its tokens on the last axis but one."""
    queries, keys = _tokens(site, query), _tokens(site, key)
    # Layers that share a padding mask have caches of one length, though no op of the graph says so.
    kind = site.node.graph, tuple(steps), past is None, None if keys == queries else keys
    for length, mask in (built := site.space.shared.setdefault(kind, [])):
        if site.shapes.symbols.covers([queries], [length]):
            return mask
    built.append((queries, _build(site, steps, query, key, past)))
    return built[-1][1]


def _tokens(site: Site, value: ir.Value | None) -> Dim:
    return 0 if value is None else (site.dims(value) or ())[-2]


def _build(site: Site, steps: list[ScoreStep], query: ir.Value, key: ir.Value, past: ir.Value | None) -> ir.Value:
    op, dtype = site.op, (site.shapes[query].dtype or ir.DataType.FLOAT).numpy()
    queries, keys = op.Shape(query, start=-2, end=-1), op.Shape(key, start=-2, end=-1)
    keys = keys if past is None else op.Add(op.Shape(past, start=-2, end=-1), keys)
    lowest = np.finfo(dtype).min
    mask: Any = None
    for step in _with_lowest_fill(steps, float(lowest)):
        number, so_far = np.array(step.number, dtype), np.zeros((), dtype) if mask is None else mask
        if step.kind == "scale":
            mask = op.Mul(mask, number)
        elif step.kind == "add":
            term = step.value if step.number == 1 else op.Neg(step.value)
            mask = term if mask is None else op.Add(mask, term)
        elif step.kind == "causal":
            window = op.Slice(op.Slice(step.value, op.Sub(keys, queries), keys, [-2]), [0], keys, [-1])
            mask = op.Where(op.Cast(window, to=int(ir.DataType.BOOL)), so_far, number)
        else:
            mask = op.Where(step.value, *((so_far, number) if step.kind == "keep" else (number, so_far)))

    # ONNX Runtime reads the lowest float as minus infinity, and zeroes a row that holds nothing higher. The next
    # float up masks as well, and leaves padded positions as the original computed them.
    mask = op.Where(op.Equal(mask, lowest), np.nextafter(lowest, dtype.type(0)), mask)
    wanted = (_tokens(site, query), _tokens(site, key) + _tokens(site, past))
    if all(step.kind != "causal" for step in steps) and (site.dims(mask) or ())[-2:] != wanted:
        mask = op.Expand(mask, op.Concat(queries, keys, axis=0))  # ONNX Runtime does not broadcast these two
    return mask


def _with_lowest_fill(steps: list[ScoreStep], lowest: float) -> list[ScoreStep]:
    """A Where replaces a score, which an added mask does only if the score vanishes beside it.

    If nothing is weighed against the fill afterwards, the lowest float serves for any, and a row masked whole stays
    uniform.
    """
    last = list(dropwhile(lambda step: step.kind in ("add", "scale"), steps))
    only_fills = all(step.kind not in ("add", "scale") and step.number == last[0].number for step in last)
    if only_fills and last and last[0].number > lowest:
        return [replace(step, number=lowest) if step in last else step for step in steps]
    return steps
