"""Passes written for onnx-ir, and rewrite rules written for onnxscript."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from ..adapters import bridge
from ..adapters.sources import is_instance
from ..rewriting.base import Log, Pass, kebab_case

_REWRITER = "onnxscript.rewriter"


class ForeignPass(Pass):
    def __init__(self, inner: Any, name: str = "") -> None:
        self.inner = inner
        self.name = kebab_case(name or getattr(inner, "name", None) or type(inner).__name__)
        self.__doc__ = type(inner).__doc__ if isinstance(inner, ir.passes.PassBase) else "An onnxscript rewrite rule."

    def apply(self, model: ir.Model, log: Log) -> None:
        if isinstance(self.inner, ir.passes.PassBase):
            result = self.inner(model)
            bridge.take_over(model, result.model)
            log.changed("modified", result.modified)
        else:
            log.changed("pattern rewritten", self.inner.apply_to_model(model))


def is_foreign(value: object) -> bool:
    is_rule = is_instance(value, _REWRITER, "RewriteRule") or is_instance(value, _REWRITER, "RewriteRuleSet")
    return is_rule or isinstance(value, ir.passes.PassBase)
