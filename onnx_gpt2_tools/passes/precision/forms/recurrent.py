"""The form of an LSTM's two weights that ONNX Runtime's DynamicQuantizeLSTM reads.

Each is stored as codes [directions, inputs, gates], with a scale for each gate. The kernel rounds the input and the
hidden state to bytes as it runs. The weights have 7 bits, since x86 without VNNI adds pairs of products in 16, and
their rounding is fitted to real inputs and states.

The kernel needs both weights in this form. So they must be installed together, and the second replaces the node.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from .... import ops
from ....graph.values import attribute, constant_tensor, is_op, use_count
from ....protos.noise import relative_error
from ....rewriting.site import Site
from ....rewriting.workspace import Workspace
from ..arrays import FLOAT, thinned
from ..kernels.ranges import QuantisedRange
from ..rounding import Grid, quantise
from ..storing import Stored
from ..weights import Weight
from .base import Encoding, Form

W, R = 1, 2  # the LSTM's inputs: the weight for x, and that for the hidden state
_LSTM_INPUTS = 8  # the scales and zero points come after them
_GATE_BYTES = 5  # a scale and a zero point
_SAMPLE_ROWS = 128  # on which the error is measured


@dataclass(frozen=True)
class Recurrent(Form):
    """Its samples hold a row for each direction, side by side."""

    @staticmethod
    def suits(weight: Weight) -> bool:
        """Whether it is one of the two weights of an LSTM, which both are float32 and have no other reader."""
        node = weight.layer
        if not is_op(node, "LSTM") or attribute(node, "layout", 0) or weight.value not in node.inputs[W : R + 1]:
            return False
        return all(value and _is_its_own(value) for value in node.inputs[W : R + 1])

    @property
    def name(self) -> str:
        return "int8 with dynamic activations"

    @property
    def size(self) -> float:
        return 1 + _GATE_BYTES / self.weight.shape[2]

    @property
    def is_fitted(self) -> bool:
        return True

    @property
    def sample_width(self) -> int:
        directions, _, inputs = self.weight.shape
        return directions * inputs

    def encode(self, samples: np.ndarray | None, fitted: bool) -> Encoding:
        matrices = self.weight.tensor.numpy().transpose(0, 2, 1)
        inputs = [None] * len(matrices) if samples is None else np.hsplit(samples, len(matrices))
        rounded = [
            quantise(matrix, Grid(self.bits), samples=x if fitted else None) for matrix, x in zip(matrices, inputs)
        ]
        codes = np.stack([codes for codes, _ in rounded])
        scales = np.concatenate([scales for _, scales in rounded])
        error = _error(inputs[0], matrices[0], codes[0] * scales[0])
        return Encoding({"codes": ir.Tensor(codes), "scales": ir.Tensor(scales)}, error)

    def estimate(self, samples: np.ndarray | None) -> float:
        return self.encode(samples, fitted=False).error

    def connect(self, space: Workspace, stored: Stored) -> None:
        site = Site(space, self.weight.layer)
        node = site.node
        both = space.shared.setdefault((Recurrent, node), [None, None])
        both[self.weight.main_use.index - W] = stored
        if None in both:
            return
        inputs = site.first_inputs(_LSTM_INPUTS)
        released = inputs[W : R + 1]
        zeros = np.zeros(self.weight.shape[:2], np.int8)
        for index, parts in zip((W, R), both):
            inputs[index] = parts["codes"]
            inputs += [parts["scales"], zeros]
        attributes = {name: value for name, value in node.attributes.items() if name != "layout"}
        outputs = site.add("DynamicQuantizeLSTM", inputs, len(node.outputs), domain=ops.RUNTIME_DOMAIN, **attributes)
        space.editor.replace(node, *outputs)
        space.editor.remove_if_unused(*released)


def _is_its_own(value: ir.Value) -> bool:
    tensor = constant_tensor(value)
    return tensor is not None and tensor.dtype == FLOAT and use_count(value) == 1 and not value.is_graph_output()


def _error(samples: np.ndarray | None, exact: np.ndarray, rounded: np.ndarray) -> float:
    if samples is None:
        return relative_error(exact.T, rounded.T)
    x = thinned(samples, _SAMPLE_ROWS)
    return relative_error(x @ exact, QuantisedRange.between(x.min(), x.max()).rounded(x) @ rounded)
