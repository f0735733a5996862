"""States: inputs that are fed what an output gave in the step before. Both ends must have the batch, on one axis."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from ....signature.names import are_named_alike
from ....signature.roles import Input
from ..flow.places import Place
from .rows import Rows


@dataclass(frozen=True)
class StateEnds:
    input: str
    output: ir.Value
    is_named_alike: bool  # else the input may merely have an output's dims


def find_states(rows: Rows) -> list[StateEnds]:
    """Pairs each input but the main one with an output that has the batch, and the same type and dims."""
    tracer = rows.trace.tracer
    main = next(iter(rows.axes))
    ports = [port for port in tracer.inputs if port.name != main and port.sizes]
    unpaired = [value for value in tracer.model.graph.outputs if value in rows.places]
    states = []

    for port in list(ports):
        named_alike = [value for value in unpaired if are_named_alike(port.name, value.name)]
        if output := _first_that_fits(named_alike, port, rows):
            states.append(StateEnds(port.name, output, is_named_alike=True))
            ports.remove(port)
            unpaired.remove(output)

    for port in reversed(ports):  # exporters put states last on both sides
        is_lone_number = port.sizes == (1,)  # which is far more often a gain
        if port.name in rows.axes or is_lone_number:
            continue
        if output := _first_that_fits(unpaired[::-1], port, rows):
            states.append(StateEnds(port.name, output, is_named_alike=False))
            unpaired.remove(output)
    return states


def can_be_fed_back(state: StateEnds, rows: Rows) -> bool:
    """Whether the input takes what the output gives, at any batch size."""
    return state.input in rows.axes and rows.declared_place(state.output) == Place(rows.axes[state.input])


def _first_that_fits(outputs: list[ir.Value], port: Input, rows: Rows) -> ir.Value | None:
    for output in outputs:
        dims = rows.trace.dims(output)
        has_type = output.dtype in (None, port.type.tensor_type.elem_type)
        has_dims = len(dims) == len(port.sizes) and all(size in (None, dim) for size, dim in zip(port.sizes, dims))
        if has_type and has_dims:
            return output
    return None
