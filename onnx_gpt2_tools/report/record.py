"""The findings of a `transform` or a `verify`."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Literal

from ..closeness import LayerError

Verdict = Literal["verified", "unchanged", "unverified", "different", "refused"]
OtherSizes = Literal["compared", "partly compared", "only run"]
FeedKind = Literal["given", "sampled", "given and sampled"]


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
    whole_runs: int | None = None  # against a function, which has no nodes to line up: the feeds that were compared
    other_sizes: OtherSizes | None = None  # what was done at the sizes that the pass has freed

    def __str__(self) -> str:
        if self.whole_runs is not None:
            return f"whole runs on {self.whole_runs:,} feed{'s' * (self.whole_runs != 1)}, and no node by itself"
        counts = f"{self.identical:,} identical, {self.exercised:,} exercised"
        words = ["judged on your feeds alone" if self.only_inputs else counts]
        words += [f"{len(self.unchecked):,} unchecked"] * bool(self.unchecked)
        words += [f"other sizes {self.other_sizes}"] * bool(self.other_sizes)
        return ", ".join(words + ["no whole-model run, for its unknown ops"] * (not self.whole_model))


@dataclass
class OutputQuality:
    """One output of a model that need only be close, over all feeds. It has the measures that fit its kind."""

    output: str
    loss: float
    count: int = 0  # of the distributions, labels or values that were compared
    kl: float | None = None
    top1: float | None = None
    cosine: float | None = None  # the least of any row
    snr: float | None = None  # in decibels
    problem: str | None = None  # what no budget allows
    part: str | None = None  # the channel, class or reading that the loss is of, if it is worse than the whole

    def or_part(self, loss: float, part: str) -> OutputQuality:
        """With that loss, if it is the larger."""
        return replace(self, loss=loss, part=part) if loss > self.loss else self

    def __str__(self) -> str:
        forms = {
            "KL {:.2g}": self.kl,
            "top-1 {:.1%}": self.top1,
            "cosine {:.6f}": self.cosine,
            "SNR {:.1f} dB": self.snr,
        }
        measures = [form.format(value) for form, value in forms.items() if value is not None]
        return self.problem or ", ".join(filter(None, [*measures, self.part]))


@dataclass
class Quality:
    """How close a model is to the last exact one."""

    budget: float
    loss: float  # of the worst output, with what lossy passes spent before a change of interface
    feeds: FeedKind
    outputs: list[OutputQuality]  # the worst first
    runtime: str
    processor: str
    layers: list[LayerError] = field(default_factory=list)  # the worst first

    @property
    def headlines(self) -> list[OutputQuality]:
        """The outputs to quote: the worst, and the worst of those with scores."""
        return self.outputs[:1] + [output for output in self.outputs[1:] if output.kl is not None][:1]

    @property
    def basis(self) -> str:
        return {
            "given": "your feeds",
            "sampled": "text that the model sampled",
            "given and sampled": "your feeds and text that the model sampled",
        }[self.feeds]

    @property
    def method(self) -> str:
        return f"Measured on {self.basis}, under the default optimiser of {self.runtime}, on {self.processor}."

    def __str__(self) -> str:
        return f"loss {self.loss:.2g} of a budget of {self.budget:g}, on {self.basis}"


@dataclass
class Rounding:
    """Weights were rounded, and no loss was measured."""

    weights: int
    precision: float  # the error that any row or column may have, as a share of its size
    largest_error: float  # that any has


@dataclass
class Step:
    name: str
    verdict: Verdict = "refused"
    changes: dict[str, int] = field(default_factory=dict)
    declined: dict[str, list[str]] = field(default_factory=dict)  # reason -> nodes
    notes: list[str] = field(default_factory=list)
    largest_error: float | None = None  # at the outputs; or in its regions, if its model was not run whole as written
    seconds: float = 0.0
    comparisons: list[Comparison] = field(default_factory=list)
    after: Summary | None = None
    coverage: Coverage | None = None
    quality: Quality | None = None  # of a pass that promises closeness, which has no coverage
    rounding: Rounding | None = None  # of a pass that only rounds weights, likewise

    @property
    def checked(self) -> str:
        if self.quality:
            return f"loss {self.quality.loss:.2g} of {self.quality.budget:g}"
        if self.rounding:
            return f"weights within {self.rounding.precision:.1%}, the rest identical"
        return str(self.coverage or "-")

    @contextmanager
    def timed(self) -> Iterator[None]:
        """The block's time is added to `seconds`."""
        start = time.perf_counter()
        try:
            yield
        finally:
            self.seconds += time.perf_counter() - start

    def take_findings(self, other: Step) -> None:
        """Those of a check that was kept apart until it had passed."""
        self.comparisons += other.comparisons
        self.notes += [note for note in other.notes if note not in self.notes]
        self.largest_error = max(self.largest_error or 0.0, other.largest_error or 0.0)
        self.coverage = other.coverage
        self.seconds += other.seconds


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
class TargetRun:
    """The result was right in a runtime that `--for` named."""

    target: str
    runtime: str  # with its version
    feeds: int
    largest_error: float | None  # of an exact result
    notes: list[str]
    loss: float | None = None  # of one that need only be close

    def __str__(self) -> str:
        feeds = f"{self.feeds} feed{'s' * (self.feeds != 1)}"
        if self.loss is not None:
            return f"In {self.runtime}, the loss is {self.loss:.2g} on {feeds}."
        return f"In {self.runtime}, it agrees on {feeds}. Largest error: {self.largest_error:.2g}."


@dataclass
class Record:
    model: str
    before: Summary
    verdict: Verdict = "refused"
    steps: list[Step] = field(default_factory=list)
    feeds: list[TriedFeed] = field(default_factory=list)
    failure: Failure | None = None
    targets: list[TargetRun] = field(default_factory=list)

    @property
    def after(self) -> Summary:
        return next((step.after for step in reversed(self.steps) if step.after), self.before)

    @property
    def reservation(self) -> str | None:
        """What "verified" does not cover, if a pass has freed sizes at which the original has no answer."""
        done = {step.coverage.other_sizes for step in self.steps if step.coverage}
        if "only run" in done:
            return "Other sizes than the traced one were only run, and not compared"
        if "partly compared" in done:
            return "At other sizes than the traced one, some outputs were only run, and not compared"
        return None

    @property
    def quality(self) -> Quality | None:
        """That of the last step that promised closeness."""
        return next((step.quality for step in reversed(self.steps) if step.quality), None)
