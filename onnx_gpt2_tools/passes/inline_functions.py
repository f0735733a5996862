"""Local functions, written out where they are called."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from ..rewriting.base import Log, Pass
from ..rewriting.inlining import inline_functions


@dataclass(frozen=True)
class InlineFunctions(Pass):
    """Replace each call of a local function by its body, so that `cleanup` and `fuse` can work on it.

    The last node of a body keeps the call's name and doc string.

        y = Block(x), with Block(a) = Relu(Neg(a))  ->  y = Relu(Neg(x))
    """

    def apply(self, model: ir.Model, log: Log) -> None:
        inline_functions(model, log)
