"""What the forms share that store a weight as integer codes on a grid, in the layout that some kernel reads.

The weight is seen as the W of x @ W: a matrix [K, N] with a row for each input and a column for each result. Its parts:

| part | holds |
| --- | --- |
| `codes`, `scales` | the rounded matrix, as the form packs it |
| `factor` | what x is multiplied by first, if the rows of W were brought to another size |
| `outliers`, `exact` | the places of a few loud inputs and their rows of W, if their share is taken in float |

Each layer that reads the weight is replaced by nodes that read the parts.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import onnx_ir as ir

from ....graph.editor import Builder
from ....graph.values import attribute, is_op
from ....protos.noise import TINY, relative_error
from ....rewriting.site import Site
from ....rewriting.workspace import Workspace
from .. import conditioning
from ..arrays import FLOAT, stride, thinned
from ..conditioning import Conditioning
from ..rounding import Grid, quantise
from ..storing import Stored
from ..uses import Use
from .base import Encoding, Form

BLOCK = 32  # how many values usually share a scale
LARGEST_BYTE = 127  # what a kernel rounds the largest of its input's values to
_CODE_BYTES = {4: 0.5, 7: 1, 8: 1}  # by the bits
_SCALE_BYTES = 4
_CAREFUL_BYTES = 0.1  # a 64th of the rows once more in float, and their product
# An error is measured on a part of the product, which is enough to rank the layers.
_SAMPLE_ROWS = 128
_SAMPLE_COLUMNS = 128


@dataclass(frozen=True)
class IntegerForm(Form):
    careful: bool = False  # a product takes its loudest inputs in float, even if they are not outliers
    rounds_whole_rows: ClassVar[bool] = False  # its kernel rounds x, with one scale for all the inputs of a row

    # What each form says for itself

    @property
    @abstractmethod
    def grid(self) -> Grid: ...

    @abstractmethod
    def pack(self, codes: np.ndarray, scales: np.ndarray) -> tuple[ir.Tensor, ir.Tensor]:
        """The tensors to store, from codes [K padded to whole blocks, N] and scales [blocks, N]."""

    def as_kernel_sees(self, x: np.ndarray) -> np.ndarray:
        """Rows of a product's input, after any rounding by its kernel."""
        return x

    def dequantised(self, op: Builder, stored: Stored) -> ir.Value:
        """The weight in floats, for a form with no kernel of its own."""
        raise NotImplementedError

    def multiply(self, site: Site, x: ir.Value, stored: Stored) -> ir.Value:
        """x @ W, in place of the layer at `site`."""
        # Beside the codes: ONNX Runtime does not load a subgraph that dequantises those of an outer graph.
        codes_graph = stored["codes"].graph
        home = site if codes_graph in (None, site.node.graph) else Site(site.space, codes_graph[0])
        [matrix] = home.once(stored["codes"], lambda: [self.dequantised(home.op, stored)])
        return site.op.MatMul(x, matrix)

    def look_up(self, site: Site, indices: ir.Value, stored: Stored) -> ir.Value:
        """Rows of a table, for a form that can hold one."""
        raise NotImplementedError

    def convolve(self, site: Site, x: ir.Value, stored: Stored) -> ir.Value:
        """The result of the Conv at `site`, for a form with a kernel for that."""
        raise NotImplementedError

    # Its name and size

    @property
    def precision(self) -> str:
        return f"int{self.bits}"

    @property
    def name(self) -> str:
        return f"{self.precision} (loudest inputs in float)" if self.careful else self.precision

    @property
    def size(self) -> float:
        block = self.grid.block or self.height
        block_bytes = block * _CODE_BYTES[self.bits] + _SCALE_BYTES
        size = math.ceil(self.height / block) * block_bytes / self.height
        return size + _CAREFUL_BYTES if self.careful else size

    # The weight as a matrix

    @property
    def axis(self) -> int:
        """The axis of the weight that becomes one side of the matrix. All others together become the other."""
        return self.weight.main_use.channel_axis

    @property
    def height(self) -> int:
        """K, of `matrix`."""
        return self.weight.size // self.weight.shape[self.axis]

    def matrix(self) -> np.ndarray:
        """The weight as [K, N]."""
        return self.flattened().T

    def flattened(self) -> np.ndarray:
        """The weight with a row for each place along `axis`."""
        moved = np.moveaxis(self.weight.tensor.numpy(), self.axis, 0)
        return moved.reshape(len(moved), -1)

    def unflattened(self, rows: np.ndarray) -> np.ndarray:
        """The inverse of `flattened`. Rows of one value, such as scales, get a size of 1 along the other axes."""
        other_sizes = [size for axis, size in enumerate(self.weight.shape) if axis != self.axis]
        if rows[0].size == 1:
            other_sizes = [1] * len(other_sizes)
        return np.ascontiguousarray(np.moveaxis(rows.reshape(len(rows), *other_sizes), 0, self.axis))

    # Rounding

    @property
    def sample_width(self) -> int | None:
        return self.height if self.weight.is_product else None

    def encode(self, samples: np.ndarray | None, fitted: bool) -> Encoding:
        matrix = self.matrix()
        setup = self._conditioning(samples, _some_columns(matrix))
        fit_to = samples * setup.factor if fitted and samples is not None else None
        codes, scales = quantise(matrix, self.grid, setup.gain, fit_to)
        error = self._error(setup, samples, _some_columns(matrix), _some_columns(codes), _some_columns(scales))
        packed_codes, packed_scales = self.pack(codes, scales)
        parts = {"codes": packed_codes, "scales": packed_scales}
        if setup.loud.size:
            parts["outliers"] = ir.Tensor(setup.loud)
            parts["exact"] = ir.Tensor(matrix[setup.loud].astype(np.float32))
        if (setup.factor != 1).any():
            parts["factor"] = ir.Tensor(setup.factor)
        return Encoding(parts, error)

    def estimate(self, samples: np.ndarray | None) -> float:
        matrix = _some_columns(self.matrix())
        setup = self._conditioning(samples, matrix)
        codes, scales = quantise(matrix, self.grid, setup.gain)
        return self._error(setup, samples, matrix, codes, scales)

    def _conditioning(self, samples: np.ndarray | None, matrix: np.ndarray) -> Conditioning:
        if samples is None:
            return Conditioning.none(len(matrix))
        if "lookup" in self.weight.kinds:
            return conditioning.for_tied_table(samples, self.careful)
        return conditioning.for_product(samples, matrix, self.careful, self.rounds_whole_rows)

    def _error(
        self, setup: Conditioning, samples: np.ndarray | None, matrix: np.ndarray, codes: np.ndarray, scales: np.ndarray
    ) -> float:
        """Of the product on the samples, or without any, of the weight itself."""
        exact = matrix.astype(np.float32)
        block = len(codes) // len(scales)
        rounded = (codes * scales.repeat(block, axis=0))[: len(exact)]
        if samples is None:
            return relative_error(exact.T, rounded.T)
        x = thinned(samples, _SAMPLE_ROWS)
        in_integers = self.as_kernel_sees(x * setup.factor) @ rounded
        in_float = x[:, setup.loud] @ exact[setup.loud]
        return relative_error(x @ exact, in_integers + in_float)

    # Replacing the layers

    def connect(self, space: Workspace, stored: Stored) -> None:
        if self.weight.is_matrix:
            self._move_beside_its_layers(space.model, stored)
        for use in self.weight.uses:
            site = Site(space, use.node)
            old_operand = use.node.inputs[use.index]
            result = self._layer_result(site, use, stored)
            space.editor.replace(use.node, _cast(site, result, FLOAT, use.dtype))
            space.editor.remove_if_unused(old_operand)
        space.editor.remove_if_unused(*stored.values())

    def _move_beside_its_layers(self, model: ir.Model, stored: Stored) -> None:
        """If they all lie in one subgraph. ONNX Runtime fuses a product only with weights of its own graph."""
        home = self.weight.layer.graph
        if home is None or home is model.graph or any(use.node.graph is not home for use in self.weight.uses):
            return
        for value in stored.values():
            home.register_initializer(model.graph.initializers.pop(str(value.name)))

    def _layer_result(self, site: Site, use: Use, stored: Stored) -> ir.Value:
        """In float32, whatever type the layer had."""
        if use.kind == "lookup":
            return self.look_up(site, site.input(1), stored)
        x = _cast(site, site.x, use.dtype, FLOAT)
        if use.kind == "convolution":
            return self.convolve(site, x, stored)
        product = self._conditioned_product(site, x, stored)
        return _as_gemm(site, product, use.dtype) if is_op(use.node, "Gemm") else product

    def _conditioned_product(self, site: Site, x: ir.Value, stored: Stored) -> ir.Value:
        op = site.op
        scaled = x
        if factor := stored.get("factor"):
            assert factor.const_value is not None
            key = (x, factor.const_value.tobytes())  # layers with one input, such as Q, K and V, may share the Mul
            [scaled] = site.once(key, lambda: [op.Mul(x, factor)])
        product = self.multiply(site, scaled, stored)
        if "exact" not in stored:
            return product
        loud = op.Gather(x, stored["outliers"], axis=-1)
        return op.Add(product, op.MatMul(loud, stored["exact"]))


def rounded_to_bytes(rows: np.ndarray) -> np.ndarray:
    """As a kernel rounds its input: each row has a scale of its own."""
    steps = np.abs(rows).max(axis=1, keepdims=True) / LARGEST_BYTE + TINY
    return np.rint(rows / steps) * steps


def _some_columns(matrix: np.ndarray) -> np.ndarray:
    return matrix[:, :: stride(matrix.shape[1], _SAMPLE_COLUMNS)]


def _as_gemm(site: Site, product: ir.Value, dtype: ir.DataType) -> ir.Value:
    """alpha * product + beta * bias, with those of the Gemm at `site`."""
    op = site.op
    alpha = attribute(site.node, "alpha", 1.0)
    beta = attribute(site.node, "beta", 1.0)
    bias = site.input(2)
    if alpha != 1:
        product = op.Mul(product, alpha)
    if bias is None or beta == 0:
        return product
    bias = _cast(site, bias, dtype, FLOAT)
    if beta != 1:
        bias = op.Mul(bias, beta)
    return op.Add(product, bias)


def _cast(site: Site, value: ir.Value, old: ir.DataType, new: ir.DataType) -> ir.Value:
    return value if old == new else site.op.Cast(value, to=int(new))
