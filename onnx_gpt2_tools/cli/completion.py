"""What the shell offers on Tab."""

from __future__ import annotations

from contextlib import suppress

import click
from click.shell_completion import CompletionItem

from ..errors import ToolError


def files(context: click.Context, parameter: click.Parameter, typed: str) -> list[CompletionItem]:
    """For an argument that is no click.Path, since it may also name a model on the hub."""
    return [CompletionItem(typed, type="file")]


def pass_names(context: click.Context, parameter: click.Parameter, typed: str) -> list[str]:
    """For the last entry of a comma-separated list. A file for --load is not run on a Tab."""
    from ..passes.opset import newest_opset
    from ..passes.opset.converter import OLDEST_DOWNGRADE
    from ..passes.registry import OPSET_NAME, catalogue

    names = ["opset-latest", *(f"opset{version}" for version in range(OLDEST_DOWNGRADE, newest_opset() + 1))]
    with suppress(ToolError):
        names += catalogue().keys() - {OPSET_NAME}
    earlier, comma, last = typed.rpartition(",")
    return [earlier + comma + name for name in sorted(names) if name.startswith(last)]
