"""The form of a convolution that reads bytes and gives bytes, each with a fixed range.

The weight has one scale for each result channel, and the bias is in int32, in steps of that scale times the input's.
Both reach the Conv through DequantizeLinear. The bytes around it are written by `kernels/writing.py`.

The weight has 7 bits, since x86 without VNNI adds pairs of products in 16: 2 * 255 * 64 is the most that fits. To make
up for that, its rounding is fitted to patches of real input, and the bias takes out what is left of the mean error.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ....graph.values import attribute, constant, input_at
from ....protos.noise import TINY
from ....rewriting.site import Site
from ....rewriting.workspace import Workspace
from ..arrays import FLOAT, thinned
from ..kernels.ranges import QuantisedRange
from ..rounding import Grid, quantise
from ..storing import Stored
from ..weights import Weight
from .base import Encoding, Form

_LARGEST_BIAS = 2**30  # in steps, which leaves half of an int32 for the sum
_CHANNEL_BYTES = 8  # a scale for the weight, and one for the bias
_SAMPLE_PATCHES = 128  # on which the error is measured
_POOLED_PATCHES = 1 << 14  # of single channels: plenty for so short a row


@dataclass(frozen=True)
class Static(Form):
    inputs: tuple[QuantisedRange, ...]  # for each use of the weight
    result: QuantisedRange  # of its main use
    OPSET = 13  # from which DequantizeLinear takes a scale for each channel

    @staticmethod
    def suits(weight: Weight, model: ir.Model) -> bool:
        """Whether only convolutions of the main graph read it, in float32 and with constant biases."""
        if weight.kinds != {"convolution"} or weight.tensor.dtype != FLOAT:
            return False
        layers = [use.node for use in weight.uses]
        biases = [bias for layer in layers if (bias := input_at(layer, 2))]
        return (
            all(layer.graph is model.graph and layer.inputs[1] is weight.value for layer in layers)
            and len({attribute(layer, "group", 1) for layer in layers}) == 1
            and all(constant(bias) is not None for bias in biases)
        )

    @property
    def name(self) -> str:
        return "int8 with fixed ranges"

    @property
    def size(self) -> float:
        return 1 + _CHANNEL_BYTES / self._height

    @property
    def is_fitted(self) -> bool:
        return True

    @property
    def sample_width(self) -> int:
        return self._groups * self._height

    @property
    def _groups(self) -> int:
        return attribute(self.weight.layer, "group", 1)

    @property
    def _height(self) -> int:
        """How many inputs each result has."""
        return self.weight.size // self.weight.shape[0]

    # Rounding. The weight is seen as [groups, inputs, results], and patches as [groups, patches, inputs].

    def encode(self, samples: np.ndarray | None, fitted: bool) -> Encoding:
        exact = self.weight.tensor.numpy().reshape(self._groups, -1, self._height).transpose(0, 2, 1)
        if samples is None:
            samples = np.zeros((1, self.sample_width), np.float32)
        patches = samples.reshape(len(samples), self._groups, -1).transpose(1, 0, 2)
        mean = patches.mean(axis=1, keepdims=True)
        codes, scales = self._rounded(exact, patches - mean if fitted else None)
        codes, scales = self._with_room_for_biases(codes, scales, mean @ exact)
        rounded = codes * scales
        shift = mean @ (exact - rounded)
        parts: dict[str, ir.Tensor] = {
            "codes": ir.Tensor(np.ascontiguousarray(codes.transpose(0, 2, 1)).reshape(self.weight.shape)),
            "scales": ir.Tensor(scales.ravel()),
        }
        for index, bias in enumerate(self._biases()):
            steps = scales.ravel() * np.float32(self.inputs[index].step)
            parts[f"bias{index}"] = ir.Tensor(np.rint((bias + shift.ravel()) / steps).astype(np.int32))
            parts[f"bias{index}.scales"] = ir.Tensor(steps)
        return Encoding(parts, self._error(patches, exact, rounded, shift))

    def estimate(self, samples: np.ndarray | None) -> float:
        return self.encode(samples, fitted=False).error

    def _rounded(self, exact: np.ndarray, patches: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """Codes like `exact`, and scales [groups, 1, results]."""
        grid = Grid(self.bits)
        if self.weight.shape[1] == 1:  # depthwise: neighbours are alike in every channel, so one fit serves them all
            pooled = None if patches is None else thinned(patches.reshape(-1, self._height), _POOLED_PATCHES)
            codes, scales = quantise(np.hstack(list(exact)), grid, samples=pooled)
            return np.stack(np.hsplit(codes, len(exact))), scales.reshape(len(exact), 1, -1)
        samples = [None] * len(exact) if patches is None else list(patches)
        groups = [quantise(matrix, grid, samples=rows) for matrix, rows in zip(exact, samples)]
        return np.stack([codes for codes, _ in groups]), np.stack([scales for _, scales in groups])

    def _with_room_for_biases(
        self, codes: np.ndarray, scales: np.ndarray, mean_result: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """A channel whose weights are all but 0 gets a coarser scale, or its bias would overflow."""
        wider = scales
        for bias, x in zip(self._biases(), self.inputs):
            largest = np.abs(bias).reshape(scales.shape) + np.abs(mean_result)
            least_step = np.maximum(largest / _LARGEST_BIAS, TINY)
            wider = np.maximum(wider, least_step / np.float32(x.step))
        return np.rint(codes * (scales / wider)).astype(np.int8), wider

    def _biases(self) -> list[np.ndarray]:
        biases = [constant(input_at(use.node, 2)) for use in self.weight.uses]
        return [np.zeros(self.weight.shape[0], np.float32) if bias is None else bias for bias in biases]

    def _error(self, patches: np.ndarray, exact: np.ndarray, rounded: np.ndarray, shift: np.ndarray) -> float:
        """With that of rounding its input and its result."""
        x = thinned(patches.transpose(1, 0, 2), _SAMPLE_PATCHES).transpose(1, 0, 2)
        expected = (x @ exact).astype(np.float64)
        actual = self.inputs[-1].rounded(x) @ rounded + shift
        noise = np.square(actual - expected).mean() + self.result.step**2 / 12  # errors spread evenly over a step
        return float(np.sqrt(noise / (expected.var(axis=1).mean() + noise)))

    def connect(self, space: Workspace, stored: Stored) -> None:
        for index, use in enumerate(self.weight.uses):
            site = Site(space, use.node)
            released = use.node.inputs[1:]
            zeros = np.zeros(self.weight.shape[0], np.int8)
            weight = site.op.DequantizeLinear(stored["codes"], stored["scales"], zeros, axis=0)
            bias = site.op.DequantizeLinear(stored[f"bias{index}"], stored[f"bias{index}.scales"], axis=0)
            site.set_inputs(site.x, weight, bias)
            space.editor.remove_if_unused(*released)
