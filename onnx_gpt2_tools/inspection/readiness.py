"""What `transform` must be given before it can verify a model, found by trying to as it would."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Self

from ..errors import InputError, RefusedError
from ..runtime.session import LoadFailure, Runtime
from ..storage.snapshot import Snapshot
from ..verification.background import Background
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


class Readiness:
    """The model runs in another process, so that can go on while passes are tried. Leaving the block stops it."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._runtime = Runtime()
        self._first_run: Background[bool] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._first_run and not self._first_run.is_done:
            self._runtime.cancel()
        self._runtime.__exit__(*error)

    def start(self) -> Background[bool]:
        self._first_run = self._first_run or Background(partial(_runs_at_once, self._snapshot, self._runtime))
        return self._first_run

    def obstacle(self, has_custom_ops: bool) -> Obstacle | None:
        try:
            if not self.start().result():
                from ..pipeline.transforming import transform  # slow to import, and seldom needed

                transform(self._snapshot, "remove-dead-code")  # it tries harder, and takes longer
        except RefusedError as refusal:
            reason = str(refusal).splitlines()[0].replace("The input model", "It")
            if Program(self._snapshot, self._runtime).loads():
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
