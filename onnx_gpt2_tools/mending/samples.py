"""Answers a pass that asks whether the targets can take what it would write, by running a sample of it there."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice

import onnx

from ..runtime.deployment import Deployment
from ..runtime.process import RunFailure
from ..runtime.session import Runtime
from ..storage.snapshot import Snapshot
from ..verification.cases import Case, CaseFinder
from ..verification.feeds.maker import FeedMaker
from ..verification.feeds.series import Series
from ..verification.targets.crosscheck import GROSS, Crosscheck, Fault, exact_share

_FEEDS = 2  # of unlike sizes, since some runtimes fail only at the second
_ROUNDS = 3
_SECONDS_A_ROUND = 0.02
# A form that a runtime has no kernel for takes several times as long. Less than this may be noise, and would make
# the result differ from one run to the next.
_SLOWER = 1.5


@dataclass
class SampleRunner:
    home: Runtime
    deployments: Sequence[Deployment]
    _answers: dict[bytes, str | None] = field(default_factory=dict)

    def objection(self, sample: onnx.ModelProto, rival: onnx.ModelProto | None = None) -> str | None:
        key = sample.SerializeToString()
        if key not in self._answers:
            self._answers[key] = self._first_objection(Snapshot(sample), rival and Snapshot(rival))
        return self._answers[key]

    def _first_objection(self, sample: Snapshot, rival: Snapshot | None) -> str | None:
        finder = CaseFinder.asking(lambda feed: self.home.run(sample, feed), [])
        try:
            cases = list(islice(finder.first_of_each(Series(FeedMaker(sample)).groups()), _FEEDS))
        except RunFailure:
            return "the installed ONNX Runtime does not run it"
        # A sample with a rival is a lossy form, whose kernels may round otherwise in each runtime.
        crosscheck = Crosscheck(sample, self.home, GROSS if rival else exact_share(sample))
        for deployment in self.deployments:
            try:
                crosscheck.require_agreement(cases, deployment)
                if rival and _is_slower(sample, rival, cases[0], deployment):
                    return f"{deployment.title} runs it slower than float32"
            except (Fault, RunFailure):
                return f"{deployment.title} does not run it rightly"
        return None


def _is_slower(sample: Snapshot, rival: Snapshot, case: Case, deployment: Deployment) -> bool:
    """In every round, since a busy machine can make any one of them slow."""
    for _ in range(_ROUNDS):
        ours = min(deployment.time_runs(sample, case.feed, _SECONDS_A_ROUND))
        theirs = min(deployment.time_runs(rival, case.feed, _SECONDS_A_ROUND))
        if ours <= _SLOWER * theirs:
            return False
    return True
