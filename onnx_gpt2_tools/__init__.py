"""ONNX graph surgery that cannot silently break a model."""

from importlib import import_module
from typing import Any

from .errors import InputError, MismatchError, RefusedError, ToolError

# Imported on first use, so that `onnx-gpt2 --help` loads neither onnx nor onnxruntime.
_HOMES = {
    "transform": "manager",
    "Result": "manager",
    "assert_equivalent": "equivalence",
    "Report": "report",
    "inspect_model": "inspection",
    "Pass": "passes.base",
    "Log": "passes.base",
    "SurgeonPass": "passes.surgeon",
    "Editor": "graph.editor",
    "NewInterface": "promise",
    "NewInputDims": "promise",
    "SameOutputs": "promise",
}

__all__ = ["InputError", "MismatchError", "RefusedError", "ToolError", *_HOMES]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)
