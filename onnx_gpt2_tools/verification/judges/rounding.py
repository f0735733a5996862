"""How finely a model computes, and how far rounding alone moves its outputs. Some feeds amplify it many times over."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ... import protos
from ...promise import Values
from ...runtime.process import RunFailure
from ..circuit import Circuit, Node
from ..program import Program
from ..subgraphs import first_turn
from .compare import coarsest

_MOVES = """Concat DepthToSpace Expand Flatten Gather GatherElements GatherND Identity Pad Reshape Shape Size Slice
    SpaceToDepth Split Squeeze Tile Transpose Unsqueeze"""
MOVES = frozenset(_MOVES.split())
COMPARISONS = frozenset({"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"})
_PICKS = """Abs ArgMax ArgMin Cast CastLike Ceil Clip Compress Constant ConstantOfShape Dropout Floor GlobalMaxPool
    Hardmax If IsInf IsNaN Loop Max MaxPool Min Neg NonMaxSuppression NonZero OneHot Range ReduceMax ReduceMin Relu
    Round Scan Sign TopK Trilu Unique Where"""
_EXACT = MOVES | COMPARISONS | set(_PICKS.split())  # they round nothing beyond what their output type must
_SATURATING = {"Sigmoid", "Tanh", "Erf"}  # ONNX Runtime's kernels err by a fixed amount, however small the result
_STEPS = {"float64": 2.0**-51, "float32": 2.0**-22, "float16": 2.0**-10}
_PITCH, _PHASE = "onnx_gpt2_tools.pitch", "onnx_gpt2_tools.phase"
# Scattered; scattered even between neighbouring floats; all outwards; all inwards.
_SETTINGS = [(977, 0), (3.1e7, 1), (0, math.pi / 2), (0, -math.pi / 2)]


def precision(circuit: Circuit, nodes: list[Node]) -> str:
    """The coarsest float type in which these nodes do arithmetic."""
    inner = (
        node
        for outer in nodes
        for graph in protos.subgraphs(outer.proto)
        for body in protos.nested(graph)
        for node in body.node
    )
    rounding = (
        node
        for node in (*(node.proto for node in nodes), *inner)
        if node.op_type not in MOVES | {"Cast", "CastLike", "Constant"}
    )
    return coarsest("", *(circuit.dtype_name(name) for node in rounding for name in node.output))


class Nudged:
    """A program in which each operand that is fed, and each result that is rounded, is off in its last bits."""

    def __init__(self, program: Program) -> None:
        self._exact = program

    @cached_property
    def _program(self) -> Program:
        model = self._exact.circuit.snapshot.copy()
        names = (f"onnx_gpt2_tools.nudge.{number}" for number in itertools.count())
        _Nudger(self._exact.circuit, names).rewrite(model.proto.graph)
        model.proto.graph.input.extend(
            helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, []) for name in (_PITCH, _PHASE)
        )
        return Program(model, self._exact.runtime, made_repeatable=True)

    def answers(self, ask: Callable[[Callable[[Values], Values]], Values]) -> Iterator[Values]:
        """What `ask` makes of each of several nudged runs, as far as they run."""
        for pitch, phase in _SETTINGS:
            knobs = {_PITCH: np.array(pitch, np.float32), _PHASE: np.array(phase, np.float32)}
            with suppress(RunFailure):
                yield ask(lambda feed, knobs=knobs: self._program.run(feed | knobs))  # type: ignore[misc]


class _Nudger:
    def __init__(self, circuit: Circuit, names: Iterator[str]) -> None:
        self._circuit = circuit
        self._counts = circuit.maker.keys() - circuit.data
        self._sizes = circuit.sizing(circuit.nodes) - circuit.data  # whole numbers that floats merely carry
        self._names = names
        self._made: list[onnx.NodeProto] = []

    def rewrite(self, graph: onnx.GraphProto) -> None:
        rewritten = [made for node in graph.node for made in self._nudged(node)]
        graph.ClearField("node")
        graph.node.extend(rewritten)

    def _nudged(self, node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
        # Each body is read by itself: two branches may use one name for values of different types.
        for attribute in (attribute for attribute in node.attribute if attribute.HasField("g")):
            holder = self._circuit.maker[next(filter(None, node.output))]
            _Nudger(first_turn(self._circuit, holder, attribute.name), self._names).rewrite(attribute.g)
        if node.op_type in _EXACT or node.domain == "ai.onnx.ml":
            yield node
            return
        for index, name in enumerate(node.input):
            if name in self._circuit.inputs and name in self._circuit.data and self._is_rounded(name):
                node.input[index] = next(self._names)
                yield from self._nudge(name, node.input[index], name, False)
        result = next(iter(node.output), "")
        if is_rounded := self._is_rounded(result):
            node.output[0] = next(self._names)
        yield node
        if is_rounded:
            yield from self._nudge(node.output[0], result, result, node.op_type in _SATURATING)

    def _is_rounded(self, name: str) -> bool:
        return self._circuit.dtype_name(name) in _STEPS and name not in self._sizes

    def _nudge(self, source: str, target: str, like: str, absolute: bool) -> list[onnx.NodeProto]:
        """x + x * step * sin(pitch * log|x| + phase), which looks random, and keeps equal values equal."""
        self._made, op = [], self._op
        step, element = _STEPS[self._circuit.dtype_name(like)], self._circuit.types[like].tensor_type.elem_type
        x = op("Cast", source, to=onnx.TensorProto.FLOAT)
        x = op("Clip", x, min=-1e30, max=1e30) if self._circuit.opset < 11 else op("Clip", x, -1e30, 1e30)
        wave = op("Sin", op("Add", op("Mul", op("Log", op("Add", op("Abs", x), 1e-36)), _PITCH), _PHASE))
        change = op("Mul", wave, step / 4) if absolute else op("Mul", op("Mul", wave, step), x)
        if like in self._counts:  # masks and positions are whole numbers, which come out exactly
            change = op("Mul", change, op("Ceil", op("Sub", x, op("Floor", x))))
        op("Add", source, op("Cast", change, to=element))
        self._made[-1].output[0] = target
        return self._made

    def _op(self, op_type: str, *inputs: str | float, **attributes: object) -> str:
        names = [
            given
            if isinstance(given, str)
            else self._op("Constant", value=numpy_helper.from_array(np.array(given, np.float32)))
            for given in inputs
        ]
        self._made.append(helper.make_node(op_type, names, [next(self._names)], **attributes))  # type: ignore[arg-type]
        return self._made[-1].output[0]
