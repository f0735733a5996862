"""Follows what is wrong at skipped tokens through the graph, on one probe: a mask with rows of many kinds.

Wrong entries arise at the packed nodes, which no longer compute skipped tokens. Every other node hands them on by its
rule (`outcomes.py`). No layer is run for this, so the answer holds for any tokens and any weights.

An operand is telling if its contents are known on a probe and decide which entries count, as those of a mask do.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from .... import ops
from ....graph.values import is_op
from ..flow.operands import made_from, operands
from ..flow.traced_node import TracedNode
from .entries import Entries, compact
from .outcomes import outcome, telling_operands
from .packing import Packing
from .probes import Probes


class Reach:
    """Which tensors and nodes the packed nodes' results get to, on any probe."""

    def __init__(self, probes: Probes, packing: Packing) -> None:
        self.probes = probes
        self.packing = packing
        graph = probes.trace.tracer.model.graph
        self.values = made_from((value for node in packing for value in node.outputs), graph)
        self.nodes = [node for node in graph if node.outputs[0] in self.values]
        self.telling = {node: list(telling_operands(node, probes)) for node in self.nodes if node not in packing}


class Following:
    """`wrong` gives a tensor's wrong entries, and `causes` the first node that spread them beyond skipped tokens."""

    def __init__(self, reach: Reach, probe: int, skipped: np.ndarray) -> None:
        """`skipped` is [batch, tokens]."""
        self._reach = reach
        self._trace = reach.probes.trace
        self._skipped = skipped
        self._contents = reach.probes.contents((value for found in reach.telling.values() for value in found), probe)
        self._entries: dict[ir.Value, Entries] = {}
        self.causes: dict[ir.Value, ir.Node] = {}
        self.spoiler: ir.Node | None = None  # a node from which the padding can reach any output
        with np.errstate(all="ignore"):  # masks overflow, and infinities cancel
            for node in reach.nodes:
                self._visit(node)
                if self.spoiler:
                    break

    def wrong(self, value: ir.Value) -> np.ndarray:
        return self._entries_of(value).wrong

    def _entries_of(self, value: ir.Value, is_telling: bool = False) -> Entries:
        if is_telling:
            if value not in self._entries:
                self._entries[value] = Entries.holding(self._contents[value])
            return self._entries[value]
        if value in self._reach.values:
            return self._entries[value]
        return Entries.right(len(self._trace.dims(value)))

    def _visit(self, node: ir.Node) -> None:
        sources = operands(node)
        if node in self._reach.packing:
            self._visit_packed(node, sources)
            return
        telling = self._reach.telling[node]
        given = {index: self._entries_of(value, value in telling) for index, value in sources.items()}
        found = outcome(TracedNode(node, self._trace), given)
        cause = self._first_cause(sources) or (node if found.spreads else None)
        for value, entries in zip(node.outputs, found.results):
            self._record(value, entries.arranged(compact), cause)
        has_wrong_sizes = is_op(node, *ops.SIZED_BY_DATA) and self.wrong(node.outputs[0]).any()
        if has_wrong_sizes or self._skips_a_nan(found.nan_rows):
            self.spoiler = node

    def _visit_packed(self, node: ir.Node, sources: dict[int, ir.Value]) -> None:
        """A token's results are wrong if it is skipped, or if anything that they are made from is."""
        packed = self._reach.packing[node]
        tokens = self._skipped
        for index, layout in packed.inputs.items():
            tokens = tokens | layout.by_token(self.wrong(sources[index]), *self._skipped.shape)
        cause = self._first_cause(sources) if (tokens != self._skipped).any() else None
        for value in node.outputs:
            if value.name:
                self._record(value, Entries.of(packed.layout.arrange(tokens, len(self._trace.dims(value)))), cause)

    def _first_cause(self, sources: dict[int, ir.Value]) -> ir.Node | None:
        return next((self.causes[value] for value in sources.values() if value in self.causes), None)

    def _record(self, value: ir.Value, entries: Entries, cause: ir.Node | None) -> None:
        self._entries[value] = entries
        if cause is not None and entries.wrong.any():
            self.causes[value] = cause

    def _skips_a_nan(self, nan_rows: np.ndarray | None) -> bool:
        """No mask hides a NaN, so one at a padded token reaches the real ones. Scores have the batch in front."""
        if nan_rows is None:
            return False
        batch = len(self._skipped)
        by_row = nan_rows.reshape(batch if len(nan_rows) % batch == 0 else 1, -1).any(axis=1)
        return bool((by_row & self._skipped.any(axis=1)).any())
