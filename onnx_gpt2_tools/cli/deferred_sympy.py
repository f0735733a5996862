"""onnx-ir imports sympy, for arithmetic on dims that no built-in pass does. It would double the start-up."""

from __future__ import annotations

import sys
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

_TABLED_BY_ONNX_IR = ("Max", "Min", "Mod", "floor", "sqrt")  # as it is imported; it only ever calls them


class _StandIn(ModuleType):
    def __getattr__(self, name: str) -> Any:
        onnx_ir_is_loading = "onnx_ir" in sys.modules and not hasattr(sys.modules["onnx_ir"], "Model")
        if onnx_ir_is_loading and name in _TABLED_BY_ONNX_IR:
            return lambda *arguments: getattr(self, name)(*arguments)
        if sys.modules.get("sympy") is self:
            del sys.modules["sympy"]
        return getattr(import_module("sympy"), name)


def defer_sympy() -> None:
    """From now on, `import sympy` gives a stand-in, which imports the real one when it is first used."""
    if "sympy" not in sys.modules and (spec := find_spec("sympy")):
        sys.modules["sympy"] = stand_in = _StandIn("sympy")
        stand_in.__spec__ = spec
