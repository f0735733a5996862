"""The findings of a `transform` or a `verify`."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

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
class Coverage:
    """How the nodes of a result are accounted for."""

    identical: int = 0
    exercised: int = 0  # they differ, and agreed on values that would show a fault
    unchecked: list[str] = field(default_factory=list)
    only_inputs: bool = False  # judged on the user's feeds alone, so nothing is counted
    whole_model: bool = True  # False if unknown ops kept it from being run whole

    def __str__(self) -> str:
        counts = f"{self.identical:,} identical, {self.exercised:,} exercised"
        words = ["judged on your feeds alone" if self.only_inputs else counts]
        words += [f"{len(self.unchecked):,} unchecked"] * bool(self.unchecked)
        return ", ".join(words + ["no whole-model run, for its unknown ops"] * (not self.whole_model))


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
    coverage: Coverage | None = None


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
class Record:
    model: str
    before: Summary
    verdict: Verdict = "refused"
    steps: list[Step] = field(default_factory=list)
    feeds: list[TriedFeed] = field(default_factory=list)
    failure: Failure | None = None

    @property
    def after(self) -> Summary:
        return next((step.after for step in reversed(self.steps) if step.after), self.before)
