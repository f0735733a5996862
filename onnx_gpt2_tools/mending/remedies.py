"""The exact changes that may get a target past a culprit, the gentlest first."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import onnx
import onnx_ir as ir

from .. import protos
from ..passes.cleanup import Cleanup
from ..passes.inline_functions import InlineFunctions
from ..passes.opset import Opset
from ..passes.spelling import DECLARATIONS, Spelling, respell, spellings_of
from ..rewriting.base import Log
from ..storage.snapshot import Snapshot
from ..verification.targets.bisection import Culprit

# Each is the last before a step that runtimes are slow to take: Attention and 4-bit floats; 4-bit integers and new
# forms of Gelu and DFT; axes as inputs of reductions; allowzero; axes as inputs of Squeeze and Split.
_OLDER_OPSETS = (21, 19, 17, 13, 11)


class Remedy(NamedTuple):
    apply: Callable[[ir.Model, Log], Any]  # it logs what it changes, and may raise RefusedError
    changes_every_node: bool = False


def remedies(model: Snapshot, culprit: Culprit) -> Iterator[Remedy]:
    for declaration in DECLARATIONS:
        yield Remedy(declaration)
    if model.proto.functions:
        yield Remedy(InlineFunctions().apply)
    yield from _respellings(culprit)
    yield Remedy(Cleanup().apply, changes_every_node=True)
    for version in _OLDER_OPSETS:
        if version < protos.opset(model.proto):
            yield Remedy(Opset(version).apply, changes_every_node=True)


def _respellings(culprit: Culprit) -> Iterator[Remedy]:
    """For a node with subgraphs, those of each kind of node inside."""
    nodes = [node for suspect in culprit.suspects for node in _with_inner_nodes(suspect.proto)]
    standard = [node for node in nodes if node.domain in protos.DEFAULT_DOMAINS]
    for op_type, settings in dict.fromkeys((node.op_type, _settings(_as_ir(node))) for node in standard):
        for spelling in spellings_of(op_type):
            yield Remedy(partial(_respell_alike, spelling, settings))


def _with_inner_nodes(node: onnx.NodeProto) -> list[onnx.NodeProto]:
    graphs = [graph for body in protos.subgraphs(node) for graph in protos.nested(body)]
    return [node, *(inner for graph in graphs for inner in graph.node)]


def _as_ir(node: onnx.NodeProto) -> ir.Node:
    plain = [given for given in node.attribute if not (given.HasField("g") or given.HasField("t"))]
    return ir.serde.deserialize_node(onnx.NodeProto(op_type=node.op_type, attribute=plain))


def _respell_alike(spelling: Spelling, settings: str, model: ir.Model, log: Log) -> None:
    """What a target gets wrong in one layer it will in the others, and each search for one takes several loads."""
    respell(model, spelling, log, where=lambda node: _settings(node) == settings)


def _settings(node: ir.Node) -> str:
    """A node's attributes, but for its subgraphs and tensors."""
    held_apart = (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS, ir.AttributeType.TENSOR)
    return str(sorted((name, given.value) for name, given in node.attributes.items() if given.type not in held_apart))
