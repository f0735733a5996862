"""The rules for which tokens are kept, and so still computed.

Real tokens always are. But in some rows a model reads padding: a class token at position 0 is padding in a row that
is padded on the left, and a query that sees no real token attends to all alike. Such a row is kept whole, and so
gives just what it gave before, whatever its padded tokens look at.

Each rule is written twice: for the masks on which it is tried, and as nodes.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ....graph.editor import Builder
from ..flow.resizing import LAST_ENTRY


@dataclass(frozen=True)
class Keeping:
    """Both functions take the real tokens, [batch, tokens], and give the rows that are kept whole, [batch, 1]."""

    whole_rows: str  # in words; empty if there are none
    of_array: Callable[[np.ndarray], np.ndarray]  # from booleans
    of_value: Callable[[Builder, ir.Value], ir.Value] | None  # from ones and zeros of int64

    def skipped(self, real: np.ndarray) -> np.ndarray:
        return ~real & ~self.of_array(real)


def is_empty(op: Builder, real: ir.Value) -> ir.Value:
    return op.Equal(op.ReduceSum(real, axes=[1]), 0)


def _starts_padded(op: Builder, real: ir.Value) -> ir.Value:
    return op.Equal(op.Slice(real, [0], [1], [1]), 0)


def _ends_padded(op: Builder, real: ir.Value) -> ir.Value:
    return op.Equal(op.Slice(real, [LAST_ENTRY.start], [LAST_ENTRY.end], [1]), 0)


def _is_irregular(op: Builder, real: ir.Value) -> ir.Value:
    padded_so_far = op.CumSum(op.Sub(1, real), 1)
    has_late_tokens = op.Greater(op.ReduceSum(op.Mul(padded_so_far, real), axes=[1]), 0)
    return op.Or(has_late_tokens, is_empty(op, real))


def _empty_rows(real: np.ndarray) -> np.ndarray:
    return real.sum(axis=1, keepdims=True) == 0


def _irregular_rows(real: np.ndarray) -> np.ndarray:
    follows_padding = np.cumsum(~real, axis=1) > 0
    return (real & follows_padding).any(axis=1, keepdims=True) | _empty_rows(real)


# In the order in which they are tried: those that skip most come first.
KEEPINGS = [
    Keeping("", lambda real: np.zeros((len(real), 1), bool), None),
    Keeping("a row with no real token", _empty_rows, is_empty),
    Keeping("a row whose first token is padding", lambda real: ~real[:, :1], _starts_padded),
    Keeping("a row whose last token is padding", lambda real: ~real[:, -1:], _ends_padded),
    Keeping("a row that is not real tokens followed by padding", _irregular_rows, _is_irregular),
]
