"""What a result asks of a runtime that its input did not."""

from __future__ import annotations

from .. import protos
from ..storage.snapshot import Snapshot


def further_needs(before: Snapshot, after: Snapshot) -> str | None:
    """One line, or None if the result's opsets and IR version are no newer, and it uses no new domain."""
    needs = []
    old = _opsets_in_use(before)
    for domain, version in _opsets_in_use(after).items():
        if domain not in old:
            needs.append(f"the ops of {domain or 'ai.onnx'}")
        elif version > old[domain]:
            needs.append(f"{domain} opset {version} (was {old[domain]})".lstrip())
    if after.proto.ir_version > before.proto.ir_version:
        needs.append(f"IR version {after.proto.ir_version} (was {before.proto.ir_version})")
    return f"The result needs more of a runtime than its input did: {', '.join(needs)}." if needs else None


def _opsets_in_use(model: Snapshot) -> dict[str, int]:
    """The standard's is under "". A domain of the model's own functions asks nothing of a runtime."""
    functions = {f"{function.domain}.{function.name}" for function in model.proto.functions}
    used = {op.rpartition(".")[0] for op in model.census.ops if op not in functions}
    others = {entry.domain: entry.version for entry in model.proto.opset_import if entry.domain in used}
    standard = protos.opset(model.proto)
    return ({"": standard} if standard else {}) | others
