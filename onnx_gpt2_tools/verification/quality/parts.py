"""Runs a model under ONNX Runtime's default optimiser, in bounded memory.

That optimiser packs or widens each weight into memory of its own. So a large model is cut into consecutive parts, and
each is loaded in turn and run on every feed. For each feed, the values that later parts read wait on disk meanwhile.
A circuit is the model's graph as a list of nodes, and a cone is the nodes that some values need.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx

from ... import ops, protos
from ...inputs.fitting import fit_feed
from ...promise import Values
from ...storage.snapshot import Snapshot, parked
from ..cases import Run
from ..circuit import Circuit, Node
from ..program import Program

PART_BYTES = 200 << 20  # that the optimiser may make of one part's weights
_RESTART_PARTS = 3  # a new process takes a moment to start, which only a model of so many parts' size is worth
_UNOPTIMISED_PARTS = 2  # a float layer of more than so many parts' size is run without the optimiser

_FLOAT_BYTES = 4
_MOST_GROWTH = 8  # from 4 bits to a float
_PACKED_GROWTH = 1.25  # roughly, of integer weights that a kernel packs
_PACKING = ops.bare(ops.QUANTIZED_PRODUCTS | ops.QUANTIZED_CONVOLUTIONS)  # their weights stay integers


def run_optimised(program: Program, runs: Sequence[Run]) -> Iterator[Values]:
    """The outputs of each. Raises RunFailure."""
    runtime = program.runtime
    runtime.release()
    try:
        is_stream = any(run.carried for run in runs)  # whose next frame needs the last part's results
        may_be_large = _MOST_GROWTH * program.source.weight_bytes() > PART_BYTES
        parts = _cut_into_parts(program.circuit) if may_be_large and not is_stream else []
        if len(parts) > 1:
            feeds = [in_types_of(program.source, run.feed) for run in runs]
            runtime.session(program.repeatable)  # it must at least load whole
            _make_room(program)
            yield from _run_in_parts(program, parts, feeds)
            _make_room(program)
        else:
            yield from run_whole(program, runs)
    finally:
        runtime.release()


def in_types_of(model: Snapshot, feed: Values) -> Values:
    """The feed for a model whose inputs may be of narrower floats."""
    with np.errstate(over="ignore"):
        return fit_feed(feed, model.proto, "a feed")


def run_whole(program: Program, runs: Sequence[Run]) -> Iterator[Values]:
    outputs: Values = {}
    for run in runs:
        outputs = program.run(in_types_of(program.source, run.feed_after(outputs)), optimise=True)
        yield outputs


def _make_room(program: Program) -> None:
    """ONNX Runtime keeps the memory of its largest run, until its process ends."""
    program.runtime.release()
    if program.source.weight_bytes() > _RESTART_PARTS * PART_BYTES:
        program.runtime.restart()


def _cut_into_parts(circuit: Circuit) -> list[list[Node]]:
    """The nodes that depend on the inputs. Each part works out for itself the constants that it reads."""
    parts: list[list[Node]] = [[]]
    held = 0  # by the last part, in bytes
    for node in circuit.cone(circuit.outputs):
        if circuit.dependent.isdisjoint(node.outputs):
            continue
        size = _copied_bytes(circuit, node)
        if size and held and held + size > PART_BYTES:
            parts.append([])
            held = 0
        parts[-1].append(node)
        held += size
    return parts


def _copied_bytes(circuit: Circuit, node: Node) -> int:
    """Roughly what the optimiser makes of the weights that a node reads. Each node that it folds leaves a copy."""
    fixed = [name for name in node.reads if name not in circuit.dependent]
    folded = circuit.cone(fixed)
    read = {*fixed, *(name for step in folded for name in step.reads)}
    weights = [circuit.constants[name] for name in read & circuit.constants.keys()]
    if node.op in _PACKING:
        packed = int(_PACKED_GROWTH * sum(map(protos.byte_count, weights)))
        return packed * (1 + len(folded))
    if node.op == "Gather" and not folded:  # a table is read where it lies
        return 0
    as_floats = _FLOAT_BYTES * sum(math.prod(weight.dims) for weight in weights)
    return as_floats * max(1, len(folded))


def _run_in_parts(program: Program, parts: list[list[Node]], feeds: Sequence[Values]) -> Iterator[Values]:
    circuit = program.circuit
    known = [circuit.defaults | feed for feed in feeds]  # for each feed, the values so far that are still needed
    for number, nodes in enumerate(parts[:-1], 1):
        needed = {name for later in parts[number:] for node in later for name in node.reads}.union(circuit.outputs)
        outputs = [name for node in nodes for name in node.outputs if name in needed]
        run = part_runner(program, outputs, known[0], optimise=_may_optimise(circuit, nodes))
        for index, values in enumerate(known):
            still_needed = {name: values[name] for name in needed & values.keys()}
            known[index] = still_needed | parked(run(values))
        program.runtime.release()
    _make_room(program)  # the last part often has the largest layer
    outputs = [name for name in circuit.outputs if name not in known[0]]
    run = part_runner(program, outputs, known[0], optimise=_may_optimise(circuit, parts[-1]))
    for values in known:
        yield values | run(values)


def _may_optimise(circuit: Circuit, nodes: list[Node]) -> bool:
    """Not a float layer too large for any part. Its kernel is the same either way."""
    float_layers = (node for node in nodes if node.op not in _PACKING)
    return all(_copied_bytes(circuit, node) <= _UNOPTIMISED_PARTS * PART_BYTES for node in float_layers)


def part_runner(
    program: Program, outputs: list[str], known: Values, more: Sequence[onnx.NodeProto] = (), optimise: bool = True
) -> Callable[[Values], Values]:
    """A function from values like those `known` to these outputs. `more` nodes follow those of the graph."""
    circuit = program.circuit
    types = {name: _type_of(circuit, name, value) for name, value in known.items() if name not in circuit.inputs}
    part = Program(circuit.extract(outputs, types, more, any_size=True), program.runtime, made_repeatable=True)
    inputs = {info.name for info in part.source.proto.graph.input}

    def run(values: Values) -> Values:
        return part.run({name: values[name] for name in inputs & values.keys()}, optimise)

    return run


def _type_of(circuit: Circuit, name: str, value: Any) -> onnx.TypeProto:
    """With every dim free, since other feeds have other sizes."""
    if not isinstance(value, np.ndarray):
        return circuit.types.get(name, onnx.TypeProto())
    element = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
    return onnx.helper.make_tensor_type_proto(element, [None] * value.ndim)
