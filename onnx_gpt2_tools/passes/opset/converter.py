"""Takes each node, one operator version at a time, to the target opset."""

from __future__ import annotations

from collections import defaultdict

import onnx_ir as ir

from ...errors import RefusedError
from ...graph.editor import Editor
from ...graph.values import all_nodes, describe, inferred_types, is_op, opset, roots, subgraphs, walk
from ...rewriting.base import Log
from . import container, runtime, table
from .facts import Facts
from .functions import Variants, check_not_recursive
from .narrowing import narrow
from .rules.control import declare_scan_ranks
from .site import Blocked, Rule, Scope, Site

OLDEST_SOURCE = 7
OLDEST_DOWNGRADE = 11


class Converter:
    def __init__(self, model: ir.Model, target: int, log: Log) -> None:
        self.model, self.target, self.log = model, target, log
        self.source = opset(model) or max(graph.opset_imports.get("", 0) for graph in roots(model)) or target
        self._done: set[ir.Node] = set()
        self._blockers: dict[tuple[int, str], dict[str, None]] = defaultdict(dict)  # (opset, reason) -> what
        self._variants = Variants(model, self.source, self._convert_root)

    def run(self) -> None:
        model, target = self.model, self.target
        self._check_range()
        check_not_recursive(model)
        if target != self.source:
            self._check_operators()
        if target > self.source:
            container.raise_version(model, target)
        elif target < self.source:
            container.adapt_functions(model, target, self.log)
        if target != self.source or any(graph.opset_imports.get("", target) != target for graph in roots(model)):
            self._convert_root(model, model.graph, Facts(inferred_types(model)), self.source)
            self._variants.install()
            self.log.changed(f"opset {self.source} to {target}")
        model.opset_imports[""] = target
        if target < self.source:
            for needed, reason, what in container.lower_version(model, target, self.log):
                self._blockers[needed, reason][what] = None
        if self._blockers:
            raise RefusedError(self._refusal())

    def _check_range(self) -> None:
        source, target = self.source, self.target
        if target > runtime.ALWAYS_RUNS and target > (newest := runtime.newest_opset()):
            raise RefusedError(f"Opset {target} is too new: {newest} is the newest that can be written and run here.")
        if source > runtime.NEWEST_IN_TABLE:
            raise RefusedError(f"The model has opset {source}, and the rules end at {runtime.NEWEST_IN_TABLE}.")
        if source < min(target, OLDEST_SOURCE):
            standard = {node.op_type for node in all_nodes(self.model) if not node.domain}
            if changed := sorted(op_type for op_type in standard if table.step(op_type, source, OLDEST_SOURCE)):
                raise RefusedError(
                    f"The model has opset {source}. The rules start at opset {OLDEST_SOURCE}, "
                    f"by which these operators had changed: {', '.join(changed)}."
                )
        if target < min(source, OLDEST_DOWNGRADE):
            raise RefusedError(f"The model has opset {source}, and downgrades stop at opset {OLDEST_DOWNGRADE}.")

    def _check_operators(self) -> None:
        unknown = [
            describe(node)
            for node in all_nodes(self.model)
            if not node.domain
            and node.op_identifier() not in self.model.functions
            and not table.is_known(node.op_type, self.source)
        ]
        if unknown:
            raise RefusedError(
                f"Opset {self.source} has no such operator, so its meaning in opset {self.target} is unknown: "
                f"{', '.join(unknown)}. A custom operator needs a domain of its own."
            )

    def _convert_root(self, owner: ir.Model, graph: ir.Graph, facts: Facts, source: int) -> None:
        """Convert the main graph, or a function's body."""
        facts.fill_gaps(list(walk(graph)), source)
        owner.opset_imports[""] = self.target
        scope = Scope(Editor(owner), graph, facts, self.log, self.target)
        for node in list(graph):
            self._convert(scope, node, source)
        scope.editor.remove_if_unused(*scope.released)

    def _convert(self, scope: Scope, node: ir.Node, version: int, origin: str = "") -> None:
        """`origin` describes the model's own node, if a rule made this one."""
        if node in self._done or node.graph is None:
            return
        self._done.add(node)
        for body in subgraphs(node):
            for inner in list(body):
                self._convert(scope, inner, version, origin)
        if is_op(node, "Scan") and self.target < version:
            declare_scan_ranks(Site(scope, node, version, self.target))
        if node.op_identifier() in self.model.functions:
            self._variants.redirect(node, scope.facts)
            return
        op_type, edited = node.op_type, False
        while not node.domain and node.graph is not None and (step := self._step(node, version)):
            source, version, rule = step
            site, name = Site(scope, node, source, version), origin or describe(node)
            try:
                if rule:
                    rule(site)
                if version < source and node.graph is not None:
                    narrow(site)
            except Blocked as reason:
                prefix = f"it becomes {op_type}, and " if origin and not origin.startswith(f"{op_type} ") else ""
                self._blockers[max(source, version), f"{prefix}{reason}"][name] = None
                return
            except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
                raise RefusedError(
                    f"Cannot convert {name}: its inputs or attributes do not fit opset {self.source} ({error})."
                ) from error
            edited |= site.edited
            for added, written_in in site.added:
                self._convert(scope, added, written_in, name)
        if edited and not origin:
            self.log.changed(f"{op_type} rewritten")

    def _step(self, node: ir.Node, version: int) -> tuple[int, int, Rule | None] | None:
        step = table.step(node.op_type, version, self.target)
        gap = runtime.gap(node.op_type, max(version, self.source), self.target)
        return (gap - 1, gap, _bridge_gap) if gap and (step is None or step[1] >= gap) else step

    def _refusal(self) -> str:
        down = self.target < self.source
        opsets = [needed for needed, _ in self._blockers]
        lines = [f"The model has no exact form in opset {self.target}:"]
        for (needed, reason), names in sorted(self._blockers.items(), key=lambda item: -item[0][0]):
            lines.append(f"  {', '.join(names)}: {reason} ({'needs' if down else 'changed in'} opset {needed})")
        reach = min(max(opsets), self.source) if down else max(min(opsets) - 1, self.source)
        return "\n".join([*lines, f"The {'lowest' if down else 'highest'} opset that can be reached is {reach}."])


def _bridge_gap(s: Site) -> None:
    op_type, missing = (
        s.node.op_type,
        f"the installed ONNX Runtime does not run {s.node.op_type} from opset {s.opset} on",
    )
    if op_type not in table.STAND_INS:
        raise Blocked(missing)
    s.opset = s.source
    try:
        table.STAND_INS[op_type](s)
    except Blocked as reason:
        raise Blocked(f"{missing}, and {reason}") from None
    s.scope.log.note(f"{op_type} was expanded, since {missing}. Opset {s.source} keeps it.")
