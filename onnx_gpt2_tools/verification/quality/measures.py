"""A measure for each kind of output. Each gathers its sums feed by feed, so that no output need be kept.

A measure ends in a loss, which grows with the square of a small error. So a share of changed labels is squared, to be
held to the same budget as a KL divergence. Where a measure reads an output in several ways, the worst loss counts.
`expected` and p are the original's, and `actual` and q the other model's. `Signal` measures plain floats, by their
error beside their spread.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol, runtime_checkable

import numpy as np

from ...report.record import OutputQuality
from .signals import Signal

_BLOCK_VALUES = 1 << 18  # at a time, so that they stay in the processor's cache
_FLOOR = -80.0  # of a log-probability, so that a token which both models rule out counts for nothing
_FORGIVEN_TIES = 2  # among few rows, so many near ties may flip by chance
_RARE = 0.05  # of the pixels; a larger class shows in the spread
_STATE_WEIGHT = 0.1  # its error counts again, and in full, in the outputs that are computed from it


class Measure(Protocol):
    def add(self, expected: np.ndarray, actual: np.ndarray, real: np.ndarray) -> None:
        """`real` is False at padded tokens."""

    def result(self, name: str) -> OutputQuality: ...


@runtime_checkable
class ByChannel(Protocol):
    def add_hard(self, expected: np.ndarray, actual: np.ndarray) -> None:
        """From a generated feed. It shows no loss, but can confirm damage that too few real values hint at."""


class Labels:
    """Integers, bools and strings, which are equal or not."""

    def __init__(self) -> None:
        self.count = 0
        self._sizes: Counter[object] = Counter()  # of each class, in the original
        self._lost: Counter[object] = Counter()
        self._gained: Counter[object] = Counter()

    def add(self, expected: np.ndarray, actual: np.ndarray, real: np.ndarray) -> None:
        changed = (expected != actual) & real
        self.count += int(real.sum())
        self._sizes.update(_counts(expected[real]))
        self._lost.update(_counts(expected[changed]))
        self._gained.update(_counts(actual[changed]))

    @property
    def misses(self) -> int:
        return self._lost.total()

    def result(self, name: str) -> OutputQuality:
        missed = self.misses / max(1, self.count)
        whole = OutputQuality(name, missed**2, self.count, top1=1 - missed)
        rate, words = max(self.worst_class(), self._reversed_verdict())
        return whole.or_part(rate**2, words)

    def _reversed_verdict(self) -> tuple[float, str]:
        """In a mask of yes and no, one of the two vanished or appeared. However few they are, that is no chance."""
        classes = self._sizes.keys() | self._gained.keys()
        if len(classes) != 2 or 0 not in classes:
            return 0.0, ""
        for label in classes:
            has_vanished = self._lost[label] == self._sizes[label] and not self._gained[label]
            if has_vanished or not self._sizes[label]:
                size = self._sizes[label] or self._gained[label]
                return 1.0, f"{size:,} of {size:,} changed in class {label!r}"
        return 0.0, ""

    def worst_class(self) -> tuple[float, str]:
        """The largest share of one class that changed beyond chance. A rare one can vanish and leave 99% agreeing."""
        classes = max(2, len(self._sizes))
        worst = (0.0, "")
        for label in [*self._lost, *self._gained]:
            changed = max(self._lost[label], self._gained[label])
            old_size = self._sizes[label]
            new_size = old_size - self._lost[label] + self._gained[label]
            size = max(old_size, new_size)
            by_chance = math.sqrt(size * math.log2(classes))  # among more classes, one is likelier to be unlucky
            rate = (changed - by_chance) / size
            worst = max(worst, (rate, f"{changed:,} of {size:,} changed in class {label!r}"))
        return worst


def _counts(labels: np.ndarray) -> dict[object, int]:
    values, counts = np.unique(labels, return_counts=True)
    return dict(zip(values.tolist(), counts.tolist()))


class Choices:
    """Scores along the last axis, of which a softmax picks one: their KL divergence, and how many picks change."""

    def __init__(self, are_probabilities: bool) -> None:
        self._are_probabilities = are_probabilities
        self._divergence = 0.0
        self._picks = Labels()

    def add(self, expected: np.ndarray, actual: np.ndarray, real: np.ndarray) -> None:
        width = expected.shape[-1]
        expected = expected.reshape(-1, width)
        actual = actual.reshape(-1, width)
        real = real.reshape(-1, width)
        step = max(1, _BLOCK_VALUES // width)
        for start in range(0, len(expected), step):
            block = slice(start, start + step)
            self._add_rows(expected[block], actual[block], real[block])

    def _add_rows(self, expected: np.ndarray, actual: np.ndarray, real: np.ndarray) -> None:
        log_p = self._log_probabilities(expected, real)
        log_q = self._log_probabilities(actual, real)
        divergences = _divergence_terms(np.exp(log_p), log_p, log_q).sum(axis=1)
        counted = real.any(axis=-1) & ~np.isnan(log_p[:, 0])
        self._divergence += float(np.nan_to_num(divergences[counted], nan=math.inf, posinf=math.inf).sum())
        self._picks.add(log_p.argmax(axis=1), log_q.argmax(axis=1), counted)

    def _log_probabilities(self, scores: np.ndarray, real: np.ndarray) -> np.ndarray:
        scores = scores.astype(np.float32)
        if self._are_probabilities:
            return np.maximum(np.log(np.abs(scores)), _FLOOR)
        scores[~real] = -np.inf
        scores -= scores.max(axis=1, keepdims=True)
        np.maximum(scores, _FLOOR, out=scores)
        return _log_softmax(scores)

    def result(self, name: str) -> OutputQuality:
        count = max(1, self._picks.count)
        misses = self._picks.misses
        kl = max(0.0, self._divergence / count)
        flipped = max(0, misses - _FORGIVEN_TIES) / count
        loss = max(kl, _loss_of_flips(flipped))  # where all scores are nearly equal, KL notices nothing
        whole = OutputQuality(name, loss, self._picks.count, kl=kl, top1=1 - misses / count)
        rate, words = self._picks.worst_class()
        return whole.or_part(_loss_of_flips(rate), words)


def _loss_of_flips(share: float) -> float:
    """Near ties flip at any error, so a changed pick counts half as much as a changed label."""
    return (share / 2) ** 2


def _divergence_terms(p: np.ndarray, log_p: np.ndarray, log_q: np.ndarray) -> np.ndarray:
    """They sum to KL. With q - p, which sums to 0, none is negative, and rounding in the normalisation cancels."""
    return p * (log_p - log_q) + (np.exp(log_q) - p)


def _log_softmax(scores: np.ndarray) -> np.ndarray:
    """Along axis 1, of scores that are too small to overflow."""
    return scores - np.log(np.exp(scores).sum(axis=1, keepdims=True))


def _log_sigmoid(scores: np.ndarray) -> np.ndarray:
    return -np.logaddexp(0, -scores)


def _bounded(scores: np.ndarray) -> np.ndarray:
    return scores.clip(_FLOOR, -_FLOOR)


class LinearScores:
    """A last layer's results. Nothing tells if they go to a softmax, to a sigmoid each, or are used as they are.

    So they are read in all three ways.
    """

    def __init__(self, axes: Sequence[int]) -> None:
        self._choices = Choices(are_probabilities=False)
        self._signal = Signal(axes)
        self._sigmoid_divergence = 0.0
        self._positives = 0.0  # how many labels apply, through a sigmoid

    def add(self, expected: np.ndarray, actual: np.ndarray, real: np.ndarray) -> None:
        self._choices.add(expected, actual, real)
        self._signal.add(expected, actual, real)
        known = real & ~np.isnan(expected)
        old = _bounded(expected[known].astype(np.float64))
        new = _bounded(actual[known].astype(np.float64))
        p = 1 / (1 + np.exp(-old))
        divergences = p * (old - new) + np.logaddexp(0, new) - np.logaddexp(0, old)  # KL over "applies" and "does not"
        self._sigmoid_divergence += float(divergences.sum())
        self._positives += float(p.sum())

    def add_hard(self, expected: np.ndarray, actual: np.ndarray) -> None:
        self._signal.add_hard(expected, actual)

    def result(self, name: str) -> OutputQuality:
        choices = self._choices.result(name)
        signal = self._signal.result(name)
        worse = max(choices, signal, key=lambda found: found.loss)
        both = replace(choices, loss=worse.loss, part=worse.part, cosine=signal.cosine, snr=signal.snr)
        # For each label that applies, and not for each that there is: nearly all are off, and stay so.
        label_kl = self._sigmoid_divergence / max(1.0, self._positives)
        return both.or_part(label_kl, f"KL {label_kl:.2g} through a sigmoid")


class _ClassSums:
    """For each class of a map, sums over all pixels."""

    def __init__(self, classes: int) -> None:
        self.sizes = np.zeros(classes)  # its probability: how many pixels have it
        self.divergences = np.zeros(classes)


class ScoreMaps(Signal):
    """A convolution's results, which may be each pixel's scores for the classes on axis 1.

    A class that few pixels have hardly counts in the spread. So it is also judged by its own probabilities.
    """

    def __init__(self, axes: Sequence[int]) -> None:
        super().__init__(axes)
        self._pixels = 0
        self._sums: dict[tuple[str, int], _ClassSums] = {}  # by the way of reading, and the number of classes

    def add(self, expected: np.ndarray, actual: np.ndarray, real: np.ndarray) -> None:
        super().add(expected, actual, real)
        old = _bounded(np.nan_to_num(expected).astype(np.float32))
        new = _bounded(np.nan_to_num(actual).astype(np.float32))
        classes = old.shape[1]
        self._pixels += old.size // classes
        self._add_reading("sigmoid", _log_sigmoid(old), _log_sigmoid(new))
        if classes > 1:
            self._add_reading("softmax", _log_softmax(old), _log_softmax(new))

    def _add_reading(self, reading: str, log_p: np.ndarray, log_q: np.ndarray) -> None:
        p = np.exp(log_p)
        classes = p.shape[1]
        other_axes = (0, *range(2, p.ndim))
        sums = self._sums.setdefault((reading, classes), _ClassSums(classes))
        sums.sizes += p.sum(other_axes, np.float64)
        sums.divergences += _divergence_terms(p, log_p, log_q).sum(other_axes, np.float64)

    def result(self, name: str) -> OutputQuality:
        found = super().result(name)
        for (reading, _), sums in self._sums.items():
            is_rare = sums.sizes < _RARE * self._pixels
            kls = np.where(is_rare, sums.divergences / np.maximum(sums.sizes, 1), 0)
            found = found.or_part(float(kls.max()), f"KL {kls.max():.2g} in class {kls.argmax()} through a {reading}")
        return found


class StreamedProbability(Signal):
    """A detector that runs on a stream acts on single frames, so its worst frame counts, and not only the mean."""

    def __init__(self) -> None:
        super().__init__(axes=())
        self._largest_move = 0.0

    def add(self, expected: np.ndarray, actual: np.ndarray, real: np.ndarray) -> None:
        super().add(expected, actual, real)
        moves = np.nan_to_num(np.abs(expected - actual))
        self._largest_move = max(self._largest_move, float(moves.max()))

    def result(self, name: str) -> OutputQuality:
        return super().result(name).or_part(self._largest_move**2, f"moves by {self._largest_move:.2g} in one frame")


class CarriedState(Signal):
    """A cache's keys and values, or a stream's state. They matter only through later outputs."""

    def __init__(self) -> None:
        super().__init__(axes=())

    def result(self, name: str) -> OutputQuality:
        whole = super().result(name)
        return replace(whole, loss=whole.loss * _STATE_WEIGHT)
