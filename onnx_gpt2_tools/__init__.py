"""ONNX graph surgery that cannot silently break a model."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .closeness import CloseOutputs
from .errors import InputError, MismatchError, RefusedError, ToolError
from .promise import NewInputDims, NewInterface, SameOutputs

# Imported on first use, so that `onnx-gpt2 --help` loads neither onnx nor onnxruntime.
_HOMES = {
    "Editor": "graph.editor",
    "extract": "weights",
    "inject": "weights",
    "inspect_model": "inspection",
    "bench": "inspection.bench",
    "SurgeonPass": "passes.surgeon",
    "Result": "pipeline.transforming",
    "assert_equivalent": "pipeline.comparing",
    "join": "pipeline.joining",
    "transform": "pipeline.transforming",
    "record": "recording.recordings",
    "Report": "report",
    "Log": "rewriting.base",
    "Pass": "rewriting.base",
    "rule": "rewriting.rules",
    "Site": "rewriting.site",
}

if TYPE_CHECKING:
    from .graph.editor import Editor
    from .inspection import inspect_model
    from .inspection.bench import bench
    from .passes.surgeon import SurgeonPass
    from .pipeline.comparing import assert_equivalent
    from .pipeline.joining import join
    from .pipeline.transforming import Result, transform
    from .recording.recordings import record
    from .report import Report
    from .rewriting.base import Log, Pass
    from .rewriting.rules import rule
    from .rewriting.site import Site
    from .weights import extract, inject
else:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f".{_HOMES[name]}", __name__), name)


__all__ = [
    "CloseOutputs",
    "Editor",
    "InputError",
    "Log",
    "MismatchError",
    "NewInputDims",
    "NewInterface",
    "Pass",
    "RefusedError",
    "Report",
    "Result",
    "SameOutputs",
    "Site",
    "SurgeonPass",
    "ToolError",
    "assert_equivalent",
    "bench",
    "extract",
    "inject",
    "inspect_model",
    "join",
    "record",
    "rule",
    "transform",
]
