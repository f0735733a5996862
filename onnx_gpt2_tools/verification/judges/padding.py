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
        expected, actual = seen.expected, seen.actual
        if not (isinstance(expected, np.ndarray) and isinstance(actual, np.ndarray) and expected.shape == actual.shape):
            return so_far
        ignored = self._padded_tokens(expected, seen.feed) | (is_float(expected.dtype) and np.isnan(expected))
        if not np.any(ignored):
            return so_far

        def blank(values: Any) -> Any:
            return np.where(ignored, np.zeros((), values.dtype), values) if values.shape == expected.shape else values

        blanked = replace(
            seen, expected=blank(expected), actual=blank(actual), nudged=lambda: [*map(blank, seen.nudged())]
        )
        found = judge(blanked, [within_rounding])
        if found.passes and self.allowed:
            note = f"output {seen.output!r} differs at left-padded positions or where it was NaN, and matches elsewhere"
            return replace(found, note=note)
        hint = ". Only left padding or NaNs differ here; --ignore-padding allows that" if found.passes else ""
        return replace(so_far, detail=so_far.detail + hint)

    def _padded_tokens(self, output: np.ndarray, feed: Values) -> np.ndarray:
        """Where `output` is about a token that comes before its row's first real one, in dims that broadcast."""
        mask = padding_mask(self.inputs, feed)
        if mask is None:
            return np.array(False)
        return at_tokens(np.cumsum(mask != 0, axis=1) == 0, output, self.inputs, feed)


def padding_mask(inputs: list[Input], feed: Values) -> np.ndarray | None:
    masks = (feed[mask.name] for mask in with_role(inputs, Role.MASK) if np.ndim(feed.get(mask.name, 0)) == 2)
    return next(masks, None)


def at_tokens(chosen: np.ndarray, output: np.ndarray, inputs: list[Input], feed: Values) -> np.ndarray:
    """Where `output` is about the tokens that are `chosen` [batch, tokens], in dims that broadcast."""
    tokens, nowhere = token_input(inputs), np.array(False)
    if tokens is None or output.ndim < 2:
        return nowhere
    # [batch, tokens, ...] for logits and states; [..., batch, heads, tokens, size] for a cache
    batch_axis, token_axis = (0, 1) if output.ndim <= 3 else (output.ndim - 4, output.ndim - 2)
    length = output.shape[token_axis]
    if output.shape[batch_axis] != len(chosen) or length not in (chosen.shape[1], *feed[tokens.name].shape[1:2]):
        return nowhere
    shape = [1] * output.ndim
    shape[batch_axis], shape[token_axis] = len(chosen), length
    return chosen[:, chosen.shape[1] - length :].reshape(shape) if length <= chosen.shape[1] else nowhere
