"""Which passes to advise: those that accept the model, and `optimize` only if it gains something."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from ..errors import RefusedError
from ..storage.snapshot import Snapshot
from .architecture import spelt_out_attention
from .diagnosis import Finding, limitations

if TYPE_CHECKING:
    from .rehearsal import Gains, Rehearsal

_ORDER = ["repair-shapes", "freeze-weights", "dropout", "strip-dropout", "attention-mask", "optimize"]
_WITHIN_OPTIMIZE = {"repair-shapes", "dropout", "opset17", "cleanup", "optimize"}
_LOOP_SECONDS = 2.0
# To follow an axis through so many takes seconds. An offer is then tried after `optimize`, which its command names.
_MANY_NODES = 2000
_FORMULAS = ("Gelu", "LayerNormalization", "RMSNormalization", "RotaryEmbedding")


def advise(snapshot: Snapshot, findings: list[Finding]) -> tuple[list[Finding], list[Finding]]:
    """The findings on a sorted model, with no pass that would refuse, and with `optimize`'s gains. Then the offers."""
    if any(finding.kind == "damaged" for finding in findings):
        return findings, []
    from .rehearsal import Rehearsal  # the passes take as long to import as all the rest takes to run

    rehearsal = Rehearsal(snapshot)
    if count := rehearsal.listed_weights():
        text = f"Weights that are listed as inputs cannot be folded or quantised, and it has {count:,}."
        findings = [*findings, Finding("listed-weights", text, ("freeze-weights",))]
    findings, accepted = _without_refusals(findings, rehearsal)
    blocks = spelt_out_attention(snapshot.proto)
    limits = list(limitations(snapshot.proto))
    is_large = snapshot.census.ops.total() > _MANY_NODES
    try:
        gains = rehearsal.optimize_after(accepted, keeps_result=is_large and bool(limits))
    except RefusedError as error:
        findings = _refused(findings, _WITHIN_OPTIMIZE.difference(accepted), error)
        offers = list(_other_interfaces(snapshot, limits, accepted))
        return findings + ([_unfusable(blocks, str(error))] if blocks else []), offers
    if gains.result is not None and gains.nodes_after < gains.nodes_before:
        tried = _other_interfaces(gains.result, limits, [])
        offers = [replace(offer, passes=(*accepted, "optimize", *offer.passes)) for offer in tried]
    else:
        offers = list(_other_interfaces(snapshot, limits, accepted))
    return [*findings, *_describe(gains, blocks)], [*_newer_opset(gains, accepted), *offers]


def _other_interfaces(snapshot: Snapshot, limits: list[Finding], repairs: list[str]) -> Iterator[Finding]:
    """What changes how the model is called, and so is no part of the remedy. Each is tried after the repairs."""
    from .rehearsal import Rehearsal

    may_not_end = snapshot.census.has({"Loop"})
    for finding in limits:
        with suppress(RefusedError):
            Rehearsal(snapshot, _LOOP_SECONDS if may_not_end else None).run(passes := (*repairs, *finding.passes))
            yield replace(finding, passes=passes)


def _newer_opset(gains: Gains, repairs: list[str]) -> Iterator[Finding]:
    """It shuts some runtimes out, and so is no part of the remedy either."""
    if counts := _counts(gains.made_later, ("Attention", *_FORMULAS)):
        text = f"{counts} can be fused in opset {gains.later_opset}, which fewer runtimes load."
        yield Finding("newer-opset", text, (*repairs, f"optimize:opset={gains.later_opset}"))


def _counts(made: Counter[str], op_types: Iterable[str]) -> str:
    return " and ".join(f"{made[op_type]} x {op_type}" for op_type in op_types if made[op_type])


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
    if counts := _counts(gains.made, _FORMULAS):
        yield Finding("fusable-formula", f"{counts} spelt out in small ops.", ("optimize",))
    if gains.nodes_after < gains.nodes_before:
        text = f"{gains.nodes_after:,} nodes can do the work of {gains.nodes_before:,}."
        yield Finding("extra-nodes", text, ("optimize",))
    left = blocks - fused - gains.made_later["Attention"]
    if left > 0 and (obstacle := gains.attention_obstacle()):
        yield _unfusable(left, obstacle)


def _unfusable(blocks: int, reason: str) -> Finding:
    return Finding("unfusable-attention", f"{blocks} x attention cannot be fused: {reason}.")
