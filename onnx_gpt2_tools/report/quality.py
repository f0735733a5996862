"""Tables on a lossy pass, for the terminal and the page alike."""

from __future__ import annotations

from collections.abc import Sequence

from ..closeness import LayerError
from ..text import byte_size
from .record import Record

Table = tuple[list[str], list[list[object]]]  # headings and rows


def quality_table(report: Record) -> Table:
    rows: list[list[object]] = [["before", byte_size(report.before.weight_bytes), "", "exact", 0, ""]]
    for step in report.steps:
        if (quality := step.quality) and step.after:
            size, shown = byte_size(step.after.weight_bytes), quality.headlines
            outputs, measures = "\n".join(output.output for output in shown), "\n".join(map(str, shown))
            rows.append([step.name, size, outputs, measures, f"{quality.loss:.2g}", f"{quality.budget:g}"])
    return ["model", "weights", "output", "quality", "loss", "budget"], rows


def layer_table(layers: Sequence[LayerError]) -> Table:
    columns = 3 if any(layer.precision for layer in layers) else 2
    rows: list[list[object]] = [[layer.layer, f"{layer.error:.2%}", layer.precision] for layer in layers]
    return ["where the error enters", "error", "precision"][:columns], [row[:columns] for row in rows]
