"""GPT-2 as an ONNX graph, under the input and output names that Optimum uses."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from ...adapters import bridge
from ...errors import InputError
from ...storage import writing
from ...storage.snapshot import belongs_on_disk
from ...weights.arrays import shape_of
from ..model import GPT2
from ..network import HIDDEN, Network

OPSET, OLDEST_OPSET = 23, 11
_IR_VERSION = 10  # opset 23 came with 11, whose additions the graph does not use and more readers refuse
FLOAT, INT = ir.DataType.FLOAT, ir.DataType.INT64


class Graph(Network[ir.Value]):
    def __init__(self, model: GPT2, cache: bool) -> None:
        super().__init__(model)
        self.graph = ir.Graph([], [], nodes=[], opset_imports={"": OPSET}, name="gpt2")
        self._cache = cache
        self.total = "past_sequence_length + sequence_length" if cache else "sequence_length"
        self._constants: dict[str, ir.Value] = {}

    def input(self, name: str, dtype: ir.DataType, *dims: int | str) -> ir.Value:
        self.graph.inputs.append(ir.val(name, dtype, dims))
        return self.graph.inputs[-1]

    def output(self, value: ir.Value, name: str, *dims: int | str, first: bool = False) -> None:
        value.name, value.dtype, value.shape = name, FLOAT, ir.Shape(dims)
        self.graph.outputs.insert(0 if first else len(self.graph.outputs), value)

    def nodes(self, kind: str, inputs: list[Any], outputs: int = 1, **attributes: Any) -> list[ir.Value]:
        values = [operand if isinstance(operand, ir.Value) else self._constant(operand) for operand in inputs]
        name = f"{kind}_{len(self.graph)}"
        results = [ir.Value(name=f"{name}:{index}") for index in range(outputs)]
        self.graph.append(ir.node(kind, values, attributes, outputs=results, name=name))
        return results

    def op(self, kind: str, *inputs: Any, **attributes: Any) -> ir.Value:
        return self.nodes(kind, [*inputs], **attributes)[0]

    def _constant(self, value: Any) -> ir.Value:
        if isinstance(value, np.ndarray):
            return self._initializer(f"array_{len(self.graph.initializers)}", ir.Tensor(value))
        if repr(value) not in self._constants:
            tensor = ir.Tensor(np.array(value, np.float32 if isinstance(value, float) else np.int64))
            self._constants[repr(value)] = self._initializer(f"const_{len(self._constants)}", tensor)
        return self._constants[repr(value)]

    def _initializer(self, name: str, tensor: ir.TensorProtocol) -> ir.Value:
        value = ir.val(name, tensor.dtype, shape_of(tensor), const_value=tensor)
        self.graph.register_initializer(value)
        return value

    def weight(self, name: str) -> ir.Value:
        spelled = name if name.startswith("lm_head") else f"transformer.{name}"
        if spelled in self.graph.initializers:
            return self.graph.initializers[spelled]
        tensor, shape = self.model.weights[name], shape_of(self.model.weights[name])
        if isinstance(tensor, bridge.StoredTensor) and tensor.dtype == FLOAT and belongs_on_disk(FLOAT, [*shape]):
            return self._initializer(spelled, bridge.StoredTensor(tensor.stored, FLOAT, shape))
        return self._initializer(
            spelled, ir.LazyTensor(lambda: ir.Tensor(self.model.array(name)), FLOAT, ir.Shape(shape))
        )

    def embed(self, table: str, indices: ir.Value) -> ir.Value:
        return self.op("Gather", self.weight(table), indices)

    def norm(self, x: ir.Value, name: str) -> ir.Value:
        gain, bias = self.weight(f"{name}.weight"), self.weight(f"{name}.bias")
        return self.op("LayerNormalization", x, gain, bias, epsilon=float(self.config.epsilon))

    def linear(self, x: ir.Value, name: str) -> ir.Value:
        return self.op("Add", self.op("MatMul", x, self.weight(f"{name}.weight")), self.weight(f"{name}.bias"))

    def gelu(self, x: ir.Value, approximate: bool) -> ir.Value:
        return self.op("Gelu", x, approximate="tanh" if approximate else "none")

    def attend(self, qkv: ir.Value, mask: ir.Value, layer: int) -> ir.Value:
        config = self.config
        inputs = [*self.nodes("Split", [qkv], 3, axis=2, num_outputs=3), mask]
        kinds = ("key", "value") if self._cache else ()
        for kind in kinds:
            dims = ("batch_size", config.heads, "past_sequence_length", config.head_width)
            inputs.append(self.input(f"past_key_values.{layer}.{kind}", FLOAT, *dims))
        heads = {"q_num_heads": config.heads, "kv_num_heads": config.heads}
        mixed, *present = self.nodes("Attention", inputs, 1 + len(kinds), scale=config.scale(layer), **heads)
        for kind, value in zip(kinds, present):
            self.output(value, f"present.{layer}.{kind}", "batch_size", config.heads, self.total, config.head_width)
        return mixed

    def head(self, x: ir.Value) -> ir.Value:
        """[..., width] -> [rows, vocabulary]. Gemm reads the embeddings as they lie, where MatMul needs a copy."""
        return self.op("Gemm", self.op("Flatten", x, axis=2), self.weight(self.model.head), transB=1)

    def finish(self) -> ir.Model:
        return ir.Model(self.graph, ir_version=_IR_VERSION, producer_name="onnx-gpt2-tools")


class _OptimumGraph(Graph):
    def __init__(self, model: GPT2, cache: bool) -> None:
        super().__init__(model, cache)
        tokens = self.input("input_ids", INT, "batch_size", "sequence_length")
        padding = self.input("attention_mask", INT, "batch_size", self.total)
        positions = self.input("position_ids", INT, "batch_size", "sequence_length")
        shape = self.op("Shape", tokens)
        # Causality goes into the mask: runtimes disagree on where `is_causal` puts the diagonal when there is a past.
        total = self.op("Gather", self.op("Shape", padding), 1)
        queries = self.op("Range", self.op("Sub", total, self.op("Gather", shape, 1)), total, 1)
        future = self.op("Greater", self.op("Range", 0, total, 1), self.op("Unsqueeze", queries, [1]))
        padded = self.op("Unsqueeze", self.op("Equal", padding, 0), [1, 2])
        logits = self.logits(tokens, positions, self.op("Where", self.op("Or", future, padded), HIDDEN, 0.0))
        logits = self.op("Reshape", logits, self.op("Concat", shape, [self.config.vocabulary], axis=0))
        self.output(logits, "logits", "batch_size", "sequence_length", self.config.vocabulary, first=True)


def check(opset: int) -> None:
    if not OLDEST_OPSET <= opset <= OPSET:
        raise InputError(f"--opset must be from {OLDEST_OPSET} to {OPSET}.")


def write(model: GPT2, path: Path, cache: bool, opset: int) -> None:
    graph = _OptimumGraph(model, cache).finish()
    if opset != OPSET:
        from ...passes.opset import Opset
        from ...rewriting.base import Log

        Opset(opset).apply(graph, Log())
    writing.save(bridge.from_ir(graph), path)
