"""Sees through a model's local functions."""

from __future__ import annotations

import onnx
import onnx.inliner


def flattened(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model with its local functions inlined, where onnx can do that."""
    try:
        return onnx.inliner.inline_local_functions(model) if model.functions else model
    except (RuntimeError, ValueError, onnx.checker.ValidationError):
        return model
