"""Finds the first node at which two models part."""

from __future__ import annotations

from ...report.record import NodeError
from ...runtime.process import RunFailure
from ..cases import Case
from ..changes.matching import Matcher, Sides
from ..changes.trial import Conditions
from ..judges.compare import Deviation, Yardstick, compare
from ..judges.rounding import precision
from ..program import tap

_MIN_TAPS_PER_RUN = 400  # every tapped tensor is held at once
_MAX_RUNS = 8


def first_divergence(
    sides: Sides, case: Case, output: str, conditions: Conditions
) -> tuple[NodeError | None, list[NodeError]]:
    """The first node on the way to `output` whose result differs, and the error at each node that both models share."""
    new = sides.new
    try:
        deviations = _deviations(sides, counterparts(sides), case, conditions)
    except RunFailure:  # the verdict stands without this detail
        return None, []
    # An honest rewrite also changes tensors, but those come back together before they reach the output.
    suspects = {output}
    for node in reversed(new.nodes):
        if not suspects.isdisjoint(node.outputs):
            suspects.update(name for name in node.reads if name not in deviations or deviations[name].severity > 0.1)
    along = [
        NodeError(str(node), str(name), [str(source) for source in node.inputs], found.error, found.tolerance)
        for node in new.nodes
        for name in node.outputs
        if (found := deviations.get(name)) is not None
    ]
    return next((at for at in along if at.tensor in suspects and at.error > at.tolerance), None), along


def counterparts(sides: Sides) -> dict[str, str]:
    """For each new tensor that depends on an input, the old one in the same place."""
    matcher = Matcher(sides)
    guesses = matcher.guess_pairs()
    match = matcher.match(guesses)
    old_names = {number: name for name, number in match.old.values.items()}
    found = (
        guesses
        | {name: old_names[number] for name, number in match.new.values.items() if number in old_names}
        | dict(sides.outputs)
    )
    varying = {name for node in sides.new.nodes for name in node.outputs} & (sides.new.dependent | sides.outputs.keys())
    return {name: old for name, old in found.items() if name in varying}


def _deviations(sides: Sides, pairs: dict[str, str], case: Case, conditions: Conditions) -> dict[str, Deviation]:
    names, found = list(pairs), dict[str, Deviation]()
    by = Yardstick(conditions.tolerance, precision(sides.old, sides.old.nodes))
    step = max(_MIN_TAPS_PER_RUN, -(-len(names) // _MAX_RUNS))
    for start in range(0, len(names), step):
        chunk = names[start : start + step]
        expected = tap(sides.old, map(pairs.__getitem__, chunk), conditions.runtime)(case.asked)
        actual = tap(sides.new, chunk, conditions.runtime)(case.feed)
        found |= {name: compare(expected[pairs[name]], actual[name], by) for name in chunk}
    return found
