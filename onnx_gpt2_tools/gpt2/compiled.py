"""Weights compiled to our own ONNX graph, in a form that computes no more than is asked for."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ..adapters import bridge
from ..promise import Values
from ..signature.convention import Cache
from . import int8
from .engines import Engine, Tokens
from .formats.onnx_writing import FLOAT, INT, Graph
from .model import GPT2
from .network import HIDDEN
from .runners import in_onnx_runtime

_ROWS_AT_ONCE = 32  # a larger copy would need fresh pages, which cost more than the product


class _ChosenRowsGraph(Graph):
    """Takes any additive `mask`, and gives logits for the tokens in `rows` alone."""

    def __init__(self, model: GPT2) -> None:
        super().__init__(model, cache=True)
        tokens, positions = (self.input(name, INT, 1, "sequence_length") for name in ("input_ids", "position_ids"))
        mask = self.input("mask", FLOAT, "sequence_length", self.total)
        self._rows = self.input("rows", INT, "rows")
        self.output(self.logits(tokens, positions, mask), "logits", "rows", self.config.vocabulary)

    def head(self, x: ir.Value) -> ir.Value:
        return super().head(self.op("Gather", x, self._rows, axis=1))


class _Int8HeadGraph(_ChosenRowsGraph):
    """Gives rough logits from an int8 head, the most that each can be off, and the hidden state to settle them."""

    def head(self, x: ir.Value) -> ir.Value:
        config = self.config
        matrix = self.model.array(self.model.head)
        x = self.op("Flatten", self.op("Gather", x, self._rows, axis=1), axis=2)
        self.output(x, "hidden", "rows", config.width)
        values, steps = int8.rounded(matrix)
        columns = int8.outliers(self.model)
        others = self.op("Mul", x, int8.without(columns, config.width))
        codes, step, zero = self.nodes("DynamicQuantizeLinear", [others], 3)
        # Unsigned on both sides: with signed weights, the sums saturate on CPUs that lack VNNI.
        sums = self.op("MatMulInteger", codes, (values.view(np.uint8) ^ 128).T, zero, np.array(128, np.uint8))
        logits = self.op("Mul", self.op("Mul", self.op("Cast", sums, to=FLOAT), steps), step)
        # Rounding moves a vector by at most `reach` steps, so by Cauchy-Schwarz it moves x.w by at most
        # reach * (|x| * w's step + x's step * |rounded w|).
        reach = 0.51 * math.sqrt(config.width)
        lengths = np.sqrt(np.einsum("ij,ij->i", values, values, dtype=np.int32), dtype=np.float32) * steps
        from_weights = self.op("Mul", self.op("ReduceL2", others), reach * steps)
        self.output(self.op("Add", from_weights, self.op("Mul", step, reach * lengths)), "error", 1, config.vocabulary)
        return self.op("Add", logits, self.op("MatMul", self.op("Gather", x, columns, axis=1), matrix[:, columns].T))


class Compiled(Engine):
    _graph: type[_ChosenRowsGraph] = _ChosenRowsGraph

    def __init__(self, model: GPT2) -> None:
        config = model.config
        self._run = in_onnx_runtime(bridge.from_ir(self._graph(model).finish()), "the weights")
        self._slots = [f"{layer}.{kind}" for layer in range(config.layers) for kind in ("key", "value")]
        self._empty = Cache(0, [np.zeros((1, config.heads, 0, config.head_width), np.float32)] * len(self._slots))

    def _forward(self, tokens: Tokens, visible: np.ndarray, rows: Tokens, cache: Cache) -> tuple[np.ndarray, Cache]:
        """`visible` says which tokens each new one sees. A token's position is the number that come before it."""
        feed = {f"past_key_values.{slot}": past for slot, past in zip(self._slots, cache.tensors)}
        feed |= {"input_ids": np.array([tokens], np.int64), "position_ids": visible.sum(axis=1)[None] - 1}
        feed |= {"mask": np.where(visible, np.float32(0), np.float32(HIDDEN)), "rows": np.array(rows, np.int64)}
        outputs = self._run(feed)
        return self._logits(outputs), Cache(visible.shape[1], [outputs[f"present.{slot}"] for slot in self._slots])

    def _logits(self, outputs: Values) -> np.ndarray:
        return outputs["logits"]

    def next_logits(self, tokens: Tokens, cache: Cache | None) -> tuple[np.ndarray, Cache]:
        cache = cache or self._empty
        new = tokens[cache.length :]
        logits, cache = self._forward(new, np.tri(len(new), len(tokens), cache.length, bool), [len(new) - 1], cache)
        return logits[0], cache

    def ending_logits(self, context: Tokens, endings: Sequence[Tokens]) -> tuple[np.ndarray, list[np.ndarray]]:
        """One run over a tree of tokens, each of which sees only its ancestors. What endings share is run once."""
        root = len(context) - 1
        nodes = {(index - 1, token): index for index, token in enumerate(context)}  # by parent and token
        paths = [[root] for _ in endings]
        for path, ending in zip(paths, endings):
            for token in ending[:-1]:
                path.append(nodes.setdefault((path[-1], token), len(nodes)))
        visible = np.eye(len(nodes), dtype=bool)
        for (parent, _), index in nodes.items():
            visible[index] |= visible[max(parent, 0)]
        logits, _ = self._forward([token for _, token in nodes], visible, range(root, len(nodes)), self._empty)
        return logits, [np.array(path) - root for path in paths]


class CompiledForGreedy(Compiled):
    """Gives float32 logits for the tokens that could be the likeliest, and -inf for those that cannot.

    A step takes as long as reading the weights does, and the head is a third of GPT-2's. In int8 it is read four times
    as fast, and shows which few of its rows are worth reading in float.
    """

    _graph = _Int8HeadGraph

    def __init__(self, model: GPT2) -> None:
        super().__init__(model)
        self._head = model.array(model.head)

    def _logits(self, outputs: Values) -> np.ndarray:
        [rough] = outputs["logits"]
        [error] = outputs["error"]
        [hidden] = outputs["hidden"]
        error = error + 1e-5 * np.abs(rough)  # float32's own rounding
        candidates = np.flatnonzero(~(rough + error < (rough - error).max()))  # NaN rules nothing out
        logits = np.full((1, len(rough)), -np.inf, np.float32)
        for start in range(0, len(candidates), _ROWS_AT_ONCE):
            some = candidates[start : start + _ROWS_AT_ONCE]
            logits[0, some] = np.einsum("ij,j->i", self._head[some], hidden)  # BLAS would wake its threads
        return logits
