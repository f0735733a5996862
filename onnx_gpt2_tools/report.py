"""The findings of a `transform` or a `verify`, and their JSON form."""

from __future__ import annotations

import json
import math
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from .errors import InputError
from .storage import atomic

FORMAT_VERSION = 1
SUFFIXES = (".json", ".html")
Verdict = Literal["verified", "unchanged", "unverified", "different", "refused"]


@dataclass
class Summary:
    """A model at one moment."""

    opset: int
    ops: dict[str, int]
    inputs: dict[str, str]
    outputs: dict[str, str]
    weight_bytes: int

    @property
    def nodes(self) -> int:
        return sum(self.ops.values())


@dataclass
class Comparison:
    """One output on one feed. `error` and `tolerance` are those of the value that came closest to failing."""

    feed: str
    output: str
    error: float
    tolerance: float
    largest_error: float


@dataclass
class Step:
    name: str
    verdict: Verdict = "refused"
    changes: dict[str, int] = field(default_factory=dict)
    declined: dict[str, list[str]] = field(default_factory=dict)  # reason -> nodes
    notes: list[str] = field(default_factory=list)
    largest_error: float | None = None
    seconds: float = 0.0
    comparisons: list[Comparison] = field(default_factory=list)
    after: Summary | None = None


@dataclass
class TriedFeed:
    name: str
    inputs: dict[str, str]
    rejected: str | None = None  # why the original did not run on it


@dataclass
class NodeError:
    node: str
    tensor: str
    inputs: list[str]
    error: float
    tolerance: float


@dataclass
class Failure:
    message: str
    first_node: NodeError | None = None
    along_graph: list[NodeError] = field(default_factory=list)
    replay: str | None = None


@dataclass
class Report:
    model: str
    before: Summary
    verdict: Verdict = "refused"
    steps: list[Step] = field(default_factory=list)
    feeds: list[TriedFeed] = field(default_factory=list)
    failure: Failure | None = None

    @property
    def after(self) -> Summary:
        return next((step.after for step in reversed(self.steps) if step.after), self.before)

    def to_dict(self) -> dict[str, Any]:
        """JSON has no infinity, so an error without a size (a NaN, another shape) is the string "inf"."""

        def fields(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
            return {key: "inf" if isinstance(each, float) and not math.isfinite(each) else each for key, each in pairs}

        return {"format_version": FORMAT_VERSION, **asdict(self, dict_factory=fields)}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write JSON, or a self-contained page if the name ends in .html."""
        from .page import render

        target = Path(path)
        check_report_path(target)
        text = render(self) if target.suffix.lower() == ".html" else json.dumps(self.to_dict(), indent=2) + "\n"
        with atomic.writing(target) as file:
            file.write(text.encode(errors="backslashreplace"))


def check_report_path(target: Path) -> None:
    if target.suffix.lower() not in SUFFIXES:
        raise InputError(f"Cannot write the report {target}: its name must end in {' or '.join(SUFFIXES)}.")
    atomic.check_writable(target)
