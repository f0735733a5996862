"""Which passes to advise: those that accept the model, and `optimize` only if it gains something."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from ..errors import RefusedError
from ..storage.snapshot import Snapshot
from .architecture import spelt_out_attention
from .diagnosis import Finding, limitations

if TYPE_CHECKING:
    from .rehearsal import Gains, Rehearsal

_ORDER = ["repair-shapes", "dropout", "strip-dropout", "attention-mask", "optimize"]
_WITHIN_OPTIMIZE = {"repair-shapes", "dropout", "opset17", "cleanup", "optimize"}
_LOOP_SECONDS = 2.0
_FORMULAS = ("Gelu", "LayerNormalization", "RMSNormalization", "RotaryEmbedding")


def advise(snapshot: Snapshot, findings: list[Finding]) -> list[Finding]:
    """The findings, without the passes that would refuse, and with what `optimize` would do."""
    if any(finding.kind == "damaged" for finding in findings):
        return findings
    from .rehearsal import Rehearsal  # the passes take as long to import as all the rest takes to run

    snapshot = snapshot.sorted()
    rehearsal = Rehearsal(snapshot)
    findings, accepted = _without_refusals(findings, rehearsal)
    blocks = spelt_out_attention(snapshot.proto)
    try:
        return [*findings, *_describe(rehearsal.optimize_after(accepted), blocks)]
    except RefusedError as error:
        findings = _refused(findings, _WITHIN_OPTIMIZE.difference(accepted), error)
        return findings + [_unfusable(blocks, str(error))] * bool(blocks)


def offers(snapshot: Snapshot, findings: list[Finding]) -> Iterator[Finding]:
    """What changes how the model is called, and so is no part of the remedy. Each is tried after the repairs."""
    if any(finding.kind == "damaged" for finding in findings):
        return
    from .rehearsal import Rehearsal

    snapshot = snapshot.sorted()
    repairs = [name for name in _ORDER[:-1] if any(name in finding.passes for finding in findings)]
    may_not_end = snapshot.census.has({"Loop"})
    for finding in limitations(snapshot.proto):
        with suppress(RefusedError):
            Rehearsal(snapshot, _LOOP_SECONDS if may_not_end else None).run(passes := (*repairs, *finding.passes))
            yield replace(finding, passes=passes)


def remedy(findings: list[Finding]) -> list[str]:
    """The passes that mend the findings; none if the file must be repaired first."""
    if any(finding.kind == "damaged" for finding in findings):
        return []
    wanted = {name for finding in findings for name in finding.passes}
    if wanted.isdisjoint(_WITHIN_OPTIMIZE.difference(_ORDER[:-1])):
        return [name for name in _ORDER if name in wanted]
    return ["optimize"] if wanted <= _WITHIN_OPTIMIZE else [name for name in _ORDER if name in wanted | {"optimize"}]


def _without_refusals(findings: list[Finding], rehearsal: Rehearsal) -> tuple[list[Finding], list[str]]:
    """Also the passes before `optimize` that accept the model."""
    accepted: list[str] = []
    for name in _ORDER[:-1]:
        try:
            if any(name in finding.passes for finding in findings):
                rehearsal.run([*accepted, name])
                accepted.append(name)
        except RefusedError as error:
            findings = _refused(findings, {name}, error)
    return findings, accepted


def _refused(findings: list[Finding], names: set[str], error: RefusedError) -> list[Finding]:
    return [
        finding
        if names.isdisjoint(finding.passes)
        else replace(finding, text=f"{finding.text} But {error}.", passes=())
        for finding in findings
    ]


def _describe(gains: Gains, blocks: int) -> Iterator[Finding]:
    if fused := gains.made["Attention"]:
        yield Finding("fusable-attention", f"{fused} x attention spelt out in small ops.", ("optimize",))
    if counts := [f"{gains.made[op_type]} x {op_type}" for op_type in _FORMULAS if gains.made[op_type]]:
        yield Finding("fusable-formula", f"{' and '.join(counts)} spelt out in small ops.", ("optimize",))
    if gains.nodes_after < gains.nodes_before:
        text = f"{gains.nodes_after:,} nodes can do the work of {gains.nodes_before:,}."
        yield Finding("extra-nodes", text, ("optimize",))
    if gains.obstacles and blocks > fused:
        yield _unfusable(blocks - fused, gains.obstacles[0])


def _unfusable(blocks: int, reason: str) -> Finding:
    return Finding("unfusable-attention", f"{blocks} x attention cannot be fused: {reason}.")
