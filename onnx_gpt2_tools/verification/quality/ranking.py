"""Finds where the error enters a new model, such as another tool's quantised one.

The values of the new model are paired with those of the old. A stretch is the nodes from some paired values to the
next. Each stretch of the new model is run on the old model's own inner values, so that it is not blamed for the error
that it would inherit. A circuit is a model's graph as a list of nodes, and a cone is the nodes that some values need.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from contextlib import suppress

import numpy as np
import onnx

from ... import ops
from ...closeness import LayerError
from ...promise import Values
from ...protos.noise import relative_error
from ...runtime.process import RunFailure
from ..changes.matching import Sides
from ..circuit import Circuit, Node
from ..explain.divergence import counterparts
from ..judges.compare import is_float
from ..program import Program, tap
from .branches import as_taken
from .parts import in_types_of, part_runner

Pairs = dict[str, str]  # a value of the new model -> its counterpart in the old

_VALUES_PER_RUN = 150  # every value of a run is held at once
_MAX_RUNS = 12  # a larger model gets more values in each
_NAMES_KEPT = 0.25  # of the old model's values: if fewer keep their names, the tool has renamed things
_ROUNDING = 1e-5  # a smaller error is float32's own
_OWN = "/own"  # ends the name of what a stretch makes of the old model's values
_WEIGHTED_OPS = ops.bare(frozenset(ops.WEIGHT_INPUTS))


def error_by_layer(reference: Program, candidate: Program, feed: Values) -> list[LayerError]:
    """The worst first."""
    with suppress(RunFailure):  # each If is then blamed whole
        reference, candidate = as_taken(reference, feed), as_taken(candidate, in_types_of(candidate.source, feed))
    pairs = _pairs(reference.circuit, candidate.circuit)
    names = list(pairs)
    errors: dict[str, float] = {}
    step = max(_VALUES_PER_RUN, math.ceil(len(names) / _MAX_RUNS))
    for start in range(0, len(names), step):
        with suppress(RunFailure):  # the verdict stands without this detail
            errors |= _errors(reference, candidate, pairs, names[start : start + step], feed)
        reference.runtime.release()
    ends = set(pairs.values())
    layers = [
        LayerError(_label(reference.circuit, pairs[name], ends), error)
        for name, error in errors.items()
        if error > _ROUNDING
    ]
    return sorted(layers, key=lambda layer: -layer.error)


def _pairs(old: Circuit, new: Circuit) -> Pairs:
    """Of the values that nodes compute from the data, in the new model's order."""
    pairs = _namesakes(new.maker, old.maker)
    if len(pairs) < _NAMES_KEPT * len(old.maker):
        sides = Sides(old, new, _namesakes(new.inputs, old.inputs), _namesakes(new.outputs, old.outputs))
        pairs = counterparts(sides)
    return {name: pairs[name] for name in new.maker if pairs.get(name) in old.data and pairs[name] in old.maker}


def _namesakes(new_names: Iterable[str], old_names: Collection[str]) -> Pairs:
    return {name: name for name in new_names if name in old_names}


def _errors(reference: Program, candidate: Program, pairs: Pairs, names: list[str], feed: Values) -> dict[str, float]:
    """Of the stretches that end in these values of the new model."""
    new = candidate.circuit
    nodes = new.cone(names, pairs)
    read = {name for node in nodes for name in node.reads if name in pairs}
    wanted = [pairs[name] for name in (*names, *read)]
    truth = tap(reference.circuit, wanted, reference.runtime)(feed)
    given = {name: _in_type_of(new, name, truth[pairs[name]]) for name in read}
    values = new.defaults | in_types_of(candidate.source, feed) | given
    copies = [_with_own_outputs(node, pairs) for node in nodes]
    own = part_runner(candidate, [name + _OWN for name in names], values, copies)(values)
    return {name: _relative_error(truth[pairs[name]], own[name + _OWN]) for name in names}


def _with_own_outputs(node: Node, pairs: Pairs) -> onnx.NodeProto:
    """A copy that gives its paired results under other names, so that their readers get the ones that are fed."""
    copy = onnx.NodeProto()
    copy.CopyFrom(node.proto)
    copy.output[:] = [name + _OWN if name in pairs else name for name in copy.output]
    return copy


def _in_type_of(circuit: Circuit, name: str, value: object) -> object:
    """The new model may hold this value in a narrower float."""
    if not (isinstance(value, np.ndarray) and circuit.has_other_floats and circuit.dtype_name(name)):
        return value
    dtype = onnx.helper.tensor_dtype_to_np_dtype(circuit.types[name].tensor_type.elem_type)
    with np.errstate(all="ignore"):
        return value.astype(dtype)


def _relative_error(expected: object, actual: object) -> float:
    """0 unless both are floats, of one shape."""
    if not (isinstance(expected, np.ndarray) and isinstance(actual, np.ndarray)):
        return 0.0
    if is_float(expected.dtype) and is_float(actual.dtype) and expected.shape == actual.shape:
        return relative_error(expected, actual)
    return 0.0


def _label(old: Circuit, name: str, ends: set[str]) -> str:
    """A stretch goes by the old model's last node in it that has weights, or else by its last node."""
    for node in reversed(old.cone([name], ends)):
        if node.op in _WEIGHTED_OPS and not old.data.isdisjoint(node.outputs):
            return str(node)
    return str(old.maker[name])
