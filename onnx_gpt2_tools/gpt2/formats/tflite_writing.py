"""Writes a fixed-length GPT-2 for LiteRT: int32 `input_ids` [1, length] in, `logits` out."""

from __future__ import annotations

import json
import struct
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...errors import InputError, RefusedError
from ...storage import atomic
from ...storage.bits import blocks
from ...storage.datafile import ALIGNMENT
from ...storage.manifests import optional
from ...text import byte_size
from ...weights.arrays import shape_of
from ..int8 import outliers, rounded, without
from ..model import GPT2, description
from ..network import HIDDEN, UnfusedNetwork

IDENTIFIER, METADATA = b"TFL3", "gpt2"
MAX_BYTES = 2**31 - 1
_GRAPH_BYTES = 1 << 20  # ample for all but the tensors
_OP_VERSIONS = {"GATHER": 2, "FULLY_CONNECTED": 5}  # for int8, and for keeping dims


def check(model: GPT2, length: int, int8: bool) -> None:
    if not 0 < length <= model.config.context:
        raise InputError(f"--length must be from 1 to the model's context, {model.config.context}.")

    def size(matrix_bytes: int) -> int:
        shapes = map(shape_of, model.weights.values())
        weights = sum(4 * s[0] if len(s) == 1 else matrix_bytes * s[0] * s[1] + 16 * max(s) for s in shapes)
        in_float = 4 * model.config.vocabulary * len(outliers(model)) if matrix_bytes == 1 else 0
        return weights + in_float + 4 * length**2 + _GRAPH_BYTES

    if (needed := size(1 if int8 else 4)) > MAX_BYTES:
        remedy = f" With --int8 it takes {byte_size(size(1))}." if size(1) <= MAX_BYTES else ""
        raise RefusedError(f"The file would take {byte_size(needed)}, and TFLite holds at most 2 GiB.{remedy}")


def is_kernel(name: str) -> bool:
    """Kernels are stored [out, in], the other way round from every other format."""
    return ".c_" in name and name.endswith(".weight")


def stored(model: GPT2, name: str) -> np.ndarray:
    return model.array(name).T if is_kernel(name) else model.array(name)


class _Tensor(NamedTuple):
    number: int
    shape: tuple[int, ...]


_NO_BIAS = _Tensor(-1, ())


class _Graph(UnfusedNetwork[_Tensor]):
    def __init__(self, model: GPT2, length: int, int8: bool) -> None:
        super().__init__(model)
        self.schema = optional("ai_edge_litert.schema_py_generated", "tflite")
        self.tensors: list[Any] = []
        self.operators: list[Any] = []
        self.kinds: list[str] = []
        self.contents: list[Callable[[], np.ndarray]] = []  # of each buffer after the first, which is empty
        self._length, self._int8 = length, int8
        self._known: dict[object, _Tensor] = {}
        self.input = self._tensor("input_ids", (1, length), "INT32")
        mask = np.triu(np.full((length, length), HIDDEN, np.float32), 1)
        self.output = self.logits(self.input, self._constant([list(range(length))]), self._constant(mask))
        self.tensors[self.output.number].name = "logits"

    def _tensor(
        self, name: str, shape: Sequence[int], dtype: str, content: Callable[[], np.ndarray] | None = None
    ) -> _Tensor:
        if content:
            self.contents.append(content)
        buffer = len(self.contents) if content else 0
        self.tensors.append(self.schema.TensorT([*shape], getattr(self.schema.TensorType, dtype), buffer, name))
        return _Tensor(len(self.tensors) - 1, tuple(shape))

    def _constant(self, value: Any) -> _Tensor:
        array = np.asarray(value)
        array = array.astype(np.float32 if array.dtype.kind == "f" else np.int32)
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._known:
            name = f"constants/{len(self.tensors)}"
            self._known[key] = self._tensor(name, array.shape, array.dtype.name.upper(), lambda: array)
        return self._known[key]

    def _node(
        self,
        kind: str,
        inputs: Sequence[Any],
        shape: Sequence[int],
        outputs: int = 1,
        dtype: str = "FLOAT32",
        **options: Any,
    ) -> list[_Tensor]:
        """`options` has at most one entry: the name of an options table, and its fields."""
        numbers = [(operand if isinstance(operand, _Tensor) else self._constant(operand)).number for operand in inputs]
        results = [self._tensor(f"{kind.lower()}_{len(self.tensors)}", shape, dtype) for _ in range(outputs)]
        if kind not in self.kinds:
            self.kinds.append(kind)
        operator = self.schema.OperatorT(self.kinds.index(kind), numbers, [result.number for result in results])
        for table, fields in options.items():
            operator.builtinOptionsType = getattr(self.schema.BuiltinOptions, f"{table}Options")
            operator.builtinOptions = getattr(self.schema, f"{table}OptionsT")(**fields)
        self.operators.append(operator)
        return results

    def op(self, kind: str, *inputs: _Tensor | float) -> _Tensor:
        values = [operand if isinstance(operand, _Tensor) else self._constant([float(operand)]) for operand in inputs]
        shape = np.broadcast_shapes(*(value.shape for value in values))
        options: Any = {"Softmax": {"beta": 1.0}} if kind == "Softmax" else {kind: {}} if len(values) == 2 else {}
        return self._node("LOGISTIC" if kind == "Sigmoid" else kind.upper(), values, shape, **options)[0]

    def weight(self, name: str) -> _Tensor:
        if name not in self._known:
            shape = shape_of(self.model.weights[name])[:: -1 if is_kernel(name) else 1]
            if self._int8 and len(shape) == 2:
                values, steps = rounded(stored(self.model, name))
                self._known[name] = self._tensor(name, shape, "INT8", lambda: values)
                zeros = np.zeros(len(steps), np.int64)
                self.tensors[-1].quantization = self.schema.QuantizationParametersT(scale=steps, zeroPoint=zeros)
            else:
                self._known[name] = self._tensor(name, shape, "FLOAT32", lambda: stored(self.model, name))
        return self._known[name]

    def embed(self, table: str, indices: _Tensor) -> _Tensor:
        shape = (*indices.shape, self.config.width)
        if not self._int8:
            return self._node("GATHER", [self.weight(table), indices], shape, Gather={})[0]
        [rows] = self._node("GATHER", [self.weight(table), indices], shape, dtype="INT8", Gather={})
        scales = self.tensors[self.weight(table).number].quantization.scale
        [steps] = self._node("GATHER", [scales[:, None], indices], (*shape[:2], 1), Gather={})
        return self.op("Mul", self._node("CAST", [rows], shape)[0], steps)

    def _fully_connected(self, x: _Tensor, matrix: _Tensor, bias: _Tensor) -> _Tensor:
        options = {"keepNumDims": True, "asymmetricQuantizeInputs": self._int8}
        return self._node(
            "FULLY_CONNECTED", [x, matrix, bias], (*x.shape[:2], matrix.shape[0]), FullyConnected=options
        )[0]

    def linear(self, x: _Tensor, name: str) -> _Tensor:
        return self._fully_connected(x, self.weight(f"{name}.weight"), self.weight(f"{name}.bias"))

    def head(self, x: _Tensor) -> _Tensor:
        matrix, columns = self.weight(self.model.head), outliers(self.model)
        if not self._int8 or not columns.size:
            return self._fully_connected(x, matrix, _NO_BIAS)
        others = self.op("Mul", x, self._constant(without(columns, self.config.width)))
        [large] = self._node("GATHER", [x, columns], (*x.shape[:2], len(columns)), Gather={"axis": 2})
        exact = self._fully_connected(large, self._constant(self.model.array(self.model.head)[:, columns]), _NO_BIAS)
        return self.op("Add", self._fully_connected(others, matrix, _NO_BIAS), exact)

    def gelu(self, x: _Tensor, approximate: bool) -> _Tensor:
        return self._node("GELU", [x], x.shape, Gelu={"approximate": approximate})[0]

    def mean(self, x: _Tensor) -> _Tensor:
        return self._node("MEAN", [x, [2]], (*x.shape[:2], 1), Reducer={"keepDims": True})[0]

    def thirds(self, x: _Tensor) -> list[_Tensor]:
        return self._node("SPLIT", [2, x], (*x.shape[:2], self.config.width), outputs=3, Split={"numSplits": 3})

    def per_token(self, x: _Tensor, *sizes: int) -> _Tensor:
        shape = [1, self._length, *sizes]
        return self._node("RESHAPE", [x, shape], shape)[0]

    def swap_heads_and_tokens(self, x: _Tensor) -> _Tensor:
        order = [0, 2, 1, 3]
        return self._node("TRANSPOSE", [x, order], [x.shape[axis] for axis in order])[0]

    def matmul(self, first: _Tensor, second: _Tensor, transposed: bool = False) -> _Tensor:
        shape = (*first.shape[:-1], second.shape[-2 if transposed else -1])
        return self._node("BATCH_MATMUL", [first, second], shape, BatchMatMul={"adjY": transposed})[0]


def write(model: GPT2, path: Path, length: int, int8: bool) -> None:
    """The flatbuffer is built with a stub in each buffer. The data is streamed in after it, and the stubs repointed."""
    graph = _Graph(model, length, int8)
    contents = [*graph.contents, lambda: np.frombuffer(json.dumps(description(model.config)).encode(), np.uint8)]
    header = _flatbuffer(graph, len(contents))
    buffers = graph.schema.Model.GetRootAs(header)
    with atomic.durable(path) as file:
        file.write(header)
        for number, content in enumerate(contents, 1):
            array, field = content(), data_field(buffers.Buffers(number))
            file.write(bytes(-(file.tell() + 4) % ALIGNMENT))
            struct.pack_into("<I", header, field, file.tell() - field)
            file.write(struct.pack("<I", array.nbytes))
            file.writelines(block.data for block in blocks(array))
        file.write(bytes(ALIGNMENT))  # XNNPACK reads a little past the end of a tensor
        file.seek(0)
        file.write(header)


def data_field(buffer: Any) -> int:
    """Where a Buffer holds the distance to its length and bytes. Generated code has no public way to ask."""
    table = buffer._tab
    return table.Pos + table.Offset(4)


def _flatbuffer(graph: _Graph, buffers: int) -> bytearray:
    schema = graph.schema
    inputs = [schema.TensorMapT("input_ids", graph.input.number)]
    outputs = [schema.TensorMapT("logits", graph.output.number)]
    codes = [(getattr(schema.BuiltinOperator, kind), _OP_VERSIONS.get(kind, 1)) for kind in graph.kinds]
    flat = schema.ModelT(
        version=3,
        description="GPT-2, written by onnx-gpt2-tools",
        operatorCodes=[schema.OperatorCodeT(min(code, 127), None, version, code) for code, version in codes],
        subgraphs=[
            schema.SubGraphT(graph.tensors, [graph.input.number], [graph.output.number], graph.operators, "main")
        ],
        buffers=[schema.BufferT(), *(schema.BufferT([0]) for _ in range(buffers))],
        metadata=[schema.MetadataT(METADATA, buffers)],
        signatureDefs=[schema.SignatureDefT(inputs, outputs, "serving_default")],
    )
    builder = optional("flatbuffers", "tflite").Builder()
    builder.Finish(flat.Pack(builder), IDENTIFIER)
    return bytearray(builder.Output())
