"""The `record` command."""

from __future__ import annotations

from pathlib import Path

import click

from ..recording import DEFAULT_MAX_MB
from . import terminal
from .findings import FILE


@click.command("record", context_settings={"allow_interspersed_args": False})
@click.option("--output", "-o", type=FILE, required=True, metavar="FOLDER", help="It gets a folder for each model.")
@click.option("--max-mb", type=float, default=DEFAULT_MAX_MB, show_default=True, help="The most to keep, in all.")
@click.argument("program", nargs=-1, required=True, type=click.UNPROCESSED, metavar="-- PROGRAM [ARGUMENT]...")
def record_command(output: Path, max_mb: float, program: tuple[str, ...]) -> None:
    """Run your Python program, and keep a sample of what it feeds to ONNX Runtime, for --inputs.

    The program's output and exit status pass through. The files hold your data, so only you can read them.
    """
    from ..recording.recordings import record_program

    click.get_current_context().exit(record_program(program, output, max_mb, terminal.progress))
