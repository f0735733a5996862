"""One exception type for each failing exit status."""

from typing import Any, ClassVar


class ToolError(Exception):
    """Base of every error raised on purpose. `report` is the Report so far, if a run had begun."""

    exit_status: ClassVar[int]
    report: Any = None


class MismatchError(ToolError, AssertionError):
    """Behaviour differs: a pass broke the model, or two models are not equivalent."""

    exit_status = 1


class InputError(ToolError):
    """Bad usage, or a file that cannot be read or written."""

    exit_status = 2


class RefusedError(ToolError):
    """The model cannot be converted, or cannot be verified."""

    exit_status = 3
