"""A PyTorch module or any function, asked as a model is: a feed goes in, and outputs by name come out."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import onnx

from ..promise import Values
from ..runtime.process import RunFailure
from . import pytorch
from .arguments import Arguments, ways_to_call
from .results import as_outputs

_MAX_MESSAGE = 300  # characters of what the function raised


class _Way(NamedTuple):
    arguments: Arguments
    takes_tensors: bool  # PyTorch's, and not NumPy's arrays


class FunctionReference:
    """A function does not say whether it takes arrays or tensors, so the first way in which it answers is kept."""

    def __init__(self, function: Callable[..., Any], export: onnx.ModelProto) -> None:
        self._is_module = pytorch.is_module(function)
        self._function = pytorch.unwrapped(function) if self._is_module else function
        self._export = export
        reached = list(_reached(self._function))
        self._modules = [value for value in reached if pytorch.is_module(value)]
        self.device = pytorch.device_of(self._modules)
        self.name = _name(self._function)
        self.unused: list[str] = []  # the parts of its result that the export has no output for
        self.last_error: Exception | None = None
        kinds = self._kinds_of_values(reached)
        self._ways = [_Way(each, kind) for each in ways_to_call(_signature(self._function), export) for kind in kinds]

    def _kinds_of_values(self, reached: list[Any]) -> list[bool]:
        """Whether it takes tensors, the likelier first."""
        if self._is_module or not pytorch.is_loaded():
            return [self._is_module]
        uses_pytorch = any(map(_is_of_pytorch, reached))
        return [uses_pytorch, not uses_pytorch]

    @property
    def aliases(self) -> dict[str, str]:
        """The export's name for each parameter."""
        return self._ways[0].arguments.aliases

    @property
    def float_types(self) -> set[str]:
        """Those of its modules' parameters."""
        parameters = (parameter for module in self._modules for parameter in module.parameters())
        return {pytorch.dtype_name(parameter) for parameter in parameters if parameter.is_floating_point()}

    @property
    def call(self) -> str:
        """How it is called, in words."""
        return f"{self.name}({self._ways[0].arguments})"

    def __call__(self, feed: Values) -> Values:
        """Raises RunFailure if the function raises."""
        errors: list[Exception] = []
        for way in self._ways:
            try:
                result = self._ask(way, feed)
            except Exception as error:
                errors.append(error)
                continue
            self._ways = [way]
            outputs, self.unused = as_outputs(result, self._export)
            return outputs
        self.last_error = errors[0]
        raise RunFailure(f"{type(errors[0]).__name__}: {' '.join(str(errors[0]).split())[:_MAX_MESSAGE]}")

    def _ask(self, way: _Way, feed: Values) -> Any:
        values = deepcopy(feed)  # it may work in place
        if way.takes_tensors:
            values = {name: self._as_tensors(value) for name, value in values.items()}
        positional, keywords = way.arguments.filled(values)
        evaluating = pytorch.evaluating(self._modules, self.device, watch=not self._is_module)
        with evaluating if pytorch.is_loaded() else nullcontext():
            return self._function(*positional, **keywords)

    def _as_tensors(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._as_tensors(item) for item in value]
        return pytorch.to_tensor(value, self.device) if isinstance(value, np.ndarray) else value


def _reached(function: Any) -> Iterator[Any]:
    """The function, and what it names or is bound to."""
    yield function
    if isinstance(function, partial):
        yield from _reached(function.func)
        yield from (*function.args, *function.keywords.values())
    elif inspect.ismethod(function):
        yield function.__self__
    elif inspect.isfunction(function):
        with suppress(ValueError):  # a variable that it closes over has no value yet
            named = inspect.getclosurevars(function)
            yield from (*named.nonlocals.values(), *named.globals.values())


def _is_of_pytorch(value: Any) -> bool:
    home = value.__name__ if inspect.ismodule(value) else str(getattr(value, "__module__", ""))
    return pytorch.is_module(value) or home.split(".")[0] == "torch"


def _signature(function: Any) -> inspect.Signature:
    """A module's own says nothing. One that cannot be had, as of a builtin, takes the inputs in their order."""
    if pytorch.is_module(function):
        function = function.forward
    elif isinstance(function, partial) and pytorch.is_module(function.func):
        function = partial(pytorch.unwrapped(function.func).forward, *function.args, **function.keywords)
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return inspect.signature(lambda *inputs: None)
    settled = function.keywords if isinstance(function, partial) else {}
    free = [parameter for parameter in signature.parameters.values() if parameter.name not in settled]
    return signature.replace(parameters=free)


def _name(function: Any) -> str:
    if isinstance(function, partial):
        return _name(function.func)
    return getattr(function, "__name__", type(function).__name__)
