"""GPT-2's network, written once. ONNX, TensorFlow.js and TFLite each supply the operations."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Generic, TypeVar

from .model import GPT2, POSITIONS, TOKENS

T = TypeVar("T")  # a value in the graph being written
HIDDEN = -1e30  # added to an attention score to hide a token; finite, so that a row of them gives no NaN


class Network(ABC, Generic[T]):
    def __init__(self, model: GPT2) -> None:
        self.model = model
        self.config = model.config

    def logits(self, tokens: T, positions: T, mask: T) -> T:
        """`mask` is added to the attention scores."""
        x = self.op("Add", self.embed(TOKENS, tokens), self.embed(POSITIONS, positions))
        for layer in range(self.config.layers):
            h = f"h.{layer}"
            qkv = self.linear(self.norm(x, f"{h}.ln_1"), f"{h}.attn.c_attn")
            x = self.op("Add", x, self.linear(self.attend(qkv, mask, layer), f"{h}.attn.c_proj"))
            inner = self.activate(self.linear(self.norm(x, f"{h}.ln_2"), f"{h}.mlp.c_fc"))
            x = self.op("Add", x, self.linear(inner, f"{h}.mlp.c_proj"))
        return self.head(self.norm(x, "ln_f"))

    def activate(self, x: T) -> T:
        match self.config.activation:
            case "relu":
                return self.op("Relu", x)
            case "silu":
                return self.op("Mul", x, self.op("Sigmoid", x))
        return self.gelu(x, approximate=self.config.activation == "gelu_new")

    @abstractmethod
    def op(self, kind: str, *inputs: T | float) -> T:
        """An operation with no attributes, under its ONNX name."""

    @abstractmethod
    def embed(self, table: str, indices: T) -> T: ...

    @abstractmethod
    def norm(self, x: T, name: str) -> T: ...

    @abstractmethod
    def linear(self, x: T, name: str) -> T: ...

    @abstractmethod
    def attend(self, qkv: T, mask: T, layer: int) -> T: ...

    @abstractmethod
    def gelu(self, x: T, approximate: bool) -> T: ...

    @abstractmethod
    def head(self, x: T) -> T: ...


class UnfusedNetwork(Network[T]):
    """For runtimes with no fused normalisation or attention."""

    def norm(self, x: T, name: str) -> T:
        x = self.op("Sub", x, self.mean(x))
        x = self.op("Mul", x, self.op("Rsqrt", self.op("Add", self.mean(self.op("Mul", x, x)), self.config.epsilon)))
        return self.op("Add", self.op("Mul", x, self.weight(f"{name}.weight")), self.weight(f"{name}.bias"))

    def attend(self, qkv: T, mask: T, layer: int) -> T:
        config = self.config
        queries, keys, values = (
            self.swap_heads_and_tokens(self.per_token(part, config.heads, config.head_width))
            for part in self.thirds(qkv)
        )
        scores = self.matmul(self.op("Mul", queries, config.scale(layer)), keys, transposed=True)
        mixed = self.matmul(self.op("Softmax", self.op("Add", scores, mask)), values)
        return self.per_token(self.swap_heads_and_tokens(mixed), config.width)

    @abstractmethod
    def weight(self, name: str) -> T: ...

    @abstractmethod
    def mean(self, x: T) -> T:
        """Over the last axis, which is kept."""

    @abstractmethod
    def thirds(self, x: T) -> list[T]: ...

    @abstractmethod
    def per_token(self, x: T, *sizes: int) -> T:
        """Reshape to [batch, length, *sizes]."""

    @abstractmethod
    def swap_heads_and_tokens(self, x: T) -> T: ...

    @abstractmethod
    def matmul(self, first: T, second: T, transposed: bool = False) -> T: ...
