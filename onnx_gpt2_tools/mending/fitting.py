"""Makes one model right in all its targets, or refuses it and says what would help."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import onnx_ir as ir

from .. import protos
from ..adapters import bridge
from ..errors import RefusedError, ToolError
from ..passes.interface.static_shapes import StaticShapes
from ..passes.optimize import Optimize
from ..promise import Values
from ..report.record import TargetRun
from ..rewriting.base import Log
from ..runtime.deployment import Deployment
from ..storage.snapshot import Snapshot
from ..verification.cases import Case
from ..verification.judges.compare import arrays_in
from ..verification.targets.crosscheck import Fault
from ..verification.targets.large_integers import LARGE_INTEGERS
from ..verification.targets.standards import Exact, Standard
from .search import Mender, MendingCandidate, Unmendable

_MAX_ROUNDS = 4  # over all targets: what mends a model for one may need mending for another
_IF_INTEGERS_ARE_SMALL = (
    "\nIt does not keep all the digits of large integers, and the graph treats an input as a hash, a time or an id. "
    "If yours are small, show that with --inputs."
)
_IF_FEEDS_ARE_UNLIKE = "\nIf it never gets such a feed, give your own with --inputs, and add --only-inputs."


@dataclass
class Fitting:
    standard: Standard
    deployments: Sequence[Deployment]
    to_editable: Callable[[Snapshot], ir.Model]
    tell: Callable[[str], None]
    path: str  # of the user's model, for a command that a refusal offers
    verifies: Callable[[Snapshot], bool]  # whether the verifier would accept a mended model

    def fit(self, model: Snapshot) -> tuple[MendingCandidate, list[TargetRun]]:
        """Verifying each remedy is dear, so that is done only after a result has failed.

        If no other is found then, the failed one is returned, for its check to say what is wrong with it.
        """
        mended, runs = self._fit(model, lambda remedied: True)
        if mended.model is not model and not self.verifies(mended.model):
            self.tell("What mends it is not exact, so other remedies are tried")
            with suppress(RefusedError):
                return self._fit(model, self.verifies)
        return mended, runs

    def _fit(self, model: Snapshot, admits: Callable[[Snapshot], bool]) -> tuple[MendingCandidate, list[TargetRun]]:
        candidate = MendingCandidate(model)
        runs: dict[Deployment, TargetRun] = {}  # of this very candidate
        for _ in range(_MAX_ROUNDS * len(self.deployments)):
            pending = [deployment for deployment in self.deployments if deployment not in runs]
            if not pending:
                break
            mended, run = self._mend(candidate, pending[0], admits)
            if mended is not candidate:
                runs.clear()
            candidate = mended
            runs[pending[0]] = run
        if len(runs) < len(self.deployments):
            raise RefusedError("No one model was found that suits all these targets. Make one for each.")
        return candidate, [runs[deployment] for deployment in self.deployments]

    def _mend(
        self, candidate: MendingCandidate, deployment: Deployment, admits: Callable[[Snapshot], bool]
    ) -> tuple[MendingCandidate, TargetRun]:
        self.tell(f"Running it in {deployment.title}")
        try:
            return Mender(self.standard, deployment, self.to_editable, self.tell, admits).mend(candidate)
        except Unmendable as stuck:
            problem = f"It cannot be made right in {deployment.title}. {stuck.culprit}"
            raise RefusedError(problem + self._way_on(candidate.model, deployment, stuck.culprit.fault)) from None

    def _way_on(self, model: Snapshot, deployment: Deployment, fault: Fault) -> str:
        failed = fault.cases[-1]
        if failed.name == LARGE_INTEGERS:
            return _IF_INTEGERS_ARE_SMALL
        way_on = self._with_pinned_dims(model, deployment)
        is_generated = failed.name not in dict(self.standard.settings.inputs)
        if is_generated and len(fault.cases) > 1:  # it got through the first
            way_on = _IF_FEEDS_ARE_UNLIKE + way_on
        return way_on

    def _with_pinned_dims(self, model: Snapshot, deployment: Deployment) -> str:
        """The command that pins its dims, if it can be mended once they are."""
        case = max(self.standard.cases, key=_shortest_dim)  # a dim of 1 would hide much
        sizes = _free_sizes(model, case.feed)
        if not sizes:
            return ""
        self.tell(f"{deployment.title}: trying it with pinned dims")
        baseline = replace(self.standard.baseline, cases=(replace(case, runs=case.runs[:1]),))
        mender = Mender(Exact(baseline, self.standard.settings), deployment, self.to_editable, lambda message: None)
        with suppress(ToolError, Unmendable):
            passes = [StaticShapes(sizes), Optimize()]
            pinned = self.to_editable(model)
            for pass_ in passes:
                pass_.apply(pinned, Log())
            mender.mend(MendingCandidate(bridge.from_ir(pinned)))
            words = ["--passes", ",".join(map(str, passes))]
            words += [word for each in self.deployments for word in ("--for", str(each.target))]
            command = shlex.join(["onnx-gpt2", "transform", self.path, *words])
            return f"\nIt does run there with its dims pinned. Put your own sizes in:\n  {command}"
        return ""


def _shortest_dim(case: Case) -> int:
    return min((size for array in arrays_in(list(case.feed.values())) for size in array.shape[1:]), default=0)


def _free_sizes(model: Snapshot, feed: Values) -> dict[str, int]:
    """The feed's size for each free dim, as `static-shapes` takes them: by its name if that is one word."""
    sizes: dict[str, int] = {}
    for info in protos.required_inputs(model.proto):
        shape = getattr(feed.get(info.name), "shape", ())
        for axis, (dim, size) in enumerate(zip(protos.dims(info.type) or (), shape)):
            if isinstance(dim, int):
                continue
            is_named = dim is not None and dim.isidentifier() and sizes.get(dim, size) == size
            sizes[str(dim) if is_named else f"{info.name}.{axis}"] = size
    return sizes
