"""Left padding. A causal model's padded tokens see no real token, so what it outputs there has no meaning."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..promise import Values
from ..protos.roles import Input, Role, token_input
from .compare import is_float


def without_padding(expected: Any, actual: Any, feed: Values, inputs: list[Input]) -> tuple[Any, Any]:
    """Both outputs with zeros at left-padded tokens, and where the expected one is NaN.

    A model that masks with minus infinity turns a row that is masked whole into NaN, which spreads to real tokens.
    """
    both_floats = all(isinstance(each, np.ndarray) and is_float(each.dtype) for each in (expected, actual))
    if both_floats and expected.shape == actual.shape:
        undefined = np.isnan(expected)
        expected, actual = (np.where(undefined, np.zeros((), each.dtype), each) for each in (expected, actual))
    return _blank_left_padding(expected, feed, inputs), _blank_left_padding(actual, feed, inputs)


def _blank_left_padding(output: Any, feed: Values, inputs: list[Input]) -> Any:
    """`output` with zeros at the tokens that come before their row's first real one."""
    mask = next((feed[each.name] for each in inputs if each.role is Role.MASK and feed[each.name].ndim == 2), None)
    tokens = token_input(inputs)
    if mask is None or tokens is None or not isinstance(output, np.ndarray) or output.ndim < 2:
        return output
    padded = np.cumsum(mask != 0, axis=1) == 0
    # [batch, tokens, ...] for logits and states; [..., batch, heads, tokens, size] for a cache
    batch_axis, token_axis = (0, 1) if output.ndim <= 3 else (output.ndim - 4, output.ndim - 2)
    length = output.shape[token_axis]
    if output.shape[batch_axis] != len(padded) or length not in (padded.shape[1], *feed[tokens.name].shape[1:2]):
        return output
    shape = [1] * output.ndim
    shape[batch_axis], shape[token_axis] = len(padded), length
    return np.where(padded[:, padded.shape[1] - length :].reshape(shape), np.zeros((), output.dtype), output)
