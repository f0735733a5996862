"""What is wrong with a model and what it could gain, each with its command."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from ..pipeline.editing import without_cycle_collection
from ..runtime.target import Target
from ..storage.snapshot import Snapshot
from .advice import advise, remedy
from .diagnosis import Finding, diagnose
from .readiness import Readiness

if TYPE_CHECKING:
    from .in_targets import InTarget


def prescribe(snapshot: Snapshot, damage: list[str], path: str, targets: Sequence[Target]) -> dict[str, Any]:
    in_order, findings = diagnose(snapshot, damage)
    is_damaged = any(finding.kind == "damaged" for finding in findings)
    options: tuple[str, ...] | None = ()
    with Readiness(in_order) as readiness:
        if not is_damaged:
            readiness.start()
        with without_cycle_collection():
            findings, offered = advise(in_order, findings)
        in_targets = _in_targets(in_order, targets, is_damaged)
        findings += [Finding("target", tried.text, ("optimize",)) for tried in in_targets if tried.is_right is False]
        passes = remedy(findings)
        has_custom_ops = any(finding.kind == "unknown-op" for finding in findings)
        if (passes or offered) and (obstacle := readiness.obstacle(has_custom_ops)):
            findings.append(obstacle.finding)
            options = obstacle.options
    if options is None:  # every command would fail
        passes = []
        offered = []

    def command(names: Sequence[str]) -> str:
        for_targets = [word for target in targets for word in ("--for", str(target))]
        return shlex.join(["onnx-gpt2", "transform", path, "--passes", ",".join(names), *for_targets, *(options or ())])

    return {
        "findings": [asdict(finding) for finding in findings],
        "targets": [asdict(tried) for tried in in_targets],
        "offers": [asdict(offer) | {"command": command(offer.passes)} for offer in offered],
        "command": command(passes) if passes else None,
    }


def _in_targets(snapshot: Snapshot, targets: Sequence[Target], is_damaged: bool) -> list[InTarget]:
    if not targets:
        return []
    from .in_targets import try_in_targets  # slow to import

    return try_in_targets(snapshot, targets, is_damaged)
