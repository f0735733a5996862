"""A language model samples the text that it is measured on, so that the user need give none.

It writes many short passages at once, each from a random first token. The passages are then joined into rows, as
documents are in training, and the rows become feeds.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import suppress

import numpy as np

from ...errors import RefusedError
from ...promise import Values
from ...runtime.process import Aborted, RunFailure
from ...runtime.session import LoadFailure
from ...signature.convention import Cache, Convention
from ...signature.roles import Input, Role, with_role
from ..program import Program
from .outputs import Outputs

RUN_OVERHEAD = 12  # in each run, reading the weights takes as long as so many tokens do

# Without a cache, each new token runs its whole passage again. So there are then fewer passages, and shorter ones.
_PASSAGES_WITH_A_CACHE = 32
_PASSAGE_LENGTH_WITH_A_CACHE = 24
_PASSAGES = 16
_PASSAGE_LENGTH = 16

_FEED_LENGTHS = (64, 32, 16, 8, 4)  # of a row of a feed: the first that the model takes
_SHARED_ROW_LENGTH = 128  # of a row in which several passages grow, if the model takes it
_FEED_ROWS = 2  # where the batch is free
_WORK_PER_TOKEN = 4e9  # tokens run times the weights' bytes, for each token that is asked for
_MIN_TOKENS = 128  # however dear they are

# Two texts that differ only in their last token. A model that predicts the next scores their beginnings alike.
_PROBES = np.array([[1, 2, 1], [1, 2, 0]])
_PROBE_LENGTH = _PROBES.shape[1]
_PROBE_TOLERANCE = 1e-3


class TextSampler:
    def __init__(self, program: Program, inputs: list[Input], convention: Convention) -> None:
        """Raises RunFailure or LookupError, unless the model predicts the next token."""
        self._program = program
        self._inputs = inputs
        self._convention = convention
        self._random = np.random.default_rng(0)
        self._unused = np.zeros(0, np.int64)  # tokens that have been sampled, and are in no feed yet
        self._logits, logits_shape = self._find_logits()
        width = logits_shape[-1]
        self._vocabulary = min(width, convention.tokens.limit or width)

        # Without a cache or a free batch, each token would cost a whole run. Passages then share a row as they grow.
        scores_every_token = math.prod(logits_shape[1:-1]) > 1
        shares_rows = bool(convention.batch) and not convention.caches and scores_every_token
        longest = self._longest_row(shares_rows)
        self._feed_length = convention.length or min(longest, _FEED_LENGTHS[0])
        if convention.caches:
            self._rows = convention.batch or _PASSAGES_WITH_A_CACHE
            self._passage_length = min(_PASSAGE_LENGTH_WITH_A_CACHE, longest)
        else:
            self._rows = convention.batch or _PASSAGES
            self._passage_length = min(_PASSAGE_LENGTH, longest)
        self._passages_per_row = longest // self._passage_length if shares_rows else 1
        self._passage_count = self._rows * self._passages_per_row  # that are written at once

    @classmethod
    def of(cls, program: Program, inputs: list[Input]) -> TextSampler | None:
        """None for a model that cannot sample text."""
        with suppress(RefusedError, RunFailure, LookupError):
            convention = Convention.of_onnx(program.source.proto, "")
            if not convention.length or convention.length >= _PROBE_LENGTH:
                return cls(program, inputs, convention)
        return None

    # Getting to know the model

    def _find_logits(self) -> tuple[str, tuple[int, ...]]:
        """The name and shape of an output that scores the whole vocabulary, and sees no later token."""
        first = self._run(_PROBES[:1])
        second = self._run(_PROBES[1:])
        outputs = Outputs(self._program.source, self._inputs)
        for name in self._convention.results:
            scores = first[name]
            if np.ndim(scores) not in (2, 3) or not outputs.scores_tokens(name, scores):
                continue
            if not _looks_ahead(scores, second[name]):
                return name, scores.shape
        raise LookupError

    def _longest_row(self, shares_rows: bool) -> int:
        if self._convention.length:
            lengths: tuple[int, ...] = (self._convention.length,)
        elif shares_rows:
            lengths = (_SHARED_ROW_LENGTH, *_FEED_LENGTHS)
        else:
            lengths = _FEED_LENGTHS
        return next(filter(self._takes_a_row_of, lengths), _PROBE_LENGTH)

    def _takes_a_row_of(self, length: int) -> bool:
        try:
            self._run(np.zeros((1, length), np.int64))
        except (Aborted, LoadFailure):
            raise
        except RunFailure:
            return False
        return True

    def _run(self, tokens: np.ndarray, cache: Cache | None = None) -> Values:
        return self._program.run(self._convention.feed(tokens, cache))

    # Making feeds

    def feeds(self, count: int, tell: Callable[[str], None]) -> Iterator[Values]:
        """About `count` fresh tokens, or fewer where each is dear. One feed has masked ones, and one a filled cache."""
        batch = self._convention.batch or _FEED_ROWS
        feed_size = batch * self._feed_length
        count = feed_size * math.ceil(self._affordable(count) / feed_size)
        while len(self._unused) < count:
            tell(f"sampling text: {len(self._unused):,} of {count:,} tokens")
            self._unused = np.append(self._unused, self._write_passages())
        text, self._unused = np.split(self._unused, [count])
        for number, tokens in enumerate(text.reshape(-1, batch, self._feed_length)):
            if number == 0 and not self._counts_its_mask:
                yield self._partly_masked(tokens)
            elif number == 1 and self._convention.caches:
                yield from self._after_a_cache(tokens)
            else:
                yield self._convention.feed(tokens)

    def _affordable(self, count: int) -> float:
        if self._convention.length:
            row_length: float = self._convention.length
        elif self._convention.caches:
            row_length = 1
        else:  # on average, as its passages grow
            row_length = self._passages_per_row * self._passage_length / 2
        run_for_each_new_token = (self._rows * row_length + RUN_OVERHEAD) / self._passage_count
        work_for_each = run_for_each_new_token * max(1, self._program.source.weight_bytes())
        affordable = count * _WORK_PER_TOKEN / work_for_each
        return max(min(count, affordable), _MIN_TOKENS)

    @property
    def _counts_its_mask(self) -> bool:
        """GroupQueryAttention takes a mask's sum for the text's length, and only one row of tokens after a cache."""
        return self._program.source.census.has({"com.microsoft.GroupQueryAttention"})

    def _partly_masked(self, tokens: np.ndarray) -> Values:
        """Not at the start of the row: a model that counts its own positions is erratic without its first token."""
        feed = self._convention.feed(tokens)
        hidden = slice(self._feed_length // 4, self._feed_length // 3 + 1)
        for mask in with_role(self._inputs, Role.MASK):
            if feed[mask.name].ndim == 2:
                feed[mask.name][0, hidden] = 0
        return feed

    def _after_a_cache(self, tokens: np.ndarray) -> Iterator[Values]:
        """The first eighth of the tokens is in the cache, and the rest are fed."""
        past = max(1, self._feed_length // 8)
        batches = np.split(tokens, len(tokens)) if self._counts_its_mask else [tokens]
        for rows in batches:
            cache = self._convention.cache(self._run(rows[:, :past]), past)
            yield self._convention.feed(rows[:, past:], cache)

    # Sampling

    def _write_passages(self) -> np.ndarray:
        """[passages, length]. Each begins with a random token."""
        tokens = self._random.integers(self._vocabulary, size=(self._passage_count, self._passage_length))
        cache: Cache | None = None
        for known in range(1, self._passage_length):
            cached = cache.length if cache else 0
            unread = tokens[:, cached:known]
            outputs = self._run(unread.reshape(self._rows, -1), cache)
            if self._convention.caches:
                cache = self._convention.cache(outputs, known)
            tokens[:, known] = self._draw(self._next_token_logits(outputs[self._logits], unread.shape[1]))
        return tokens

    def _next_token_logits(self, logits: np.ndarray, fed_length: int) -> np.ndarray:
        """[passages, vocabulary]: those at the end of each passage, of which a row may hold several."""
        logits = logits.reshape(self._rows, -1, logits.shape[-1])
        ends = np.arange(1, self._passages_per_row + 1) * fed_length
        last_places = np.minimum(ends, logits.shape[1]) - 1  # a model may score only the last token
        scores = logits[:, last_places, : self._vocabulary].reshape(self._passage_count, -1)
        return np.nan_to_num(scores.astype(np.float32), copy=False)

    def _draw(self, logits: np.ndarray) -> np.ndarray:
        """A token for each row, at a temperature of 1."""
        with np.errstate(over="ignore"):
            running_sums = np.exp(logits - logits.max(axis=1, keepdims=True)).cumsum(axis=1)
        thresholds = running_sums[:, -1:] * self._random.random((len(logits), 1), np.float32)
        return np.count_nonzero(running_sums < thresholds, axis=1)


def _looks_ahead(scores: np.ndarray, other_scores: np.ndarray) -> bool:
    """Whether the two probes' scores differ before their last token, as a masked language model's do."""
    scores_one_token = scores[0].size <= scores.shape[-1]
    if scores_one_token:
        return False
    shared = slice(_PROBE_LENGTH - 1)
    return not np.allclose(scores[:, shared], other_scores[:, shared], _PROBE_TOLERANCE, _PROBE_TOLERANCE)
