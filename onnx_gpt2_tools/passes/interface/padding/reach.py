"""Follows what is wrong at skipped tokens through the graph, on one probe: a mask with rows of many kinds.

Wrong entries arise at the packed nodes, which no longer compute skipped tokens. Every other node hands them on by its
rule in `entries.py` or `mixing.py`. No layer is run for this, so the answer holds for any tokens and any weights.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from .... import ops
from ....graph.values import constant_tensor, full_op_type, is_op
from ..flow.operands import operands
from ..flow.traced_node import TracedNode
from . import mixing
from .entries import ENTRY_RULES, Entries, compact
from .mixing import Given, Outcome
from .packing import Packing
from .probes import Probes, made_from


class Reach:
    """Which tensors and nodes the packed nodes' results get to, on any probe."""

    def __init__(self, probes: Probes, packing: Packing) -> None:
        self.probes = probes
        self.packing = packing
        graph = probes.trace.tracer.model.graph
        self.values = made_from((value for node in packing for value in node.outputs), graph)
        self.nodes = [node for node in graph if node.outputs[0] in self.values]
        self.telling = {node: list(self._telling_operands(node)) for node in self.nodes if node not in packing}

    def _telling_operands(self, node: ir.Node) -> Iterator[ir.Value]:
        """Those whose contents a probe can tell, and may decide which entries count. Weights are left unread."""
        op_type = full_op_type(node)
        for value in operands(node).values():
            if value in self.probes.fed or not self.probes.trace.has_dims(value):
                continue
            if op_type in mixing.FLOAT_PRODUCTS:
                is_telling = value in self.probes.from_mask
            elif op_type in ENTRY_RULES:
                dims = self.probes.trace.dims(value)
                is_bias_or_gain = constant_tensor(value) is not None and len(dims) == 1 and dims[0] > 1
                is_telling = not is_bias_or_gain and op_type != "Expand"
            else:
                is_telling = op_type in mixing.PICKS or is_op(node, "Attention", "Concat")
            if is_telling:
                yield value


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
        outcome = self._outcome(TracedNode(node, self._trace), given)
        cause = self._first_cause(sources) or (node if outcome.spreads else None)
        for value, entries in zip(node.outputs, outcome.results):
            self._record(value, entries.arranged(compact), cause)
        has_wrong_sizes = is_op(node, *ops.SIZED_BY_DATA) and self.wrong(node.outputs[0]).any()
        if has_wrong_sizes or self._skips_a_nan(outcome.nan_rows):
            self.spoiler = node

    def _outcome(self, traced: TracedNode, given: Given) -> Outcome:
        rule = ENTRY_RULES.get(full_op_type(traced.node))
        if rule is None:
            if not any(entries.wrong.any() or entries.zero.any() or entries.offset.any() for entries in given.values()):
                return Outcome([Entries.right(len(self._trace.dims(value))) for value in traced.node.outputs])
            return mixing.outcome(traced, given)
        result = rule(*(entries.with_rank(traced.result_rank) for entries in given.values()))
        return Outcome([result, Entries.right(traced.result_rank)])  # a Dropout's second output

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
