"""What the turns' times say, and how sure that is."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from typing import Any

MIN_TURNS = 8  # the fewest that can show a difference at this confidence
_DOUBT = 0.01
_FLOOR = 1.03  # two processes that run one model differ by about this much, however long they are timed

Turns = Sequence[Sequence[float]]  # the seconds of each run, turn by turn


def summary(turns: Turns, first: Turns | None) -> dict[str, Any]:
    """One model's figures, and how it compares with the first model unless it is that one."""
    medians = [statistics.median(turn) for turn in turns]
    low, median, high = statistics.quantiles(medians, n=4, method="inclusive")
    figures = {"median_seconds": median, "quartile_seconds": [low, high], "runs": sum(map(len, turns))}
    if first is None:
        return figures | {"ratio": 1.0, "ratio_interval": None, "verdict": None}
    # Turns that were taken side by side met the same load on the machine, so they are compared in pairs.
    ratios = [own / statistics.median(turn) for own, turn in zip(medians, first)]
    low, high = median_interval(ratios)
    verdict = "slower" if low > _FLOOR else "faster" if high < 1 / _FLOOR else "within noise"
    return figures | {"ratio": statistics.median(ratios), "ratio_interval": [low, high], "verdict": verdict}


def median_interval(samples: Sequence[float]) -> tuple[float, float]:
    """Where the true median lies, by the sign test, which assumes nothing about how times are distributed."""
    ordered, count, dropped = sorted(samples), len(samples), 0
    while 2 * sum(math.comb(count, below) for below in range(dropped + 2)) <= _DOUBT * 2**count:
        dropped += 1
    return ordered[dropped], ordered[-1 - dropped]
