"""Runs one side of a region alone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from ...promise import Values
from ...runtime.session import Runtime
from ..judges.compare import arrays_in
from ..program import Program
from .regions import Side

Inputs = dict[int, Any]  # a region's, by their numbers


def part_program(
    side: Side, outputs: list[str], samples: list[Inputs], runtime: Runtime, more: Sequence[onnx.NodeProto] = ()
) -> Program:
    """It gives these values from inputs like the samples. `more` nodes follow the side's own."""
    inner = {
        name: _type_of([inputs[number] for inputs in samples])
        for name, number in side.inputs.items()
        if name not in side.circuit.inputs
    }
    # Aimed values come in dims of their own, so fixed ones are declared only where the part needs them to load.
    for any_size in (True, False):
        model = side.circuit.extract(list(dict.fromkeys(outputs)), inner, more, any_size)
        program = Program(model, runtime, made_repeatable=True)
        if program.loads():
            break
    return program


def feed_of(side: Side, inputs: Inputs) -> Values:
    return {name: inputs[number] for name, number in side.inputs.items() if number in inputs}


def _type_of(values: list[Any]) -> onnx.TypeProto:
    arrays = [array for value in values for array in arrays_in(value)] or [np.zeros(0, np.float32)]
    ranks = {array.ndim for array in arrays}
    element = onnx.helper.np_dtype_to_tensor_dtype(arrays[0].dtype)
    tensor = onnx.helper.make_tensor_type_proto(element, [None] * min(ranks) if len(ranks) == 1 else None)
    return onnx.helper.make_sequence_type_proto(tensor) if isinstance(values[0], list) else tensor
