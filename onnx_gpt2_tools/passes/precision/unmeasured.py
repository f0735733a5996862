"""With no data to measure on: stores each weight in fewer bits, and has the graph turn it back into floats.

No other value is rounded, so none can overflow or be clipped. Runtimes do that sum once, as they load the model.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ...adapters import bridge
from ...adapters.tensors import on_disk
from ...closeness import WAY_TO_MEASURE, RoundedWeights
from ...graph.editor import Editor
from ...graph.values import constant_tensor, defined_values, nested_graphs
from ...protos.noise import TINY, row_blocks, worst_line_error
from ...rewriting.base import Log
from ...rewriting.inlining import inline_functions
from .exposed import exposed_weights
from .weights import FLOAT, Weight, no_weights, worth_shrinking

# Of each row and column. A value in float16 is off by 0.05% at most, and a usual row in 8 bits by 0.6%.
PRECISIONS = {"float16": 0.001, "int8": 0.02}
_BLOCKS = (128, 32, 8)  # values that share a scale, at most: a weight with spikes needs fewer
_LARGEST_CODE = {"float16": 1024, "int8": 127}  # which leaves a float16 seven decades of full precision


class _Encoding(NamedTuple):
    """A matrix as codes [rows, blocks, values] times scales [rows, blocks, 1] times columns [blocks, values]."""

    codes: np.ndarray
    scales: np.ndarray | None = None
    columns: np.ndarray | None = None

    @property
    def size(self) -> int:
        return sum(part.nbytes for part in self if part is not None)

    def decoded(self, rows: slice) -> np.ndarray:
        values = self.codes[rows].astype(np.float32)
        if self.scales is not None and self.columns is not None:
            values *= self.scales[rows]
            values *= self.columns
        return values.reshape(len(values), -1)


def round_weights(model: ir.Model, kind: str, log: Log) -> RoundedWeights:
    """`kind` is one of PRECISIONS."""
    flat = _inlined(model) if model.functions else model
    weights = worth_shrinking(flat, log)
    exposed = exposed_weights(flat, weights)
    rounded: list[tuple[ir.Value, Weight]] = []

    def tensors() -> Iterator[dict[str, ir.Tensor]]:
        for value, weight in _own_values(model, weights, log):
            encoding = _smallest_encoding(weight.tensor.numpy(), "float16" if weight in exposed else kind)
            if encoding is None:
                log.declined(weight.uses[-1].node, "as it was, since no smaller form keeps its precision")
                continue
            log.changed(f"weight to {encoding.codes.dtype}")
            if encoding.codes.dtype != kind:
                reason = "it reads the raw input" if weight in exposed else "8 bits would be too coarse, or no smaller"
                log.declined(weight.uses[-1].node, f"at float16, since {reason}")
            rounded.append((value, weight))
            yield {part: ir.Tensor(array) for part, array in encoding._asdict().items() if array is not None}

    stored = on_disk(tensors())
    if not rounded:
        raise no_weights(model, kind)
    editor = Editor(model)
    for (value, weight), parts in zip(rounded, stored):
        _install(editor, value, weight.tensor, parts)
    log.note(
        "only weights were rounded, since there is no real data to measure a loss on. The file is smaller, and no "
        f"faster. For a measured and faster result: {WAY_TO_MEASURE}"
    )
    return RoundedWeights(PRECISIONS[kind])


def _inlined(model: ir.Model) -> ir.Model:
    """Local functions stay as they are, so what they do with a weight is read from a copy."""
    copy = bridge.to_ir(bridge.from_ir(model))
    inline_functions(copy, Log())
    return copy


def _own_values(model: ir.Model, weights: list[Weight], log: Log) -> list[tuple[ir.Value, Weight]]:
    """Each weight with the value that holds it in this model, of which it may come from an inlined copy."""
    if not model.functions:
        return [(weight.value, weight) for weight in weights]
    values = (value for graph in nested_graphs(model.graph) for value in defined_values(graph))
    constants = [value for value in values if constant_tensor(value) is not None]
    found = []
    for weight in weights:
        namesakes = [value for value in constants if value.name == weight.value.name]
        if len(namesakes) == 1:
            found.append((namesakes[0], weight))
        else:
            log.declined(weight.uses[-1].node, "its weight lies in a local function; run inline-functions first")
    return found


def _smallest_encoding(array: np.ndarray, kind: str) -> _Encoding | None:
    matrix = _as_matrix(array)
    for encoding in _encodings(matrix, kind):
        if encoding.size < matrix.nbytes and _keeps(encoding, matrix, PRECISIONS[kind]):
            return encoding._replace(codes=encoding.codes.reshape(array.shape)) if encoding.scales is None else encoding
    return None


def _keeps(encoding: _Encoding, matrix: np.ndarray, precision: float) -> bool:
    decoded = (encoding.decoded(rows).astype(matrix.dtype, copy=False) for rows in row_blocks(matrix))
    return worst_line_error(matrix, decoded) <= precision


def _as_matrix(array: np.ndarray) -> np.ndarray:
    """As near to square as its axes allow. A slice along any axis is then a set of its rows, or of its columns."""
    heights = [math.prod(array.shape[:axes]) for axes in range(1, array.ndim)]
    return array.reshape(min(heights, key=lambda height: height + array.size // height), -1)


def _encodings(matrix: np.ndarray, kind: str) -> Iterator[_Encoding]:
    """The smallest first."""
    height, width = matrix.shape
    if kind == "int8":
        column_sizes = [_column_sizes(matrix, rows_alike=True)]
        for block in dict.fromkeys(_largest_divisor(width, most) for most in _BLOCKS):
            if 4 / block + 4 / height < 1:  # or else float16 is smaller
                yield _scaled(matrix, column_sizes[0], block, "int8")
                column_sizes[1:] = column_sizes[1:] or [_column_sizes(matrix, rows_alike=False)]
                yield _scaled(matrix, column_sizes[1], block, "int8")
    with np.errstate(over="ignore"):
        halves = matrix.astype(np.float16)
    yield _Encoding(halves)
    yield _scaled(matrix, _column_sizes(matrix, rows_alike=True), width, "float16")


def _largest_divisor(number: int, most: int) -> int:
    return next(divisor for divisor in range(most, 0, -1) if number % divisor == 0)


def _column_sizes(matrix: np.ndarray, rows_alike: bool) -> np.ndarray:
    """Root mean squares. With `rows_alike`, of rows that were brought to one size, so that none drowns the rest."""
    powers = np.zeros(matrix.shape[1])
    for rows in row_blocks(matrix):
        squares = np.square(matrix[rows], dtype=np.float64)
        gains = 1 / (squares.mean(axis=1) + TINY**2) if rows_alike else np.ones(len(squares))
        powers += gains @ squares
    sizes = np.sqrt(powers / max(powers.max(), TINY**2))
    return np.maximum(sizes, TINY).astype(np.float32)


def _scaled(matrix: np.ndarray, column_sizes: np.ndarray, block: int, kind: str) -> _Encoding:
    columns = column_sizes.reshape(-1, block)
    codes = np.empty((len(matrix), *columns.shape), kind)
    scales = np.empty((len(matrix), len(columns), 1), np.float32)
    for rows in row_blocks(matrix):
        with np.errstate(all="ignore"):  # what overflows fails the test of its precision
            values = matrix[rows].reshape(-1, *columns.shape) / columns
            peaks = np.abs(values).max(axis=2, keepdims=True)
            scales[rows] = np.maximum(peaks / _LARGEST_CODE[kind], np.finfo(np.float32).tiny)
            values /= scales[rows]
            codes[rows] = np.rint(values, out=values) if kind == "int8" else values
    return _Encoding(codes, scales, columns)


def _install(editor: Editor, old: ir.Value, tensor: ir.TensorProtocol, parts: dict[str, ir.TensorProtocol]) -> None:
    """The nodes' result takes over the weight's name."""
    assert old.graph is not None
    stored = {part: editor.initializer(editor.fresh_name(f"{old.name}.{part}"), held) for part, held in parts.items()}
    op = editor.before(old.producer() or old.graph[0])
    new = op.Cast(stored["codes"], to=int(FLOAT))
    if "scales" in stored:
        new = op.Mul(op.Mul(new, stored["scales"]), stored["columns"])
        new = op.Reshape(new, list(tensor.shape.numpy()))
    if tensor.dtype != FLOAT:
        new = op.Cast(new, to=int(tensor.dtype))
    editor.redirect(old, new)
    editor.remove_if_unused(old)
