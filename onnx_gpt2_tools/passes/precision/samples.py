"""With `--for`, a form is used only if the targets run it rightly, and no slower than float32.

That is learnt from a sample: a model of one layer, of a size that real ones have, whose weight is in that form. Its
rival is the same layer in float32.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

from ...adapters import bridge
from ...rewriting.base import Log
from ...rewriting.targets import Targets
from ...rewriting.workspace import Workspace
from ...storage.snapshot import Snapshot
from ..opset.container import ir_version_for
from .casting import convert_to_float16
from .forms import Form, Recurrent, Static
from .forms.base import KERNEL_BITS
from .kernels.ranges import QuantisedRange
from .kernels.writing import write_region
from .weights import find_weights

_WIDTH = 768  # of a product, as in BERT and GPT-2
_MANY_ROWS = 128
_CHANNELS = 64  # of a convolution, on a picture of as many rows and columns
_RANGE = QuantisedRange.between(-4, 4)  # of every value around such a convolution
_HIDDEN = 256  # the width of an LSTM
_STEPS = 32
_LAYER_WORDS = ("MatMul", "Conv", "LSTM")  # one is in the name of the op that a sample is about


@dataclass
class Samples:
    targets: Targets
    opset: int
    log: Log
    has_cache: bool = False  # then a product takes one row at a time
    _verdicts: dict[object, bool] = field(default_factory=dict)

    def suit(self, form: Form) -> bool:
        is_convolution = form.weight.kinds == {"convolution"}
        key = (replace(form, weight=None), is_convolution)  # type: ignore[arg-type]
        if key not in self._verdicts:
            rival = self._layer(is_convolution)
            model = bridge.to_ir(Snapshot(rival))
            [weight] = find_weights(model)
            sample = replace(form, weight=weight)
            sample.install(Workspace(model, Log()), weight, sample.encode(None, fitted=False).parts)
            self._verdicts[key] = self._suits(form.name, model, rival)
        return self._verdicts[key]

    def suit_float16(self, is_convolution: bool) -> bool:
        """Whether such a layer is worth computing in float16."""
        rival = self._layer(is_convolution)
        model = bridge.to_ir(Snapshot(rival))
        [weight] = find_weights(model)
        half = ir.Tensor(weight.tensor.numpy().astype(np.float16))
        floats = [*filter(None, weight.layer.inputs), *weight.layer.outputs]
        convert_to_float16(Workspace(model, Log()), {weight: half}, {weight.layer: floats}, emulate=False)
        return self._suits("float16", model, rival)

    def suit_static(self) -> bool:
        """Asked of a residual block, since the nodes between convolutions need their kernels too."""
        rival = self._block()
        model = bridge.to_ir(Snapshot(rival))
        space = Workspace(model, Log())
        weights = find_weights(model)
        for weight in weights:
            form = Static(weight, KERNEL_BITS, (_RANGE,), _RANGE)
            form.install(space, weight, form.encode(None, fitted=False).parts)
        write_region(space, [weight.layer for weight in weights], dict.fromkeys(("x", "first", "sum", "y"), _RANGE))
        return self._suits(form.name, model, rival)

    def suit_recurrent(self) -> bool:
        rival = self._lstm()
        model = bridge.to_ir(Snapshot(rival))
        space = Workspace(model, Log())
        for weight in find_weights(model):
            form = Recurrent(weight, KERNEL_BITS)
            form.install(space, weight, form.encode(None, fitted=False).parts)
        return self._suits(form.name, model, rival)

    def _suits(self, name: str, sample: ir.Model, rival: onnx.ModelProto) -> bool:
        ops = [node.op_type for node in sample.graph if any(word in node.op_type for word in _LAYER_WORDS)]
        objection = self.targets.objection(bridge.from_ir(sample).to_proto(), rival)
        if objection:
            self.log.note(f"{ops[0]} in {name} is not used, since {objection}")
        return objection is None

    def _layer(self, is_convolution: bool) -> onnx.ModelProto:
        if is_convolution:
            node = helper.make_node("Conv", ["x", "w"], ["y"], pads=[1, 1, 1, 1])
            weight_shape = [_CHANNELS, _CHANNELS, 3, 3]
            shape = [1, _CHANNELS, _CHANNELS, _CHANNELS]
        else:
            node = helper.make_node("MatMul", ["x", "w"], ["y"])
            weight_shape = [_WIDTH, _WIDTH]
            shape = [1, 1 if self.has_cache else _MANY_ROWS, _WIDTH]
        return self._model([node], {"w": weight_shape}, shape, shape)

    def _block(self) -> onnx.ModelProto:
        nodes = [
            helper.make_node("Conv", ["x", "w1"], ["first"], pads=[1, 1, 1, 1]),
            helper.make_node("Add", ["x", "first"], ["sum"]),
            helper.make_node("Conv", ["sum", "w2"], ["y"], pads=[1, 1, 1, 1]),
        ]
        shape = [1, _CHANNELS, _CHANNELS, _CHANNELS]
        return self._model(nodes, dict.fromkeys(("w1", "w2"), (_CHANNELS, _CHANNELS, 3, 3)), shape, shape)

    def _lstm(self) -> onnx.ModelProto:
        node = helper.make_node("LSTM", ["x", "w", "r"], ["y"], hidden_size=_HIDDEN)
        weights = dict.fromkeys("wr", (1, 4 * _HIDDEN, _HIDDEN))
        return self._model([node], weights, [_STEPS, 1, _HIDDEN], [_STEPS, 1, 1, _HIDDEN])

    def _model(
        self, nodes: list[onnx.NodeProto], weights: Mapping[str, Sequence[int]], x_shape: list[int], y_shape: list[int]
    ) -> onnx.ModelProto:
        random = np.random.default_rng(0)
        arrays = {name: random.normal(scale=0.02, size=shape).astype(np.float32) for name, shape in weights.items()}
        x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, x_shape)
        y = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, y_shape)
        tensors = [numpy_helper.from_array(array, name) for name, array in arrays.items()]
        graph = helper.make_graph(nodes, "sample", [x], [y], tensors)
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=max(4, ir_version_for(self.opset)))
