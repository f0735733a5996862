"""Applies a chain of passes to one copy of a model, and takes snapshots of what they make.

A chain is a single pass, or several in a row that `can_chain`. They share the copy, since the way into onnx-ir and out
costs more than most passes do. Nothing is checked here.
"""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import onnx_ir as ir

from .. import protos
from ..adapters import bridge
from ..adapters.tensors import weight_bytes
from ..errors import InputError, ToolError
from ..graph.values import all_nodes, full_op_type, opset
from ..promise import Promise, SameOutputs
from ..report.record import Step, Summary
from ..report.summary import summarise
from ..rewriting.base import Log, Pass, Preset, joint_promise
from ..storage.snapshot import Snapshot
from ..verification.validity import without_stale_shapes
from .editing import crashes_as_refusals, named_in_refusals, without_cycle_collection


class Edit(NamedTuple):
    edited: Snapshot
    corrected: Snapshot  # without the wrong declarations that came to light
    promise: Promise


@dataclass
class Applied:
    """A pass's work, which has yet to be checked."""

    pass_: Pass | None  # None for the mending that `--for` adds
    step: Step  # its `after` is set if the pass changed the model
    edits: list[Edit] = field(default_factory=list)  # one for each promise
    error: ToolError | None = None  # not raised at once, since a fault in an earlier pass outranks it


def chains(passes: Sequence[Pass]) -> list[list[Pass]]:
    found: list[list[Pass]] = []
    for pass_ in passes:
        if found and pass_.can_chain and found[-1][-1].can_chain:
            found[-1].append(pass_)
        else:
            found.append([pass_])
    return found


class Draft:
    """The copy that a chain edits. `latest` is the last snapshot of it."""

    def __init__(self, start: Snapshot, to_editable: Callable[[Snapshot], ir.Model]) -> None:
        self.latest = start
        self._to_editable = to_editable
        self._model: ir.Model | None = None
        self._is_ahead = False  # of `latest`

    def apply(self, chain: Sequence[Pass], snapshot_each: bool) -> list[Applied]:
        """It stops at the first error. Passes that will not be checked need a snapshot only after the last."""
        done = []
        # A pass that measures builds many trial models, which must be freed.
        with nullcontext() if chain[0].measures else without_cycle_collection():
            for number, pass_ in enumerate(chain, 1):
                done.append(self._apply(pass_, with_snapshot=snapshot_each or number == len(chain)))
                if done[-1].error:
                    break
        self._model = None
        return done

    def _apply(self, pass_: Pass, with_snapshot: bool) -> Applied:
        applied = Applied(pass_, Step(str(pass_)))
        start = time.perf_counter()
        try:
            if self._model is None:
                self._model = self._to_editable(self.latest)
            with named_in_refusals(pass_):
                if with_snapshot:
                    self._edit_and_snapshot(pass_, self._model, applied)
                else:
                    self._edit(pass_, self._model, applied.step)
        except ToolError as error:
            applied.error = error
        applied.step.seconds = time.perf_counter() - start
        return applied

    def _edit(self, pass_: Pass, model: ir.Model, step: Step) -> None:
        """With no snapshot to compare, the log tells whether anything changed."""
        with logged(step) as log:
            pass_.apply(model, log)
        if step.changes:
            self._is_ahead = True
            step.after = _recounted(summarise(self.latest), model)

    def _edit_and_snapshot(self, pass_: Pass, model: ir.Model, applied: Applied) -> None:
        step = applied.step
        with logged(step) as log:
            made = [(bridge.from_ir(model), promise) for promise in _promises(pass_, model, log)]
        previous = self.latest
        for edited, promise in made:
            if not _is_unchanged(previous, edited):
                self.latest, notes = without_stale_shapes(self.latest, edited)
                applied.edits.append(Edit(edited, self.latest, promise))
                step.notes += notes
            previous = edited
        if not applied.edits:
            return
        if self.latest is not applied.edits[-1].edited:
            self._model = None  # the next pass must see the corrections
        if step.changes or not self._is_ahead:  # otherwise the edit is that of the passes before
            step.after = summarise(self.latest)


def _promises(pass_: Pass, model: ir.Model, log: Log) -> Iterator[Promise]:
    """Apply a pass, pausing after each promise. A preset's members that keep the outputs make one together."""
    if not isinstance(pass_, Preset):
        yield _as_promise(pass_.apply(model, log), pass_)
        return
    steps = pass_.steps(model, log)
    while True:
        promise = _as_promise(joint_promise(steps), pass_)
        yield promise
        if isinstance(promise, SameOutputs):  # it ran to the end
            return


def _as_promise(returned: object, pass_: Pass) -> Promise:
    if returned is None:
        return SameOutputs()
    if not isinstance(returned, Promise):
        raise InputError(
            f"{pass_} returned a {type(returned).__name__}. "
            "A pass edits the model it is given, and returns None or a promise."
        )
    return returned


@contextmanager
def logged(step: Step) -> Iterator[Log]:
    """The log goes into the step even if the pass fails."""
    log = Log()
    try:
        with crashes_as_refusals():
            yield log
    finally:
        step.changes = dict(log.changes)
        step.notes = log.notes
        step.declined = {reason: list(nodes) for reason, nodes in log.refusals.items()}


def _recounted(summary: Summary, model: ir.Model) -> Summary:
    ops = Counter(map(full_op_type, all_nodes(model)))
    return replace(summary, opset=opset(model), ops=dict(ops.most_common()), weight_bytes=weight_bytes(model))


def _is_unchanged(before: Snapshot, after: Snapshot) -> bool:
    if after.census.ops != before.census.ops or protos.opset(after.proto) != protos.opset(before.proto):
        return False
    # A round trip through onnx-ir tidies some fields, which is no change either.
    return after.proto == before.proto or after.proto == bridge.from_ir(bridge.to_ir(before)).proto
