"""States: inputs that are fed what an output gave in the step before. Both ends must have the batch, on one axis."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from ....signature.names import are_named_alike
from ....signature.roles import Input
from ..flow.places import Place
from .rows import Rows


@dataclass(frozen=True)
class State:
    input: str
    output: ir.Value
    is_named_alike: bool  # else it may merely have an output's dims


def find_states(rows: Rows) -> list[State]:
    """Each further input, with an output that has the batch, and its type and dims. Names decide among several."""
    tracer, main = rows.trace.tracer, next(iter(rows.axes))
    ports = [port for port in tracer.inputs if port.name != main and port.sizes]
    outputs = [value for value in tracer.model.graph.outputs if value in rows.places]
    states = []
    for port in list(ports):
        alike = (value for value in outputs if are_named_alike(port.name, str(value.name)))
        if output := next((value for value in alike if _fits(value, port, rows)), None):
            states.append(State(port.name, output, is_named_alike=True))
            ports.remove(port)
            outputs.remove(output)
    # Exporters put states last on both sides. A lone number is far more often a gain.
    for port in reversed(ports):
        if port.name in rows.axes or port.sizes == (1,):
            continue
        if output := next((value for value in reversed(outputs) if _fits(value, port, rows)), None):
            states.append(State(port.name, output, is_named_alike=False))
            outputs.remove(output)
    return states


def is_closed(state: State, rows: Rows) -> bool:
    """Whether the input takes what the output gives, at any batch size."""
    return state.input in rows.axes and rows.declared_place(state.output) == Place(rows.axes[state.input])


def _fits(output: ir.Value, port: Input, rows: Rows) -> bool:
    dims = rows.trace.dims(output)
    if output.dtype not in (None, port.type.tensor_type.elem_type) or len(dims) != len(port.sizes):
        return False
    return all(size in (None, dim) for size, dim in zip(port.sizes, dims))
