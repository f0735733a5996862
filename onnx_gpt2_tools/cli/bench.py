"""The `bench` command."""

from __future__ import annotations

import json
from typing import Any

import click

from ..text import byte_size
from . import completion, terminal
from .findings import FILE, TOKENIZER_OPTION, inputs_option, targets_option


@click.command("bench")
@click.argument("models", nargs=-1, required=True, metavar="MODEL [MODEL]...", shell_complete=completion.files)
@inputs_option("Time your own data instead")
@TOKENIZER_OPTION
@targets_option("Time them in this runtime")
@click.option("--threads", type=int, metavar="N", help="For each model. By default, ONNX Runtime takes one a core.")
@click.option("--provider", default="CPU", metavar="P", help="An execution provider, such as CUDA. By default, CPU.")
@click.option("--seconds", type=float, default=2.0, help="How long to time each model on each feed. By default, 2.")
@click.option("--timeout", type=float, metavar="SECONDS", help="The limit for one run.")
@click.option("--custom-ops", type=FILE, multiple=True, metavar="LIB", help="A custom-op library. Repeatable.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def bench_command(models: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Time models side by side, by default in ONNX Runtime, and compare each with the first."""
    from ..inspection.bench import bench

    found = bench(*models, progress=terminal.progress, **options)
    if as_json:
        return click.echo(json.dumps(found, indent=2))
    terminal.table(
        ["model", "nodes", "load", "peak memory"],
        [
            [model["model"], f"{model['nodes']:,}", _duration(model["load_seconds"]), _memory(model["peak_bytes"])]
            for model in found["models"]
        ],
        right=["nodes", "load", "peak memory"],
    )
    terminal.result()
    headings = ["feed", "model", "median", "spread", "time ratio", "verdict"][: 6 if len(found["models"]) > 1 else 4]
    rows = [
        ["" if index else workload["name"], *_cells(result)][: len(headings)]
        for workload in found["workloads"]
        for index, result in enumerate(workload["results"])
    ]
    terminal.table(headings, rows, right=["median", "spread", "time ratio"])
    threads = f"{found['threads']} thread{'s' * (found['threads'] != 1)}" if found["threads"] else "default threads"
    runtimes = dict.fromkeys(model["runtime"] for model in found["models"])
    terminal.result(f"\n{', '.join([*runtimes, threads])}.")
    for note in found["notes"]:
        terminal.result(note)


def _cells(result: dict[str, Any]) -> list[str]:
    median, (low, high), ratio = result["median_seconds"], result["quartile_seconds"], result["ratio"]
    verdict = result["verdict"] or ""
    if verdict == "within noise":
        verdict += " ({:.2f} to {:.2f})".format(*result["ratio_interval"])
    elif verdict:
        verdict = f"{max(ratio, 1 / ratio):.2f} times as {'fast' if verdict == 'faster' else 'slow'}"
    return [result["model"], _duration(median), f"±{(high - low) / 2 / median:.0%}", f"{ratio:.2f}", verdict]


def _memory(peak_bytes: int | None) -> str:
    return "-" if peak_bytes is None else byte_size(peak_bytes)


def _duration(seconds: float) -> str:
    unit, size = ("s", 1) if seconds >= 1 else ("ms", 1e-3) if seconds >= 1e-3 else ("µs", 1e-6)
    number = seconds / size
    return f"{number:,.{2 if number < 10 else 1 if number < 100 else 0}f} {unit}"
