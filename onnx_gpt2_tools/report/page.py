"""A report as one self-contained HTML page, with no script and nothing to fetch."""

from __future__ import annotations

import html
import math
from collections.abc import Iterable, Sequence

from ..closeness import LayerError
from ..text import byte_size, listing, printable
from .quality import layer_table, quality_table
from .record import Failure, Record, Summary

_COLOURS = ["#4269d0", "#efb118", "#3ca951", "#ff8ab7", "#6cc5b0", "#a463f2", "#97bbf5", "#9c6b4e", "#9498a0"]
_WIDTH = 900
_LAYERS_CHARTED = 20
_STYLE = """
:root { color-scheme: light dark; --line: #8884; --good: #1a8a4a; --bad: #d43a2f; --idle: #888 }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 940px; margin: 2em auto; padding: 0 1em }
h1 { font-size: 1.4em; overflow-wrap: anywhere } h2 { font-size: 1.1em; margin-top: 1.8em }
table { border-collapse: collapse; width: 100% } summary { cursor: pointer; margin: .5em 0 }
th, td { text-align: left; vertical-align: top; padding: .3em .9em .3em 0; border-bottom: 1px solid var(--line) }
td { white-space: pre-line; overflow-wrap: anywhere; min-width: 4em; font-variant-numeric: tabular-nums }
td:first-child { min-width: 7.5em }
pre { white-space: pre-wrap; overflow-wrap: anywhere; padding: .8em; border-left: 4px solid var(--bad) }
svg { width: 100%; font-size: 13px } text { fill: currentColor }
.badge { color: white; background: var(--idle); border-radius: 4px; padding: .1em .5em; white-space: nowrap }
.verified { background: var(--good) } .different, .refused { background: var(--bad) }
.key { display: inline-block; width: .8em; height: .8em; margin: 0 .3em 0 1em }
"""


class _Markup(str):
    """HTML that this module made. Any other text is escaped."""


def _text(value: object) -> str:
    return value if isinstance(value, _Markup) else html.escape(printable(str(value)))


def _badge(verdict: str) -> _Markup:
    return _Markup(f'<span class="badge {_text(verdict)}">{_text(verdict)}</span>')


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.2g}"


def _table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    head = "".join(f"<th>{_text(heading)}</th>" for heading in headings)
    body = "".join(f"<tr>{''.join(f'<td>{_text(cell)}</td>' for cell in row)}</tr>" for row in rows)
    return f"<table><tr>{head}</tr>{body}</table>"


def _details(title: str, content: str, is_open: bool = False) -> str:
    return f"<details{' open' * is_open}><summary>{_text(title)}</summary>{content}</details>"


def _label(right: float, baseline: float, text: str) -> str:
    return f'<text x="{right}" y="{baseline}" text-anchor="end">{_text(text)}</text>'


def _svg(height: int, title: str, marks: list[str]) -> str:
    return f'<svg viewBox="0 0 {_WIDTH} {height}" role="img" aria-label="{title}">{"".join(marks)}</svg>'


def render(report: Record) -> str:
    sections = {
        "Failure": _failure(report.failure) if report.failure else "",
        "Verdicts": _verdicts(report),
        "Targets": _targets(report),
        "Size and quality": _quality(report),
        "Nodes": _node_chart(report),
        "Interface": _interface(report.before, report.after),
        "Errors against tolerances": _errors(report),
        "Feeds tried": _feeds(report),
    }
    body = "".join(f"<h2>{title}</h2>{content}\n" for title, content in sections.items() if content)
    if report.reservation:
        body = f"<p><strong>{_text(report.reservation)}.</strong></p>\n{body}"
    return (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8">'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
        f'<meta name="viewport" content="width=device-width"><title>{_text(report.model)}</title>'
        f"<style>{_STYLE}</style><h1>{_text(report.model)} {_badge(report.verdict)}</h1>\n{body}</html>\n"
    )


def _verdicts(report: Record) -> str:
    rows = []
    for step in report.steps:
        lines = [f"{count:,} x {what}" if count > 1 else what for what, count in step.changes.items()]
        lines += [f"left {listing(nodes, 1)}: {reason}" for reason, nodes in step.declined.items()] + step.notes
        lines += [f"unchecked: {listing(step.coverage.unchecked)}"] if step.coverage and step.coverage.unchecked else []
        rows.append(
            [
                step.name,
                _badge(step.verdict),
                "\n".join(lines),
                step.checked,
                _number(step.largest_error),
                f"{step.seconds:.2f} s",
            ]
        )
    return _table(["pass", "verdict", "changed", "nodes checked", "largest error", "time"], rows)


def _targets(report: Record) -> str:
    rows = [
        [run.runtime, run.feeds, _number(run.largest_error), _number(run.loss), "\n".join(run.notes)]
        for run in report.targets
    ]
    return _table(["runtime", "feeds", "largest error", "loss", "notes"], rows) if rows else ""


def _quality(report: Record) -> str:
    if (quality := report.quality) is None:
        return ""
    parts = [_table(*quality_table(report)), f"<p>{_text(quality.method)}</p>"]
    outputs = ([output.output, output, _number(output.loss)] for output in quality.outputs)
    parts.append(_details("Every output", _table(["output", "quality", "loss"], outputs)))
    for step in report.steps:
        if step.quality and (layers := step.quality.layers):
            parts += [f"<p>Error by layer in {_text(step.name)}, as a share of the layer's output:</p>"]
            parts += [_layer_chart(layers[:_LAYERS_CHARTED]), _details("Every layer", _table(*layer_table(layers)))]
    return "".join(parts)


def _layer_chart(layers: Sequence[LayerError]) -> str:
    largest = max((layer.error for layer in layers if math.isfinite(layer.error)), default=0) or 1
    marks = []
    for row, layer in enumerate(layers):
        precision = layer.precision.partition(" ")[0]  # the rest would not fit, and is in the table
        width, top = 340 * min(1, layer.error / largest), row * 20
        marks += [
            _label(410, top + 13, layer.layer if len(layer.layer) < 58 else "…" + layer.layer[-56:]),
            f'<rect x="420" y="{top}" width="{width:.1f}" height="16" fill="{_COLOURS[0]}">'
            f"<title>{_text(layer.layer)}</title></rect>",
            f'<text x="{426 + width:.1f}" y="{top + 13}">{layer.error:.2%} {_text(precision)}</text>',
        ]
    return _svg(len(layers) * 20, "Error by layer", marks)


def _node_chart(report: Record) -> str:
    stages = [("input", report.before), *((step.name, step.after) for step in report.steps if step.after)]
    peak = {op: max(stage.ops.get(op, 0) for _, stage in stages) for _, summary in stages for op in summary.ops}
    ops = sorted(peak, key=lambda op: -peak[op])
    shown = ops[: len(_COLOURS) - 1]
    unit = (_WIDTH - 220) / max(1, *(summary.nodes for _, summary in stages))
    marks = []
    for row, (name, summary) in enumerate(stages):
        left, top = 160.0, row * 30
        counts = [(op, summary.ops.get(op, 0)) for op in shown]
        counts.append(("other", summary.nodes - sum(count for _, count in counts)))
        marks.append(_label(150, top + 16, name if len(name) < 22 else "…" + name[-20:]))
        for (op, count), colour in zip(counts, _COLOURS):
            marks.append(
                f'<rect x="{left:.1f}" y="{top}" width="{count * unit:.1f}" height="22" fill="{colour}">'
                f"<title>{_text(op)}: {count:,}</title></rect>"
            )
            left += count * unit
        marks.append(f'<text x="{left + 6:.1f}" y="{top + 16}">{summary.nodes:,}</text>')
    legend = "".join(
        f'<span class="key" style="background:{colour}"></span>{_text(op)}'
        for op, colour in zip([*shown, "other"], _COLOURS)
    )
    counts_table = _table(
        ["op", *(name for name, _ in stages)], ([op, *(stage.ops.get(op, 0) for _, stage in stages)] for op in ops)
    )
    chart = _svg(len(stages) * 30, "Nodes after each pass", marks)
    return f"{chart}<div>{legend}</div>{_details('Every op', counts_table)}"


def _interface(before: Summary, after: Summary) -> str:
    rows: list[list[object]] = [
        ["opset", before.opset, after.opset],
        ["weights", byte_size(before.weight_bytes), byte_size(after.weight_bytes)],
    ]
    for kind, old, new in (("input", before.inputs, after.inputs), ("output", before.outputs, after.outputs)):
        rows += [[f"{kind} {name}", old.get(name, "-"), new.get(name, "-")] for name in old | new]
    return _table(["", "before", "after"], rows)


def _errors(report: Record) -> str:
    parts = []
    for step in (step for step in report.steps if step.comparisons):
        rows = [
            [
                comparison.feed,
                comparison.output,
                _number(comparison.error),
                _number(comparison.tolerance),
                _badge("verified" if comparison.error <= comparison.tolerance else "different"),
            ]
            for comparison in step.comparisons
        ]
        largest = max(comparison.largest_error for comparison in step.comparisons)
        title = f"{step.name}: {len(rows)} comparisons, largest error {_number(largest)}"
        parts.append(
            _details(title, _table(["feed", "output", "error", "tolerance", ""], rows), step.verdict == "different")
        )
    return "".join(parts)


def _feeds(report: Record) -> str:
    rows = [
        [
            feed.name,
            listing((f"{name}: {kind}" for name, kind in feed.inputs.items()), 8),
            f"dropped: {feed.rejected}" if feed.rejected else "kept",
        ]
        for feed in report.feeds
    ]
    return _table(["feed", "inputs", ""], rows) if rows else ""


def _failure(failure: Failure) -> str:
    return f"<pre>{_text(failure.message)}</pre>{_error_chart(failure) if failure.along_graph else ''}"


def _error_chart(failure: Failure) -> str:
    """Each shared tensor's error over its tolerance, on a log scale, in graph order."""

    def height(decades: float) -> float:
        return 125 - 18 * min(max(decades, -3), 6)

    marks = []
    for level, label in ((6, "1,000,000 x"), (3, "1,000 x"), (0, "tolerance"), (-3, "no error")):
        y, colour = height(level), "#8884" if level else "currentColor"
        marks += [f'<line x1="90" x2="{_WIDTH}" y1="{y}" y2="{y}" stroke="{colour}"/>', _label(84, y + 4, label)]
    for index, point in enumerate(failure.along_graph):
        decades = -3 if not point.error else math.log10(point.error / point.tolerance) if point.tolerance else 6
        x = 100 + (_WIDTH - 110) * index / max(1, len(failure.along_graph) - 1)
        radius, colour = 7 if point == failure.first_node else 2.5, "--bad" if decades > 0 else "--good"
        marks.append(
            f'<circle cx="{x:.1f}" cy="{height(decades):.1f}" r="{radius}" fill="var({colour})">'
            f"<title>{_text(point.node)}: {_number(point.error)} against {_number(point.tolerance)}</title></circle>"
        )
    marks.append(_label(_WIDTH, 202, "tensors in graph order; the large dot is where the models part"))
    return _svg(210, "Error along the graph", marks)
