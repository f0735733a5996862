"""ONNX Runtime, with onnx's reference evaluator standing by for float64 and bfloat16, which most CPU kernels lack."""

from __future__ import annotations

import math
from contextlib import ExitStack
from functools import cached_property

from onnx import TensorProto

from ..promise import Values
from ..storage.snapshot import Snapshot
from .deployment import Deployment
from .session import Libraries, LoadFailure, Runtime
from .target import parse_target

_RARE_FLOATS = {TensorProto.DOUBLE, TensorProto.BFLOAT16}


class WithStandBy(Runtime):
    """Only a model that holds such a type goes to the evaluator, so never one that is in float32 alone."""

    def __init__(self, libraries: Libraries = (), timeout: float | None = None) -> None:
        super().__init__(libraries, timeout)
        self._stack = ExitStack()
        self._unloadable: set[Snapshot] = set()

    def __exit__(self, *error: object) -> None:
        with self._stack:
            super().__exit__(*error)

    @cached_property
    def _evaluator(self) -> Deployment:
        return self._stack.enter_context(Deployment(parse_target("reference"), timeout=self._fixed_timeout))

    def run(
        self, model: Snapshot, feed: Values, afresh: bool = False, optimise: bool = False, limit: float = math.inf
    ) -> Values:
        if model not in self._unloadable:
            try:
                return super().run(model, feed, afresh, optimise, limit)
            except LoadFailure:
                if not _has_rare_floats(model):
                    raise
                self._unloadable.add(model)
        return self._evaluator.run(model, feed, afresh, optimise, limit)


def _has_rare_floats(model: Snapshot) -> bool:
    types = {tensor.data_type for tensor in model.census.tensors}
    types.update(info.type.tensor_type.elem_type for info in model.proto.graph.input)
    return not types.isdisjoint(_RARE_FLOATS)
