"""Holds a joined model to the two that it was made of: to their outputs when run in turn, and to their very nodes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from .. import protos
from ..errors import RefusedError
from ..promise import Ends, InTurn, Values
from ..report.record import Step, TriedFeed
from ..runtime.process import RunFailure
from ..runtime.session import LoadFailure, Runtime
from ..storage.snapshot import Snapshot
from .cases import Baseline, CaseFinder, Run, check_informative
from .changes.numbering import Numbering
from .check import Check, Difference, Unchecked
from .circuit import Circuit
from .contracts.base import Contract
from .feeds.maker import FeedMaker
from .interface import name_difference
from .program import Program
from .randomness import choose_seeds, repeatable
from .references import Reference
from .settings import Settings
from .stages.runs import compare_optimised
from .unknown_ops import WAY_ON
from .validity import new_errors


@dataclass(frozen=True)
class OriginalPart:
    """One of the two models."""

    label: str
    model: Snapshot
    ends: Ends

    def feed(self, values: Values) -> Values:
        """Its own, from values under the joined graph's names."""
        return {name: values[joined] for name, joined in self.ends.inputs.items() if joined in values}


class TwoInTurn(Program):
    """It has the joined model's interface, and runs the originals."""

    def __init__(self, joined: Snapshot, originals: Sequence[OriginalPart], wiring: InTurn, runtime: Runtime) -> None:
        super().__init__(joined, runtime)
        self.originals = originals
        self.programs = list(_programs(originals, runtime))
        self._outputs = wiring.outputs

    def run(self, feed: Values, optimise: bool = False, limit: float = math.inf) -> Values:
        return self.run_with([partial(each.run, optimise=optimise, limit=limit) for each in self.programs], feed)

    def run_with(self, runners: Sequence[Reference], feed: Values) -> Values:
        values = dict(feed)
        for original, runner in zip(self.originals, runners):
            values |= _outputs_of(original, runner, values)
        return {name: values[name] for name in self._outputs}

    def feed_of(self, index: int, feed: Values) -> Values:
        """What one of the two is fed when the joined model is fed this."""
        earlier = _outputs_of(self.originals[0], self.programs[0].run, feed) if index else {}
        return self.originals[index].feed(feed | earlier)


def _programs(originals: Sequence[OriginalPart], runtime: Runtime) -> Iterator[Program]:
    """Their generators are seeded in one count, as the joined model's are."""
    earlier = 0
    for original in originals:
        seeds = {name: earlier + seed for name, seed in choose_seeds(original.model, {}).items()}
        earlier += len(seeds)
        yield Program(repeatable(original.model, seeds), runtime, made_repeatable=True)


def _outputs_of(original: OriginalPart, runner: Reference, values: Values) -> Values:
    try:
        outputs = runner(original.feed(values))
    except RunFailure as failure:
        failure.args = (f"in {original.label}: {failure}",)
        raise
    return {joined: outputs[name] for name, joined in original.ends.outputs.items()}


@dataclass
class _InTurnContract(Contract):
    @property
    def in_turn(self) -> TwoInTurn:
        assert isinstance(self.baseline.program, TwoInTurn)
        return self.baseline.program

    @cached_property
    def old(self) -> Program:
        """A runtime may round otherwise at the joint. So it is the first model's rounding that is allowed for."""
        return self.in_turn.programs[0]

    def answer(self, feed: Values, reference: Reference) -> tuple[Run, ...]:
        return (Run(feed, self.in_turn.run_with([reference, self.in_turn.programs[1].run], feed)),)

    def shared_ends(self) -> tuple[dict[str, str], dict[str, str]]:
        return {}, {}


def prepare(in_turn: TwoInTurn, wiring: InTurn, settings: Settings, tried: list[TriedFeed], step: Step) -> Check:
    """Runs the originals. Refuses them if they cannot be verified."""
    joined = in_turn.source
    finder = CaseFinder.asking(in_turn.run, tried)
    maker = FeedMaker(joined)
    try:
        cases = list(finder.given(settings.inputs))
        if not settings.only_inputs:
            cases += finder.generated(maker, required=not cases)
    except LoadFailure as failure:
        raise RefusedError(f"The join cannot be verified: ONNX Runtime fails to load {failure}\n{WAY_ON}") from None
    check_informative(cases)
    baseline = Baseline(joined, in_turn, tuple(cases), maker)
    contract = _InTurnContract(wiring, baseline, Program(joined, in_turn.runtime), settings, tried)
    return Check(contract, joined, joined, True, step)


def verify(check: Check, merged: Sequence[Snapshot]) -> None:
    """`merged` holds the two as they went into one graph, in one opset. Raises Difference or Unchecked."""
    contract = check.contract
    assert isinstance(contract, _InTurnContract)
    originals = contract.in_turn.originals
    if problem := _form_problem(check.model, contract.promise, originals):
        raise Difference(problem, check.cases[0])
    check.accepted += map(check.compare, check.cases)
    compare_optimised(check, contract.baseline)
    if contract.settings.only_inputs:
        check.coverage.only_inputs = True
    else:
        _require_the_same_nodes(check.model, merged, originals)
        check.coverage.identical = len(check.model.proto.graph.node)
    check.step.coverage = check.coverage


def _form_problem(joined: Snapshot, wiring: InTurn, originals: Sequence[OriginalPart]) -> str | None:
    """An error of onnx's checks is new if neither original has one of its kind."""
    graph = joined.proto.graph
    for kind, promised, infos in (("input", wiring.inputs, graph.input), ("output", wiring.outputs, graph.output)):
        if problem := name_difference(kind, promised, [info.name for info in infos]):
            return problem
    errors = new_errors(originals[0].model, joined)
    return next((error for error in errors if error in new_errors(originals[1].model, joined)), None)


def _require_the_same_nodes(joined: Snapshot, merged: Sequence[Snapshot], originals: Sequence[OriginalPart]) -> None:
    """Each output of each model is computed in the joined graph just as it was. So is a branch that no feed takes."""
    numbering = Numbering()
    inputs = {info.name: numbering.of("input", info.name) for info in protos.feedable_inputs(joined.proto)}
    in_joined = _numbers(joined, inputs, numbering)
    for model, original in zip(merged, originals):
        own = _numbers(model, original.feed(in_joined), numbering)
        for name, joined_name in original.ends.outputs.items():
            if own.get(name) != in_joined.get(joined_name):
                raise Unchecked(f"the nodes behind output {name!r} of {original.label} are not shown to be the same.")


def _numbers(model: Snapshot, inputs: Mapping[str, int], numbering: Numbering) -> dict[str, int]:
    circuit = Circuit(model)
    numbers = {name: numbering.constant(circuit.snapshot, tensor) for name, tensor in circuit.stored.items()}
    for sparse in model.proto.graph.sparse_initializer:
        parts = (numbering.constant(model, tensor) for tensor in (sparse.values, sparse.indices))
        numbers[sparse.values.name] = numbering.of("sparse", *parts, *sparse.dims)
    numbers |= inputs
    for node in circuit.nodes:
        numbers |= numbering.results(node.proto, numbering.node(circuit, node.proto, numbers), numbers)
    return numbers
