"""The commands that change and compare graphs."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ..closeness import DEFAULT_BUDGET
from ..runtime import process
from ..text import byte_size
from . import completion, terminal
from .findings import (
    FILE,
    error_text,
    feeds_used,
    reporting_failure,
    show_quality,
    show_steps,
    show_targets,
    verification_options,
)
from .inspect import inspect_command
from .passes import load_option, passes_command

if TYPE_CHECKING:
    from ..report import Report


@click.command("transform")
@click.argument("model", shell_complete=completion.files)
@click.option(
    "--passes",
    "-p",
    "pipeline",
    required=True,
    metavar="LIST",
    shell_complete=completion.pass_names,
    help="Comma-separated, as in opset12,dropout.",
)
@click.option("--output", "-o", type=FILE, help="By default NAME_opsetN.onnx or NAME_transformed.onnx, beside MODEL.")
@click.option(
    "--external-data/--single-file", default=None, help="How to store the weights. By default, as MODEL does."
)
@load_option
@click.option("--no-verify", is_flag=True, help="Write the result unchecked.")
@verification_options
def transform_command(
    model: str,
    pipeline: str,
    output: Path | None,
    external_data: bool | None,
    files: tuple[Path, ...],
    no_verify: bool,
    report_path: Path | None,
    **options: Any,
) -> None:
    """Apply passes to MODEL, verifying each. Nothing is written unless all of them pass."""
    if not no_verify:
        process.warm_up()
    from ..passes.opset import Opset, newest_opset
    from ..passes.registry import loaded, parse
    from ..pipeline.transforming import transform
    from ..storage import hub, reading

    passes = parse(pipeline, loaded(files))
    if output is None:
        versions = [pass_.version or newest_opset() for pass_ in passes if isinstance(pass_, Opset)]
        beside = Path(Path(model).name if hub.is_hub_path(model) else model)
        output = beside.parent / f"{beside.stem}_{f'opset{versions[-1]}' if versions else 'transformed'}.onnx"
    with reporting_failure(report_path, model, output):
        terminal.progress(f"Reading {model}")
        result = transform(
            reading.load(model),
            passes,
            output=output,
            external_data=external_data,
            verify=not no_verify,
            progress=terminal.progress,
            **options,
        )
    _show_result(result.report, report_path, output)


@click.command("join")
@click.argument("a", shell_complete=completion.files)
@click.argument("b", shell_complete=completion.files)
@click.option("--output", "-o", type=FILE, required=True, help="The joined model.")
@click.option(
    "--connect",
    multiple=True,
    metavar="OUTPUT=INPUT",
    help="Feed A's OUTPUT, or an input of A, to B's INPUT. Repeatable.",
)
@click.option(
    "--external-data/--single-file", default=None, help="How to store the weights. By default, apart if A or B does."
)
@click.option("--no-verify", is_flag=True, help="Write the result unchecked.")
@verification_options
def join_command(a: str, b: str, output: Path, no_verify: bool, report_path: Path | None, **options: Any) -> None:
    """Make one model that feeds A's outputs to B, and verify it against running the two in turn.

    An output feeds the input of its name, or the only one there is. An input of both models is fed once. B's other
    inputs stay inputs, and A's other outputs come after B's.
    """
    if not no_verify:
        process.warm_up()
    from ..pipeline.joining import join

    with reporting_failure(report_path, a, b, output):
        result = join(a, b, output=output, verify=not no_verify, progress=terminal.progress, **options)
    _show_result(result.report, report_path, output)


def _show_result(report: Report, report_path: Path | None, output: Path) -> None:
    if report_path:
        report.save(report_path)
    show_steps(report)
    show_targets(report)
    reservation = f" {report.reservation}." if report.reservation else ""
    terminal.result(f"Wrote {output}, {_verdict(report)}.{reservation}")


def _verdict(report: Report) -> str:
    if report.verdict == "unverified":
        return "unverified"
    if any(step.rounding for step in report.steps):
        sizes = f"{byte_size(report.before.weight_bytes)} to {byte_size(report.after.weight_bytes)}"
        return f"with its weights rounded, from {sizes}. No loss was measured"
    if report.quality:
        return f"within its budget: {report.quality}"
    return f"verified on {feeds_used(report)}"


@click.command()
@click.argument("a", shell_complete=completion.files)
@click.argument("b", shell_complete=completion.files)
@click.option("--strict", is_flag=True, help="B must also keep A's declared dims, and add no error to onnx's checks.")
@click.option(
    "--approximate", is_flag=True, help="B has a lower precision: measure it on real data, and rank its layers."
)
@click.option(
    "--budget", type=float, metavar="LOSS", help=f"The loss that --approximate allows; by default {DEFAULT_BUDGET}."
)
@click.option(
    "--weights-in",
    type=FILE,
    multiple=True,
    metavar="FOLDER",
    help="Where else A's and B's data files may lie. Repeatable.",
)
@verification_options
def verify(a: str, b: str, strict: bool, report_path: Path | None, **options: Any) -> None:
    """Check that model B behaves as model A does, and name the first node at which they part."""
    process.warm_up()
    from ..pipeline.comparing import assert_equivalent

    with reporting_failure(report_path, a, b):
        report = assert_equivalent(a, b, strict=strict, **options)
    if report_path:
        report.save(report_path)
    [step] = report.steps
    for note in step.notes:
        terminal.result(note)
    if step.quality:
        show_quality(report)
        terminal.result(f"The models are close: {step.quality}.")
    else:
        terminal.result(f"The models agree on {feeds_used(report)}. Largest error: {error_text(step.largest_error)}.")
        terminal.result(f"Nodes: {step.coverage}.")
    show_targets(report)


COMMANDS = [transform_command, join_command, verify, passes_command, inspect_command]
