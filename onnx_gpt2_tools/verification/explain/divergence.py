"""Finds the first node at which two models part, by running both with their inner tensors exposed."""

from __future__ import annotations

import math

from ...report.record import NodeError
from ...runtime.process import RunFailure
from ..cases import Case
from ..changes.conditions import Conditions
from ..changes.matching import Matcher, Sides
from ..circuit import Circuit
from ..judges.compare import Deviation, Yardstick, compare
from ..judges.rounding import precision
from ..program import tap

# The tensors of one run are all held at once, so a large graph takes several runs.
_MIN_TENSORS_PER_RUN = 400
_MAX_RUNS = 8
_UNHARMED = 0.1  # a tensor that uses no more than this share of its tolerance carries no difference on


def first_divergence(
    sides: Sides, case: Case, output: str, conditions: Conditions
) -> tuple[NodeError | None, list[NodeError]]:
    """The first node on the way to `output` whose result differs, and the error at each node that both models share."""
    try:
        deviations = _deviations(sides, counterparts(sides), case, conditions)
    except RunFailure:  # the verdict stands without this detail
        return None, []
    errors = []
    for node in sides.new.nodes:
        for name in node.outputs:
            if name in deviations:
                inputs = [str(source) for source in node.inputs]
                deviation = deviations[name]
                errors.append(NodeError(str(node), str(name), inputs, deviation.error, deviation.tolerance))
    suspects = _suspects(sides.new, output, deviations)
    first = next((at for at in errors if at.tensor in suspects and at.error > at.tolerance), None)
    return first, errors


def _suspects(circuit: Circuit, output: str, deviations: dict[str, Deviation]) -> set[str]:
    """An honest rewrite also changes tensors, but those come back together before they reach the output."""
    suspects = {output}
    for node in reversed(circuit.nodes):
        if suspects.isdisjoint(node.outputs):
            continue
        for name in node.reads:
            if name not in deviations or deviations[name].severity > _UNHARMED:
                suspects.add(name)
    return suspects


def counterparts(sides: Sides) -> dict[str, str]:
    """For each new tensor that depends on an input, the old one in the same place."""
    guesses, match = Matcher(sides).first_try
    old_names = {number: name for name, number in match.old.values.items()}
    by_number = {name: old_names[number] for name, number in match.new.values.items() if number in old_names}
    pairs = guesses | by_number | dict(sides.outputs)
    wanted = sides.new.maker.keys() & (sides.new.dependent | sides.outputs.keys())
    return {name: old_name for name, old_name in pairs.items() if name in wanted}


def _deviations(sides: Sides, pairs: dict[str, str], case: Case, conditions: Conditions) -> dict[str, Deviation]:
    """By the new names."""
    yardstick = Yardstick(conditions.tolerance, precision(sides.old, sides.old.nodes))
    names = list(pairs)
    per_run = max(_MIN_TENSORS_PER_RUN, math.ceil(len(names) / _MAX_RUNS))
    deviations = {}
    for start in range(0, len(names), per_run):
        some = names[start : start + per_run]
        expected = tap(sides.old, [pairs[name] for name in some], conditions.runtime)(case.asked)
        actual = tap(sides.new, some, conditions.runtime)(case.feed)
        for name in some:
            deviations[name] = compare(expected[pairs[name]], actual[name], yardstick)
    return deviations
