"""Which passes to advise: those that accept the model, and `fuse` only if it fuses something."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING

from .. import protos
from ..errors import RefusedError
from ..storage.snapshot import Snapshot
from .architecture import spelt_out_attention
from .diagnosis import Finding

if TYPE_CHECKING:
    from .rehearsal import Fusions, Rehearsal

_BEFORE_OPSET = ["repair-shapes", "dropout", "strip-dropout", "attention-mask", "inline-functions"]
_AFTER_OPSET = ["cleanup", "fuse"]
_SINCE = {"Attention": 23, "Gelu": 20, "LayerNormalization": 17}  # newest first
_STARTS_AT = {"Gelu": {"Erf", "Tanh"}, "LayerNormalization": {"ReduceMean"}}  # without these, no need to try


def advise(snapshot: Snapshot, findings: list[Finding]) -> list[Finding]:
    """The findings, without the passes that would refuse, and with what `fuse` would do."""
    if any(finding.kind == "damaged" for finding in findings):
        return findings
    blocks, present = spelt_out_attention(snapshot.proto), {node.op_type for node in protos.nodes(snapshot.proto)}
    hoped = ["Attention"] * bool(blocks) + [op_type for op_type, starts in _STARTS_AT.items() if starts & present]
    if not hoped and not remedy(findings):
        return findings
    from .rehearsal import Rehearsal  # the passes take as long to import as all the rest takes to run

    snapshot = snapshot.copy()
    protos.sort(snapshot.proto)
    rehearsal = Rehearsal(snapshot)
    findings = _without_refusals(findings, rehearsal)
    passes, fusions = _best_fusions(snapshot, findings, hoped, rehearsal)
    return [*findings, *_describe(passes, fusions, blocks)]


def remedy(findings: list[Finding]) -> list[str]:
    """The passes that mend the findings; none if the file must be repaired first."""
    if any(finding.kind == "damaged" for finding in findings):
        return []
    return _in_order({name for finding in findings for name in finding.passes})


def _in_order(wanted: set[str]) -> list[str]:
    newest = sorted(name for name in wanted if name.startswith("opset"))[-1:]
    return [name for name in (*_BEFORE_OPSET, *newest, *_AFTER_OPSET) if name in wanted]


def _without_refusals(findings: list[Finding], rehearsal: Rehearsal) -> list[Finding]:
    accepted: list[str] = []
    for name in remedy(findings):
        try:
            # cleanup leaves alone what it cannot do, so it is enough that the model can be edited.
            rehearsal.run(accepted if name == "cleanup" else [*accepted, name])
            accepted.append(name)
        except RefusedError as error:
            findings = [
                replace(finding, text=f"{finding.text} But {error}.", passes=()) if name in finding.passes else finding
                for finding in findings
            ]
    return findings


def _best_fusions(
    snapshot: Snapshot, findings: list[Finding], hoped: list[str], rehearsal: Rehearsal
) -> tuple[tuple[str, ...], Fusions | None]:
    """The passes that make the newest of the fused ops, in an opset no higher than that takes, and their result."""
    opset, mends = protos.opset(snapshot.proto), set(remedy(findings)) - {"cleanup"}

    def way_to(target: int) -> tuple[str, ...]:
        return ("inline-functions",) * bool(snapshot.proto.functions) + (f"opset{target}",) * (target != opset)

    @cache
    def fused_at(target: int) -> Fusions:
        return rehearsal.fuse_after(_in_order(mends.union(way_to(target))))

    attempts = [(op_type, max(opset, _SINCE[op_type])) for op_type in hoped]
    if "Attention" in hoped and opset > _SINCE["Attention"]:  # the runtime may lack its kernel in a later opset
        attempts.insert(1, ("Attention", _SINCE["Attention"]))
    last, obstacles = None, list[str]()
    for op_type, target in attempts:
        if op_type != "Attention" and last and not last.refused and not last.made[op_type]:
            continue  # a lower opset would find no more of them
        last = fused_at(target)
        obstacles = last.obstacles if op_type == "Attention" else obstacles
        if last.made[op_type]:
            return (*way_to(target), *_AFTER_OPSET), replace(last, obstacles=obstacles)
    return (), last and replace(last, obstacles=obstacles)


def _describe(passes: tuple[str, ...], fusions: Fusions | None, blocks: int) -> Iterator[Finding]:
    if fusions is None:
        return
    made = {op_type: count for op_type in _SINCE if passes and (count := fusions.made[op_type])}
    if fused := made.pop("Attention", 0):
        yield Finding("fusable-attention", f"{fused} x attention spelt out in small ops.", passes)
    if made:
        counts = " and ".join(f"{count} x {op_type}" for op_type, count in made.items())
        yield Finding("fusable-formula", f"{counts} spelt out in small ops.", passes)
    if fusions.obstacles and blocks > fused:
        yield Finding("unfusable-attention", f"{blocks - fused} x attention cannot be fused: {fusions.obstacles[0]}.")
