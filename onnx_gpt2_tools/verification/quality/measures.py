"""A measure for each kind of output. Each gathers its sums feed by feed, so that no output need be kept."""

from __future__ import annotations

import math
import re
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from ...promise import Values
from ...protos.noise import MASKING
from ...protos.roles import Input, Role, token_input, with_role
from ...report.record import OutputQuality
from ...storage.snapshot import Snapshot
from ..judges.compare import arrays_in, is_float
from ..judges.padding import at_tokens, padding_mask

_BLOCK_VALUES = 1 << 18
_MIN_VALUES = 8  # fewer have neither a direction nor a spread
_FLOOR = -80.0  # of a log-probability, so that a token which both models rule out counts for nothing
_FORGIVEN_TIES = 2
_CACHE_WEIGHT = 0.1
_SCORES, _SILENT = " before its Sigmoid", 0.05
_NOT_FINITE = "has a new NaN or infinity"


class _Labels:
    """Integers, bools and strings, which are equal or not."""

    def __init__(self) -> None:
        self.count = self.misses = 0

    def add(self, expected: np.ndarray, actual: np.ndarray, real: np.ndarray) -> None:
        self.count += int(real.sum())
        self.misses += int(((expected != actual) & real).sum())

    def result(self, name: str) -> OutputQuality:
        missed = self.misses / max(1, self.count)
        return OutputQuality(name, missed**2, self.count, top1=1 - missed)


class _Scores:
    """Logits or probabilities, along the last axis."""

    def __init__(self, are_probabilities: bool) -> None:
        self.are_probabilities = are_probabilities
        self.count, self.misses, self.divergence = 0, 0, 0.0

    def add(self, expected: np.ndarray, actual: np.ndarray, real: np.ndarray) -> None:
        expected, actual, real = (values.reshape(-1, values.shape[-1]) for values in (expected, actual, real))
        step = max(1, _BLOCK_VALUES // expected.shape[1])
        for start in range(0, len(expected), step):
            kept = real[start : start + step]
            log_p, log_q = (self._logs(values[start : start + step], kept) for values in (expected, actual))
            p, q = np.exp(log_p), np.exp(log_q)
            # With q - p, which sums to 0, no term is negative and rounding in the normalisation cancels.
            divergence = (p * (log_p - log_q) + (q - p)).sum(axis=1)
            rows = kept.any(axis=-1) & ~np.isnan(log_p[:, 0])
            self.count += int(rows.sum())
            self.divergence += float(np.nan_to_num(divergence[rows], nan=math.inf, posinf=math.inf).sum())
            self.misses += int((log_p.argmax(axis=1) != log_q.argmax(axis=1))[rows].sum())

    def _logs(self, scores: np.ndarray, kept: np.ndarray) -> np.ndarray:
        scores = scores.astype(np.float32)
        if self.are_probabilities:
            return np.maximum(np.log(np.abs(scores)), _FLOOR)
        scores[~kept] = -np.inf
        scores -= scores.max(axis=1, keepdims=True)
        np.maximum(scores, _FLOOR, out=scores)
        return scores - np.log(np.exp(scores).sum(axis=1, keepdims=True))

    def result(self, name: str) -> OutputQuality:
        count = max(1, self.count)
        kl = max(0.0, self.divergence / count)
        # Near ties flip at any error. But where all scores are nearly equal, KL alone would notice nothing.
        flips = max(0, self.misses - _FORGIVEN_TIES) / count
        return OutputQuality(name, max(kl, (flips / 2) ** 2), self.count, kl=kl, top1=1 - self.misses / count)


class _Signal:
    """Embeddings, images, sound and any other floats. Each row of the batch has its own cosine."""

    def __init__(self) -> None:
        self.count, self.total, self.power, self.noise = 0, 0.0, 0.0, 0.0
        self.cosines: list[float] = []

    def add(self, expected: np.ndarray, actual: np.ndarray, real: np.ndarray) -> None:
        real = real & (np.abs(expected) < np.float32(MASKING))
        rows = len(expected) if expected.ndim > 1 else 1
        a, b = (np.where(real, values, 0).astype(np.float64).reshape(rows, -1) for values in (expected, actual))
        powers, others = np.vecdot(a, a), np.vecdot(b, b)
        self.count += int(real.sum())
        self.total += float(a.sum())
        self.power += float(powers.sum())
        self.noise += float(np.square(a - b).sum())
        audible = (powers > 1e-4 * powers.mean()) & (a.shape[1] >= _MIN_VALUES)
        self.cosines += np.nan_to_num(np.vecdot(a, b) / np.sqrt(powers * others))[audible].tolist()

    def result(self, name: str) -> OutputQuality:
        # An offset carries no information, and would flatter the ratio.
        offset = self.total**2 / self.count if self.count >= _MIN_VALUES else 0.0
        ratio = self.noise / max(self.power - offset, 1e-6 * self.power, 1e-30)
        cosine = min(1.0, *self.cosines) if self.cosines else None
        loss = max(ratio / 2, 0.0 if cosine is None else 1 - cosine)
        return OutputQuality(name, loss, self.count, cosine=cosine, snr=-10 * math.log10(ratio) if ratio else math.inf)


class _Cache(_Signal):
    """Keys and values matter only through later logits, which average their errors away."""

    def result(self, name: str) -> OutputQuality:
        whole = super().result(name)
        return replace(whole, loss=whole.loss * _CACHE_WEIGHT)


class Tally:
    """Compares two models' outputs, one feed at a time."""

    def __init__(self, inputs: list[Input]) -> None:
        self._inputs = inputs
        self._measures: dict[str, _Labels | _Scores | _Signal] = {}
        self._problems: dict[str, str] = {}

    def add(self, feed: Values, expected: Values, actual: Values) -> None:
        for name, value in expected.items():
            if name not in actual:  # scores, where the other model has no Sigmoid of its own
                continue
            if problem := unmeasurable(value, actual[name]):
                self._problems.setdefault(name, problem)
            elif not _is_silent(name, expected, actual):
                for old, new in zip(arrays_in(value), arrays_in(actual[name])):
                    if old.size:
                        self._add(name, feed, np.atleast_1d(old), np.atleast_1d(new))

    def add_hard(self, expected: Values, actual: Values) -> None:
        """On a feed unlike real ones, a size that the model computes may differ, and only overflow counts."""
        for name, value in expected.items():
            if unmeasurable(value, actual.get(name)) == _NOT_FINITE:
                self._problems.setdefault(name, _NOT_FINITE)

    @property
    def is_sound(self) -> bool:
        return not self._problems

    def _add(self, name: str, feed: Values, expected: np.ndarray, actual: np.ndarray) -> None:
        mask = padding_mask(self._inputs, feed)
        padded = np.array(False) if mask is None else at_tokens(mask == 0, expected, self._inputs, feed)
        with np.errstate(all="ignore"):
            if name not in self._measures:
                self._measures[name] = self._measure_for(name, expected)
            self._measures[name].add(expected, actual, np.broadcast_to(~padded, expected.shape))

    def _measure_for(self, name: str, values: np.ndarray) -> _Labels | _Scores | _Signal:
        if not is_float(values.dtype):
            return _Labels()
        if values.shape[-1] > 1 and not name.endswith(_SCORES) and values.ndim in (2, 3):
            if values.min() >= 0 and np.allclose(values.sum(axis=-1, dtype=np.float64), 1, atol=2e-3):
                return _Scores(are_probabilities=True)
            if are_logits(name, values, self._inputs):
                return _Scores(are_probabilities=False)
        is_cache = values.ndim >= 4 and token_input(self._inputs) and re.search("present|past|cache", str(name))
        return _Cache() if is_cache else _Signal()

    def results(self) -> list[OutputQuality]:
        """The worst first."""
        found = {name: measure.result(str(name)) for name, measure in self._measures.items()}
        found |= {name: OutputQuality(str(name), math.inf, problem=why) for name, why in self._problems.items()}
        return sorted(found.values(), key=lambda output: -output.loss)


def with_scores(model: Snapshot) -> Snapshot:
    """The model with a further output for each that a Sigmoid gives.

    Where a detector finds nothing, its probabilities are all but zero and hold only rounding. Its scores still tell.
    """
    makers, added = {name: node for node in model.proto.graph.node for name in node.output}, []
    for info in model.proto.graph.output:
        node = makers.get(info.name)
        while node is not None and node.op_type in ("Cast", "Identity") and node.input:
            node = makers.get(node.input[0])
        if node is not None and node.op_type == "Sigmoid" and info.name + _SCORES not in makers:
            added.append(onnx.helper.make_node("Identity", node.input, [info.name + _SCORES]))
    if added:
        model = model.copy()
        model.proto.graph.node.extend(added)
        model.proto.graph.output.extend(onnx.ValueInfoProto(name=node.output[0]) for node in added)
    return model


def _is_silent(name: str, *answers: Values) -> bool:
    return all(name + _SCORES in outputs and np.max(outputs[name], initial=0) < _SILENT for outputs in answers)


def are_logits(name: str, values: np.ndarray, inputs: list[Input]) -> bool:
    """By their name, or by holding one score for each token of the vocabulary."""
    vocabulary = max((ids.limit or 0 for ids in with_role(inputs, Role.TOKENS)), default=0)
    is_state = re.search("hidden|embed|present|state", str(name).lower())
    return "logit" in str(name).lower() or (values.shape[-1] == vocabulary and not is_state)


def unmeasurable(expected: Any, actual: Any) -> str | None:
    """What no budget allows."""
    olds, news = list(arrays_in(expected)), list(arrays_in(actual))
    if [old.shape for old in olds] != [new.shape for new in news]:
        return "has another shape"
    for old, new in zip(olds, news):
        is_finite = not is_float(new.dtype) or np.isfinite(new).all()
        if not is_finite and (~np.isfinite(new) & ~np.isnan(old) & (new != old)).any():
            return _NOT_FINITE
    return None
