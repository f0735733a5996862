"""Finds the makeup of every axis that follows a freed dim.

A sweep visits the nodes in order. Where a free axis meets a fixed one, the demand is taken back through the graph to
where that size comes from: a node that states it, a further input, or a table, which is a constant with an entry for
each place. The next sweep starts from those too. The last is the one that makes no new demand.
"""

from __future__ import annotations

import onnx_ir as ir

from .... import ops
from ....errors import RefusedError
from ....graph.values import describe, full_op_type, is_op
from ..flow.lanes import lanes
from ..flow.operands import operands
from ..flow.traced_node import TracedNode
from . import rules as rules  # importing them registers them
from .findings import Axis, Findings, Subject, WeightForEachPlace, refusal
from .makeups import Free, Makeup, free_factors, is_free
from .measured import Measured
from .visit import SIZE_RULES, Demand, Slot, Visit


class Follower:
    def __init__(self, subject: Subject, freed: dict[Axis, Makeup], makes_pieces: ir.Node | None = None) -> None:
        self.makes_pieces = makes_pieces
        self.subject = subject
        self._freed = freed
        self.stated = dict(freed)  # the free axes of the inputs, and of the nodes that state a size
        self.tables: dict[ir.Node, dict[Slot, Makeup]] = {}  # by reader, since two may mean other things by one
        self.fixed_resizes: set[ir.Node] = set()
        self.progress = 0  # how many nodes the longest sweep got through

    def follow(self) -> Findings:
        found = self._sweep_until_settled()
        for split in found.unclear_splits:
            if not self._pieces_meet_weights(split.node):
                raise refusal(*split)
        return found

    def _pieces_meet_weights(self, reshape: ir.Node) -> bool:
        """Then they cannot grow, which shows that the Reshape makes windows."""
        try:
            Follower(self.subject, self._freed, reshape)._sweep_until_settled()
        except RefusedError as refused:
            return isinstance(refused, WeightForEachPlace)
        return False

    def _sweep_until_settled(self) -> Findings:
        while True:
            sweep = _Sweep(self)
            fixed_count = len(self.fixed_resizes)
            try:
                sweep.run()
            except RefusedError:
                if len(self.fixed_resizes) > fixed_count:  # what was learnt may rest on a wrong guess
                    self.stated = dict(self._freed)
                    self.tables = {}
                    continue
                if not sweep.has_learnt:  # otherwise it may be only for want of what it has learnt
                    raise
            if not sweep.has_learnt:
                sweep.check_nothing_is_open()
                return sweep.found


class _Sweep:
    def __init__(self, follower: Follower) -> None:
        self._follower = follower
        self._subject = subject = follower.subject
        self._stated = dict(follower.stated)
        self._visits: dict[ir.Node, Visit] = {}
        self._demanded: set[Axis] = set()
        self._unmet: RefusedError | None = None
        self.has_learnt = False
        freed = {axis: makeup for axis, makeup in self._stated.items() if axis[0].is_graph_input()}
        self.found = Findings(subject, Measured(subject.model), freed, follower.fixed_resizes, follower.makes_pieces)
        self.found.extents = {free.extent: None for makeup in freed.values() for free in free_factors(makeup)}

    def run(self) -> None:
        found = self.found
        changed = {value for value, _ in self._stated}  # the tensors that have a free axis or a measured content
        for count, node in enumerate(self._subject.model.graph):
            self._follower.progress = max(self._follower.progress, count)
            touched = (*node.inputs, *node.outputs, *operands(node).values())
            if node in self._follower.tables or not changed.isdisjoint(touched):
                visit = self._visit(node)
                self._check_all_is_seen_to(visit)
                self._pass_on_contents(visit)
                for demand in visit.demands:
                    self._take_back(node, demand)
                changed.update(out for out in node.outputs if found.free_axes(out) or out in found.measured.values)
            if not found.mixed.isdisjoint(operands(node).values()):
                found.mixed.update(node.outputs)

    def _visit(self, node: ir.Node) -> Visit:
        if node not in self._visits:
            traced = TracedNode(node, self._subject.trace)
            visit = Visit(traced, self.found, dict(self._follower.tables.get(node, {})), self._stated)
            if rule := SIZE_RULES.get(full_op_type(node)):
                rule(visit)
            for lane in lanes(traced) or ():
                if lane.result_axis >= 0 and lane.result_axis not in visit.settled:
                    visit.tie(lane.inputs.items(), list(enumerate(lane.outputs)), lane.broadcasts)
            self._visits[node] = visit
        return self._visits[node]

    def _check_all_is_seen_to(self, visit: Visit) -> None:
        node = visit.node
        for index, value in operands(node).items():
            if any((index, axis) not in visit.taken for axis in self.found.free_axes(value)):
                visit.refuse("works along the freed dim in a way that cannot be followed")
        holding_sizes = range(len(node.inputs))[ops.SIZE_INPUTS.get(node.op_type, slice(0))]
        for index in set(holding_sizes) - visit.size_inputs:
            if node.inputs[index] in self.found.measured.values:
                visit.refuse("takes a size that is computed from the freed dim in a way that cannot be followed")

    def _pass_on_contents(self, visit: Visit) -> None:
        node = visit.node
        found = self.found
        if visit.mixes:
            found.mixed.update(node.outputs)
        if is_op(node, *ops.MEASURES):
            measured = visit.traced.input()
            if free := found.free_axes(measured):
                dims = visit.traced.dims()
                fixed = [None if self._subject.was_free(measured, axis) else dim for axis, dim in enumerate(dims)]
                found.measured.measure(node, [free.get(axis, dim) for axis, dim in enumerate(fixed)])
            return
        read = [value for index, value in operands(node).items() if index not in visit.size_inputs]
        if not found.measured.values.isdisjoint(read):
            found.measured.reach(node.outputs)

    # Demands

    def _take_back(self, meeting: ir.Node, first: Demand) -> None:
        """Follow a demand that arose at the node `meeting` to its ends."""
        pending = [(meeting, first)]
        while pending:
            reader, demand = pending.pop()
            value = TracedNode(reader, self._subject.trace).input(demand.input)
            if (value, demand.axis) in self._demanded:
                continue
            if (value, demand.axis) in self.found.makeups:  # the next sweep compares the two
                continue
            further = self._hand_on(value, demand)
            if further is not None:
                self._demanded.add((value, demand.axis))
                pending += further
            elif value in self._subject.static:
                slots = self._follower.tables.setdefault(reader, {})
                self.has_learnt |= (demand.input, demand.axis) not in slots
                slots.setdefault((demand.input, demand.axis), demand.makeup)
            else:
                raise _cannot_follow(meeting, value)
        self._unmet = self._unmet or refusal(meeting, "meets a fixed size that cannot be made to follow the freed dim")

    def _hand_on(self, value: ir.Value, demand: Demand) -> list[tuple[ir.Node, Demand]] | None:
        """The demands that follow from one on this tensor. None if it can go no further, and does not end here."""
        maker = value.producer()
        if value in self._subject.static:
            is_stored = self._subject.shapes.tensor(value) is not None
            # A computation that is folded in part may hide a size, as arange(16) / 16 does. Only a text can be checked.
            if is_stored or not self._subject.policy.cuts_tables:
                return None
        if maker is None:
            return self._state(value, demand) if _may_be_fed(value, demand.makeup) else None
        visit = self._visit(maker)
        output = maker.outputs.index(value)
        if output == 0 and demand.axis in visit.states:
            return self._state(value, demand)
        route = visit.routes.get((output, demand.axis))
        further = route(demand.makeup) if route else []
        return [(maker, each) for each in further if is_free(each.makeup)] or None

    def _state(self, value: ir.Value, demand: Demand) -> list[tuple[ir.Node, Demand]]:
        self.has_learnt |= (value, demand.axis) not in self._follower.stated
        self._follower.stated.setdefault((value, demand.axis), demand.makeup)
        return []

    def check_nothing_is_open(self) -> None:
        if self._unmet:
            raise self._unmet
        for visit in self._visits.values():
            if visit.awaits:
                visit.refuse("takes a size that is computed from the freed dim in a way that cannot be followed")
        confirmed = {doubt for ours, theirs in self.found.met for doubt in ours.doubts ^ theirs.doubts}
        for doubt in self.found.doubts:
            if doubt not in confirmed:
                raise refusal(*doubt)


def _may_be_fed(value: ir.Value, makeup: Makeup) -> bool:
    """Whether it is an input that can simply be given the freed dim."""
    match makeup:
        case (Free(extent),):
            return not value.is_initializer() and not extent.scalings
    return False


def _cannot_follow(meeting: ir.Node, value: ir.Value) -> RefusedError:
    if value.is_initializer():
        return WeightForEachPlace(meeting, f" If the input {value.name!r} is a table, put freeze-weights first.")
    maker = value.producer()
    source = f"the input {value.name!r}" if maker is None else describe(maker)
    return refusal(meeting, f"needs the freed dim to equal a fixed size, which comes from {source}")
