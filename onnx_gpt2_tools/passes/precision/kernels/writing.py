"""Writes a region of nodes that work on bytes, in the form that runtimes turn into integer kernels.

Each such node stays a float op. It reads from DequantizeLinear, and its result goes into QuantizeLinear. A runtime
that knows the pattern fuses the three, and any other computes the same values in float.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

import numpy as np
import onnx_ir as ir

from .... import ops
from ....graph.values import constant, is_dequantised, is_op, producer
from ....rewriting.site import Site
from ....rewriting.workspace import Workspace
from .ranges import QuantisedRange
from .region import absorbed_clip, gate_of, is_clip, keeps_range, operands, region, results

Ranges = Mapping[str | None, QuantisedRange]  # by the name of the value

_GATE = QuantisedRange.between(0, 1)
_LOWEST_FLOAT = np.finfo(np.float32).min


def write_region(space: Workspace, convolutions: Collection[ir.Node], ranges: Ranges) -> None:
    """The convolutions' weights are in integers already."""
    graph = space.model.graph
    writer = _Writer(ranges)
    for node in region(graph, convolutions):
        writer.rewrite(Site(space, node))
    for node in list(graph):
        if _would_be_rounded(node):
            site = Site(space, node)
            node.replace_input_with(0, site.op.Max(site.x, _LOWEST_FLOAT))  # it changes no value, and hides the pattern


class _Writer:
    def __init__(self, ranges: Ranges) -> None:
        self._ranges = ranges
        # By the name of the value that they stand for
        self._bytes: dict[str | None, ir.Value] = {}
        self._floats: dict[str | None, ir.Value] = {}

    def rewrite(self, site: Site) -> None:
        node = site.node
        editor = site.space.editor
        clip = absorbed_clip(node)
        wanted = results(node)
        computed = self._compute(site)
        editor.inherit(computed[0], node)
        for old, new in zip((clip or node).outputs, computed):
            if old in wanted:
                editor.redirect(old, self._round(site, new, old.name))
        released = [*node.inputs, *(clip.inputs[1:] if clip else ())]
        if clip:
            editor.remove(clip)
        editor.remove(node)
        editor.remove_if_unused(*released)

    def _compute(self, site: Site) -> list[ir.Value]:
        """The node's results, from rounded inputs. The caller's range still has to clip them."""
        node = site.node
        if is_clip(node):  # it has no kernel of its own, but a sum has
            return [self._affine(site, 1.0, 0.0)]
        if is_op(node, "HardSigmoid"):
            return [self._affine(site, *gate_of(node))]
        if is_op(node, "HardSwish"):
            gate = site.op.QuantizeLinear(self._affine(site, *gate_of(node)), *_GATE.operands)
            return [site.op.Mul(self._read(site, site.x), site.op.DequantizeLinear(gate, *_GATE.operands))]
        return list(site.copy([self._input(site, value) for value in node.inputs]))

    def _input(self, site: Site, value: ir.Value | None) -> ir.Value | None:
        if value in operands(site.node):
            return self._read(site, value)
        if value and is_op(site.node, "Add", "Mul"):
            return _number(site, np.asarray(constant(value)))
        return value

    def _affine(self, site: Site, alpha: float, beta: float) -> ir.Value:
        """alpha * x + beta"""
        x = self._read(site, site.x)
        if alpha != 1:
            step, zero = self._ranges[site.x.name]
            x = site.op.DequantizeLinear(self._bytes[site.x.name], *QuantisedRange(alpha * step, zero).operands)
        return site.op.Add(x, _number(site, np.array(beta, np.float32)))

    def _read(self, site: Site, value: ir.Value) -> ir.Value:
        """A value from outside the region is rounded for the region alone."""
        known = self._floats.get(value.name)
        if known is None or known.graph is None:
            return self._round(site, value, value.name)
        return known

    def _round(self, site: Site, value: ir.Value, name: str | None) -> ir.Value:
        step_and_zero = self._ranges[name].operands
        self._bytes[name] = site.op.QuantizeLinear(value, *step_and_zero)
        self._floats[name] = site.op.DequantizeLinear(self._bytes[name], *step_and_zero)
        return self._floats[name]


def _number(site: Site, number: np.ndarray) -> ir.Value:
    """A constant as a byte. It is an end of its own range, so it stays as it is."""
    own = QuantisedRange.between(number.item(), number.item()) if number.any() else _GATE
    return site.op.DequantizeLinear(np.asarray(own.codes(number)), *own.operands)


def _would_be_rounded(node: ir.Node) -> bool:
    """A float layer between bytes. ONNX Runtime would round its weight by itself, to 8 bits with one scale."""
    if not is_op(node, "Conv", "ConvTranspose", "Gemm") or is_dequantised(node.inputs[1]):
        return False
    source = node.inputs[0]
    while (mover := producer(source, *ops.MOVES_OF_FIRST_INPUT, "MaxPool", "Resize")) is not None:
        source = mover.inputs[0]
    return is_dequantised(source) and _is_quantised(node.outputs[0])


def _is_quantised(value: ir.Value) -> bool:
    """At once, or behind nodes that the optimiser sees through."""
    for reader in value.consumers():
        if is_op(reader, "QuantizeLinear"):
            return True
        is_seen_through = is_clip(reader) or keeps_range(reader) or is_op(reader, "Identity")
        if is_seen_through and any(map(_is_quantised, reader.outputs)):
            return True
    return False
