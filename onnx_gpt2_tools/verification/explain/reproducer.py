"""Files that replay a difference. They refer to the weights where those lie."""

from __future__ import annotations

import shlex
import shutil
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ... import protos
from ...errors import RefusedError, ToolError
from ...inputs.npz import write_feed
from ...storage.snapshot import Snapshot
from ...storage.writing import bytes_in_no_file, save_without_weights
from ...text import byte_size
from ..cases import Case
from ..check import Check

_MAX_COPIED_BYTES = 64 << 20


def save_reproducer(case: Case, check: Check) -> str:
    """Write the two models and the feed to a new temporary folder. Returns the command that shows the difference."""
    candidate, settings = check.contract.candidate.source, check.contract.settings
    reference = case.source or _answering(case, candidate.proto)
    folder = Path(tempfile.mkdtemp(prefix="onnx-gpt2-reproducer-"))
    before, after, feed = folder / "expected.onnx", folder / "broken.onnx", folder / "feed.npz"
    copied = bytes_in_no_file(reference) + bytes_in_no_file(candidate)
    try:
        write_feed(case.feed, feed)
        if copied <= _MAX_COPIED_BYTES:
            root = save_without_weights({before: reference, after: candidate})
    except (ToolError, OSError, KeyboardInterrupt, SystemExit):
        shutil.rmtree(folder)
        raise
    if copied > _MAX_COPIED_BYTES:
        raise RefusedError(f"it would take {byte_size(copied)} of weights that lie in no file. The feed is in {feed}")
    words: list[object] = ["onnx-gpt2", "verify", before, after, "--inputs", feed, "--only-inputs"]
    words += ["--strict"] * check.strict + ["--ignore-padding"] * check.contract.ignores_padding
    words += ["--approximate", "--budget", check.step.quality.budget] if check.step.quality else []
    for option in ("rtol", "atol", "timeout"):
        words += [] if getattr(settings, option) is None else [f"--{option}", getattr(settings, option)]
    words += [word for library in settings.custom_ops for word in ("--custom-ops", Path(library).resolve())]
    words += ["--weights-in", root] if root else []
    return shlex.join(map(str, words))


def _answering(case: Case, like: onnx.ModelProto) -> Snapshot:
    """A model that takes the case's feed and returns its expected outputs."""
    declared = {info.name: info for info in (*like.graph.output, *like.graph.input)}

    def info(name: str, value: np.ndarray) -> onnx.ValueInfoProto:
        return declared.get(name) or helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(value.dtype), None
        )

    answers = {name: value for name, value in case.expected.items() if isinstance(value, np.ndarray)}
    graph = helper.make_graph(
        [
            helper.make_node("Constant", [], [name], value=numpy_helper.from_array(value))
            for name, value in answers.items()
            if name not in case.feed
        ],
        "expected",
        [info(name, value) for name, value in case.feed.items()],
        [info(name, value) for name, value in answers.items()],
    )
    opsets = [helper.make_opsetid("", max(protos.opset(like), 9))]
    return Snapshot(helper.make_model(graph, opset_imports=opsets, ir_version=like.ir_version))
