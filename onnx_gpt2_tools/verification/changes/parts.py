"""Makes one side of a region into a model of its own.

A region is a place where two graphs differ, and a side is one graph's nodes there. The graphs may have different names
for the region's inputs, so those go by number.
"""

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

RegionInputs = dict[int, Any]  # values by number


def part_program(
    side: Side, outputs: list[str], examples: list[RegionInputs], runtime: Runtime, more: Sequence[onnx.NodeProto] = ()
) -> Program:
    """It gives these outputs from inputs of the examples' types. `more` nodes follow the side's own."""
    cut_types = {
        name: _type_of([inputs[number] for inputs in examples])
        for name, number in side.inputs.items()
        if name not in side.circuit.inputs
    }

    def program(any_size: bool) -> Program:
        model = side.circuit.extract(list(dict.fromkeys(outputs)), cut_types, more, any_size)
        return Program(model, runtime, made_repeatable=True)

    # Made-up values may come in dims of their own, so fixed ones are declared only where the part needs them to load.
    of_any_size = program(any_size=True)
    return of_any_size if of_any_size.loads() else program(any_size=False)


def feed_of(side: Side, inputs: RegionInputs) -> Values:
    return {name: inputs[number] for name, number in side.inputs.items() if number in inputs}


def value_count(inputs: RegionInputs) -> int:
    return sum(array.size for value in inputs.values() for array in arrays_in(value))


def _type_of(values: list[Any]) -> onnx.TypeProto:
    """One that all these tensors, or all these sequences, have. It declares no dims, and a rank only if they agree."""
    arrays = [array for value in values for array in arrays_in(value)]
    if not arrays:  # only empty sequences
        arrays = [np.zeros(0, np.float32)]
    first = arrays[0]
    has_one_rank = all(array.ndim == first.ndim for array in arrays)
    dims = [None] * first.ndim if has_one_rank else None
    tensor = onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(first.dtype), dims)
    return onnx.helper.make_sequence_type_proto(tensor) if isinstance(values[0], list) else tensor
