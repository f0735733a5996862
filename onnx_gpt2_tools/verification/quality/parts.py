"""Runs a model under ONNX Runtime's default optimiser, in bounded memory.

That optimiser packs or widens each weight into memory of its own. So a large model is cut into consecutive parts, and
each is loaded in turn and run on every feed.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx

from ... import protos
from ...inputs.fitting import fit_feed
from ...promise import Values
from ...storage.snapshot import Snapshot, parked
from ..cases import Run
from ..circuit import Circuit, Node
from ..program import Program

PART_BYTES = 200 << 20
_PACKING = ("MatMulNBits", "MatMulInteger", "MatMulIntegerToFloat", "DynamicQuantizeMatMul", "ConvInteger")


def run_optimised(program: Program, runs: Sequence[Run]) -> Iterator[Values]:
    """The outputs of each. Raises RunFailure."""
    runtime = program.runtime
    runtime.release()
    try:
        is_stream = any(run.carried for run in runs)  # whose next frame needs the last part's results
        may_be_large = 8 * program.source.weight_bytes() > PART_BYTES  # 4-bit weights grow eightfold
        parts = _parts(program.circuit) if may_be_large and not is_stream else []
        if len(parts) > 1:
            feeds = [in_types_of(program.source, run.feed) for run in runs]
            runtime.session(program.repeatable)  # it must at least load whole
            _make_room(program)
            yield from _run_in_parts(program, parts, feeds)
            _make_room(program)
        else:
            yield from _run_whole(program, runs)
    finally:
        runtime.release()


def _run_whole(program: Program, runs: Sequence[Run]) -> Iterator[Values]:
    outputs: Values = {}
    for run in runs:
        feed = run.feed | {name: outputs[source] for name, source in run.carried.items()}
        outputs = program.run(in_types_of(program.source, feed), optimise=True)
        yield outputs


def _make_room(program: Program) -> None:
    """A new process takes a moment to start, which only a very large model is worth."""
    program.runtime.release()
    if program.source.weight_bytes() > 3 * PART_BYTES:
        program.runtime.restart()


def in_types_of(model: Snapshot, feed: Values) -> Values:
    """The feed for a model whose inputs may be of narrower floats."""
    with np.errstate(over="ignore"):
        return fit_feed(feed, model.proto, "a feed")


def _parts(circuit: Circuit) -> list[list[Node]]:
    """The nodes that depend on the inputs. Each part works out for itself the constants that it reads."""
    parts, held = [list[Node]()], 0
    for node in circuit.cone(circuit.outputs):
        if not circuit.dependent.isdisjoint(node.outputs):
            size = _copied_bytes(circuit, node)
            if size and held and held + size > PART_BYTES:
                parts, held = [*parts, []], 0
            parts[-1].append(node)
            held += size
    return parts


def _copied_bytes(circuit: Circuit, node: Node) -> int:
    """Roughly what the optimiser makes of the weights that a node reads."""
    fixed = [name for name in node.reads if name not in circuit.dependent]
    folded = circuit.cone(fixed)
    names = {*fixed, *(name for step in folded for name in step.reads)} & circuit.constants.keys()
    values = sum(math.prod(circuit.constants[name].dims) for name in names)
    if node.op in _PACKING:
        return int(1.25 * sum(protos.byte_count(circuit.constants[name]) for name in names)) * (1 + len(folded))
    return 0 if node.op == "Gather" and not folded else 4 * values * max(1, len(folded))


def _run_in_parts(program: Program, parts: list[list[Node]], feeds: Sequence[Values]) -> Iterator[Values]:
    circuit = program.circuit
    states = [circuit.defaults | feed for feed in feeds]
    for number, nodes in enumerate(parts[:-1], 1):
        later = {name for part in parts[number:] for node in part for name in node.reads}.union(circuit.outputs)
        run = runner(
            program,
            [name for node in nodes for name in node.outputs if name in later],
            states[0],
            optimise=_may_optimise(circuit, nodes),
        )
        for index, state in enumerate(states):
            states[index] = {name: state[name] for name in later & state.keys()} | parked(run(state))
        program.runtime.release()
    _make_room(program)  # the last part often has the largest layer
    run = runner(
        program,
        [name for name in circuit.outputs if name not in states[0]],
        states[0],
        optimise=_may_optimise(circuit, parts[-1]),
    )
    yield from (state | run(state) for state in states)


def _may_optimise(circuit: Circuit, nodes: list[Node]) -> bool:
    """Not a float layer too large for any part. Its kernel is the same either way."""
    return all(node.op in _PACKING or _copied_bytes(circuit, node) <= 2 * PART_BYTES for node in nodes)


def runner(
    program: Program, outputs: list[str], known: Values, more: Sequence[onnx.NodeProto] = (), optimise: bool = True
) -> Callable[[Values], Values]:
    """A function from values like those `known` to these outputs. `more` nodes follow those of the graph."""
    circuit = program.circuit
    types = {name: _type_of(circuit, name, value) for name, value in known.items() if name not in circuit.inputs}
    part = Program(circuit.extract(outputs, types, more, any_size=True), program.runtime, made_repeatable=True)
    inputs = {info.name for info in part.source.proto.graph.input}
    return lambda values: part.run({name: values[name] for name in inputs & values.keys()}, optimise)


def _type_of(circuit: Circuit, name: str, value: Any) -> onnx.TypeProto:
    if not isinstance(value, np.ndarray):
        return circuit.types.get(name, onnx.TypeProto())
    return onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(value.dtype), [None] * value.ndim)
