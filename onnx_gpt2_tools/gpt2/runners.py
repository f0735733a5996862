"""Model files, loaded in their runtimes."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from pathlib import Path

import numpy as np

from .. import protos
from ..errors import InputError, RefusedError
from ..protos.roles import input_by_name
from ..runtime.process import import_here
from ..runtime.session import serialise, time_limit
from ..storage.reading import open_file
from ..storage.snapshot import Snapshot
from ..weights.files import optional
from .convention import Convention

Arrays = dict[str, np.ndarray]
Run = Callable[[Arrays], Arrays]


def in_onnx_runtime(snapshot: Snapshot, where: object) -> Run:
    """Optimised and in this process, as an application would run it."""
    onnxruntime = import_here()
    model, folder = serialise(snapshot)
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
    options.log_severity_level = 4
    try:
        session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"], enable_fallback=False)
    except Exception as error:  # ONNX Runtime's errors share no base class
        raise RefusedError(f"ONNX Runtime cannot load {where}: {error}") from error
    names = [output.name for output in session.get_outputs()]

    # Only a Loop can go on for ever, and a timer for every token would slow all other models.
    may_not_end = any(node.op_type == "Loop" for node in protos.nodes(snapshot.proto))
    limit = time_limit(snapshot.weight_bytes())

    def run(feed: Arrays) -> Arrays:
        snapshot.check_files_unchanged()  # which also keeps a temporary weights file alive
        control = onnxruntime.RunOptions()
        control.log_severity_level = 4
        timer = threading.Timer(limit, setattr, [control, "terminate", True])
        timer.daemon = True
        if may_not_end:
            timer.start()
        try:
            return dict(zip(names, session.run(names, feed, control)))
        except Exception as error:
            cause = f"it did not end within the limit of {limit:.0f} s" if control.terminate else error
            raise RefusedError(f"ONNX Runtime cannot run {where}: {cause}") from error
        finally:
            timer.cancel()

    return run


def in_litert(path: Path) -> tuple[Run, Convention]:
    library = optional("ai_edge_litert.interpreter", "tflite")
    open_file(path)
    try:
        interpreter = library.Interpreter(model_path=str(path), num_threads=os.cpu_count())
        interpreter.allocate_tensors()
    except (ValueError, RuntimeError) as error:
        raise InputError(f"LiteRT cannot load {path}, which may be truncated or damaged: {error}") from error
    inputs = {details["name"]: details for details in interpreter.get_input_details()}
    outputs = {details["name"]: details["index"] for details in interpreter.get_output_details()}

    def run(feed: Arrays) -> Arrays:
        try:
            resized = [name for name, value in feed.items() if value.shape != shapes[name]]
            for name in resized:
                shapes[name] = feed[name].shape
                interpreter.resize_tensor_input(inputs[name]["index"], shapes[name])
            if resized:
                interpreter.allocate_tensors()
            for name, value in feed.items():
                interpreter.set_tensor(inputs[name]["index"], value)
            interpreter.invoke()
        except (ValueError, RuntimeError) as error:
            raise RefusedError(f"LiteRT cannot run {path}: {error}") from error
        return {name: interpreter.get_tensor(index) for name, index in outputs.items()}

    shapes = {name: tuple(details["shape"]) for name, details in inputs.items()}
    described = []
    for name, details in inputs.items():
        sizes = [None if size < 0 else int(size) for size in details["shape_signature"]]
        described.append(input_by_name(name, np.dtype(details["dtype"]), sizes))
    return run, Convention(described, [*outputs], path)
