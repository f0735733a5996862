"""The forms in which a caller may hand over a model."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from typing import Any

import onnx

from ..errors import InputError
from ..storage import reading
from ..storage.snapshot import Snapshot

ModelSource = Any  # a path, an onnx.ModelProto, an onnx_ir.Model or an onnx_graphsurgeon.Graph


def is_instance(value: object, module: str, name: str) -> bool:
    """Without importing the module: whoever holds an instance has done that already."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def open_model(source: ModelSource, weights_in: Sequence[reading.PathLike] = ()) -> Snapshot:
    """A private snapshot. The source is never changed."""
    if isinstance(source, Snapshot):
        return source
    if isinstance(source, str | os.PathLike):
        return reading.load(source, weights_in)
    if isinstance(source, onnx.ModelProto):
        return reading.adopt(source)
    if is_instance(source, "onnx_ir", "Model"):
        from .bridge import adopt_ir

        return adopt_ir(source)
    if is_instance(source, "onnx_graphsurgeon", "Graph"):
        from .surgeon import adopt_graph

        return adopt_graph(source)
    raise InputError(f"A model is a path, a ModelProto, an onnx_ir.Model or a gs.Graph, not a {type(source).__name__}.")


def label(source: ModelSource) -> str:
    return str(source) if isinstance(source, str | os.PathLike) else "a model in memory"
