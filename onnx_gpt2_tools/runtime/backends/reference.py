"""onnx's reference evaluator: the standard's own reading of each op, in NumPy. It is slow."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


class Backend:
    title = "onnx's reference evaluator"
    install = "Run: pip install onnx"

    def __init__(self) -> None:
        import onnx.reference

        self._onnx = onnx
        self.version = onnx.__version__

    def load(self, model: Any) -> Callable[[dict[str, Any]], dict[str, Any]]:
        evaluator = self._onnx.reference.ReferenceEvaluator(self._onnx.load(model.path))
        return lambda feed: dict(zip(model.outputs, evaluator.run(None, feed)))
