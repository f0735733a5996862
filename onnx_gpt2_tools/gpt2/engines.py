"""What gives logits, and two such engines: weights in NumPy, and a model file run as it is."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from ..errors import RefusedError
from ..promise import Values
from ..signature.convention import Cache, Convention
from .model import GPT2
from .reference import NumPyGPT2

Tokens = Sequence[int]
RunFile = Callable[[Values], Values]


@dataclass(frozen=True)
class Limits:
    vocabulary: int
    context: int | None  # the most tokens it can read, if known
    fixed: bool = False  # the context is the file's fixed length, and the weights may allow more
    may_be_gpt2: bool = True  # else a vocabulary of about GPT-2's size says nothing about its tokenizer

    def remedy(self, needed: int) -> str:
        advice = f"`convert --to tflite --length {needed}` or more, or `--to onnx` for any length"
        return f" If its position table is long enough, write it again with {advice}." if self.fixed else ""


class Engine(ABC):
    @abstractmethod
    def next_logits(self, tokens: Tokens, cache: Cache | None) -> tuple[np.ndarray, Cache | None]:
        """The logits that follow `tokens`. `cache` is from the last call, on the start of the same tokens."""

    @abstractmethod
    def ending_logits(self, context: Tokens, endings: Sequence[Tokens]) -> tuple[np.ndarray, list[np.ndarray]]:
        """Logits [rows, vocabulary], and for each ending, the row that predicts each of its tokens."""


def _padded(sequences: Sequence[Tokens]) -> np.ndarray:
    longest = max(1, *map(len, sequences))
    return np.array([[*tokens, *[0] * (longest - len(tokens))] for tokens in sequences], np.int64)


def _end_to_end(parts: Sequence[np.ndarray]) -> tuple[np.ndarray, list[np.ndarray]]:
    """Join the context's last row and each ending's own rows, and say where each ending's predictions lie."""
    ends = np.cumsum([len(part) for part in parts])
    return np.concatenate(parts), [np.r_[0, start:end] for start, end in pairwise(ends)]


class NumPyEngine(Engine):
    def __init__(self, model: GPT2) -> None:
        self._reference = NumPyGPT2(model, keep=True)

    def next_logits(self, tokens: Tokens, cache: Cache | None) -> tuple[np.ndarray, Cache]:
        seen, past = cache or (0, None)
        hidden, present = self._reference.hidden(np.array([tokens[seen:]]), past)
        return self._reference.head(hidden[0, -1]), Cache(len(tokens), present)

    def ending_logits(self, context: Tokens, endings: Sequence[Tokens]) -> tuple[np.ndarray, list[np.ndarray]]:
        before, past = self._reference.hidden(np.array([context]))
        inputs = [ending[:-1] for ending in endings]
        after = before[[0] * len(inputs)]
        if any(inputs):
            after, _ = self._reference.hidden(_padded(inputs), [layer.repeat(len(inputs), axis=1) for layer in past])
        hidden, rows = _end_to_end([before[0, -1:], *(row[: len(fed)] for row, fed in zip(after, inputs))])
        return self._reference.head(hidden), rows


class FileEngine(Engine):
    """An ONNX or TFLite file, called as its convention allows."""

    def __init__(self, run: RunFile, convention: Convention, output: str, limits: Limits, where: object) -> None:
        self.limits = limits
        self._run = run
        self._convention = convention
        self._output = output
        self._where = where

    def _forward(self, tokens: np.ndarray, cache: Cache | None, every: bool = True) -> tuple[np.ndarray, Cache | None]:
        """[rows, count] -> [rows, count, vocabulary]. Unless `every` is set, the last token's logits may come alone."""
        convention = self._convention
        rows, count = tokens.shape
        if convention.length == 1 and count > 1:
            steps = []
            for column in tokens.T:
                logits, cache = self._forward(column[:, None], cache)
                steps.append(logits)
            return np.concatenate(steps, axis=1), cache
        outputs = self._run(convention.feed(tokens, cache))
        logits = outputs[self._output].reshape(convention.batch or rows, -1, self.limits.vocabulary)[:rows]
        fed = convention.length or count
        if logits.shape[1] != fed and (every or fed != count):
            raise RefusedError(
                f"{self._where} gives logits for its last token alone, and others are needed. "
                "Use `convert --to onnx` or `--engine numpy`."
            )
        seen = cache.length if cache else 0
        return logits[:, :count], convention.cache(outputs, seen + count) if convention.caches else None

    def next_logits(self, tokens: Tokens, cache: Cache | None) -> tuple[np.ndarray, Cache | None]:
        logits, cache = self._forward(np.array([tokens[cache.length if cache else 0 :]]), cache, every=False)
        return logits[0, -1], cache

    def ending_logits(self, context: Tokens, endings: Sequence[Tokens]) -> tuple[np.ndarray, list[np.ndarray]]:
        first, cache = self.next_logits(context, None) if self._convention.caches else (None, None)
        lead = [] if cache else [*context]
        size = self._convention.batch or len(endings)
        parts = []
        for start in range(0, len(endings), size):
            inputs = [[*lead, *ending[:-1]] for ending in endings[start : start + size]]
            if not any(inputs):
                parts += [np.empty((0, self.limits.vocabulary), np.float32)] * len(inputs)
                continue
            logits, _ = self._forward(_padded(inputs), cache)
            first = logits[0, len(lead) - 1] if lead else first
            parts += [row[len(lead) : len(fed)] for row, fed in zip(logits, inputs)]
        assert first is not None
        return _end_to_end([first[None], *parts])
