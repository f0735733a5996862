"""onnx's reference evaluator: the standard's own reading of each op, in NumPy. It is slow."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial
from typing import Any

_SUMMING_OPS = re.compile("^Reduce|Pool$|Softmax$|Normalization$|^CumSum$")


class Backend:
    title = "onnx's reference evaluator"
    install = "Run: pip install onnx"

    def __init__(self) -> None:
        import onnx.reference

        self._onnx = onnx
        self.version = onnx.__version__

    def load(self, model: Any) -> Callable[[dict[str, Any]], dict[str, Any]]:
        evaluator = self._onnx.reference.ReferenceEvaluator(self._onnx.load(model.path))
        for node in evaluator.rt_nodes_:
            if _SUMMING_OPS.search(node.op_type):
                node.run = partial(_summed_in_float32, node.run)

        def run(feed: dict[str, Any]) -> dict[str, Any]:
            outputs = evaluator.run(None, {name: self._unpacked(value) for name, value in feed.items()})
            return dict(zip(model.outputs, outputs))

        return run

    def _unpacked(self, value: Any) -> Any:
        """A tensor of a type that NumPy lacks comes as (ONNX type, shape, bytes)."""
        if not isinstance(value, tuple):
            return value
        data_type, dims, data = value
        return self._onnx.numpy_helper.to_array(self._onnx.TensorProto(data_type=data_type, dims=dims, raw_data=data))


def _summed_in_float32(run: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
    """As kernels do. NumPy would round each partial sum to bfloat16, in which 256 + 1 is 256."""
    dtype = inputs[0].dtype
    if dtype.name != "bfloat16":
        return run(*inputs, **options)
    widened = [each.astype("float32") if each is not None and each.dtype == dtype else each for each in inputs]
    first, *others = run(*widened, **options)
    return first.astype(dtype), *others
