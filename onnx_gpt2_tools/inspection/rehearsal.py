"""Tries passes on a copy in memory, unverified, to learn what `transform` would do with them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import onnx_ir as ir

from ..adapters import bridge
from ..errors import RefusedError, ToolError
from ..graph.values import all_nodes, opset
from ..passes.interface.listed_weights import count_listed_weights
from ..passes.optimize import Optimize
from ..passes.registry import parse
from ..rewriting.base import TIME_LIMIT, Log
from ..storage.snapshot import Snapshot


@dataclass(frozen=True)
class Gains:
    made: Counter[str]  # the nodes that there are more of, by op type
    nodes_before: int
    nodes_after: int
    made_later: Counter[str]  # likewise, if the opset may rise further than it does by default
    later_opset: int
    obstacles: list[str]  # to fusing attention


class Rehearsal:
    def __init__(self, snapshot: Snapshot, time_limit: float | None = None) -> None:
        """`time_limit` is for each run that a pass makes of a part of the model."""
        self._snapshot, self._time_limit = snapshot, time_limit
        self._model: ir.Model | None = None
        self._applied: list[str] = []

    def run(self, passes: Sequence[str]) -> ir.Model:
        """The model after these passes. It goes on from the last call if it can. Raises RefusedError."""
        model, self._model = self._model, None  # a pass that fails leaves it half edited
        if model is None or list(passes[: len(self._applied)]) != self._applied:
            with _as_refusal("transform"):
                bridge.check_editable(self._snapshot)
                model, self._applied = bridge.to_ir(self._snapshot), []
                model.meta[TIME_LIMIT] = self._time_limit
        for name in passes[len(self._applied) :]:
            with _as_refusal(name):
                parse(name)[0].apply(model, Log())
                model.graph.sort()
        self._model, self._applied = model, list(passes)
        return model

    def listed_weights(self) -> int:
        try:
            return count_listed_weights(self.run([]))
        except RefusedError:
            return 0

    def optimize_after(self, passes: Sequence[str]) -> Gains:
        model = self.run(passes)
        self._model = None
        before = _op_counts(model)
        log = _optimize(model, None)
        after = _op_counts(model)
        newest = max((wanted.opset for wanted in log.wanted.values()), default=0)
        if newest > opset(model):
            log = _optimize(model, newest)
        # A note on the opset says why a fusion that asks for one cannot have it.
        obstacles = [note.rstrip(".") for note in log.notes if note.startswith("Opset 23")]
        obstacles += [reason for reason in log.refusals if "Attention" in reason]
        return Gains(after - before, before.total(), after.total(), _op_counts(model) - after, opset(model), obstacles)


def _optimize(model: ir.Model, ceiling: int | None) -> Log:
    with _as_refusal("optimize"):
        Optimize(ceiling).apply(model, log := Log())
    return log


def _op_counts(model: ir.Model) -> Counter[str]:
    return Counter(node.op_type for node in all_nodes(model))


@contextmanager
def _as_refusal(name: str) -> Iterator[None]:
    """As in `transform`, whatever a pass raises is a refusal."""
    try:
        yield
    except Exception as error:
        cause = str(error) if isinstance(error, ToolError) else f"it raised {type(error).__name__}: {error}"
        lines = (line.strip().rstrip(".:") for line in cause.splitlines())
        raise RefusedError(f"{name} refuses the model: {'. '.join(lines)}") from error
