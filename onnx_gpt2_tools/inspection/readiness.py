"""What `transform` must be given before it can verify a model, found by trying to as it would."""

from __future__ import annotations

from dataclasses import dataclass

from ..errors import InputError, RefusedError
from ..pipeline.transforming import transform
from ..runtime.session import LoadFailure, Runtime
from ..storage.snapshot import Snapshot
from ..verification.cases import CaseFinder
from ..verification.feeds.maker import CannotGenerate, FeedMaker
from ..verification.feeds.series import Series
from ..verification.judges.compare import is_all_nan
from ..verification.program import Program
from .diagnosis import Finding


@dataclass(frozen=True)
class Obstacle:
    finding: Finding
    options: tuple[str, ...] | None  # that overcome it, with placeholders in capitals; None if none do


def obstacle_to_verifying(snapshot: Snapshot, has_custom_ops: bool) -> Obstacle | None:
    with Runtime() as runtime:
        try:
            if not _runs_at_once(snapshot, runtime):
                transform(snapshot, "remove-dead-code")  # it tries harder, and takes longer
        except RefusedError as refusal:
            reason = str(refusal).splitlines()[0].replace("The input model", "It")
            if Program(snapshot, runtime).loads():
                return Obstacle(Finding("no-feed", reason), ("--inputs", "FEED.npz", "--only-inputs"))
            return Obstacle(Finding("does-not-load", reason), ("--custom-ops", "LIBRARY") if has_custom_ops else None)
        except (InputError, ValueError, IndexError, TypeError) as error:
            return Obstacle(Finding("damaged", f"Part of the graph is malformed: {error}"), None)
    return None


def _runs_at_once(snapshot: Snapshot, runtime: Runtime) -> bool:
    program = Program(snapshot, runtime)
    finder = CaseFinder.asking(program.run, [])
    try:
        case = next(finder.first_of_each(Series(FeedMaker(snapshot)).groups()), None)
    except (LoadFailure, CannotGenerate):
        return False
    return case is not None and not any(map(is_all_nan, case.expected.values()))
