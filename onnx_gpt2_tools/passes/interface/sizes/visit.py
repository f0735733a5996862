"""A visit to one node: what the rules read its inputs' makeups from, and state their results to.

Makeups spread both ways. Forwards, a rule gives an output's makeup from those of the inputs. Backwards, a free axis
that meets a fixed one makes a demand: the fixed one must have the same makeup. A rule leaves a route by which such a
demand can go on to the node's inputs, or says that the node states that size itself, as an Expand does.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, NoReturn

from ....graph.values import input_at, is_used
from ..flow.traced_node import TracedNode
from .findings import Axis, Findings, NodeEdit, WeightForEachPlace, refusal
from .makeups import Free, Makeup, as_one_factor, common, free_factors, is_free, product, traced_size
from .measured import Entry
from .sizer import Sizer

Slot = tuple[int, int]  # the index of an input or an output, and an axis of it


class Demand(NamedTuple):
    """This axis of this input must have this makeup."""

    input: int
    axis: int
    makeup: Makeup


Route = Callable[[Makeup], list[Demand]]


class Visit:
    def __init__(
        self, traced: TracedNode, found: Findings, tables: Mapping[Slot, Makeup], stated: Mapping[Axis, Makeup]
    ) -> None:
        """Earlier sweeps have settled the makeups of the `tables` that the node reads, and of `stated` sizes."""
        self.traced = traced
        self.node = traced.node
        self.found = found
        self.subject = found.subject
        self._tables = tables
        self._stated = stated
        self.taken: set[Slot] = set()  # the inputs' axes that a rule has seen to
        self.settled: set[int] = set()  # likewise, of the first output
        self.size_inputs: set[int] = set()  # those whose sizes a rule has seen to
        self.demands: list[Demand] = []
        self.routes: dict[Slot, Route] = {}
        self.states: set[int] = set()  # the first output's axes whose size the node can be given on demand
        self.awaits: set[int] = set()  # those of them that cannot stay as they are
        self.mixes = False

    def refuse(self, reason: str) -> NoReturn:
        raise refusal(self.node, reason)

    # Inputs

    def makeup(self, index: int, axis: int) -> Makeup:
        return self._tables.get((index, axis)) or self.found.makeup(self.traced.input(index), axis)

    def take(self, index: int, axis: int) -> Makeup:
        self.taken.add((index, axis))
        return self.makeup(index, axis)

    def take_row(self, axis: int) -> Free | None:
        """An axis of the first input that must be a plain row of places. None if it is fixed."""
        makeup = self.take(0, axis)
        row = as_one_factor(makeup)
        if row is None and is_free(makeup):
            self.refuse("works along an axis in which several freed dims are merged")
        return row

    def is_static(self, index: int) -> bool:
        return input_at(self.node, index) in self.subject.static

    def entries(self, index: int) -> list[Entry]:
        """Those of an input that holds sizes."""
        self.size_inputs.add(index)
        value = self.traced.input(index)
        if self.is_static(index):
            return [int(number) for number in self.traced.trace.content(value).flat]
        return self.found.measured.entries(value, max(self.traced.dims(index), default=1))

    def meet(self, slots: Iterable[Slot], broadcasts: bool = False, also: Makeup = ()) -> Makeup | None:
        """The makeup that these axes of the inputs must share, with `also` if that is free. None if none is free."""
        makeups = {slot: self.take(*slot) for slot in slots}
        free = [makeup for makeup in (*makeups.values(), also) if is_free(makeup)]
        if not free:
            return None
        shared = free[0]
        for other in free[1:]:
            both = common(shared, other, self.found.met)
            if both is None:
                self.refuse("needs two sizes to be equal that are so only at the traced size")
            shared = both
        for (index, axis), makeup in makeups.items():
            if is_free(makeup) or (broadcasts and traced_size(makeup) == 1):
                continue
            if traced_size(makeup) != traced_size(shared):
                self.refuse("broadcasts a freed dim that is 1 at the traced size. Export it at a larger size")
            self.demands.append(Demand(index, axis, shared))
        return shared

    # Outputs

    def give(self, axis: int, makeup: Makeup, output: int = 0) -> None:
        if output == 0:
            self.settled.add(axis)
        result = self.node.outputs[output]
        if not is_free(makeup) or not is_used(result):
            return
        if self.traced.trace.dims(result)[axis : axis + 1] != (traced_size(makeup),):
            self.refuse("gives a size that cannot be worked out from the freed dim")
        self.found.makeups[result, axis] = makeup
        for free in free_factors(makeup):
            self.found.extents[free.extent] = None
            self.found.doubts |= dict.fromkeys(free.doubts)

    def tie(self, inputs: Iterable[Slot], outputs: Sequence[Slot], broadcasts: bool = False) -> Makeup | None:
        """These axes of the inputs and the outputs have one makeup. Those that a tensor lacks are left out."""
        slots = [(index, axis) for index, axis in inputs if 0 <= axis < self.traced.rank(index)]
        shared = self.meet(slots, broadcasts)
        if broadcasts:
            slots = [(index, axis) for index, axis in slots if self.traced.dims(index)[axis] != 1]
        for output, axis in outputs:
            if output < len(self.node.outputs):
                self.give(axis, shared or (), output)
                if slots:
                    self.routes[output, axis] = lambda makeup: [Demand(*slot, makeup) for slot in slots]
        return shared

    def mix(self, inputs: Iterable[Slot], outputs: Sequence[Slot] = (), broadcasts: bool = False) -> Makeup | None:
        """A tie along which each entry of the result may depend on all."""
        shared = self.tie(inputs, outputs, broadcasts)
        self.mixes |= shared is not None
        return shared

    def weigh(self, inputs: Sequence[Slot], outputs: Sequence[Slot] = (), broadcasts: bool = False) -> None:
        """A mix in which a constant would be a weight, and no table."""
        known = len(self.demands)
        shared = self.mix(inputs, outputs, broadcasts)
        if shared and any(self.is_static(demand.input) for demand in self.demands[known:]):
            # If a Resize leads here, it is there to bring any size to the one that the weights are for.
            guessed = {doubt.node for free in free_factors(shared) for doubt in free.doubts}
            if len(guessed) == 1:
                self.found.fixed_resizes |= {node for node in guessed if node.op_type == "Resize"}
            raise WeightForEachPlace(self.node)

    def stated(self, axis: int, is_awaited: bool = False) -> Makeup:
        """For an axis whose size the node states: the makeup that was demanded of it, or else its old size."""
        self.states.add(axis)
        demanded = self._stated.get((self.node.outputs[0], axis))
        if demanded is None and is_awaited:
            self.awaits.add(axis)
        return demanded or product([self.traced.result_dims[axis]])

    def edit(self, carry_out: Callable[[Sizer], None], change: str = "") -> None:
        self.found.edits.append(NodeEdit(self.node, change or f"{self.node.op_type} freed", carry_out))


SizeRule = Callable[[Visit], None]
SIZE_RULES: dict[str, SizeRule] = {}  # by an op's full name


def size_rule(*op_types: str) -> Callable[[SizeRule], SizeRule]:
    """Make a function the rule of these ops. Their lanes see to each axis of the result that it leaves unsettled."""

    def register(rule: SizeRule) -> SizeRule:
        for op_type in op_types:
            assert op_type not in SIZE_RULES, f"{op_type} has two rules"
            SIZE_RULES[op_type] = rule
        return rule

    return register
