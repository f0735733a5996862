"""Inputs that may be a stream's state: an output of one run that is fed to the next."""

from __future__ import annotations

import onnx

from ..protos.types import dims, dtype_name
from ..protos.walks import required_inputs


def possible_states(model: onnx.ModelProto) -> list[tuple[str, str]]:
    """Each float input with each output that is declared like it. A model with one input has no room for a state."""
    inputs = required_inputs(model)
    if len(inputs) < 2:
        return []
    floats = [info for info in inputs if "float" in dtype_name(info.type.tensor_type.elem_type)]
    return [(fed.name, made.name) for fed in floats for made in model.graph.output if _may_be_alike(fed, made)]


def _may_be_alike(fed: onnx.ValueInfoProto, made: onnx.ValueInfoProto) -> bool:
    if fed.type.tensor_type.elem_type != made.type.tensor_type.elem_type:
        return False
    fed_dims = dims(fed.type)
    made_dims = dims(made.type)
    if fed_dims is None or made_dims is None:
        return True
    if len(fed_dims) != len(made_dims):
        return False
    return all(a == b for a, b in zip(fed_dims, made_dims) if isinstance(a, int) and isinstance(b, int))
