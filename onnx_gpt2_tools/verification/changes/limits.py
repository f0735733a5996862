"""The limits in a region, such as a window's length, and whether any run has gone past each."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import onnx

from ...promise import Values
from ..circuit import Node
from ..feeds.pullback import pull_back, thresholds
from ..judges.compare import MASKING_FLOORS
from ..judges.rounding import COMPARISONS
from .regions import Region, Side

_ENDLESS = 2**24  # exporters write "to the end" as a number past this
_SURVIVORS = 4  # about one random box in so many is kept


@dataclass
class Limit:
    side: Side
    node: Node
    subject: str
    axis: int | None  # the subject's size on this axis is what is limited; or else its largest value
    size: int
    is_optional: bool = False  # it is passed if that is cheap
    seen: set[float] = field(default_factory=set)

    @property
    def gauge(self) -> onnx.NodeProto:
        """The node whose result tells how far a run went."""
        op = "Identity" if self.axis is None else "Shape"
        return onnx.helper.make_node(op, [self.subject], [f"{self.subject}/{op} for a limit"])

    def record(self, outputs: Values) -> None:
        values = outputs[self.gauge.output[0]]
        if values.size and (self.axis is None or -values.size <= self.axis < values.size):
            self.seen.add(float(np.abs(values.astype(float)).max() if self.axis is None else values[self.axis]))

    @property
    def is_open(self) -> bool:
        """What it limits varies with the feed, and has stayed below it."""
        return len(self.seen) > 1 and max(self.seen) <= self.size

    @property
    def is_untried(self) -> bool:
        """No run has been on each side of its very edge, where a limit that is off by one shows."""
        return len(self.seen) > 1 and not {self.size, self.size + 1} <= self.seen


def limits(region: Region, shared_too: bool) -> list[Limit]:
    """Those that only one side has, or with `shared_too` all."""
    old, new = (list(_limits(side, side.nodes if shared_too else side.changed)) for side in region.sides)
    shared = (
        set()
        if shared_too
        else {(limit.node.op, limit.size) for limit in old} & {(limit.node.op, limit.size) for limit in new}
    )
    return [limit for limit in (*old, *new) if 1 < limit.size < _ENDLESS and (limit.node.op, limit.size) not in shared]


def shared_switches(region: Region) -> list[Limit]:
    """Comparisons of a size that both sides share. A change beside one may act only past it."""
    shared = [node for node in region.old.nodes if node not in region.old.changed and node.op in COMPARISONS]
    return [replace(limit, is_optional=True) for limit in _limits(region.old, shared) if 1 < limit.size < _ENDLESS]


def _limits(side: Side, nodes: list[Node]) -> Iterator[Limit]:
    circuit = side.circuit
    for node, subject, bound in thresholds(circuit, nodes):
        is_counted = subject not in circuit.data and bound.size == 1 and bound.dtype.kind in "iuf"
        is_fill = bound.dtype.kind == "f" and (
            (bound < 0).any() or (subject in circuit.varying and (bound >= MASKING_FLOORS[-1]).any())
        )
        if (
            is_counted
            and not is_fill
            and abs(bound.item()) < _ENDLESS
            and not pull_back(circuit, subject, bound, side.inputs, exact=True)
        ):
            yield Limit(side, node, subject, None, int(abs(bound.item())))
    yield from _cut_offs(side, nodes)


def _cut_offs(side: Side, nodes: list[Node]) -> Iterator[Limit]:
    circuit = side.circuit
    for node in nodes:
        if node.op == "Slice" and node.inputs[0] not in circuit.constants:
            starts, ends, axes = (_listed(side, node, *where) for where in (("starts", 1), ("ends", 2), ("axes", 3)))
            for bounds in (starts, ends):
                yield from (
                    Limit(side, node, node.inputs[0], axis, abs(size)) for axis, size in zip(axes or range(64), bounds)
                )
        elif node.op == "NonMaxSuppression":
            yield from (Limit(side, node, node.inputs[0], 1, _SURVIVORS * size) for size in _listed(side, node, "", 2))
        elif node.op in ("Mod", "Trilu", "Attention"):
            yield from _windows(side, node)


def _windows(side: Side, node: Node) -> Iterator[Limit]:
    if node.op == "Mod" and node.inputs[0] not in side.circuit.varying:
        sizes = [abs(size) for size in _listed(side, node, "", 1)]
        yield from (Limit(side, node, node.inputs[0], None, int(size)) for size in sizes if size < _ENDLESS)
    elif node.op != "Mod":
        sizes = _listed(side, node, "", 1) if node.op == "Trilu" else [node.attributes.get("left_window_size", 0)]
        yield from (Limit(side, node, node.inputs[0], -2, abs(size)) for size in sizes)


def _listed(side: Side, node: Node, name: str, index: int) -> list[int]:
    """Empty unless it is constant."""
    array = side.circuit.constant(node.inputs[index], 64) if index < len(node.inputs) else None
    return list(node.attributes.get(name, ())) if array is None else array.ravel().tolist()
