"""Takes each node, one operator version at a time, to the target opset."""

from __future__ import annotations

from collections import defaultdict
from functools import cache

import onnx_ir as ir

from ...errors import RefusedError
from ...graph.editor import require_ir_version
from ...graph.shapes import Shapes
from ...graph.values import all_nodes, describe, is_op, opset, roots, subgraphs
from ...rewriting.base import Log
from ...rewriting.driver import RuleFunction, apply_and_log, apply_at
from ...rewriting.site import Declined, Replacement, Site, decline, require
from ...rewriting.workspace import Workspace
from . import container, int8_pairs, runtime, table
from .functions import Variants
from .narrowing import narrow
from .rules.control import declare_scan_ranks

OLDEST_SOURCE = 7
OLDEST_DOWNGRADE = 11


class Converter:
    def __init__(self, model: ir.Model, target: int, log: Log) -> None:
        self.model, self.target, self.log = model, target, log
        self.source = opset(model) or max(graph.opset_imports.get("", 0) for graph in roots(model)) or target
        self._step = cache(self._find_step)
        self._op_types = {node.op_type for node in all_nodes(model) if not node.domain}
        self._done: set[ir.Node] = set()
        self._blockers: dict[tuple[int, str], dict[str, None]] = defaultdict(dict)  # (opset, reason) -> what

    def run(self) -> None:
        model, target = self.model, self.target
        self._check_range()
        if target != self.source:
            self._check_operators()
        if target > self.source:
            require_ir_version(model, container.ir_version_for(target))
        elif target < self.source:
            container.adapt_functions(model, container.ir_version_for(target), self.log)
        if target != self.source or any(graph.opset_imports.get("", target) != target for graph in roots(model)):
            model.opset_imports[""] = target
            space = Workspace(model, self.log, Shapes(model, self.source))
            self._variants = Variants(space, self._convert_graph)
            self._convert_graph(space, model.graph)
            self._variants.install()
            for node in self._done:  # the model's opset now speaks for them all
                node.version = None
            if target > runtime.ALWAYS_RUNS:
                self._note_lost_kernels()
            self.log.changed(f"opset {self.source} to {target}")
        model.opset_imports[""] = target
        if target < self.source:
            for needed, reason, what in container.obstacles(model, target):
                self._blockers[needed, reason][what] = None
        if self._blockers:
            raise RefusedError(self._refusal())

    def _note_lost_kernels(self) -> None:
        for op_type in sorted({node.op_type for node in all_nodes(self.model) if not node.domain}):
            if last := runtime.loses_kernel(op_type, self.source, self.target):
                self.log.note(
                    f"The installed ONNX Runtime has no kernel for {op_type} in opset {self.target}, and runs it "
                    f"more slowly, as small ops. Opset {last} keeps the kernel."
                )

    def _check_range(self) -> None:
        source, target = self.source, self.target
        if target > runtime.ALWAYS_RUNS and target > (newest := runtime.newest_opset()):
            raise RefusedError(f"Opset {target} is too new: {newest} is the newest that can be written and run here.")
        if source > runtime.NEWEST_IN_TABLE:
            raise RefusedError(f"The model has opset {source}, and the rules end at {runtime.NEWEST_IN_TABLE}.")
        too_old = self._op_types if source < min(target, OLDEST_SOURCE) else ()
        if changed := sorted(op_type for op_type in too_old if table.step(op_type, source, OLDEST_SOURCE)):
            raise RefusedError(
                f"The model has opset {source}. The rules start at opset {OLDEST_SOURCE}, "
                f"by which these operators had changed: {', '.join(changed)}."
            )
        if target < min(source, OLDEST_DOWNGRADE):
            raise RefusedError(f"The model has opset {source}, and downgrades stop at opset {OLDEST_DOWNGRADE}.")

    def _check_operators(self) -> None:
        strangers = [op_type for op_type in self._op_types if not table.is_known(op_type, self.source)]
        unknown = [
            describe(node)
            for node in (all_nodes(self.model) if strangers else ())
            if is_op(node, *strangers) and node.op_identifier() not in self.model.functions
        ]
        if unknown:
            raise RefusedError(
                f"Opset {self.source} has no such operator, so its meaning in opset {self.target} is unknown: "
                f"{', '.join(unknown)}. A custom operator needs a domain of its own."
            )

    def _convert_graph(self, space: Workspace, graph: ir.Graph, origin: str = "") -> None:
        for node in list(graph):
            self._convert(space, node, origin)
        if self.source < int8_pairs.FAULTY_FROM <= self.target and "DequantizeLinear" in self._op_types:
            for node in [node for node in graph if is_op(node, *int8_pairs.PAIRED_OPS)]:
                apply_and_log(int8_pairs.repeat_int8_pairs, space, node)
            self._done.update(graph)  # the pairs are written in the target opset

    def _convert(self, space: Workspace, node: ir.Node, origin: str) -> None:
        """`origin` describes the model's own node, if a rule made this one."""
        if node in self._done or node.graph is None:
            return
        self._done.add(node)
        for body in subgraphs(node):
            self._convert_graph(space, body, origin)
        if is_op(node, "Scan") and self.target < space.shapes.version(node):
            declare_scan_ranks(Site(space, node))
        if self.model.functions and node.op_identifier() in self.model.functions:
            self._variants.redirect(Site(space, node))
        elif not node.domain:
            self._convert_operator(space, node, origin)

    def _convert_operator(self, space: Workspace, node: ir.Node, origin: str) -> None:
        op_type, edited = node.op_type, False
        while node.graph is not None and (step := self._step(node.op_type, space.shapes.version(node))):
            node.version, version, rule = step
            if rule is None and version > node.version:  # most steps up only allow more types
                node.version = version
                continue
            site, name = Site(space, node, version), origin or describe(node)
            try:
                edited |= _take_step(site, rule)
            except Declined as reason:
                prefix = f"it becomes {op_type}, and " if origin and not origin.startswith(f"{op_type} ") else ""
                self._blockers[max(site.source, version), f"{prefix}{reason}"][name] = None
                return
            except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
                raise RefusedError(
                    f"Cannot convert {name}: its inputs or attributes do not fit opset {self.source} ({error})."
                ) from error
            node.version = version
            for added in site.added:
                self._convert(space, added, name)
        if edited and not origin:
            self.log.changed(f"{op_type} rewritten")

    def _find_step(self, op_type: str, version: int) -> tuple[int, int, RuleFunction | None] | None:
        step = table.step(op_type, version, self.target)
        gap = runtime.gap(op_type, max(version, self.source), self.target)
        return (gap - 1, gap, _bridge_gap) if gap and (step is None or step[1] >= gap) else step

    def _refusal(self) -> str:
        down = self.target < self.source
        opsets = [needed for needed, _ in self._blockers]
        lines = [f"The model has no exact form in opset {self.target}:"]
        for (needed, reason), names in sorted(self._blockers.items(), key=lambda item: -item[0][0]):
            lines.append(f"  {', '.join(names)}: {reason} ({'needs' if down else 'changed in'} opset {needed})")
        reach = min(max(opsets), self.source) if down else max(min(opsets) - 1, self.source)
        return "\n".join([*lines, f"The {'lowest' if down else 'highest'} opset that can be reached is {reach}."])


def _take_step(site: Site, rule: RuleFunction | None) -> bool:
    """Take a node to the next version of its operator. True if that changed it."""
    node, is_down = site.node, site.opset < site.source
    known = {value: site.shapes[value] for value in node.outputs}  # what replaces them may be harder to analyse
    edited = rule is not None and apply_at(site, rule)
    if is_down and node.graph is not None:
        edited |= apply_at(site, narrow)
    for old, was in known.items() if node.graph is None else ():
        new = site.space.editor.current(old)
        if was.dims is not None and new.producer() in site.added:
            site.shapes.assume(new, was)
    return edited


def _bridge_gap(s: Site) -> Replacement:
    op_type = s.node.op_type
    missing = f"the installed ONNX Runtime does not run {op_type} from opset {s.opset} on"
    require(op_type in table.STAND_INS, missing)
    s.opset = s.source
    try:
        expansion = table.STAND_INS[op_type](s)
    except Declined as reason:
        decline(f"{missing}, and {reason}")
    s.space.log.note(f"{op_type} was expanded, since {missing}. Opset {s.source} keeps it.")
    return expansion
