"""What is known of a graph before its freed dims are followed, and what one sweep over it finds."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import onnx_ir as ir

from ....errors import RefusedError
from ....graph.shapes import Shapes
from ....graph.values import constant_tensor, describe, is_random
from ..flow.operands import made_from
from ..flow.trace import Trace
from .extents import Extent, largest_size
from .makeups import Free, Makeup, SizeDoubt, product
from .measured import Measured
from .sizer import Sizer

Axis = tuple[ir.Value, int]  # a tensor, and one of its axes


class Policy(NamedTuple):
    """Where the two passes differ."""

    # A shorter text takes the first rows of any table. A smaller picture has no such claim to a table's corner.
    cuts_tables: bool
    extends_masks: bool = False  # the user vouches that a stored mask goes on as it began


class NodeEdit(NamedTuple):
    node: ir.Node
    change: str  # for the log
    carry_out: Callable[[Sizer], None]


class DimLimit(NamedTuple):
    """The greatest size of a freed dim that a node can take."""

    size: int
    node: str


class Subject:
    """The old model, on one feed."""

    def __init__(self, trace: Trace, policy: Policy) -> None:
        self.trace = trace
        self.policy = policy
        self.model = trace.tracer.model
        self.shapes = Shapes(self.model)  # tells which dims were free already
        graph = self.model.graph
        random = [value for node in graph if is_random(node) for value in node.outputs]
        self.from_data = made_from([*graph.inputs, *random], graph)  # and not from the inputs' dims alone
        # What is computed from constants alone.
        self.static = {value for value in graph.initializers.values() if constant_tensor(value) is not None}
        for node in graph:
            self.shapes.dims(node.outputs[0])  # it analyses on demand, and will be asked while the graph is edited
            if self.static.issuperset(filter(None, node.inputs)) and self.from_data.isdisjoint(node.outputs):
                self.static.update(node.outputs)

    def was_free(self, value: ir.Value, axis: int) -> bool:
        """Whether this dim may differ from feed to feed in the old model."""
        dims = self.shapes.dims(value)
        return value not in self.static and (dims is None or not isinstance(dims[axis], int))


@dataclass
class Findings:
    """Those of one sweep."""

    subject: Subject
    measured: Measured
    makeups: dict[Axis, Makeup]  # of the free axes
    fixed_resizes: set[ir.Node]  # those whose sizes have turned out to be meant as numbers; kept from sweep to sweep
    makes_pieces: ir.Node | None  # a Reshape that is taken to do so, on trial
    mixed: set[ir.Value] = field(default_factory=set)  # tensors in which any entry may depend on any place
    met: list[tuple[Free, Free]] = field(default_factory=list)  # these must be equal
    extents: dict[Extent, None] = field(default_factory=dict)  # of every free axis, in order
    filled: set[Extent] = field(default_factory=set)  # further ones that must not be 0
    guarded: set[str] = field(default_factory=set)  # the dims that no node would stop at a size off their steps
    doubts: dict[SizeDoubt, None] = field(default_factory=dict)
    unclear_splits: list[SizeDoubt] = field(default_factory=list)  # Reshapes that were guessed to make windows
    limits: list[DimLimit] = field(default_factory=list)
    edits: list[NodeEdit] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    sees_padding: list[str] = field(default_factory=list)  # nodes that average all places, or take the last

    def makeup(self, value: ir.Value, axis: int) -> Makeup:
        return self.makeups.get((value, axis)) or product([self.subject.trace.dims(value)[axis]])

    def free_axes(self, value: ir.Value | None) -> dict[int, Makeup]:
        if value is None:
            return {}
        axes = range(len(self.subject.trace.dims(value)))
        return {axis: self.makeups[value, axis] for axis in axes if (value, axis) in self.makeups}

    def limit(self, extent: Extent, most: int, node: ir.Node) -> None:
        self.limits.append(DimLimit(largest_size(extent, most), describe(node)))


class WeightForEachPlace(RefusedError):
    def __init__(self, node: ir.Node, advice: str = "") -> None:
        super().__init__(f"{describe(node)} has a weight for each place, so it takes no other size.{advice}")


def refusal(node: ir.Node, reason: str) -> RefusedError:
    return RefusedError(f"{describe(node)} {reason}.")
