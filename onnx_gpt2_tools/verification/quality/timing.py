"""Times a few models side by side, so that the order comes out the same on a busy machine.

Each is loaded as its users would load it, on one thread, in a process of its own. They run in turns, only the time on
a core is counted, and each is known by its fastest run: other work can slow a run down, but never speed one up.
"""

from __future__ import annotations

import math
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from ...promise import Values
from ...runtime.process import RunFailure
from ...runtime.session import Libraries
from ...runtime.stopwatch import Stopwatch
from ...runtime.target import INSTALLED
from ...storage import writing
from ...storage.snapshot import Snapshot
from ...text import byte_size
from .parts import in_types_of

_MOST_BYTES = 1 << 30  # of one model's weights, which the optimiser copies into memory
_SECONDS_A_TURN = 0.02
_MOST_TURNS = 8
_FEWEST_TURNS = 2  # since a first run is slow
_PATIENCE = 3  # seconds, after which no further turn begins


def fastest_runs(models: Sequence[Snapshot], feed: Values, libraries: Libraries) -> list[float]:
    """In seconds. Raises RunFailure."""
    if any(model.weight_bytes() > _MOST_BYTES for model in models):
        raise RunFailure(f"a model of over {byte_size(_MOST_BYTES)} would take too much memory")
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="onnx-gpt2-", ignore_cleanup_errors=True))
        watches = [stack.enter_context(closing(Stopwatch(model, INSTALLED, None))) for model in models]
        for number, (model, watch) in enumerate(zip(models, watches)):
            path = Path(folder, f"{number}.onnx")
            writing.save(model, path, None)
            watch.load(path, 1, libraries)
            watch.hold(in_types_of(model, feed))
        return _in_turns(watches)


def _in_turns(watches: list[Stopwatch]) -> list[float]:
    fastest = [math.inf] * len(watches)
    end = time.monotonic() + _PATIENCE
    for turn in range(_MOST_TURNS):
        if turn >= _FEWEST_TURNS and time.monotonic() > end:
            break
        for index, watch in enumerate(watches):
            fastest[index] = min(fastest[index], *watch.time_runs(_SECONDS_A_TURN, own_time=True))
    return fastest
