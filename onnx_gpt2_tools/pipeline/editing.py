"""Gives a pass a model to edit, and words what goes wrong with it. `inspect` tries passes through this too."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

import onnx_ir as ir

from ..adapters import bridge
from ..errors import RefusedError, ToolError
from ..rewriting.base import TIME_LIMIT
from ..rewriting.targets import TARGETS, Targets
from ..storage.snapshot import Snapshot


def editable(snapshot: Snapshot, timeout: float | None, targets: Targets | None = None) -> ir.Model:
    """`timeout` is for each run that a pass makes of a part of the model."""
    model = bridge.to_ir(snapshot)
    model.meta[TIME_LIMIT] = timeout
    model.meta[TARGETS] = targets
    return model


@contextmanager
def crashes_as_refusals() -> Iterator[None]:
    """A pass may be the user's own code, and may raise anything."""
    try:
        yield
    except ToolError:
        raise
    except (Exception, SystemExit) as error:
        raise RefusedError(f"it raised {type(error).__name__}: {error}") from error


@contextmanager
def named_in_refusals(pass_: object) -> Iterator[None]:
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
