"""onnxruntime-web's WebAssembly back end, under Node. web.cjs is the other end of the pipes."""

from __future__ import annotations

import json
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np


class Backend:
    title = "onnxruntime-web"
    install = "With Node.js installed, run in this folder: npm install onnxruntime-web"
    has_own_process = True

    def __init__(self) -> None:
        node = shutil.which("node")
        if node is None:
            raise ImportError("Node.js was not found")
        command = [node, str(Path(__file__).with_suffix(".cjs")), sys.prefix]
        self._node: Any = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        try:
            self.version = self._ask({"do": "start"})["version"]
        except RuntimeError as error:
            raise ImportError(str(error)) from None

    def load(self, model: Any) -> Callable[[dict[str, Any]], dict[str, Any]]:
        self._ask({"do": "load", "path": model.path, "dataFiles": model.data_files})
        return self._run

    def _run(self, feed: dict[str, Any]) -> dict[str, Any]:
        tensors = [_describe(name, array) for name, array in feed.items()]
        numbers = [array for array in feed.values() if not _is_text(array)]
        reply = self._ask({"do": "run", "tensors": tensors}, numbers)
        return {tensor["name"]: self._read(tensor) for tensor in reply["tensors"]}

    def _ask(self, request: dict[str, Any], arrays: Sequence[np.ndarray] = ()) -> dict[str, Any]:
        """Each way, a line of JSON is followed by the bytes of the tensors that it lists."""
        self._node.stdin.write(json.dumps(request).encode() + b"\n")
        for array in arrays:
            self._node.stdin.write(array.tobytes())
        self._node.stdin.flush()
        line = self._node.stdout.readline()
        if not line:
            sys.exit(self._node.wait())  # Node's crash is the worker's, which is then started anew
        reply = json.loads(line)
        if "error" in reply:
            raise RuntimeError(reply["error"])
        return reply

    def _read(self, tensor: dict[str, Any]) -> np.ndarray:
        if "strings" in tensor:
            return np.array(tensor["strings"], object).reshape(tensor["dims"])
        data = self._node.stdout.read(tensor["bytes"])
        return np.frombuffer(data, tensor["type"]).reshape(tensor["dims"])


def _is_text(array: np.ndarray) -> bool:
    return array.dtype.kind in "OU"


def _describe(name: str, array: np.ndarray) -> dict[str, Any]:
    if _is_text(array):
        return {"name": name, "dims": array.shape, "type": "string", "strings": array.ravel().tolist()}
    return {"name": name, "dims": array.shape, "type": array.dtype.name, "bytes": array.nbytes}
