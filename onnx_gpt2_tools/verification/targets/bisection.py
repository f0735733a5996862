"""Finds the first node that a target refuses or gets wrong, by running parts of the model there.

A part is all that some values are computed from. The search keeps a part that is wrong, and the nodes in it that are
not yet known to be right. It tries the part that holds about half of those, until one node is left.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from ...runtime.deployment import Deployment
from ..cases import Case
from ..circuit import Circuit, Node
from .crosscheck import GROSS, Fault, exact_share
from .parts import Untestable, require_right_part
from .standards import Standard

_PIVOTS = 9  # the nodes whose parts are sized up at each step; sizing up all would take the square of their number


@dataclass(frozen=True)
class Culprit:
    fault: Fault
    node: Node | None  # None if every part is right, and only the whole is not
    values: tuple[str, ...]  # that it gives
    share: float  # the error that they were allowed
    suspects: tuple[Node, ...] = ()  # the node, those that could not be tried alone, and those it may be fused with

    def __str__(self) -> str:
        if self.node:
            return f"At {self.node}, {self.fault}"
        ending = f", which ends in {self.suspects[0]}" if self.suspects else ""
        return f"Each part is right by itself. But as for the whole{ending}, {self.fault}"


@dataclass
class Bisection:
    standard: Standard
    deployment: Deployment
    # By the error that was allowed, the values that were found right. Later searches pass over them.
    right: defaultdict[float, set[str]] = field(default_factory=lambda: defaultdict(set))

    def culprits(self, circuit: Circuit, values: Sequence[str], fault: Fault) -> Iterator[Culprit]:
        """The likeliest first. `fault` is that of the part that gives `values`.

        A gross error is looked for before a fine one, since an inner value may round far worse than any output.
        """
        gross = self._culprit(circuit, values, fault, GROSS)
        if gross.node or not fault.has_run:
            yield gross
        if fault.has_run:
            fine = self._culprit(circuit, values, fault, exact_share(circuit.snapshot))
            if gross.node is None or fine.node is not gross.node:
                yield fine

    def require_right(self, circuit: Circuit, values: Sequence[str], cases: Sequence[Case], share: float) -> None:
        """Raises Fault, or Untestable."""
        require_right_part(circuit, values, cases, share, self.standard.home, self.deployment)

    def _culprit(self, circuit: Circuit, values: Sequence[str], fault: Fault, share: float) -> Culprit:
        right = self.right[share]
        wanted = {name for node in circuit.nodes for name in node.reads}.union(circuit.outputs)
        found = Culprit(fault, None, tuple(values), share)
        doubtful = [node for node in circuit.cone(values) if right.isdisjoint(node.outputs)]
        untestable = {node for node in doubtful if circuit.dependent.isdisjoint(node.outputs)}
        while choices := [node for node in doubtful if node not in untestable and node is not found.node]:
            pivot = _pivot(circuit, choices)
            outputs = tuple(name for name in pivot.outputs if name in wanted)
            inside = set(circuit.cone(outputs))
            try:
                self.require_right(circuit, outputs, fault.cases, share)
            except Untestable:
                untestable.add(pivot)
            except Fault as narrower:
                found = Culprit(narrower, pivot, outputs, share)
                doubtful = [node for node in doubtful if node in inside]
            else:
                right.update(name for node in inside for name in node.outputs if name)
                doubtful = [node for node in doubtful if node not in inside]
        last = [circuit.maker[name] for name in found.values if name in circuit.maker]
        parents = [circuit.maker[name] for node in last for name in node.reads if name in circuit.maker]
        return replace(found, suspects=tuple(dict.fromkeys([*last, *reversed(doubtful), *parents])))


def _pivot(circuit: Circuit, choices: list[Node]) -> Node:
    """The node whose part holds the nearest to half of the choices."""
    among = set(choices)
    stride = max(1, len(choices) // _PIVOTS)

    def imbalance(node: Node) -> float:
        held = among.intersection(circuit.cone(node.outputs))
        return abs(len(held) - len(choices) / 2)

    return min(choices[::stride], key=imbalance)
