"""What surrounds a pass while it runs."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

import onnx_ir as ir

from .. import protos
from ..adapters import bridge
from ..errors import RefusedError, ToolError
from ..report.record import Step
from ..rewriting.base import TIME_LIMIT, Log, Pass
from ..storage.snapshot import Snapshot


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
