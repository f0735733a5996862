"""Tries passes on a copy in memory, unverified, to learn what `transform` would do with them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import onnx_ir as ir

from ..adapters import bridge
from ..errors import RefusedError, ToolError
from ..graph.values import walk
from ..passes import fuse
from ..passes.registry import parse
from ..rewriting.base import Log
from ..storage.snapshot import Snapshot


@dataclass(frozen=True)
class Fusions:
    made: Counter[str] = field(default_factory=Counter)  # the new nodes, by op type
    obstacles: list[str] = field(default_factory=list)  # to fusing attention
    refused: bool = False  # by some pass, so that the matchers had no say


class Rehearsal:
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._model: ir.Model | None = None
        self._applied: list[str] = []

    def run(self, passes: Sequence[str]) -> ir.Model:
        """The model after these passes. It goes on from the last call if it can. Raises RefusedError."""
        model, self._model = self._model, None  # a pass that fails leaves it half edited
        if model is None or list(passes[: len(self._applied)]) != self._applied:
            with _as_refusal("transform"):
                bridge.check_editable(self._snapshot)
                model, self._applied = bridge.to_ir(self._snapshot), []
        for name in passes[len(self._applied) :]:
            with _as_refusal(name):
                parse(name)[0].apply(model, Log())
                model.graph.sort()
        self._model, self._applied = model, list(passes)
        return model

    def fuse_after(self, passes: Sequence[str]) -> Fusions:
        try:
            model, self._model = self.run(passes), None
            with _as_refusal("fuse"):
                return _fuse(model)
        except RefusedError as error:
            return Fusions(obstacles=[str(error)], refused=True)


def _fuse(model: ir.Model) -> Fusions:
    log, obstacles = Log(), []
    before = set(walk(model.graph))
    for member, _ in fuse.Fuse().steps(model, log):
        if isinstance(member, fuse.FuseAttention):
            obstacles = list(log.refusals)
        log.refusals.clear()
        if member is fuse.MEMBERS[-1]:
            break  # the cleanup that follows would only take time
    return Fusions(Counter(node.op_type for node in walk(model.graph) if node not in before), obstacles)


@contextmanager
def _as_refusal(name: str) -> Iterator[None]:
    """As in `transform`, whatever a pass raises is a refusal."""
    try:
        yield
    except Exception as error:
        cause = str(error) if isinstance(error, ToolError) else f"it raised {type(error).__name__}: {error}"
        lines = (line.strip().rstrip(".:") for line in cause.splitlines())
        raise RefusedError(f"{name} refuses the model: {'. '.join(lines)}") from error
