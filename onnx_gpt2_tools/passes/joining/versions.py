"""Brings two models to one version of each domain."""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir

from ...adapters import bridge
from ...errors import RefusedError
from ...graph import schemas
from ...graph.values import all_nodes, describe, opset, roots
from ...rewriting.base import Log
from ..opset import convert
from . import Part

_PLAIN_OPSET = 11  # old enough for any runtime


class OpsetConversion(NamedTuple):
    which: int  # of the parts was converted
    part: Part  # its converted copy
    log: Log


def to_one_opset(parts: list[Part]) -> OpsetConversion | None:
    """The older model goes up, or if it cannot, the newer one goes down. None if there is no need."""
    for part in parts:  # one may have only ops of other domains, and joining may add standard ones
        part.model.opset_imports.setdefault("", max(opset(each.model) for each in parts) or _PLAIN_OPSET)
    versions = [opset(part.model) for part in parts]
    if versions[0] == versions[1]:
        return None
    older = versions.index(min(versions))
    refusals = []
    for index in (older, 1 - older):
        label, model = parts[index]
        copy = bridge.to_ir(bridge.from_ir(model))  # a refusal leaves it half converted
        log = Log()
        try:
            convert(copy, versions[1 - index], log)
        except RefusedError as refusal:
            refusals.append(f"{label}: {refusal}")
        else:
            return OpsetConversion(index, Part(label, copy), log)
    raise RefusedError("\n".join(["Neither model can be converted to the other's opset.", *refusals]))


def align_other_domains(first: Part, second: Part, log: Log) -> None:
    """No converter knows them. So a version changes only where each node also fits its op's schema in the new one."""
    for domain, ours in list(first.model.opset_imports.items()):
        theirs = second.model.opset_imports.get(domain, ours)
        if not domain or ours == theirs:
            continue
        older, newer = (first, second) if ours < theirs else (second, first)
        obstacles = []
        for part, version in ((older, max(ours, theirs)), (newer, min(ours, theirs))):
            if node := _first_misfit(part.model, domain, version):
                obstacles.append(f"{describe(node)} of {part.label} has no form in version {version}")
                continue
            log.changed(f"{domain} {part.model.opset_imports[domain]} to {version} in {part.label}")
            for graph in roots(part.model):
                if domain in graph.opset_imports:
                    graph.opset_imports[domain] = version
            break
        else:
            raise RefusedError(f"The models import other versions of {domain}: {', and '.join(obstacles)}.")


def _first_misfit(model: ir.Model, domain: str, version: int) -> ir.Node | None:
    for node in all_nodes(model):
        if node.domain != domain:
            continue
        old = schemas.schema(node.op_type, model.opset_imports[domain], domain)
        new = schemas.schema(node.op_type, version, domain)
        if old is None or (new is not None and new.since_version == old.since_version):
            continue
        if new is None or new.deprecated or not schemas.fits(node, version):
            return node
    return None
