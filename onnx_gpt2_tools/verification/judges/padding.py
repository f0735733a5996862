"""Left padding. A causal model's padded tokens see no real token, so what it outputs there has no meaning."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...promise import Values
from ...signature.roles import Input, Role, token_input, with_role
from . import Observation, judge, within_rounding
from .compare import Deviation, is_float


@dataclass(frozen=True)
class AtRealTokens:
    """If only left-padded tokens differ, or values that were NaN: passes them if that is `allowed`, or else says so.

    A model that masks with minus infinity turns a row that is masked whole into NaN, which spreads to real tokens.
    """

    inputs: list[Input]
    allowed: bool

    def __call__(self, seen: Observation, so_far: Deviation) -> Deviation:
        expected = seen.expected
        actual = seen.actual
        if not (isinstance(expected, np.ndarray) and isinstance(actual, np.ndarray) and expected.shape == actual.shape):
            return so_far
        ignored = self._padded_tokens(expected, seen.feed)
        if is_float(expected.dtype):
            ignored = ignored | np.isnan(expected)
        if not np.any(ignored):
            return so_far
        elsewhere = judge(_with_zeros_at(ignored, seen), [within_rounding])
        if not elsewhere.passes:
            return so_far
        if self.allowed:
            note = f"output {seen.output!r} differs at left-padded positions or where it was NaN, and matches elsewhere"
            return replace(elsewhere, note=note)
        hint = "Only left padding or NaNs differ here; --ignore-padding allows that"
        return replace(so_far, detail=f"{so_far.detail}. {hint}")

    def _padded_tokens(self, output: np.ndarray, feed: Values) -> np.ndarray:
        """Where `output` is about a token that comes before its row's first real one, in dims that broadcast."""
        mask = padding_mask(self.inputs, feed)
        if mask is None:
            return np.array(False)
        real_tokens_so_far = np.cumsum(mask != 0, axis=1)
        return at_tokens(real_tokens_so_far == 0, output, self.inputs, feed)


def _with_zeros_at(ignored: np.ndarray, seen: Observation) -> Observation:
    def blank(values: Any) -> Any:
        if values.shape != seen.expected.shape:
            return values
        return np.where(ignored, np.zeros((), values.dtype), values)

    def nudged() -> list[Any]:
        return [blank(values) for values in seen.nudged()]

    return replace(seen, expected=blank(seen.expected), actual=blank(seen.actual), nudged=nudged)


def padding_mask(inputs: list[Input], feed: Values) -> np.ndarray | None:
    masks = (feed[mask.name] for mask in with_role(inputs, Role.MASK) if np.ndim(feed.get(mask.name, 0)) == 2)
    return next(masks, None)


def at_tokens(chosen: np.ndarray, output: np.ndarray, inputs: list[Input], feed: Values) -> np.ndarray:
    """Where `output` is about the tokens that are `chosen` [batch, tokens], in dims that broadcast."""
    nowhere = np.array(False)
    tokens = token_input(inputs)
    if tokens is None or output.ndim < 2:
        return nowhere
    if output.ndim <= 3:  # logits and states: [batch, tokens, ...]
        batch_axis = 0
        token_axis = 1
    else:  # a cache: [..., batch, heads, tokens, size]
        batch_axis = output.ndim - 4
        token_axis = output.ndim - 2
    batch, all_tokens = chosen.shape
    length = output.shape[token_axis]
    # An output is about all the tokens, or only about the new ones, which come last.
    is_about_tokens = length == all_tokens or feed[tokens.name].shape[1:2] == (length,)
    if output.shape[batch_axis] != batch or not is_about_tokens or length > all_tokens:
        return nowhere
    shape = [1] * output.ndim
    shape[batch_axis] = batch
    shape[token_axis] = length
    return chosen[:, all_tokens - length :].reshape(shape)
