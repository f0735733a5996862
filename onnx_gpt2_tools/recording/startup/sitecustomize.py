"""Python runs this as it starts a recorded program. It waits for ONNX Runtime to be imported, and then hooks it."""

from __future__ import annotations

import importlib
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

LEDGER = "ONNX_GPT2_RECORDING"  # the environment variable that names the ledger's folder
COLLECTION = "onnxruntime.capi.onnxruntime_inference_collection"
FOLDER = os.path.dirname(os.path.abspath(__file__))
_ALIAS = "_onnx_gpt2_recording"  # the program may have another release of the package, or none


class _Finder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == COLLECTION else None
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_hook(module: ModuleType) -> None:
            execute(module)
            _hook(module)

        spec.loader.exec_module = execute_and_hook  # type: ignore[method-assign]
        return spec


def _hook(collection: ModuleType) -> None:
    from pathlib import Path

    package = sys.modules[_ALIAS] = ModuleType(_ALIAS)
    package.__path__ = [str(Path(FOLDER).parents[1])]
    try:
        hooks = importlib.import_module(f"{_ALIAS}.recording.hooks")
        ledgers = importlib.import_module(f"{_ALIAS}.recording.ledger")
        recorder = hooks.Recorder(ledgers.Ledger(Path(os.environ[LEDGER])))
        hooks.Hooks(recorder).install(collection)
    except Exception as error:  # the program goes on all the same
        print(f"onnx-gpt2 cannot record this process: {error!r}", file=sys.stderr)


def _step_aside() -> None:
    """Leave the program its own search path, and run the sitecustomize that this one hid."""
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != FOLDER]
    ours = sys.modules.pop(__name__)
    try:
        if PathFinder.find_spec(__name__):
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _Finder())
    _step_aside()
