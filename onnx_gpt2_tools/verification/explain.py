"""Turns a difference into a message, the node where it starts, and files that replay it."""

from __future__ import annotations

import math
import shlex
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from .. import protos
from ..errors import ToolError
from ..promise import NewInputDims, Promise, SameOutputs
from ..report.record import Failure
from ..storage.snapshot import Origin, Snapshot
from ..storage.writing import save
from .cases import Case
from .divergence import trace
from .feed_files import write_feed
from .program import Program
from .verifier import Findings, Verifier


def explain(headline: str, findings: Findings, verifier: Verifier, candidate: Snapshot, promise: Promise) -> Failure:
    failure = Failure(f"{headline}: {findings.problem}")
    if findings.case and findings.output and isinstance(promise, SameOutputs | NewInputDims):
        program = Program(candidate, verifier.runtime, verifier.reference)
        failure.first_node, failure.along_graph = trace(
            verifier.reference, program, findings.case.feed, findings.output, verifier.settings.tolerance
        )
    if first := failure.first_node:
        size = f"by {first.error:.3g} (tolerance {first.tolerance:.3g})" if math.isfinite(first.error) else "outright"
        reads = ", ".join(map(repr, first.inputs))
        failure.message += (
            f"\nThe models first part at {first.node}, which reads {reads}: {first.tensor!r} differs {size}."
        )
    return failure


def save_reproducer(case: Case, verifier: Verifier, candidate: Snapshot, promise: Promise) -> str:
    """Write the two models and the feed to a new temporary folder. Returns the command that shows the difference."""
    reference = verifier.reference.source
    if not isinstance(promise, SameOutputs):  # the old model itself is not what the new one should equal
        reference = _answering(case, candidate.proto)
    folder = Path(tempfile.mkdtemp(prefix="onnx-gpt2-reproducer-"))
    before, after, feed = folder / "expected.onnx", folder / "broken.onnx", folder / "feed.npz"
    try:
        save(replace(reference, origin=Origin()), before)
        save(replace(candidate, origin=Origin()), after)
        write_feed(case.feed, feed)
    except (ToolError, OSError, KeyboardInterrupt, SystemExit):
        shutil.rmtree(folder)
        raise
    settings = verifier.settings
    words: list[object] = ["onnx-gpt2", "verify", before, after, "--inputs", feed, "--only-inputs", "--strict"]
    for name in ("rtol", "atol", "timeout"):
        words += [] if getattr(settings, name) is None else [f"--{name}", getattr(settings, name)]
    words += [word for library in settings.custom_ops for word in ("--custom-ops", Path(library).resolve())]
    words += ["--ignore-padding"] if verifier.ignores_padding else []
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
