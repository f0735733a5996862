"""Times models side by side, as their users run them."""

from __future__ import annotations

import math
import os
import shlex
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from ... import protos
from ...adapters.sources import ModelSource, label, open_model
from ...errors import InputError, RefusedError
from ...inputs.sources import Inputs
from ...runtime.process import Aborted, RunFailure
from ...runtime.session import Libraries
from ...runtime.stopwatch import Stopwatch
from ...runtime.target import INSTALLED, Target, parse_targets
from ...storage import writing
from ...verification.feeds.maker import CannotGenerate, describe_feed
from .entrants import Entrant, incomparable
from .figures import MIN_TURNS, summary
from .workloads import Alternatives, Workload, given_workload, read_given, usual_workloads

FORMAT_VERSION = 1
_TURN = 0.03  # seconds
_WARM_UP = 0.1  # seconds
_MAX_TURNS = 400
_ADVICE = "Give a feed with --inputs FEED.npz."
Watches = dict[Entrant, Stopwatch]


def bench(
    *models: ModelSource,
    inputs: Inputs = (),
    tokenizer: str | os.PathLike[str] | None = None,
    threads: int | None = None,
    provider: str = "CPU",
    seconds: float = 2.0,
    timeout: float | None = None,
    custom_ops: Libraries = (),
    targets: str | Sequence[str] = (),
    progress: Callable[[str], None] = lambda _: None,
) -> dict[str, Any]:
    """What `onnx-gpt2 bench --json` prints. Each model is timed for about `seconds` on each feed, in each target."""
    _check_options(models, threads, seconds, timeout)
    entrants = _entrants(models, _runtimes(targets, provider))
    data = read_given(inputs, tokenizer, entrants)
    given = [iter([given_workload(feed, entrants)]) for feed in data.feeds]
    groups = given or usual_workloads(entrants)
    with ExitStack() as stack:

        def start() -> Watches:
            watches = {}
            for entrant in entrants:
                watch = Stopwatch(entrant.snapshot, entrant.target, timeout)
                watches[entrant] = stack.enter_context(closing(watch))
            for watch in watches.values():  # so that none is still starting while another's load is timed
                watch.describe()
            for entrant, watch in watches.items():
                with _blaming(entrant, "cannot be loaded"):
                    watch.load(_as_file(entrant, stack), threads or 0, custom_ops)
            return watches

        progress("Loading")
        watches = start()
        workloads, notes = _choose(watches, groups, are_given=bool(given))
        if any(watch.has_failed for watch in watches.values()):  # rejected feeds would count towards peak memory
            stack.close()
            watches = start()
        timed = []
        for workload in workloads:
            progress(f"Timing {workload.name}")
            timed.append({"name": workload.name, "results": _time(watches, workload, seconds)})
        described = [_describe(entrant, watch) for entrant, watch in watches.items()]
        remarks = [f"{entrant.label}: {remark}." for entrant, watch in watches.items() for remark in watch.remarks()]
        first = watches[entrants[0]].describe()
    return {
        "format_version": FORMAT_VERSION,
        "onnxruntime": first.version if entrants[0].target.name == INSTALLED.name else None,
        "provider": first.provider,
        "threads": threads,
        "models": described,
        "workloads": timed,
        "notes": data.notes + notes + remarks,
    }


def _runtimes(targets: str | Sequence[str], provider: str) -> tuple[Target, ...]:
    on_provider = replace(INSTALLED, options=(("provider", provider),))
    if not targets:
        return (on_provider,)
    if not on_provider.is_on_cpu:
        raise InputError(f"With --for, name the provider there: --for onnxruntime:provider={provider}")
    return parse_targets(targets)


def _entrants(models: Sequence[ModelSource], targets: Sequence[Target]) -> list[Entrant]:
    opened = [(label(model), open_model(model)) for model in models]
    return [
        Entrant(f"{name} in {target}" if len(targets) > 1 else name, snapshot, target)
        for target in targets
        for name, snapshot in opened
    ]


def _check_options(models: Sequence[ModelSource], threads: int | None, seconds: float, timeout: float | None) -> None:
    if not models:
        raise InputError("Name at least one model to time.")
    if threads is not None and not 1 <= threads <= 1024:
        raise InputError(f"threads must be from 1 to 1024, not {threads}.")
    for name, value in (("seconds", seconds), ("timeout", timeout)):
        if value is not None and not 0 < value < math.inf:
            raise InputError(f"{name} must be a positive number, not {value}.")


@contextmanager
def _blaming(entrant: Entrant, what: str) -> Iterator[None]:
    try:
        yield
    except RunFailure as failure:
        raise RefusedError(f"{entrant.label} {what}: {failure}") from None


def _as_file(entrant: Entrant, stack: ExitStack) -> Path:
    """The model's file, read once so that its load time does not depend on what the disk's cache held."""
    origin = entrant.snapshot.origin
    if origin.path is None:
        path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "model.onnx")
        writing.save(entrant.snapshot, path)
        return path
    for path in (origin.path, *origin.data_paths):
        with path.open("rb") as file:
            while file.read(1 << 20):
                pass
    return origin.path


def _describe(entrant: Entrant, watch: Stopwatch) -> dict[str, Any]:
    with _blaming(entrant, "stopped"):
        return {
            "model": entrant.label,
            "runtime": str(watch.describe()),
            "nodes": sum(1 for _ in protos.nodes(entrant.snapshot.proto)),
            "weight_bytes": entrant.snapshot.weight_bytes(),
            "load_seconds": watch.load_seconds,
            "peak_bytes": watch.peak_bytes(),
        }


def _choose(watches: Watches, groups: Sequence[Alternatives], are_given: bool) -> tuple[list[Workload], list[str]]:
    """The workloads to time, and notes on them. One that was made up here is left out if a model rejects it."""
    workloads: list[Workload] = []
    rejections: list[str] = []
    for choices in groups:
        workload, rejection = _first_that_runs(watches, choices)
        if workload is None and are_given:
            raise RefusedError(rejection)
        if workload is None:
            rejections += filter(None, [rejection])
        elif are_given or all(earlier.name != workload.name for earlier in workloads):
            workloads.append(workload)
    if not workloads:
        raise RefusedError(f"{rejections[0]} {_advice(watches)}") if rejections else incomparable(list(watches))
    notes = [f"Left out: {rejection}" for rejection in rejections]
    if any("at a cache" in workload.name for workload in workloads):
        uncached = [entrant.label for entrant in watches if not entrant.has_cache]
        notes += [f"{name} has no cache, so its step is a run on the whole text." for name in uncached]
    return workloads, notes


def _advice(watches: Watches) -> str:
    """Other runtimes may report an op that they lack only as they run, and no feed helps with that."""
    targets = [entrant.target for entrant in watches if entrant.target.name != INSTALLED.name]
    if not targets:
        return _ADVICE
    options = shlex.join(word for target in dict.fromkeys(targets) for word in ("--for", str(target)))
    return f"To see whether the runtime is at fault, and what mends that, run `onnx-gpt2 inspect MODEL {options}`."


def _first_that_runs(watches: Watches, choices: Alternatives) -> tuple[Workload | None, str]:
    """Or else, why the one that most of the models ran on was rejected."""
    furthest, rejection = -1, ""
    try:
        for workload in choices:
            for index, (entrant, watch) in enumerate(watches.items()):
                try:
                    watch.hold(workload.feeds[index])
                    watch.time_runs(0)
                except RunFailure as failure:
                    reason = f"{entrant.label} fails on {workload.name}: {str(failure).rstrip('.')}."
                    if isinstance(failure, Aborted):
                        raise RefusedError(reason) from None
                    if index > furthest:
                        furthest, rejection = index, reason
                    break
            else:
                return workload, rejection
    except CannotGenerate:
        raise RefusedError(f"No feed can be made for the types of these inputs. {_ADVICE}") from None
    return None, rejection


def _time(watches: Watches, workload: Workload, seconds: float) -> list[dict[str, Any]]:
    def turn(entrant: Entrant, length: float) -> list[float]:
        with _blaming(entrant, f"fails on {workload.name}"):
            times = watches[entrant].time_runs(length)
        return times[1:] or times  # the first run refills the processor's caches

    order = list(watches)
    for entrant, feed in zip(order, workload.feeds):
        with _blaming(entrant, f"fails on {workload.name}"):
            watches[entrant].hold(feed)
        turn(entrant, min(_WARM_UP, seconds))
    turns: dict[Entrant, list[list[float]]] = {entrant: [] for entrant in order}
    end = time.monotonic() + seconds * len(order)
    for count in range(_MAX_TURNS):
        if count >= MIN_TURNS and time.monotonic() > end:
            break
        for entrant in order[:: -1 if count % 2 else 1]:  # so that a drift in the machine's speed favours none
            turns[entrant].append(turn(entrant, min(_TURN, seconds / MIN_TURNS)))
    return [
        {"model": entrant.label, "inputs": describe_feed(feed)}
        | summary(turns[entrant], None if entrant is order[0] else turns[order[0]])
        for entrant, feed in zip(order, workload.feeds)
    ]
