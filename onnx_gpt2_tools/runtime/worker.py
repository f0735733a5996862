"""Runs models in ONNX Runtime for a parent process, which survives if this one hangs or crashes.

Started as a script, and imports nothing from the package. The pipes carry pickles that the two processes write
themselves; a model crosses them as plain bytes.
"""

import ctypes
import os
import pickle
import queue
import sys
import threading
from contextlib import suppress
from typing import Any


def listen(requests: queue.SimpleQueue[Any]) -> None:
    try:
        while True:
            requests.put(pickle.load(sys.stdin.buffer))
    finally:
        os._exit(0)  # the parent is gone, so stop even in the middle of a run


def cap_memory(weight_bytes: int) -> None:
    with suppress(ImportError, ValueError, OSError):  # not every system has the limit
        import resource

        cap = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2 + weight_bytes
        _, hard = resource.getrlimit(resource.RLIMIT_DATA)
        resource.setrlimit(resource.RLIMIT_DATA, (cap if hard < 0 else min(cap, hard), hard))


class Server:
    def __init__(self) -> None:
        import onnxruntime

        self.ort = onnxruntime
        self.ort.set_default_logger_severity(4)
        self.ort.disable_telemetry_events()
        self.session: Any = None

    def release(self) -> None:
        self.session = None

    def load(self, model: bytes, folder: str, weight_bytes: int, libraries: list[str]) -> None:
        self.release()
        cap_memory(weight_bytes)
        options = self.ort.SessionOptions()
        # Optimising or prepacking would copy the weights, and would test the optimiser instead of the graph.
        options.graph_optimization_level = self.ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.disable_prepacking", "1")
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.enable_mem_pattern = False
        options.log_severity_level = 4
        for library in libraries:
            options.register_custom_ops_library(library)
        self.session = self.ort.InferenceSession(model, options, ["CPUExecutionProvider"], enable_fallback=False)

    def run(self, feed: dict[str, Any]) -> dict[str, Any]:
        """A tensor of a type that NumPy lacks crosses the pipe as (ONNX type, shape, bytes)."""
        outputs = self.session.get_outputs()
        names = [output.name for output in outputs]
        values = {name: self.raw_to_value(*each) if isinstance(each, tuple) else each for name, each in feed.items()}
        if not any(map(is_exotic, outputs)):
            return dict(zip(names, self.session.run(names, values)))
        wrap = self.ort.OrtValue.ortvalue_from_numpy
        wrapped = {name: each if isinstance(each, self.ort.OrtValue) else wrap(each) for name, each in values.items()}
        results = self.session.run_with_ort_values(names, wrapped)
        return {out.name: value_to_raw(got) if is_exotic(out) else got.numpy() for out, got in zip(outputs, results)}

    def raw_to_value(self, data_type: int, shape: list[int], data: bytes) -> Any:
        value = self.ort.OrtValue.ortvalue_from_shape_and_type(shape, data_type)
        ctypes.memmove(value.data_ptr(), data, min(len(data), value.tensor_size_in_bytes()))
        return value


def is_exotic(output: Any) -> bool:
    kinds = ("bfloat16", "float8", "float6", "float4", "int4", "uint4", "int2", "uint2")
    return output.type.startswith(tuple(f"tensor({kind}" for kind in kinds))


def value_to_raw(value: Any) -> tuple[int, list[int], bytes]:
    return value.element_type(), value.shape(), ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())


def serve() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a custom op that prints must not garble the replies
    server = Server()
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=listen, args=[requests], daemon=True).start()
    while True:
        method, arguments = requests.get()
        try:
            reply = (True, getattr(server, method)(*arguments))
        except Exception as error:
            reply = (False, str(error) or type(error).__name__)
        pickle.dump(reply, replies, protocol=5)
        replies.flush()
        del reply, arguments


if __name__ == "__main__":
    sys.path[:] = sys.argv[1:]
    serve()
