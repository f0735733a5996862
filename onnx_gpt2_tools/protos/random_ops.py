"""A model's random ops, each with all that decides what it draws."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Container, Iterator
from dataclasses import dataclass

import onnx
from onnx import numpy_helper

from .. import ops, protos
from .functions import flattened

_DEFAULTS = {"mean": 0.0, "scale": 1.0, "low": 0.0, "high": 1.0, "sample_size": 1}


@dataclass(frozen=True)
class Generator:
    op_type: str
    seed: float | None
    settings: tuple[tuple[str, float], ...]  # those that are not the default

    def __str__(self) -> str:
        words = [f"{name} {value:g}" for name, value in self.settings]
        return f"{self.op_type}({', '.join([*words, _describe_seed(self.seed)])})"


@dataclass(frozen=True)
class DropoutSettings:
    seed: int | None
    ratio: float | None  # None if it is computed
    switchable: bool  # its mode is computed; otherwise it is always training

    def __str__(self) -> str:
        ratio = "computed" if self.ratio is None else f"{self.ratio:g}"
        return f"{'switchable' if self.switchable else 'training'} Dropout({_describe_seed(self.seed)}, ratio {ratio})"


RandomOp = Generator | DropoutSettings


def _describe_seed(seed: float | None) -> str:
    return "no seed" if seed is None else f"seed {seed}"


def standard_nodes(model: onnx.ModelProto, op_types: Container[str]) -> list[onnx.NodeProto]:
    return [node for node in protos.nodes(model) if node.op_type in op_types and node.domain in protos.DEFAULT_DOMAINS]


def live_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    """The nodes whose values an output depends on, last first."""
    needed = {info.name for info in graph.output}
    for node in reversed(graph.node):
        if not needed.isdisjoint(node.output):
            needed.update(protos.reads(node)[: ops.VALUE_INPUTS.get(node.op_type)])
            yield node
            for inner in protos.subgraphs(node):
                yield from live_nodes(inner)


def random_ops(model: onnx.ModelProto) -> Counter[RandomOp]:
    """Those that an output depends on. A dropout that is surely off is not one."""
    model = flattened(model)
    constants = protos.constants(model)
    makers = protos.makers(model)
    for info in protos.feedable_inputs(model):
        constants.pop(info.name, None)

    def number(name: str, absent: float) -> float | None:
        """The constant under this name; `absent` for an input that is left out, and None for one that is computed."""
        while name in makers and makers[name].op_type in ("Identity", "Reshape", "Squeeze"):
            name = makers[name].input[0]
        if name in constants and math.prod(constants[name].dims) == 1:
            return float(f"{numpy_helper.to_array(constants[name]).item():.6g}")  # alike in float32 and float64
        return None if name else absent

    found: Counter[RandomOp] = Counter()
    for node in live_nodes(model.graph):
        if node.op_type in ops.RANDOM_GENERATORS:
            given = protos.attributes(node)
            settings = tuple(
                (name, given[name]) for name, usual in _DEFAULTS.items() if given.get(name, usual) != usual
            )
            found[Generator(node.op_type, given.get("seed"), settings)] += 1
        elif node.op_type in ops.DROPOUTS:
            mode = number(protos.input_at(node, 2), 0) if node.op_type == "Dropout" else 1
            if mode != 0:
                ratio = number(protos.input_at(node, 1), 0.5)
                found[DropoutSettings(protos.attributes(node).get("seed"), ratio, switchable=mode is None)] += 1
    return found
