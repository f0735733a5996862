"""Runs models in ONNX Runtime for a parent process, which survives if this one hangs or crashes.

Started as a script, and imports nothing from the package. The pipes carry pickles that the two processes write
themselves; a model crosses them as plain bytes.
"""

import ctypes
import faulthandler
import os
import pickle
import queue
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any


def listen(requests: queue.SimpleQueue[Any]) -> None:
    try:
        while True:
            requests.put(pickle.load(sys.stdin.buffer))
    finally:
        os._exit(0)  # the parent is gone, so stop even in the middle of a run


def cap_memory(cap: int | None) -> None:
    if cap is not None:
        import resource

        _, hard = resource.getrlimit(resource.RLIMIT_DATA)
        with suppress(ValueError):  # macOS refuses a limit below what is mapped already
            resource.setrlimit(resource.RLIMIT_DATA, (cap, hard))


class Server:
    def __init__(self) -> None:
        import onnxruntime

        self.ort = onnxruntime
        self.ort.set_default_logger_severity(4)
        self.ort.disable_telemetry_events()
        # One arena for all sessions, so that each does not keep its own largest run's memory.
        memory = self.ort.OrtMemoryInfo(
            "Cpu", self.ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, self.ort.OrtMemType.DEFAULT
        )
        self.ort.create_and_register_allocator(memory, self.ort.OrtArenaCfg({"arena_extend_strategy": 1}))
        self.sessions: dict[int, Any] = {}

    def keep_only(self, keys: list[int]) -> None:
        self.sessions = {key: session for key, session in self.sessions.items() if key in keys}

    def options(self, libraries: list[str]) -> Any:
        """Every session has the default number of threads. Sums are split by it, so another would round otherwise."""
        options = self.ort.SessionOptions()
        options.add_session_config_entry("session.disable_prepacking", "1")  # it would copy the weights
        options.add_session_config_entry(
            "session.intra_op.allow_spinning", "0"
        )  # the parent has work for the cores too
        options.add_session_config_entry("session.use_env_allocators", "1")
        options.enable_mem_pattern = False
        options.log_severity_level = 4
        for library in libraries:
            options.register_custom_ops_library(library)
        return options

    def check_libraries(self, libraries: list[str]) -> None:
        self.options(libraries)

    def known_ops(self) -> set[tuple[str, str]]:
        schemas = self.ort.capi.onnxruntime_pybind11_state.get_all_operator_schema()
        return {(schema.domain, schema.name) for schema in schemas}

    def newest_opset(self) -> int:
        schemas = self.ort.capi.onnxruntime_pybind11_state.get_all_operator_schema()
        return max(schema.since_version for schema in schemas if not schema.domain)

    def as_loaded(self, model: bytes) -> bytes:
        """The model once each node has a kernel. An op without one has been replaced by its definition."""
        options = self.options([])
        options.graph_optimization_level = self.ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads = 1
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "loaded.onnx")
            options.optimized_model_filepath = str(path)
            self.ort.InferenceSession(model, options, ["CPUExecutionProvider"], enable_fallback=False)
            return path.read_bytes()

    def load(
        self,
        kept: list[int],
        key: int,
        model: bytes,
        folder: str,
        memory_cap: int | None,
        libraries: list[str],
        optimise: bool,
    ) -> None:
        self.keep_only(kept)
        cap_memory(memory_cap)
        options = self.options(libraries)
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
        if optimise and (b"MatMulNBits" in model or b"DequantizeLinear" in model):
            # Only with packed weights does MatMulNBits round its other input, as it will for the user.
            options.add_session_config_entry("session.disable_prepacking", "0")
        if not optimise:
            options.graph_optimization_level = self.ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        self.sessions[key] = self.ort.InferenceSession(model, options, ["CPUExecutionProvider"], enable_fallback=False)

    def run(self, key: int, feed: dict[str, Any]) -> dict[str, Any]:
        outputs, results = self.sessions[key].get_outputs(), self.runner(key, feed)()
        if any(map(is_exotic, outputs)):
            results = [value_to_raw(got) if is_exotic(out) else got.numpy() for out, got in zip(outputs, results)]
        return {output.name: result for output, result in zip(outputs, results)}

    def runner(self, key: int, feed: dict[str, Any]) -> Callable[[], list[Any]]:
        """A tensor of a type that NumPy lacks crosses the pipe as (ONNX type, shape, bytes)."""
        session = self.sessions[key]
        outputs = session.get_outputs()
        names = [output.name for output in outputs]
        values = {
            name: self.raw_to_value(*value) if isinstance(value, tuple) else value for name, value in feed.items()
        }
        if not any(map(is_exotic, outputs)):
            return lambda: session.run(names, values)
        wrap = self.ort.OrtValue.ortvalue_from_numpy
        wrapped = {
            name: value if isinstance(value, self.ort.OrtValue) else wrap(value) for name, value in values.items()
        }
        return lambda: session.run_with_ort_values(names, wrapped)

    def give_same_bits(self, jobs: list[tuple[int, dict[str, Any]]]) -> bool:
        first, second = (next(iter(self.run(*job).values())) for job in jobs)
        forms = [(getattr(value, "dtype", None), getattr(value, "shape", None)) for value in (first, second)]
        return forms[0][1] is not None and forms[0] == forms[1] and bool((first == second).all())

    def raw_to_value(self, data_type: int, shape: list[int], data: bytes) -> Any:
        value = self.ort.OrtValue.ortvalue_from_shape_and_type(shape, data_type)
        ctypes.memmove(value.data_ptr(), data, min(len(data), value.tensor_size_in_bytes()))
        return value

    # For timing, in a worker that holds one model

    def describe(self) -> tuple[str, list[str]]:
        return self.ort.__version__, self.ort.get_available_providers()

    def load_as_users_do(
        self, path: str, memory_cap: int | None, libraries: list[str], provider: str, threads: int
    ) -> float:
        """Returns the seconds that it took."""
        options = self.ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 4
        for library in libraries:
            options.register_custom_ops_library(library)
        if provider == "CPUExecutionProvider":  # a GPU's driver reserves far more than it uses
            cap_memory(memory_cap)
        start = time.perf_counter()
        self.sessions[0] = self.ort.InferenceSession(path, options, [provider], enable_fallback=False)
        seconds = time.perf_counter() - start
        if provider not in self.sessions[0].get_providers():
            raise RuntimeError(f"{provider} is installed, but could not be started")
        return seconds

    def hold(self, feed: dict[str, Any]) -> None:
        self.held = self.runner(0, feed)

    def time_runs(self, seconds: float) -> list[float]:
        """Run the held feed for this long, and at least once."""
        times, end = list[float](), time.perf_counter() + seconds
        while not times or time.perf_counter() < end:
            start = time.perf_counter()
            self.held()
            times.append(time.perf_counter() - start)
        wait_until_idle()
        return times

    def peak_bytes(self) -> int | None:
        """None on a system that does not say, such as Windows."""
        with suppress(OSError), open("/proc/self/status") as status:  # on Linux, getrusage counts the parent's too
            return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) * 1024
        try:
            import resource
        except ImportError:
            return None
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def wait_until_idle() -> None:
    """ONNX Runtime's threads spin on after a run, and would take the cores from the model whose turn is next."""
    for _ in range(100):
        before = time.process_time()
        time.sleep(0.005)
        if time.process_time() - before < 0.0005:
            return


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
        method, arguments, timeout = requests.get()
        faulthandler.dump_traceback_later(min(timeout, 1e9), exit=True)  # its watchdog needs no interpreter lock
        try:
            reply = (True, getattr(server, method)(*arguments))
        except Exception as error:
            reply = (False, str(error) or type(error).__name__)
        faulthandler.cancel_dump_traceback_later()
        pickle.dump(reply, replies, protocol=5)
        replies.flush()
        del reply, arguments


if __name__ == "__main__":
    sys.path[:] = sys.argv[1:]
    serve()
