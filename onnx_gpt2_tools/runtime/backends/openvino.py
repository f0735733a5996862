"""OpenVINO, on the CPU."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

# Left to itself it computes in bfloat16 where the processor can, and rounds activations and caches: about 1% off.
_EXACT = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0, "KV_CACHE_PRECISION": "f32"}


class Backend:
    title = "OpenVINO"
    install = "In the project's folder, run: pip install '.[openvino]'"
    remarks = ("it ran with INFERENCE_PRECISION_HINT=f32, which is not its default, and it keeps int64 in 32 bits",)

    def __init__(self) -> None:
        sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # so that it cannot be imported
        import openvino

        self._core = openvino.Core()
        self.version = openvino.__version__.partition("-")[0]

    def load(self, model: Any) -> Callable[[dict[str, Any]], dict[str, Any]]:
        compiled = self._core.compile_model(model.path, "CPU", _EXACT | {"INFERENCE_NUM_THREADS": model.threads})
        used = {name for port in compiled.inputs for name in port.get_names()}  # it drops those that nothing reads

        def run(feed: dict[str, Any]) -> dict[str, Any]:
            if lost := (feed.keys() & model.defaults) - used:
                raise ValueError(f"OpenVINO takes {min(lost)!r} for a constant, since it has a default")
            results = compiled({name: value for name, value in feed.items() if name in used})
            return {name: results[index] for index, name in enumerate(model.outputs)}

        return run
