"""PyTorch's tensors and modules. PyTorch is never imported here: whoever holds one of them has done that."""

from __future__ import annotations

import random
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import ml_dtypes
import numpy as np


def is_loaded() -> bool:
    return sys.modules.get("torch") is not None


def is_module(value: object) -> bool:
    return is_loaded() and isinstance(value, sys.modules["torch"].nn.Module)


def is_tensor(value: object) -> bool:
    return is_loaded() and isinstance(value, sys.modules["torch"].Tensor)


def dtype_name(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def to_array(value: Any) -> np.ndarray:
    """NumPy alone cannot read a tensor that needs a gradient, lies on a GPU, or is in bfloat16 or a float8."""
    if not hasattr(value, "detach"):
        return np.asarray(value)
    tensor = value.detach().cpu()
    return np.asarray(tensor.float() if hasattr(ml_dtypes, dtype_name(tensor)) else tensor)


def to_tensor(array: np.ndarray, device: Any = None) -> Any:
    """It may share the array's memory."""
    torch = sys.modules["torch"]
    if hasattr(ml_dtypes, array.dtype.name):
        tensor = torch.from_numpy(array.view(f"int{8 * array.itemsize}")).view(getattr(torch, array.dtype.name))
    else:
        tensor = torch.from_numpy(array)
    return tensor.to(device)


def unwrapped(module: Any) -> Any:
    """The module inside what `torch.compile` and the data-parallel wrappers make."""
    nn = sys.modules["torch"].nn
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    compiled = dict(module.named_children()).get("_orig_mod")
    return module if compiled is None else unwrapped(compiled)


def device_of(modules: Iterable[Any]) -> Any:
    """That of the first parameter, or None."""
    return next((parameter.device for module in modules for parameter in module.parameters()), None)


@contextmanager
def random_state_kept(device: Any = None) -> Iterator[None]:
    """A training run draws the same numbers after the block as it would have without it."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        if is_loaded():
            devices = [device] if device is not None and device.type == "cuda" else []
            stack.enter_context(sys.modules["torch"].random.fork_rng(devices))
        yield


@contextmanager
def evaluating(modules: Iterable[Any], device: Any, watch: bool) -> Iterator[None]:
    """In the block, modules compute as they do for an export, and after it they are as they were.

    With `watch`, that goes too for any other module that this thread calls.
    """
    torch = sys.modules["torch"]
    thread = threading.get_ident()
    seen: set[int] = set()
    with ExitStack() as stack:

        def borrow(module: Any, _arguments: object = None) -> None:
            if id(module) in seen or threading.get_ident() != thread:
                return
            for part in module.modules():
                if id(part) not in seen:
                    seen.add(id(part))
                    stack.enter_context(_borrowed(part))

        for module in modules:
            borrow(module)
        if watch:
            stack.enter_context(torch.nn.modules.module.register_module_forward_pre_hook(borrow))
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.autocast("cpu" if device is None else device.type, enabled=False))
        # The fast path of nn.TransformerEncoder, which no export takes, gives zeros at padded tokens.
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        yield


@contextmanager
def _borrowed(module: Any) -> Iterator[None]:
    """One module, without its children, in evaluation mode and with copies of its buffers.

    To write the old values back into the buffers instead would fail a backward pass that is still to come.
    """
    attributes = dict(vars(module))  # a table that grows keeps its length among them
    buffers = dict(module._buffers.items())
    was_training = getattr(module, "training", None)  # a frozen script has no mode
    try:
        if was_training:
            module.training = False
        for name, buffer in buffers.items():
            if buffer is not None:
                module._buffers[name] = buffer.clone()
        yield
    finally:
        for name in dict(module._buffers.items()).keys() - buffers.keys():
            del module._buffers[name]
        for name, buffer in buffers.items():
            module._buffers[name] = buffer
        for name in vars(module).keys() - attributes.keys():
            del vars(module)[name]
        vars(module).update(attributes)
        if was_training:
            module.training = True
