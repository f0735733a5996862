"""Finds where the error enters: each stretch of the new model is run on the old model's own inner values."""

from __future__ import annotations

from contextlib import suppress

import numpy as np
import onnx

from ...closeness import LayerError
from ...promise import Values
from ...protos.noise import relative_error
from ...runtime.process import RunFailure
from ..changes.matching import Sides
from ..circuit import Circuit
from ..explain.divergence import counterparts
from ..judges.compare import is_float
from ..program import Program, tap
from .branches import as_taken
from .parts import in_types_of, runner

_VALUES_PER_RUN, _MAX_RUNS = 150, 12  # every value of a run is held at once
_ROUNDING = 1e-5
_OWN = "/own"


def error_by_layer(reference: Program, candidate: Program, feed: Values) -> list[LayerError]:
    """The worst first. A stretch goes by the name of the old model's last node in it that has weights, if any has."""
    with suppress(RunFailure):  # the If is then blamed whole
        reference, candidate = as_taken(reference, feed), as_taken(candidate, in_types_of(candidate.source, feed))
    old, new = reference.circuit, candidate.circuit
    pairs = {name: name for name in new.maker if name in old.maker}
    if 4 * len(pairs) < len(old.maker):  # the tool renamed things
        ends = (
            {name: name for name in ours if name in theirs}
            for ours, theirs in ((new.inputs, old.inputs), (new.outputs, old.outputs))
        )
        pairs = counterparts(Sides(old, new, *ends))
    pairs = {name: pairs[name] for name in new.maker if pairs.get(name) in old.data and pairs[name] in old.maker}
    names, errors = list(pairs), dict[str, float]()
    step = max(_VALUES_PER_RUN, -(-len(names) // _MAX_RUNS))
    for start in range(0, len(names), step):
        with suppress(RunFailure):  # the verdict stands without this detail
            errors |= _errors(reference, candidate, pairs, names[start : start + step], feed)
        reference.runtime.release()
    cuts = set(pairs.values())
    layers = [LayerError(_label(old, pairs[name], cuts), error) for name, error in errors.items() if error > _ROUNDING]
    return sorted(layers, key=lambda layer: -layer.error)


def _errors(
    reference: Program, candidate: Program, pairs: dict[str, str], names: list[str], feed: Values
) -> dict[str, float]:
    new = candidate.circuit
    nodes = new.cone(names, pairs)
    read = {name for node in nodes for name in node.reads if name in pairs}
    truth = tap(reference.circuit, (pairs[name] for name in (*names, *read)), reference.runtime)(feed)
    given = {name: _as_typed(truth[pairs[name]], new, name) for name in read}
    # Each node keeps its inputs, which are now fed, and gives its results under other names.
    copies = [onnx.NodeProto.FromString(node.proto.SerializeToString()) for node in nodes]
    for copy in copies:
        copy.output[:] = [name + _OWN if name in pairs else name for name in copy.output]
    values = new.defaults | in_types_of(candidate.source, feed) | given
    own = runner(candidate, [name + _OWN for name in names], values, copies)(values)
    return {name: _relative_error(truth[pairs[name]], own[name + _OWN]) for name in names}


def _as_typed(value: object, circuit: Circuit, name: str) -> object:
    if not (isinstance(value, np.ndarray) and circuit.has_other_floats and circuit.dtype_name(name)):
        return value
    with np.errstate(all="ignore"):
        return value.astype(onnx.helper.tensor_dtype_to_np_dtype(circuit.types[name].tensor_type.elem_type))


def _relative_error(expected: object, actual: object) -> float:
    arrays = [value for value in (expected, actual) if isinstance(value, np.ndarray) and is_float(value.dtype)]
    return relative_error(*arrays) if len(arrays) == 2 and arrays[0].shape == arrays[1].shape else 0.0


def _label(old: Circuit, name: str, ends: set[str]) -> str:
    weighted = (
        node
        for node in reversed(old.cone([name], ends))
        if node.op in ("MatMul", "Gemm", "Conv", "Gather") and not old.data.isdisjoint(node.outputs)
    )
    return str(next(weighted, old.maker[name]))
