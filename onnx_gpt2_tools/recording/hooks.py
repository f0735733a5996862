"""Wraps each way in which Python can run an ONNX Runtime session, so that a recorder sees the feed."""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Callable
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from ..promise import Values
from .recorder import Recorder

_DTYPES = {"float": "float32", "double": "float64"}  # ONNX's other names for types are NumPy's too


class Hooks:
    """The wrappers' parameters have ONNX Runtime's own names, since a program may give them by keyword."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._bound: WeakKeyDictionary[Any, Values] = WeakKeyDictionary()  # the inputs of each IO binding
        self._originals: list[tuple[type, str, Any]] = []

    def install(self, collection: ModuleType) -> None:
        """`collection` is the module that defines ONNX Runtime's Python classes."""
        session, binding = collection.Session, collection.IOBinding
        self._wrap(collection.InferenceSession, "__init__", self._load)
        self._wrap(session, "run", self._running(_feed_of_run))
        self._wrap(session, "run_async", self._running(_feed_of_run))
        self._wrap(session, "run_with_ort_values", self._running(_feed_of_ort_values))
        self._wrap(session, "run_with_ortvaluevector", self._running(_feed_of_vector))
        self._wrap(session, "run_with_iobinding", self._run_with_binding)
        self._wrap(binding, "bind_cpu_input", self._binding(_bound_array))
        self._wrap(binding, "bind_ortvalue_input", self._binding(lambda name, ortvalue: {name: ortvalue}))
        self._wrap(binding, "bind_input", self._binding(_bound_buffer))
        self._wrap(binding, "clear_binding_inputs", self._clear_binding)

    def remove(self) -> None:
        for owner, name, original in self._originals:
            setattr(owner, name, original)

    def _wrap(self, owner: type, name: str, around: Callable[..., Any]) -> None:
        if (original := getattr(owner, name, None)) is None:  # in an older release
            return

        @functools.wraps(original)
        def method(*arguments: Any, **keywords: Any) -> Any:
            return around(original, *arguments, **keywords)

        self._originals.append((owner, name, original))
        setattr(owner, name, method)

    def _load(self, original: Any, session: Any, *arguments: Any, **keywords: Any) -> None:
        original(session, *arguments, **keywords)
        self._recorder.loaded(session)

    def _running(self, feed_of: Callable[..., Values]) -> Callable[..., Any]:
        def around(original: Any, session: Any, *arguments: Any, **keywords: Any) -> Any:
            run = self._recorder.before(session, lambda: _copied(session, feed_of(*arguments, **keywords)))
            outputs = original(session, *arguments, **keywords)
            if run:
                self._recorder.after(run, lambda: [_readable(output) for output in outputs or ()])
            return outputs

        return around

    def _run_with_binding(self, original: Any, session: Any, iobinding: Any, *arguments: Any, **keywords: Any) -> Any:
        """Bound memory is read now, since a program may bind it once and then write into it."""
        run = self._recorder.before(session, lambda: _copied(session, self._bound.get(iobinding, {})))
        result = original(session, iobinding, *arguments, **keywords)
        if run:
            self._recorder.after(run, iobinding.copy_outputs_to_cpu)
        return result

    def _binding(self, input_of: Callable[..., Values]) -> Callable[..., Any]:
        def around(original: Any, binding: Any, *arguments: Any, **keywords: Any) -> Any:
            result = original(binding, *arguments, **keywords)
            self._bound.setdefault(binding, {}).update(input_of(*arguments, **keywords))
            return result

        return around

    def _clear_binding(self, original: Any, binding: Any) -> None:
        original(binding)
        self._bound.pop(binding, None)


def _feed_of_run(output_names: Any, input_feed: Values, *_: Any, **__: Any) -> Values:
    return input_feed


def _feed_of_ort_values(output_names: Any, input_dict_ort_values: Values, *_: Any, **__: Any) -> Values:
    return input_dict_ort_values


def _feed_of_vector(run_options: Any, feed_names: list[str], feeds: Any, *_: Any, **__: Any) -> Values:
    return {name: feeds[index] for index, name in enumerate(feed_names)}


class _Buffer:
    """Memory that is bound by its address, as a PyTorch tensor's is."""

    def __init__(self, device: str, shape: list[int], address: int) -> None:
        self._device = device
        self._shape = shape
        self._address = address

    def read(self, dtype: np.dtype) -> np.ndarray:
        if self._device != "cpu":
            raise ValueError(f"an input is bound by its address on {self._device}. Record a run on the CPU.")
        content = ctypes.string_at(self._address, math.prod(self._shape) * dtype.itemsize)
        return np.frombuffer(content, dtype).reshape(self._shape)


def _bound_array(name: str, arr_on_cpu: Any) -> Values:
    """ONNX Runtime copies an array that is not contiguous, and sees no later write to it."""
    return {name: np.asarray(arr_on_cpu, order="C")}


def _bound_buffer(
    name: str, device_type: str, device_id: int, element_type: Any, shape: Any, buffer_ptr: int
) -> Values:
    return {name: _Buffer(device_type, list(shape), buffer_ptr)}


def _copied(session: Any, feed: Values) -> Values:
    ports = [*session.get_inputs(), *session.get_overridable_initializers()]
    for port in session.get_inputs():
        if port.name not in feed and not port.type.startswith("optional"):
            raise ValueError(f"the input {port.name!r} was left out, or bound before the recording began.")
    return {port.name: _copy(feed[port.name], port.type) for port in ports if feed.get(port.name) is not None}


def _copy(value: Any, type_: str) -> Any:
    """`type_` is as ONNX writes it, such as seq(tensor(float))."""
    kind, _, inner = type_.removesuffix(")").partition("(")
    if kind == "optional":
        return _copy(value, inner)
    if kind == "seq":
        return [_copy(item, inner) for item in value]
    if kind == "map":
        return dict(value)
    dtype = np.dtype(object if inner == "string" else _DTYPES.get(inner, inner))
    return value.read(dtype) if isinstance(value, _Buffer) else np.array(_readable(value), dtype)


def _readable(value: Any) -> Any:
    """An OrtValue as an array."""
    return value.numpy() if hasattr(value, "is_tensor") and value.is_tensor() else value
