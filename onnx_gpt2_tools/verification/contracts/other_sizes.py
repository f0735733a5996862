"""What the contracts share whose candidates work on other sizes than the old model: more rows, or fewer tokens."""

from __future__ import annotations

from ...promise import Values
from ..check import Check
from ..judges.compare import Yardstick, compare
from ..stages import Stage
from ..stages.changes import examine_changes
from .base import Contract


class OtherSizesContract(Contract):
    """No inner tensor has a counterpart of its own size, so only whole-model runs can judge."""

    def stages(self, usual: list[Stage]) -> list[Stage]:
        return [_count_changes if stage is examine_changes else stage for stage in usual]

    def shared_ends(self) -> tuple[dict[str, str], dict[str, str]]:
        """With no output in common, no difference is excused on the strength of a region."""
        return super().shared_ends()[0], {}


def _count_changes(check: Check) -> None:
    """For the report: the nodes that changed count as exercised, and the rest as identical."""
    if check.contract.settings.only_inputs:
        check.coverage.only_inputs = True
        return
    kept_names = {name: name for name in check.sides.new.maker if name in check.sides.old.maker}
    match = check.matcher().match(kept_names)
    total = len(check.model.proto.graph.node)
    check.coverage.exercised = min(total, len(match.new.unlike(match.old)))
    check.coverage.identical = total - check.coverage.exercised


def differ_plainly(ours: Values, theirs: Values) -> bool:
    """By far more than rounding."""
    lenient = Yardstick(precision="float16")
    return not all(compare(ours[name], theirs[name], lenient).passes for name in theirs)
