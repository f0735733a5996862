"""ONNX Runtime: as users load a model in any release, and as the verifier does in the installed one."""

from __future__ import annotations

import ctypes
import json
import tempfile
from collections import Counter
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

_SUFFIX = "ExecutionProvider"
_CPU = "CPUExecutionProvider"
_FATAL_ONLY = 4  # ONNX Runtime's log level; its errors reach us as exceptions
# The arena grows by this much. In smaller pieces, what a small feed has left is of no use to a larger one.
_ARENA_STEP = 512 << 20
_LACKING_IN_NUMPY = ("bfloat16", "float8", "float6", "float4", "int4", "uint4", "int2", "uint2")


class Backend:
    title = "ONNX Runtime"
    install = "Install it in that environment: python -m pip install onnxruntime"

    def __init__(self, provider: str = "CPU") -> None:
        import onnxruntime

        self._ort = onnxruntime
        self._ort.set_default_logger_severity(_FATAL_ONLY)
        self._ort.disable_telemetry_events()
        self.version = onnxruntime.__version__
        self.provider = self._full_name(provider)
        self.remarks: list[str] = []

    def _full_name(self, provider: str) -> str:
        available = self._ort.get_available_providers()
        for name in available:
            if provider.lower() in (name.lower(), name.replace(_SUFFIX, "").lower()):
                return name
        raise ValueError(f"This ONNX Runtime has no provider {provider!r}, only {', '.join(available)}.")

    def _options(self, libraries: list[str]) -> Any:
        options = self._ort.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        for library in libraries:
            options.register_custom_ops_library(library)
        return options

    # As users do

    def load(self, model: Any) -> Callable[[dict[str, Any]], dict[str, Any]]:
        options = self._options(model.libraries)
        options.intra_op_num_threads = model.threads
        self.remarks = []
        if self.provider == _CPU:
            return _Runner(self._ort, self._session(model.path, options, _CPU))
        return self._load_on_device(model.path, options)

    def _session(self, model: str | bytes, options: Any, provider: str) -> Any:
        session = self._ort.InferenceSession(model, options, [provider], enable_fallback=False)
        session.disable_fallback()
        if provider not in session.get_providers():
            raise RuntimeError(f"{provider} is installed, but could not be started")
        return session

    def _load_on_device(self, path: str, options: Any) -> Callable[[dict[str, Any]], dict[str, Any]]:
        """ONNX Runtime silently gives the CPU what a provider declines. A profile of the first run shows that."""
        folder = tempfile.TemporaryDirectory()
        options.enable_profiling = True
        options.profile_file_prefix = str(Path(folder.name, "profile"))
        session = self._session(path, options, self.provider)
        runner = _Runner(self._ort, session)
        placed: list[tuple[str, str]] = []

        def run(feed: dict[str, Any]) -> dict[str, Any]:
            outputs = runner(feed)
            if not placed:
                placed.extend(_placements(Path(session.end_profiling())))
                folder.cleanup()
            self.remarks = self._fallbacks(placed)
            return outputs

        return run

    def _fallbacks(self, placed: list[tuple[str, str]]) -> list[str]:
        on_cpu = Counter(op_type for op_type, provider in placed if provider == _CPU)
        count = sum(on_cpu.values())
        if not count:
            return []
        if count == len(placed):
            raise RuntimeError(f"{self.provider} took none of its nodes, and left them all to the CPU")
        ops = ", ".join(f"{times} x {op_type}" for op_type, times in on_cpu.most_common())
        return [f"{count} of {len(placed)} nodes ran on the CPU, and not on {self.provider}: {ops}"]

    # As the verifier does

    def load_in_place(self, model: bytes, folder: str, libraries: list[str], optimise: bool) -> _Runner:
        """The weights stay in their files under `folder`, and the graph runs as written unless told to `optimise`.

        Every session has the default number of threads. Sums are split by it, so another would round otherwise.
        """
        options = self._options(libraries)
        options.enable_mem_pattern = False
        if not optimise:
            options.graph_optimization_level = self._ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        # Packing copies the weights. But only with it does MatMulNBits round its other input, as it will for the user.
        packs = optimise and (b"MatMulNBits" in model or b"DequantizeLinear" in model)
        settings = {
            "disable_prepacking": "0" if packs else "1",
            "intra_op.allow_spinning": "0",  # the parent has work for the cores too
            "use_env_allocators": self._shared_arena,
            "model_external_initializers_file_folder_path": folder,
        }
        for key, value in settings.items():
            options.add_session_config_entry(f"session.{key}", value)
        return _Runner(self._ort, self._session(model, options, _CPU))

    @cached_property
    def _shared_arena(self) -> str:
        """The setting that selects it. With an arena each, every session would keep its largest run's memory."""
        ort = self._ort
        memory = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
        sizes = {"initial_chunk_size_bytes": _ARENA_STEP, "max_power_of_two_extend_bytes": _ARENA_STEP}
        ort.create_and_register_allocator(memory, ort.OrtArenaCfg(sizes))
        return "1"

    def check_libraries(self, libraries: list[str]) -> None:
        self._options(libraries)

    def known_ops(self) -> set[tuple[str, str]]:
        return {(schema.domain, schema.name) for schema in self._schemas()}

    def newest_opset(self) -> int:
        return max(schema.since_version for schema in self._schemas() if not schema.domain)

    def _schemas(self) -> list[Any]:
        return self._ort.capi.onnxruntime_pybind11_state.get_all_operator_schema()

    def as_loaded(self, model: bytes) -> bytes:
        """The model once each node has a kernel. An op without one has been replaced by its definition."""
        options = self._options([])
        options.graph_optimization_level = self._ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads = 1
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "loaded.onnx")
            options.optimized_model_filepath = str(path)
            self._session(model, options, _CPU)
            return path.read_bytes()


def _placements(profile: Path) -> list[tuple[str, str]]:
    """The op type and the provider of each node that ran."""
    events = json.loads(profile.read_bytes())
    nodes = {event["name"]: event["args"] for event in events if "provider" in event.get("args", ())}
    return [(node["op_name"], node["provider"]) for node in nodes.values()]


class _Runner:
    """A tensor of a type that NumPy lacks comes and goes as (ONNX type, shape, bytes)."""

    def __init__(self, ort: Any, session: Any) -> None:
        self._ort = ort
        self._session = session
        outputs = session.get_outputs()
        self._names = [output.name for output in outputs]
        raw_types = tuple(f"tensor({kind}" for kind in _LACKING_IN_NUMPY)
        self._raw_outputs = {output.name for output in outputs if output.type.startswith(raw_types)}

    def __call__(self, feed: dict[str, Any]) -> dict[str, Any]:
        values = {name: self._from_raw(*value) if isinstance(value, tuple) else value for name, value in feed.items()}
        if not self._raw_outputs:
            return dict(zip(self._names, self._session.run(self._names, values)))
        wrapped = {name: self._wrapped(value) for name, value in values.items()}
        results = zip(self._names, self._session.run_with_ort_values(self._names, wrapped))
        return {name: _to_raw(value) if name in self._raw_outputs else value.numpy() for name, value in results}

    def _wrapped(self, value: Any) -> Any:
        return value if isinstance(value, self._ort.OrtValue) else self._ort.OrtValue.ortvalue_from_numpy(value)

    def _from_raw(self, data_type: int, shape: list[int], data: bytes) -> Any:
        value = self._ort.OrtValue.ortvalue_from_shape_and_type(shape, data_type)
        ctypes.memmove(value.data_ptr(), data, min(len(data), value.tensor_size_in_bytes()))
        return value


def _to_raw(value: Any) -> tuple[int, list[int], bytes]:
    return value.element_type(), value.shape(), ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
