"""`hellaswag`: how often a model finds the true ending of a text the likeliest of four."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ..adapters.sources import ModelSource
from ..errors import InputError, RefusedError
from ..storage.reading import PathLike
from ..text import listing
from .engines import Engine
from .hellaswag_rows import RULES, Question, Row, read_rows
from .loading import LanguageModel, Notify, load
from .model import GPT2


@dataclass
class Score:
    rule: str
    lines: list[int] = field(default_factory=list)  # where each row is in the file
    labels: list[int] = field(default_factory=list)
    choices: list[int] = field(default_factory=list)  # by the normalised score
    raw_choices: list[int] = field(default_factory=list)  # by the summed score
    seconds: float = 0.0

    @property
    def acc(self) -> float:
        return float(np.equal(self.raw_choices, self.labels).mean())

    @property
    def acc_norm(self) -> float:
        return float(np.equal(self.choices, self.labels).mean())

    def standard_error(self, accuracy: float) -> float:
        return math.sqrt(accuracy * (1 - accuracy) / max(1, len(self.labels) - 1))

    def disagreements(self, other: Score) -> list[int]:
        """The rows, counted from 0, on which the two normalised choices differ."""
        return [row for row, pair in enumerate(zip(self.choices, other.choices, strict=True)) if pair[0] != pair[1]]

    def to_dict(self) -> dict[str, object]:
        return {
            "rule": self.rule,
            "rows": len(self.labels),
            "acc": self.acc,
            "acc_stderr": self.standard_error(self.acc),
            "acc_norm": self.acc_norm,
            "acc_norm_stderr": self.standard_error(self.acc_norm),
            "rows_per_second": len(self.labels) / self.seconds,
            "choices": self.choices,
        }


def hellaswag(
    source: ModelSource | GPT2 | LanguageModel,
    data: PathLike,
    rule: str = "lm-eval",
    limit: int | None = None,
    *,
    tokenizer: PathLike | None = None,
    engine: str = "auto",
    progress: Callable[[Score, int], None] | None = None,
    notify: Notify | None = None,
) -> Score:
    """Score the first `limit` rows of the file `data`. `progress` gets the score so far and the number of rows."""
    rows = checked_rows(data, rule, limit)
    model = load(source, tokenizer, engine, notify)
    runner = model.engine(False)
    began = time.perf_counter()
    questions = questions_for(model, rows, rule)
    score = Score(rule)
    for row, question in zip(rows, questions):
        summed = losses(runner, question)
        normalised = [loss / length if length else math.inf for loss, length in zip(summed, question.lengths)]
        score.lines.append(row.line)
        score.labels.append(row.label)
        score.raw_choices.append(int(np.argmin(summed)))
        score.choices.append(int(np.argmin(normalised)))
        score.seconds = time.perf_counter() - began
        if progress:
            progress(score, len(rows))
    return score


def checked_rows(data: PathLike, rule: str, limit: int | None) -> list[Row]:
    if rule not in RULES:
        raise InputError(f"There is no rule {rule!r}. Choose from {listing(RULES)}.")
    if limit is not None and limit < 1:
        raise InputError(f"The limit must be 1 or more, not {limit}.")
    return read_rows(Path(data), limit)


def questions_for(model: LanguageModel, rows: list[Row], rule: str) -> list[Question]:
    """The rows as tokens, if the longest fits the model."""
    questions = [_question(row, rule, model) for row in rows]
    limits = model.limits
    needs = [len(question.context) + max(1, *map(len, question.endings)) - 1 for question in questions]
    if limits.context is not None and (needed := max(needs)) > limits.context:
        fault = rows[needs.index(needed)].fault(
            f"the row needs {needed} tokens, and the model reads at most {limits.context}"
        )
        raise InputError(f"{fault} Cutting it would change the score.{limits.remedy(needed)}")
    return questions


def _question(row: Row, rule: str, model: LanguageModel) -> Question:
    def encode(text: str) -> list[int]:
        try:
            return model.tokenizer.encode(text)
        except InputError as error:
            raise row.fault(str(error).rstrip(".")) from error

    question = RULES[rule](row, encode)
    if not question.context:
        raise row.fault("its context is empty")
    return question


def losses(engine: Engine, question: Question) -> list[float]:
    """Each ending's summed negative log-likelihood. One that was cut away altogether can never win."""
    logits, predicting = engine.ending_logits(question.context, question.endings)
    totals = np.array([_log_sum_exp(row) for row in logits])  # row by row, which stays in the CPU's cache
    if not np.isfinite(totals).all():
        raise RefusedError("The model's logits are not finite. Its weights may hold NaN.")
    return [
        float((totals[rows] - logits[rows, ending]).sum()) if ending else math.inf
        for rows, ending in zip(predicting, question.endings)
    ]


def _log_sum_exp(row: np.ndarray) -> float:
    largest = float(row.max())
    return largest + math.log(np.exp(row.astype(np.float32, copy=False) - largest).sum())
