"""Builds the one additive mask that Attention takes, once for all the layers that mask alike."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace
from itertools import dropwhile
from typing import Any

import numpy as np
import onnx_ir as ir

from ...graph.dims import Dim
from ...graph.editor import Builder
from ..rewrite import Workspace
from .scores import Step


class Masks:
    def __init__(self, space: Workspace) -> None:
        self._space = space
        self._lengths: list[ir.Value] = []
        self._built: dict[Hashable, list[tuple[Dim, ir.Value]]] = defaultdict(list)

    def get(
        self, steps: list[Step], before: ir.Node, query: ir.Value, key: ir.Value, past: ir.Value | None
    ) -> ir.Value:
        """`query`, `key` and `past` are the Attention's inputs, each with its tokens on the last axis but one."""
        shapes = self._space.shapes
        queries, keys = ((shapes.dims(each) or ())[-2] for each in (query, key))
        # Layers that share a padding mask have caches of one length, though no op of the graph says so.
        built = self._built[before.graph, tuple(steps), past is None, None if keys == queries else keys]
        for length, mask in built:
            if shapes.symbols.covers([queries], [length]):
                return mask
        built.append((queries, self._build(steps, self._space.editor.before(before), query, key, past)))
        return built[-1][1]

    def remove_unused_lengths(self) -> None:
        self._space.editor.remove_if_unused(*self._lengths)

    def _build(self, steps: list[Step], op: Builder, query: ir.Value, key: ir.Value, past: ir.Value | None) -> ir.Value:
        shapes = self._space.shapes
        dtype = (shapes[query].dtype or ir.DataType.FLOAT).numpy()
        queries, keys = (op.Shape(each, start=-2, end=-1) for each in (query, key))
        keys = keys if past is None else op.Add(op.Shape(past, start=-2, end=-1), keys)
        lowest = np.finfo(dtype).min
        # A Where replaces a score, which an added mask does only if the score vanishes beside it. If nothing is
        # weighed against the fill afterwards, the lowest float serves for any, and a row masked whole stays uniform.
        last_steps = list(dropwhile(lambda step: step.kind in ("add", "scale"), steps))
        only_fills = all(
            step.kind not in ("add", "scale") and step.number == last_steps[0].number for step in last_steps
        )
        if only_fills and last_steps and last_steps[0].number > lowest:
            steps = [replace(step, number=float(lowest)) if step in last_steps else step for step in steps]
        mask: Any = None
        for step in steps:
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
        wanted = [(shapes.dims(each) or ())[-2] for each in (query, key)]
        wanted[1] += 0 if past is None else (shapes.dims(past) or ())[-2]
        if all(step.kind != "causal" for step in steps) and list((shapes.dims(mask) or ())[-2:]) != wanted:
            mask = op.Expand(mask, op.Concat(queries, keys, axis=0))  # ONNX Runtime does not broadcast these two
        self._lengths += [queries, keys]
        return mask
