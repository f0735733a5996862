"""A TensorFlow.js graph model: int32 `input_ids` [batch, length] in, `logits` out, weights under DISCO's names."""

from __future__ import annotations

import itertools
import json
import math
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import InputError
from ...storage import atomic
from ...storage.manifests import brief, read_object
from ...text import listing
from ...weights.arrays import shape_of
from ..model import GPT2, assemble_described, description
from ..network import HIDDEN, UnfusedNetwork
from . import tfjs_weights
from .names import DISCO

MODEL = "model.json"
_CONSTANTS = "constants/"  # the graph's own small values, which are no weights of GPT-2
_FLOAT, _INT = {"type": "DT_FLOAT"}, {"type": "DT_INT32"}


def _dims(*sizes: int) -> dict[str, Any]:
    return {"dim": [{"size": str(size)} for size in sizes]}


class _Graph(UnfusedNetwork[str]):
    def __init__(self, model: GPT2) -> None:
        super().__init__(model)
        self.nodes: list[dict[str, Any]] = []
        self.constants: dict[str, np.ndarray] = {}
        self._shapes: dict[tuple[int, ...], str] = {}
        for name, tensor in model.weights.items():
            self._declare(DISCO.spell(name), _FLOAT, shape_of(tensor))
        tokens = self.node("Placeholder", name="input_ids", dtype=_INT, shape={"shape": _dims(-1, -1)})
        self._batch_and_length = self.node("Shape", tokens, T=_INT, out_type=_INT)
        length = self.node("GatherV2", self._batch_and_length, 1, 0, Tparams=_INT, Tindices=_INT, Taxis=_INT)
        positions = self.node("Range", 0, length, 1, Tidx=_INT)
        future = self.node("Greater", positions, self.node("Reshape", positions, [-1, 1], T=_INT), T=_INT)
        mask = self.op("Mul", self.node("Cast", future, SrcT={"type": "DT_BOOL"}, DstT=_FLOAT), HIDDEN)
        self.node("Identity", self.logits(tokens, positions, mask), name="logits", T=_FLOAT)

    def node(self, op: str, *inputs: Any, name: str = "", **attributes: Any) -> str:
        names = [operand if isinstance(operand, str) else self._constant(operand) for operand in inputs]
        name = name or f"{op}_{len(self.nodes)}"
        self.nodes.append({"name": name, "op": op, "input": names, "attr": attributes})
        return name

    def _declare(self, name: str, dtype: dict[str, str], shape: tuple[int, ...]) -> None:
        value = {"tensor": {"dtype": dtype["type"], "tensorShape": _dims(*shape)}}
        self.node("Const", name=name, dtype=dtype, value=value)

    def _constant(self, value: Any) -> str:
        is_float = isinstance(value, float)
        name = _CONSTANTS + (f"list_{'_'.join(map(str, value))}" if isinstance(value, list) else str(value))
        name = name.replace("+", "")
        if name not in self.constants:
            self.constants[name] = np.array(value, np.float32 if is_float else np.int32)
            self._declare(name, _FLOAT if is_float else _INT, self.constants[name].shape)
        return name

    def op(self, kind: str, *inputs: str | float) -> str:
        values = (operand if isinstance(operand, str) else float(operand) for operand in inputs)
        return self.node("AddV2" if kind == "Add" else kind, *values, T=_FLOAT)

    def weight(self, name: str) -> str:
        return DISCO.spell(name)

    def embed(self, table: str, indices: str) -> str:
        return self.node("GatherV2", self.weight(table), indices, 0, Tparams=_FLOAT, Tindices=_INT, Taxis=_INT)

    def linear(self, x: str, name: str) -> str:
        return self.op("Add", self.matmul(x, self.weight(f"{name}.weight")), self.weight(f"{name}.bias"))

    def gelu(self, x: str, approximate: bool) -> str:
        if approximate:
            cubic = self.op("Mul", x, self.op("Add", self.op("Mul", self.op("Mul", x, x), 0.044715), 1))
            gate = self.op("Tanh", self.op("Mul", cubic, math.sqrt(2 / math.pi)))
        else:
            gate = self.op("Erf", self.op("Mul", x, math.sqrt(0.5)))
        return self.op("Mul", self.op("Mul", x, 0.5), self.op("Add", gate, 1))

    def head(self, x: str) -> str:
        return self.matmul(x, self.weight(self.model.head), transposed=True)

    def mean(self, x: str) -> str:
        return self.node("Mean", x, -1, T=_FLOAT, keep_dims={"b": True})

    def thirds(self, x: str) -> list[str]:
        split = self.node("Split", 2, x, T=_FLOAT, num_split={"i": "3"})
        return [split, f"{split}:1", f"{split}:2"]

    def per_token(self, x: str, *sizes: int) -> str:
        if sizes not in self._shapes:
            self._shapes[sizes] = self.node("ConcatV2", self._batch_and_length, [*sizes], 0, T=_INT, N={"i": "2"})
        return self.node("Reshape", x, self._shapes[sizes], T=_FLOAT)

    def swap_heads_and_tokens(self, x: str) -> str:
        return self.node("Transpose", x, [0, 2, 1, 3], T=_FLOAT)

    def matmul(self, first: str, second: str, transposed: bool = False) -> str:
        return self.node("BatchMatMulV2", first, second, T=_FLOAT, adj_x={"b": False}, adj_y={"b": transposed})


def write(model: GPT2, folder: Path) -> None:
    graph = _Graph(model)
    entries = [
        *({"name": DISCO.spell(name), "shape": shape_of(t), "dtype": "float32"} for name, t in model.weights.items()),
        *({"name": name, "shape": array.shape, "dtype": array.dtype.name} for name, array in graph.constants.items()),
    ]
    arrays = itertools.chain(map(model.array, model.weights), graph.constants.values())

    def port(name: str, dtype: dict[str, str], *sizes: int) -> dict[str, Any]:
        return {name: {"name": f"{name}:0", "dtype": dtype["type"], "tensorShape": _dims(*sizes)}}

    content = {
        "format": "graph-model",
        "generatedBy": "onnx-gpt2-tools",
        "signature": {
            "inputs": port("input_ids", _INT, -1, -1),
            "outputs": port("logits", _FLOAT, -1, -1, model.config.vocabulary),
        },
        "userDefinedMetadata": {"gpt2": description(model.config)},
        "modelTopology": {"node": graph.nodes, "library": {}, "versions": {"producer": 1}},
        "weightsManifest": tfjs_weights.write(folder, entries, arrays),
    }
    atomic.write_durably(folder / MODEL, json.dumps(content).encode())


def read(path: Path) -> GPT2:
    path = path / MODEL if path.is_dir() else path
    content = read_object(path)
    if "weightsManifest" not in content:
        raise InputError(f"{path} is not a model: it is JSON with the keys {listing(map(brief, content)) or '{}'}.")
    tensors = tfjs_weights.read(path, content["weightsManifest"])
    weights = {DISCO.recognise(name): tensor for name, tensor in tensors.items() if not name.startswith(_CONSTANTS)}
    metadata = content.get("userDefinedMetadata")
    return assemble_described(weights, path, metadata.get("gpt2") if isinstance(metadata, dict) else None, DISCO.spell)
