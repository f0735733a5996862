"""Declared shapes that cannot be true."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from ... import protos
from ...adapters import bridge
from ...graph.values import walk
from ...promise import NewInterface
from ...protos.inference import contradictions
from ...rewriting.base import Log, Pass


@dataclass(frozen=True)
class RepairShapes(Pass):
    """Correct the declared shapes, of outputs and inner tensors, that contradict what follows from the inputs.

    hidden[batch, sequence, 768]  ->  hidden[batch, sequence, 4], if the weights are 4 wide
    """

    def apply(self, model: ir.Model, log: Log) -> NewInterface | None:
        wrong = {info.name: corrected for info, corrected in contradictions(bridge.from_ir(model).proto)}
        computed = [value for node in walk(model.graph) for value in node.outputs]
        for value in (*computed, *model.graph.initializers.values()):
            if value.name in wrong:
                value.shape = ir.Shape(protos.dims(wrong[value.name]) or [])
                log.changed("declared shape corrected")
        changes_an_output = any(value.name in wrong for value in model.graph.outputs)
        return NewInterface() if changes_an_output else None
