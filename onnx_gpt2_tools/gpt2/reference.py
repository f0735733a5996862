"""GPT-2 in plain float32 NumPy. It shares no code with the graphs that are checked against it.

Shapes: B rows, T new tokens, P earlier tokens, C width, H heads of width D, V vocabulary.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from .model import GPT2, POSITIONS, TOKENS


def erf(x: np.ndarray) -> np.ndarray:
    """Abramowitz and Stegun's formula 7.1.26, good to 1.5e-7. NumPy has no erf."""
    t = 1 / (1 + 0.3275911 * np.abs(x))
    series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))))
    return np.sign(x) * (1 - series * np.exp(-x * x))


ACTIVATE: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "gelu_new": lambda x: 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))),
    "gelu": lambda x: 0.5 * x * (1 + erf(x / math.sqrt(2))),
    "relu": lambda x: np.maximum(x, 0),
    "silu": lambda x: 0.5 * x * (1 + np.tanh(x / 2)),
}


def softmax(x: np.ndarray) -> np.ndarray:
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def attend(qkv: np.ndarray, heads: int, scale: float, past: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Causal attention: [B, T, 3C] and keys and values [2, B, H, P, D] -> [B, T, C] and [2, B, H, P + T, D]."""
    rows, new = qkv.shape[:2]
    split = qkv.reshape(rows, new, 3, heads, -1).transpose(2, 0, 3, 1, 4)  # [3, B, H, T, D]
    queries = split[0]
    present = split[1:] if past is None else np.concatenate([past, split[1:]], axis=3)
    keys, values = present
    total = keys.shape[2]
    scores = queries @ keys.swapaxes(-1, -2) * scale  # [B, H, T, P + T]
    scores = np.where(np.tri(new, total, total - new, bool), scores, -np.inf)
    return (softmax(scores) @ values).swapaxes(1, 2).reshape(rows, new, -1), present


class NumPyGPT2:
    def __init__(self, model: GPT2, keep: bool = False) -> None:
        """With `keep`, weights that BLAS cannot use where they lie are copied once, and not at each use."""
        self.config = model.config
        self._head = model.head
        self._weight: Callable[[str], np.ndarray] = model.array
        if keep:
            self._weight = {name: np.require(model.array(name), requirements="A") for name in model.weights}.__getitem__

    def hidden(self, tokens: np.ndarray, past: list[np.ndarray] | None = None) -> tuple[np.ndarray, list[np.ndarray]]:
        """[B, T] -> [B, T, C], and each layer's keys and values, to be passed as `past` next time."""
        config = self.config
        present = []
        start = past[0].shape[3] if past else 0
        x = self._weight(TOKENS)[tokens] + self._weight(POSITIONS)[start : start + tokens.shape[1]]
        for layer in range(config.layers):
            h = f"h.{layer}"
            qkv = self._linear(self._norm(x, f"{h}.ln_1"), f"{h}.attn.c_attn")
            mixed, kept = attend(qkv, config.heads, config.scale(layer), past[layer] if past else None)
            present.append(kept)
            x = x + self._linear(mixed, f"{h}.attn.c_proj")
            inner = ACTIVATE[config.activation](self._linear(self._norm(x, f"{h}.ln_2"), f"{h}.mlp.c_fc"))
            x = x + self._linear(inner, f"{h}.mlp.c_proj")
        return self._norm(x, "ln_f"), present

    def head(self, hidden: np.ndarray) -> np.ndarray:
        """[..., C] -> [..., V]"""
        return _times(hidden, self._weight(self._head).T)

    def logits(self, tokens: np.ndarray) -> np.ndarray:
        return self.head(self.hidden(tokens)[0])

    def _norm(self, x: np.ndarray, name: str) -> np.ndarray:
        x = x - x.mean(-1, keepdims=True)
        x = x / np.sqrt((x * x).mean(-1, keepdims=True) + self.config.epsilon)
        return x * self._weight(f"{name}.weight") + self._weight(f"{name}.bias")

    def _linear(self, x: np.ndarray, name: str) -> np.ndarray:
        return _times(x, self._weight(f"{name}.weight")) + self._weight(f"{name}.bias")


def _times(x: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """One product for all rows, so that the matrix is read once."""
    return (x.reshape(-1, x.shape[-1]) @ matrix).reshape(*x.shape[:-1], matrix.shape[1])
