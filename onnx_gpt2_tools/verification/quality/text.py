"""A language model writes the text that it is measured on."""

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

_CACHED_PASSAGES, _PASSAGES = (32, 24), (16, 16)  # how many are sampled at once, and their length
RUN_OVERHEAD = 12  # reading the weights takes as long as so many tokens do
_LENGTHS = (128, 64, 32, 16, 8, 4)  # of a row, in which passages are joined as documents are in training
_WORK_PER_TOKEN = 4e9  # tokens run times the weights' bytes, for each token that is asked for
_MIN_TOKENS = 128
_PROBE = np.array([[1, 2, 1], [1, 2, 0]])


class Writer:
    def __init__(self, program: Program, inputs: list[Input], convention: Convention) -> None:
        """Raises RunFailure or LookupError, unless the model predicts the next token."""
        self._program, self._inputs, self._convention = program, inputs, convention
        self._random, self._unused = np.random.default_rng(0), np.zeros(0, np.int64)
        self._logits, (_, *positions, width) = self._find_logits()
        self._vocabulary = min(width, convention.tokens.limit or width)
        # Without a cache or a free batch, each token would cost a whole run. Passages then share a row as they grow.
        shares_rows = convention.batch and not convention.caches and math.prod(positions) > 1
        lengths = [convention.length] if convention.length else _LENGTHS[not shares_rows :]
        longest = next((size for size in lengths if self._takes(np.zeros((1, size), np.int64))), _PROBE.shape[1])
        self._length = convention.length or min(longest, _LENGTHS[1])
        rows, length = _CACHED_PASSAGES if convention.caches else _PASSAGES
        self._passage = min(length, longest)
        self._per_row = longest // self._passage if shares_rows else 1
        self._rows = convention.batch or rows

    @classmethod
    def of(cls, program: Program, inputs: list[Input]) -> Writer | None:
        with suppress(RefusedError, RunFailure, LookupError):
            convention = Convention.of_onnx(program.source.proto, "")
            if (convention.length or 3) >= 3:
                return cls(program, inputs, convention)
        return None

    def _find_logits(self) -> tuple[str, tuple[int, ...]]:
        """The name and shape of an output that scores the whole vocabulary, and sees no later token."""
        first, second = (self._run(row[None]) for row in _PROBE)
        outputs = Outputs(self._program.source, self._inputs)
        for name in self._convention.results:
            old, new = first[name], second[name]
            if np.ndim(old) in (2, 3) and outputs.scores_tokens(name, old):
                looks_ahead = old[0].size > old.shape[-1] and not np.allclose(old[:, :2], new[:, :2], 1e-3, 1e-3)
                if not looks_ahead:
                    return name, old.shape
        raise LookupError

    def _run(self, tokens: np.ndarray, cache: Cache | None = None) -> Values:
        return self._program.run(self._convention.feed(tokens, cache))

    def _takes(self, tokens: np.ndarray) -> bool:
        try:
            self._run(tokens)
        except (Aborted, LoadFailure):
            raise
        except RunFailure:
            return False
        return True

    def feeds(self, count: int, tell: Callable[[str], None]) -> Iterator[Values]:
        """About `count` fresh tokens, or fewer where each is dear. One feed has masked ones, and one a filled cache."""
        convention = self._convention
        batch, passages = convention.batch or 2, self._rows * self._per_row
        run_length = convention.length or (1 if convention.caches else self._per_row * self._passage / 2)
        runs_per_token = (self._rows * run_length + RUN_OVERHEAD) / passages
        affordable = count * _WORK_PER_TOKEN / (runs_per_token * max(1, self._program.source.weight_bytes()))
        size = batch * self._length
        count = size * math.ceil(max(min(count, affordable), _MIN_TOKENS) / size)
        while len(self._unused) < count:
            tell(f"sampling text: {len(self._unused):,} of {count:,} tokens")
            self._unused = np.append(self._unused, self._passages(passages))
        text, self._unused = np.split(self._unused, [count])
        for number, tokens in enumerate(text.reshape(-1, batch, self._length)):
            if number == 0 and not self._counts_its_mask:
                yield self._masked(convention.feed(tokens))
            elif number == 1 and convention.caches:
                yield from map(self._after_a_cache, tokens[:, None] if self._counts_its_mask else [tokens])
            else:
                yield convention.feed(tokens)

    @property
    def _counts_its_mask(self) -> bool:
        """GroupQueryAttention takes a mask's sum for the text's length, and only one row of tokens after a cache."""
        return self._program.source.census.has({"com.microsoft.GroupQueryAttention"})

    def _after_a_cache(self, tokens: np.ndarray) -> Values:
        past = max(1, self._length // 8)
        cache = self._convention.cache(self._run(tokens[:, :past]), past)
        return self._convention.feed(tokens[:, past:], cache)

    def _masked(self, feed: Values) -> Values:
        """Not the first ones: a model that counts its own positions is erratic without its first token."""
        for mask in with_role(self._inputs, Role.MASK):
            if feed[mask.name].ndim == 2:
                feed[mask.name][0, self._length // 4 : self._length // 3 + 1] = 0
        return feed

    def _passages(self, count: int) -> np.ndarray:
        """Each begins with a random token, and goes on at a temperature of 1."""
        tokens, cache = self._random.integers(self._vocabulary, size=(count, self._passage)), None
        for known in range(1, self._passage):
            new = tokens[:, cache.length if cache else 0 : known]
            outputs = self._run(new.reshape(self._rows, -1), cache)
            cache = self._convention.cache(outputs, known) if self._convention.caches else None
            logits = outputs[self._logits].reshape(self._rows, -1, outputs[self._logits].shape[-1])
            ends = np.minimum(np.arange(1, self._per_row + 1) * new.shape[1], logits.shape[1]) - 1
            last = np.nan_to_num(logits[:, ends, : self._vocabulary].reshape(count, -1).astype(np.float32), copy=False)
            with np.errstate(over="ignore"):
                sums = np.exp(last - last.max(axis=1, keepdims=True)).cumsum(axis=1)
            tokens[:, known] = (sums < sums[:, -1:] * self._random.random((count, 1), np.float32)).sum(axis=1)
        return tokens
