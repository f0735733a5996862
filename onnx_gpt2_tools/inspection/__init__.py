"""What a model is, what is wrong with it, and what it could gain. It need not load in a runtime."""

from __future__ import annotations

import math
import os
import shlex
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from .. import protos
from ..adapters.sources import ModelSource, label, open_model
from ..report.summary import summarise
from ..runtime.target import Target, parse_targets
from ..storage.reading import load_damaged
from ..storage.snapshot import Snapshot
from .advice import advise, remedy
from .architecture import recognise
from .diagnosis import Finding, diagnose

if TYPE_CHECKING:
    from .in_targets import InTarget
    from .readiness import Obstacle

FORMAT_VERSION = 1
_LARGEST = 5


def inspect_model(source: ModelSource, targets: str | Sequence[str] = ()) -> dict[str, Any]:
    """What `onnx-gpt2 inspect --json` prints."""
    named_targets = parse_targets(targets)
    is_file = isinstance(source, str | os.PathLike)
    snapshot, damage = load_damaged(source) if is_file else (open_model(source), [])
    model = snapshot.proto
    summary = summarise(snapshot)
    in_order, findings = diagnose(snapshot, damage)
    findings, offered = advise(in_order, findings)
    in_targets = _in_targets(in_order, named_targets, findings)
    findings += [Finding("target", tried.text, ("optimize",)) for tried in in_targets if tried.is_right is False]
    passes = remedy(findings)
    options: tuple[str, ...] | None = ()
    if (passes or offered) and (obstacle := _obstacle(in_order, findings)):
        findings.append(obstacle.finding)
        options = obstacle.options
    if options is None:  # every command would fail
        passes = []
        offered = []

    def command(names: Sequence[str]) -> str:
        path = str(source) if is_file else "MODEL"
        for_targets = [word for target in named_targets for word in ("--for", str(target))]
        return shlex.join(["onnx-gpt2", "transform", path, "--passes", ",".join(names), *for_targets, *(options or ())])

    weights = protos.constants(model)
    largest = sorted(weights.items(), key=lambda item: -protos.byte_count(item[1]))[:_LARGEST]
    return {
        "format_version": FORMAT_VERSION,
        "model": label(source),
        "producer": f"{model.producer_name} {model.producer_version}".strip(),
        "ir_version": model.ir_version,
        "opsets": {str(entry.domain or "ai.onnx"): entry.version for entry in model.opset_import},
        "inputs": summary.inputs,
        "outputs": summary.outputs,
        "nodes": summary.nodes,
        "ops": summary.ops,
        "parameters": sum(math.prod(tensor.dims) for graph in protos.graphs(model) for tensor in graph.initializer),
        "weight_bytes": summary.weight_bytes,
        "external_data": sorted(map(str, snapshot.origin.data_paths)),
        "largest_weights": [
            {
                "name": str(name),
                "dtype": protos.dtype_name(tensor.data_type),
                "shape": [*tensor.dims],
                "bytes": protos.byte_count(tensor),
            }
            for name, tensor in largest
        ],
        "architecture": recognise(model),
        "findings": [asdict(finding) for finding in findings],
        "targets": [asdict(tried) for tried in in_targets],
        "offers": [asdict(offer) | {"command": command(offer.passes)} for offer in offered],
        "command": command(passes) if passes else None,
    }


def _in_targets(snapshot: Snapshot, targets: Sequence[Target], findings: list[Finding]) -> list[InTarget]:
    if not targets:
        return []
    from .in_targets import try_in_targets  # slow to import

    return try_in_targets(snapshot, targets, any(finding.kind == "damaged" for finding in findings))


def _obstacle(snapshot: Snapshot, findings: list[Finding]) -> Obstacle | None:
    from .readiness import obstacle_to_verifying  # slow to import, and not needed where there is nothing to mend

    return obstacle_to_verifying(snapshot, any(finding.kind == "unknown-op" for finding in findings))
