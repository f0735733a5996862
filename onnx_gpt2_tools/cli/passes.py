"""`passes`: the list of passes, and the whole help of any one."""

from __future__ import annotations

import inspect
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING

import click

from . import completion, terminal
from .findings import FILE

if TYPE_CHECKING:
    from ..passes.registry import Entry

load_option = click.option(
    "--load", "files", type=FILE, multiple=True, metavar="FILE.py", help="A file of your own passes. Repeatable."
)


@click.command("passes")
@click.argument("names", nargs=-1, metavar="[NAME]...", shell_complete=completion.pass_names)
@load_option
def passes_command(names: tuple[str, ...], files: tuple[Path, ...]) -> None:
    """List the passes, or say in full what the named ones match and refuse."""
    from ..passes.registry import catalogue, find, loaded

    own = loaded(files)
    if names:
        for name, kind in [find(name, own) for name in names]:
            _show(name, kind, _paragraphs(kind))
        return
    for name, kind in catalogue(own).items():
        summary, *details = _paragraphs(kind)
        sketches = [paragraph for paragraph in details if " -> " in paragraph]
        _show(name, kind, [summary, *map(textwrap.dedent, sketches)])
    terminal.result("`onnx-gpt2 passes NAME` says more of each.")


def _paragraphs(kind: Entry) -> list[str]:
    return inspect.cleandoc(kind.__doc__ or "").split("\n\n")


def _show(name: str, kind: Entry, paragraphs: list[str]) -> None:
    terminal.result(_usage(name, kind))
    terminal.result(textwrap.indent("\n\n".join(paragraphs), "    ") + "\n")


def _usage(name: str, kind: Entry) -> str:
    from ..passes.registry import OPSET_NAME
    from ..rewriting.base import options

    if name == OPSET_NAME:
        return "opsetN, opset-latest"
    usage = name
    for field in options(kind):
        if "dict" in str(field.type):
            usage += "[:NAME=VALUE...]"
        else:
            usage += f"[:{field.name.replace('_', '-')}={field.name.upper()}]"
    return usage
