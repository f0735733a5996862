"""Options and output that `transform` and `verify` share."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ..errors import InputError, ToolError
from ..text import listing
from . import terminal

if TYPE_CHECKING:
    from ..report import Report

FILE = click.Path(path_type=Path)
_LAYERS_SHOWN = 5
TOKENIZER_OPTION = click.option(
    "--tokenizer", metavar="FOLDER_OR_ID", help="For text. By default, the one beside the model."
)


def targets_option(purpose: str) -> Callable[..., Any]:
    kinds = "openvino, opencv, tract, web, or onnxruntime[:python=PATH][:provider=NAME]"
    return click.option("--for", "targets", multiple=True, metavar="TARGET", help=f"{purpose}: {kinds}. Repeatable.")


def inputs_option(purpose: str) -> Callable[..., Any]:
    kinds = "a .npz feed, a folder of them, a .txt file with one text a line, or a .py file that defines feeds()"
    return click.option("--inputs", type=FILE, multiple=True, metavar="DATA", help=f"{purpose}: {kinds}. Repeatable.")


_OPTIONS = [
    inputs_option("Your own data, tried besides generated feeds"),
    TOKENIZER_OPTION,
    targets_option("It must be right in this runtime too"),
    click.option("--only-inputs", is_flag=True, help="Try only the --inputs feeds."),
    click.option("--report", "report_path", type=FILE, metavar="FILE", help="Save the findings as .json or .html."),
    click.option("--rtol", type=float, help="Relative tolerance."),
    click.option("--atol", type=float, help="Absolute tolerance. By default it follows each output's dtype and scale."),
    click.option("--ignore-padding", is_flag=True, help="Let outputs differ at left-padded tokens."),
    click.option(
        "--custom-ops",
        type=FILE,
        multiple=True,
        metavar="LIBRARY",
        help="A custom-op library for ONNX Runtime. Repeatable.",
    ),
    click.option(
        "--timeout",
        type=float,
        metavar="SECONDS",
        help="The limit for one run: by default 30, plus 60 for each GB of weights.",
    ),
]


def verification_options(command: Callable[..., Any]) -> Callable[..., Any]:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


@contextmanager
def reporting_failure(report_path: Path | None, *others: str | Path) -> Iterator[None]:
    """Check the report's path first. If the run fails, still show and save what it found."""
    from ..report import check_report_path

    if report_path:
        check_report_path(report_path)
        if any(report_path.resolve() == Path(other).resolve() for other in others):
            raise InputError(f"Cannot write the report {report_path}: that is the model's own path.")
    try:
        yield
    except ToolError as error:
        if error.report is not None and report_path:
            error.report.save(report_path)
        if error.report is not None and len(error.report.steps) > 1:
            show_steps(error.report)
        elif error.report is not None:
            show_quality(error.report)
        raise


def error_text(error: float | None) -> str:
    return "-" if error is None else f"{error:.2g}"


def show_steps(report: Report) -> None:
    rows = []
    for step in report.steps:
        changes = "\n".join(f"{count:,} x {what}" if count > 1 else what for what, count in step.changes.items())
        nodes = f"{step.after.nodes:,}" if step.after else "-"
        rows.append(
            [
                step.name,
                changes or "-",
                nodes,
                step.verdict,
                step.checked,
                error_text(step.largest_error),
                f"{step.seconds:.2f} s",
            ]
        )
    terminal.table(
        ["pass", "changed", "nodes", "verdict", "checked", "largest error", "time"],
        rows,
        right=["nodes", "largest error", "time"],
    )
    for step in report.steps:
        for reason, left in step.declined.items():
            terminal.result(f"{step.name} left {listing(left, 3 if step.quality else 1)}: {reason}")
        for note in step.notes:
            terminal.result(f"{step.name}: {note}")
    show_quality(report)


def show_quality(report: Report) -> None:
    """Size and quality before and after each lossy step, and where the last one's error enters."""
    from ..report.quality import layer_table, quality_table

    if (quality := report.quality) is None:
        return
    terminal.result()
    terminal.table(*quality_table(report), right=["weights", "loss", "budget"])
    terminal.result(f"{quality.method}\n")
    if quality.layers:
        terminal.table(*layer_table(quality.layers[:_LAYERS_SHOWN]), right=["error"])


def show_targets(report: Report) -> None:
    for run in report.targets:
        terminal.result(str(run))
        for note in run.notes:
            terminal.result(f"  Note: {note}.")


def feeds_used(report: Report) -> str:
    count = sum(feed.rejected is None for feed in report.feeds)
    return f"{count} feed{'s' * (count != 1)}"
