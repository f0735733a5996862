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

_MAX_COPIED_BYTES = 64 << 20  # a failure should not fill the temporary folder
_FIRST_OPSET_WITH_ANY_CONSTANT = 9  # before it, a Constant could hold only floats


def save_reproducer(case: Case, check: Check) -> str:
    """Write the two models and the feed to a new temporary folder. Returns the command that shows the difference."""
    candidate = check.contract.candidate.source
    reference = case.source or _model_that_answers(case, like=candidate.proto)
    copied_bytes = bytes_in_no_file(reference) + bytes_in_no_file(candidate)
    folder = Path(tempfile.mkdtemp(prefix="onnx-gpt2-reproducer-"))
    expected_path = folder / "expected.onnx"
    broken_path = folder / "broken.onnx"
    feed_path = folder / "feed.npz"
    try:
        write_feed(case.feed, feed_path)
        if copied_bytes <= _MAX_COPIED_BYTES:
            weights_folder = save_without_weights({expected_path: reference, broken_path: candidate})
    except (ToolError, OSError, KeyboardInterrupt, SystemExit):
        shutil.rmtree(folder)
        raise
    if copied_bytes > _MAX_COPIED_BYTES:
        raise RefusedError(
            f"it would take {byte_size(copied_bytes)} of weights that lie in no file. The feed is in {feed_path}"
        )
    words: list[object] = ["onnx-gpt2", "verify", expected_path, broken_path, "--inputs", feed_path, "--only-inputs"]
    words += _options(check)
    if weights_folder:
        words += ["--weights-in", weights_folder]
    return shlex.join(map(str, words))


def _options(check: Check) -> list[object]:
    """Those with which `verify` judges as this check did."""
    settings = check.contract.settings
    words: list[object] = []
    if check.strict:
        words.append("--strict")
    if check.contract.ignores_padding:
        words.append("--ignore-padding")
    if check.step.quality:
        words += ["--approximate", "--budget", check.step.quality.budget]
    for option, value in (("--rtol", settings.rtol), ("--atol", settings.atol), ("--timeout", settings.timeout)):
        if value is not None:
            words += [option, value]
    for library in settings.custom_ops:
        words += ["--custom-ops", Path(library).resolve()]
    return words


def _model_that_answers(case: Case, like: onnx.ModelProto) -> Snapshot:
    """A model that takes the case's feed and returns its expected outputs, for where no real model does."""
    declared = {info.name: info for info in (*like.graph.output, *like.graph.input)}

    def declaration(name: str, value: np.ndarray) -> onnx.ValueInfoProto:
        if name in declared:
            return declared[name]
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), None)

    answers = {name: value for name, value in case.expected.items() if isinstance(value, np.ndarray)}
    constants = [
        helper.make_node("Constant", [], [name], value=numpy_helper.from_array(value))
        for name, value in answers.items()
        if name not in case.feed
    ]
    inputs = [declaration(name, value) for name, value in case.feed.items()]
    outputs = [declaration(name, value) for name, value in answers.items()]
    graph = helper.make_graph(constants, "expected", inputs, outputs)
    opset = helper.make_opsetid("", max(protos.opset(like), _FIRST_OPSET_WITH_ANY_CONSTANT))
    return Snapshot(helper.make_model(graph, opset_imports=[opset], ir_version=like.ir_version))
