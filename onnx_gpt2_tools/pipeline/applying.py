"""Runs one pass on a copy of a model, and takes snapshots of what it makes."""

from __future__ import annotations

import gc
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import onnx_ir as ir

from .. import protos
from ..adapters import bridge
from ..errors import InputError, RefusedError, ToolError
from ..passes.precision.base import GAUGE, Lowering
from ..promise import Promise, SameOutputs
from ..report.record import Step
from ..rewriting.base import TIME_LIMIT, Log, Pass, Preset, joint_promise
from ..storage.snapshot import Snapshot
from ..verification.quality.gauge import Gauge
from ..verification.validity import without_stale_shapes


class Edit(NamedTuple):
    edited: Snapshot
    mended: Snapshot  # with the wrong declarations that came to light corrected
    promise: Promise


@dataclass
class Applied:
    """A pass's work, which has yet to be checked."""

    pass_: Pass
    step: Step
    result: Snapshot
    edits: list[Edit] = field(default_factory=list)  # one for each promise; none if the model is as it was
    error: ToolError | None = None  # not raised at once, since a fault in an earlier pass outranks it


def apply(pass_: Pass, before: Snapshot, gauge: Gauge | None, timeout: float | None) -> Applied:
    applied, start = Applied(pass_, Step(str(pass_)), before), time.perf_counter()
    try:
        with named_in_refusals(pass_):
            snapshots = _snapshots(pass_, before, applied.step, gauge, timeout)
    except ToolError as error:
        return replace(applied, error=error)
    for edited, promise in snapshots:
        applied.result, notes = without_stale_shapes(applied.result, edited)
        applied.edits.append(Edit(edited, applied.result, promise))
        applied.step.notes += notes
    applied.step.seconds = time.perf_counter() - start
    return applied


def _snapshots(
    pass_: Pass, before: Snapshot, step: Step, gauge: Gauge | None, timeout: float | None
) -> list[tuple[Snapshot, Promise]]:
    """The model after each promise that the pass makes, where it has changed."""
    with nullcontext() if isinstance(pass_, Lowering) else without_cycle_collection():
        model = editable(before, timeout)
        model.meta[GAUGE] = gauge if isinstance(pass_, Lowering) else None
        with logged(step) as log:
            made = [(bridge.from_ir(model), promise or SameOutputs()) for promise in _promises(pass_, model, log)]
        if not isinstance(made[0][1], Promise):
            raise InputError(
                f"{pass_} returned a {type(made[0][1]).__name__}. "
                "A pass edits the model it is given, and returns None or a promise."
            )
        earlier = [before, *(edited for edited, _ in made)]
        return [(edited, promise) for old, (edited, promise) in zip(earlier, made) if not is_unchanged(old, edited)]


def _promises(pass_: Pass, model: ir.Model, log: Log) -> Iterator[Promise | None]:
    """Apply a pass, pausing after each promise. A preset's members that keep the outputs make one together."""
    if not isinstance(pass_, Preset):
        yield pass_.apply(model, log)
        return
    steps = pass_.steps(model, log)
    while not isinstance(promise := joint_promise(steps), SameOutputs | None):
        yield promise
    yield promise


def editable(snapshot: Snapshot, timeout: float | None) -> ir.Model:
    model = bridge.to_ir(snapshot)
    model.meta[TIME_LIMIT] = timeout
    return model


@contextmanager
def logged(step: Step) -> Iterator[Log]:
    """The log goes into the step even if the pass fails, and whatever it raises is a refusal."""
    log = Log()
    try:
        yield log
    except ToolError:
        raise
    except (Exception, SystemExit) as error:
        raise RefusedError(f"it raised {type(error).__name__}: {error}") from error
    finally:
        step.changes, step.notes = dict(log.changes), log.notes
        step.declined = {reason: list(nodes) for reason, nodes in log.refusals.items()}


@contextmanager
def named_in_refusals(pass_: Pass) -> Iterator[None]:
    try:
        yield
    except RefusedError as error:
        raise RefusedError(f"{pass_} refused the model: {error}") from error.__cause__


@contextmanager
def without_cycle_collection() -> Iterator[None]:
    """A graph is all cycles and all alive, so collecting while it is built only makes the time grow faster than it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def is_unchanged(before: Snapshot, after: Snapshot) -> bool:
    if after.census.ops != before.census.ops or protos.opset(after.proto) != protos.opset(before.proto):
        return False
    # A round trip through onnx-ir tidies some fields, which is no change either.
    return after.proto == before.proto or after.proto == bridge.from_ir(bridge.to_ir(before)).proto
