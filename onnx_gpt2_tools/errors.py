"""One exception type for each failing exit status."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

if TYPE_CHECKING:
    from .report import Report


class ToolError(Exception):
    """Base of every error raised on purpose. `report` holds the findings so far, if a run had begun."""

    exit_status: ClassVar[int]
    report: Report | None = None


class MismatchError(ToolError, AssertionError):
    """Behaviour differs: a pass broke the model, or two models are not equivalent."""

    exit_status = 1


class InputError(ToolError):
    """Bad usage, or a file that cannot be read or written."""

    exit_status = 2


class RefusedError(ToolError):
    """The model cannot be converted, or cannot be verified."""

    exit_status = 3
