"""How finely a model computes, and how far rounding alone moves its outputs. Some feeds amplify it many times over.

To tell, the model is *nudged*: each result that it rounds is moved in its last bits, as another kernel or another order
of operations would move it. What that does to the outputs is what a right rewrite may do to them.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Container, Iterator
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ... import ops, protos
from ...promise import Values
from ...runtime.process import RunFailure
from ..circuit import Circuit, Node
from ..program import Program
from ..soundness import NOT_ROUNDING, SATURATING
from ..subgraphs import first_turn
from .compare import coarsest

LAST_BITS_OF_ONE = 2.0**-22  # two units in the last place of a float32 1
_NUDGES = {"float64": 2.0**-51, "float32": LAST_BITS_OF_ONE, "float16": 2.0**-10}  # as a share of the value
_WITHOUT_ARITHMETIC = ops.MOVES | ops.MEASURES | ops.CASTS | {"Constant"}
# Magnitudes are kept between these, so that their logarithms are finite.
_TINY = 1e-36
_HUGE = 1e30
# The two inputs that a nudged model gains.
_PITCH = "onnx_gpt2_tools.pitch"
_PHASE = "onnx_gpt2_tools.phase"


class _Wave(NamedTuple):
    """A value x is nudged by sin(pitch * log|x| + phase). That looks random, yet keeps equal values equal."""

    pitch: float
    phase: float


_WAVES = [
    _Wave(977, 0),  # scattered
    _Wave(3.1e7, 1),  # scattered even between neighbouring floats
    _Wave(0, math.pi / 2),  # all away from zero
    _Wave(0, -math.pi / 2),  # all towards zero
]


def precision(circuit: Circuit, nodes: list[Node]) -> str:
    """The coarsest float type in which these nodes, and those in their subgraphs, do arithmetic. Empty if in none."""
    all_nodes = [node.proto for node in nodes]
    for node in nodes:
        for graph in protos.subgraphs(node.proto):
            all_nodes += [inner for body in protos.nested(graph) for inner in body.node]
    results = (name for node in all_nodes if node.op_type not in _WITHOUT_ARITHMETIC for name in node.output)
    return coarsest("", *map(circuit.dtype_name, results))


class Nudged:
    """A program in which each operand that is fed, and each result that is rounded, is off in its last bits."""

    def __init__(self, program: Program, only: Container[str] | None = None) -> None:
        """With `only` a few of the main graph's values nudged, a run costs little more than a plain one."""
        self._exact = program
        self._only = only

    @cached_property
    def _program(self) -> Program:
        model = self._exact.circuit.snapshot.copy()
        graph = model.proto.graph
        new_names = (f"onnx_gpt2_tools.nudge.{number}" for number in itertools.count())
        _Nudger(self._exact.circuit, new_names, self._only).rewrite(graph)
        for name in (_PITCH, _PHASE):
            graph.input.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, []))
        return Program(model, self._exact.runtime, made_repeatable=True)

    def answers(self, ask: Callable[[Callable[[Values], Values]], Values]) -> Iterator[Values]:
        """`ask` is given each of several nudged models, as a function of a feed. Those that fail are passed over."""
        for wave in _WAVES:
            try:
                yield ask(partial(self._run, wave))
            except RunFailure:
                continue

    def _run(self, wave: _Wave, feed: Values) -> Values:
        settings = {_PITCH: np.array(wave.pitch, np.float32), _PHASE: np.array(wave.phase, np.float32)}
        return self._program.run(feed | settings)


class _Nudger:
    """Puts the nudges into one graph."""

    def __init__(self, circuit: Circuit, new_names: Iterator[str], only: Container[str] | None) -> None:
        self._circuit = circuit
        self._only = only
        self._new_names = new_names
        self._sizes = circuit.sizing(circuit.nodes) - circuit.data  # whole numbers that floats merely carry
        self._written: list[onnx.NodeProto] = []

    def rewrite(self, graph: onnx.GraphProto) -> None:
        for node in graph.node:
            self._rewrite_subgraphs(node)
            if node.op_type in NOT_ROUNDING or node.domain == ops.ML_DOMAIN:
                self._written.append(node)
            else:
                self._write_nudged(node)
        graph.ClearField("node")
        graph.node.extend(self._written)

    def _rewrite_subgraphs(self, node: onnx.NodeProto) -> None:
        """Each is read by itself: two branches may use one name for values of different types."""
        for attribute in node.attribute:
            if attribute.HasField("g"):
                holder = self._circuit.maker[next(name for name in node.output if name)]
                body = first_turn(self._circuit, holder, attribute.name)
                _Nudger(body, self._new_names, self._only).rewrite(attribute.g)

    def _write_nudged(self, node: onnx.NodeProto) -> None:
        circuit = self._circuit
        for index, name in enumerate(node.input):
            if name in circuit.inputs and name in circuit.data and self._is_rounded(name):
                node.input[index] = next(self._new_names)
                self._write_nudge(name, exact=name, nudged=node.input[index])
        self._written.append(node)
        if node.output and self._is_rounded(node.output[0]):
            result = node.output[0]
            node.output[0] = next(self._new_names)
            self._write_nudge(result, exact=node.output[0], nudged=result, is_absolute=node.op_type in SATURATING)

    def _is_rounded(self, name: str) -> bool:
        if self._only is not None and name not in self._only:
            return False
        return self._circuit.dtype_name(name) in _NUDGES and name not in self._sizes

    def _write_nudge(self, name: str, exact: str, nudged: str, is_absolute: bool = False) -> None:
        """Nodes from `exact` to `nudged`, for the value that the circuit calls `name`.

        The nudge is in proportion to the value, unless it `is_absolute`.
        """
        op = self._write
        share = _NUDGES[self._circuit.dtype_name(name)]
        x = op("Cast", exact, to=onnx.TensorProto.FLOAT)
        x = op("Clip", x, min=-_HUGE, max=_HUGE) if self._circuit.opset < 11 else op("Clip", x, -_HUGE, _HUGE)
        log = op("Log", op("Add", op("Abs", x), _TINY))
        wave = op("Sin", op("Add", op("Mul", log, _PITCH), _PHASE))
        if is_absolute:
            change = op("Mul", wave, share / 4)  # the last place of a result just below 1
        else:
            change = op("Mul", wave, share)
            change = op("Mul", change, x)
        if name not in self._circuit.data:  # masks and positions come out exactly where they are whole numbers
            has_fraction = op("Ceil", op("Sub", x, op("Floor", x)))
            change = op("Mul", change, has_fraction)
        change = op("Cast", change, to=self._circuit.types[name].tensor_type.elem_type)
        self._written.append(helper.make_node("Add", [exact, change], [nudged]))

    def _write(self, op_type: str, *inputs: str | float, **attributes: object) -> str:
        """One node, with a Constant for each input that is a number. Returns the name of its result."""
        names = [given if isinstance(given, str) else self._write_number(given) for given in inputs]
        result = next(self._new_names)
        self._written.append(helper.make_node(op_type, names, [result], **attributes))  # type: ignore[arg-type]
        return result

    def _write_number(self, number: float) -> str:
        return self._write("Constant", value=numpy_helper.from_array(np.array(number, np.float32)))
