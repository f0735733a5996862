"""The forms in which a caller may hand over a model."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Sequence
from typing import Any

import onnx

from ..errors import InputError
from ..storage import reading
from ..storage.held import HeldModel, snapshot_of
from ..storage.snapshot import Snapshot

ModelSource = Any  # one of the _FORMS
_FORMS = "a path, bytes, a ModelProto, a Result, a torch.onnx.ONNXProgram, an onnx_ir.Model or a gs.Graph"


def is_instance(value: object, module: str, name: str) -> bool:
    """Without importing the module: whoever holds an instance has done that already."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_function(source: object) -> bool:
    """Whether it is a PyTorch module or any other function, and no model. An ONNXProgram can be called too."""
    return callable(source) and not _is_program(source)


def _is_program(source: object) -> bool:
    return is_instance(source, "torch.onnx", "ONNXProgram")


def open_model(source: ModelSource, weights_in: Sequence[reading.PathLike] = ()) -> Snapshot:
    """A private snapshot. The source is never changed."""
    if isinstance(source, Snapshot):
        return source
    if isinstance(source, str | os.PathLike):
        return reading.load(source, weights_in)
    if isinstance(source, HeldModel):
        return snapshot_of(source)
    if isinstance(source, io.BytesIO):
        return reading.adopt_bytes(source.getvalue())
    if isinstance(source, bytes | bytearray | memoryview):
        return reading.adopt_bytes(source)
    if _is_program(source):
        return open_model(source.model)
    if isinstance(source, onnx.ModelProto):
        return reading.adopt(source)
    if is_instance(source, "onnx_ir", "Model"):
        from .bridge import adopt_ir

        return adopt_ir(source)
    if is_instance(source, "onnx_graphsurgeon", "Graph"):
        from .surgeon import adopt_graph

        return adopt_graph(source)
    hint = " A module or a function can only be the first argument of assert_equivalent." if callable(source) else ""
    raise InputError(f"A model is {_FORMS}, not a {type(source).__name__}.{hint}")


def label(source: ModelSource) -> str:
    return str(source) if isinstance(source, str | os.PathLike) else "a model in memory"
