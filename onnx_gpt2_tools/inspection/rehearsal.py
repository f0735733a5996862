"""Tries passes on a copy in memory, unverified, to learn what `transform` would do with them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import onnx_ir as ir

from ..adapters import bridge
from ..errors import RefusedError, ToolError
from ..graph.values import all_nodes, opset
from ..passes.fuse.attention import FuseAttention
from ..passes.interface.listed_weights import count_listed_weights
from ..passes.optimize import Optimize
from ..passes.registry import parse
from ..pipeline.editing import crashes_as_refusals, editable
from ..rewriting.base import Log
from ..storage.snapshot import Snapshot


@dataclass(frozen=True)
class Gains:
    made: Counter[str]  # the nodes that there are more of, by op type
    nodes_before: int
    nodes_after: int
    made_later: Counter[str]  # likewise, if the opset may rise further than it does by default
    later_opset: int
    attention_obstacle: Callable[[], str | None]  # why some attention is still spelt out; it takes a further sweep
    result: Snapshot | None  # of the default `optimize`, if it was asked for


class Rehearsal:
    def __init__(self, snapshot: Snapshot, time_limit: float | None = None) -> None:
        """`time_limit` is for each run that a pass makes of a part of the model."""
        self._snapshot = snapshot
        self._time_limit = time_limit
        self._model: ir.Model | None = None
        self._applied: list[str] = []

    def run(self, passes: Sequence[str]) -> ir.Model:
        """The model after these passes. It goes on from the last call if it can. Raises RefusedError."""
        model = self._model
        self._model = None  # a pass that fails leaves it half edited
        if model is None or list(passes[: len(self._applied)]) != self._applied:
            with _as_refusal("transform"):
                bridge.check_editable(self._snapshot)
                model = editable(self._snapshot, self._time_limit)
                self._applied = []
        for name in passes[len(self._applied) :]:
            with _as_refusal(name):
                parse(name)[0].apply(model, Log())
                model.graph.sort()
        self._model = model
        self._applied = list(passes)
        return model

    def listed_weights(self) -> int:
        try:
            return count_listed_weights(self.run([]))
        except RefusedError:
            return 0

    def optimize_after(self, passes: Sequence[str], keeps_result: bool = False) -> Gains:
        model = self.run(passes)
        self._model = None
        before = _op_counts(model)
        log = _optimize(model, None)
        after = _op_counts(model)
        with _as_refusal("optimize"):
            result = bridge.from_ir(model) if keeps_result else None
        newest = max((wanted.opset for wanted in log.wanted.values()), default=0)
        if newest > opset(model):
            log = _optimize(model, newest)
        obstacle = partial(_attention_obstacle, model, log)
        made_later = _op_counts(model) - after
        return Gains(after - before, before.total(), after.total(), made_later, opset(model), obstacle, result)


def _attention_obstacle(optimized: ir.Model, earlier: Log) -> str | None:
    """The first reason that the fusion itself gives, or else why the opset that it wants is out of reach."""
    log = Log()
    with _as_refusal("fuse-attention"):
        FuseAttention().apply(optimized, log)
    for wanted in log.wanted.values():
        if wanted.opset in earlier.unreachable:
            return earlier.unreachable[wanted.opset].rstrip(".")
    return next(iter(log.refusals), None)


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
        with crashes_as_refusals():
            yield
    except ToolError as error:
        lines = (line.strip().rstrip(".:") for line in str(error).splitlines())
        raise RefusedError(f"{name} refuses the model: {'. '.join(lines)}") from error
