"""Model files, loaded in their runtimes."""

from __future__ import annotations

import os
import threading
from pathlib import Path

import numpy as np

from .. import protos
from ..adapters.sources import ModelSource, label, open_model
from ..errors import InputError, RefusedError
from ..promise import Values
from ..protos.functions import flattened
from ..protos.random_ops import DropoutSettings
from ..runtime.process import RunFailure, import_here
from ..runtime.session import Runtime, serialise, time_limit
from ..signature.convention import Convention
from ..signature.names import suggests_hidden_states
from ..signature.roles import input_by_name
from ..storage import reading
from ..storage.manifests import optional
from ..storage.snapshot import Snapshot
from ..text import listing
from ..verification.randomness import inventory
from .engines import FileEngine, Limits, RunFile
from .formats.onnx_weights import FoundWeights, find_weights


def in_onnx_runtime(snapshot: Snapshot, where: object) -> RunFile:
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

    def run(feed: Values) -> Values:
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


def in_litert(path: Path) -> tuple[RunFile, Convention]:
    library = optional("ai_edge_litert.interpreter", "tflite")
    reading.open_file(path)
    try:
        interpreter = library.Interpreter(model_path=str(path), num_threads=os.cpu_count())
        interpreter.allocate_tensors()
    except (ValueError, RuntimeError) as error:
        raise InputError(f"LiteRT cannot load {path}, which may be truncated or damaged: {error}") from error
    inputs = {details["name"]: details for details in interpreter.get_input_details()}
    outputs = {details["name"]: details["index"] for details in interpreter.get_output_details()}

    def run(feed: Values) -> Values:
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


def open_onnx(given: ModelSource) -> FileEngine:
    snapshot = open_model(given)
    source = label(given)
    convention = Convention.of_onnx(snapshot.proto, source)
    dropouts = [op for op in inventory(snapshot) if isinstance(op, DropoutSettings) and op.ratio != 0]
    if dropouts and not convention.has_training_switch:
        raise RefusedError(
            f"{source} is still in training mode: its dropout would make every run differ. Remove it with "
            f"`onnx-gpt2 transform {source} --passes dropout,strip-dropout -o OUT.onnx`."
        )
    try:
        with Runtime() as runtime:  # in another process, in case the model hangs or crashes
            outputs = runtime.run(snapshot, convention.feed(np.zeros((1, 1), np.int64)))
    except RunFailure as failure:
        raise RefusedError(f"ONNX Runtime cannot run {source}: {failure}") from None
    weights = find_weights(Snapshot(flattened(snapshot.proto), snapshot.files), convention.tokens.name)
    output = _logits_output(convention, outputs, weights.tokens, source)
    positions = None if weights.positions is None else len(weights.positions)
    context = min(filter(None, (positions, convention.capacity)), default=None)
    limits = Limits(outputs[output].shape[-1], context, context != positions, _may_be_gpt2(weights))
    return FileEngine(in_onnx_runtime(snapshot, source), convention, output, limits, source)


def _may_be_gpt2(weights: FoundWeights) -> bool:
    """Pythia's and OPT's vocabularies are of a size that GPT-2's is padded to."""
    first = next((layer.weight for layer in weights.sublayers if layer.kind == "linear"), None)
    has_positions = weights.positions is not None or weights.positions_folded
    return first is None or (has_positions and first.shape[1] == 3 * first.shape[0])


def open_tflite(path: Path) -> FileEngine:
    run, convention = in_litert(path)
    outputs = run(convention.feed(np.zeros((1, 1), np.int64)))
    output = _logits_output(convention, outputs, None, path)
    return FileEngine(run, convention, output, Limits(outputs[output].shape[-1], convention.capacity, fixed=True), path)


def _logits_output(convention: Convention, outputs: Values, embeddings: np.ndarray | None, source: object) -> str:
    """The output that has a score for each token of the vocabulary."""
    for name in convention.results:
        value = outputs[name]
        holds_rows_of_floats = isinstance(value, np.ndarray) and value.dtype.kind == "f" and value.ndim >= 2
        if not holds_rows_of_floats or suggests_hidden_states(name):
            continue
        if embeddings is None or value.shape[-1] == len(embeddings):
            if value.min() >= 0 and np.allclose(value.sum(axis=-1, dtype=np.float64), 1, atol=1e-2):
                raise RefusedError(
                    f"{source} gives probabilities in {name!r}, and logits are needed. "
                    "Remove its last Softmax with `transform --passes cut:outputs=NAME`."
                )
            return name
    found = listing(f"{name!r} {[*np.shape(outputs[name])]}" for name in convention.results) or "nothing but its cache"
    raise RefusedError(
        f"{source} has no language-model head: it gives {found}, and no logits. If it is a GPT-2, its head is its "
        f"token embeddings, so `onnx-gpt2 convert {source} --to onnx -o OUT.onnx` adds it."
    )
