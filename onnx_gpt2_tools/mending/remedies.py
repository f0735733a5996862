"""The exact changes that may get a target past a culprit, the gentlest first."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import onnx
import onnx_ir as ir
from onnx import numpy_helper
from onnx.external_data_helper import uses_external_data

from .. import protos
from ..graph.values import full_op_type
from ..passes.cleanup import Cleanup
from ..passes.inline_functions import InlineFunctions
from ..passes.opset import Opset
from ..passes.spelling import DECLARATIONS, Spelling, crop_by_slice, respell, spellings_of, without_float16
from ..rewriting.base import Log
from ..storage.snapshot import Snapshot
from ..verification.targets.bisection import Culprit

# Each is the last before a step that runtimes are slow to take: Attention and 4-bit floats; 4-bit integers and new
# forms of Gelu and DFT; axes as inputs of reductions; allowzero; axes as inputs of Squeeze and Split.
_OLDER_OPSETS = (21, 19, 17, 13, 11)
_NEWER_OPSET = 13  # for an older model. Upsample and Scan's batch axis are gone in it, and most spellings need it.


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
    if protos.opset(model.proto) < _NEWER_OPSET:
        yield Remedy(_raise_opset, changes_every_node=True)


def precautions(model: Snapshot) -> Iterator[Remedy]:
    """Those that are taken before any run, against faults that no run is sure to show.

    Negative pads are one: they crash a kernel that does not expect them only now and then.
    """
    if model.census.has({"Pad"}) and _has_negative_pads(model.proto):
        yield Remedy(lambda editable, log: respell(editable, crop_by_slice, log))


def _has_negative_pads(model: onnx.ModelProto) -> bool:
    constants = protos.constants(model)
    given = [constants.get(protos.input_at(node, 1)) for node in protos.nodes(model) if node.op_type == "Pad"]
    held = [pads for pads in given if pads is not None and not uses_external_data(pads)]
    return any((numpy_helper.to_array(pads) < 0).any() for pads in held)


def _raise_opset(model: ir.Model, log: Log) -> None:
    if "" not in model.opset_imports:  # as when it has only ops of ai.onnx.ml
        log.changed("standard opset imported")
    Opset(_NEWER_OPSET).apply(model, log)


def _respellings(culprit: Culprit) -> Iterator[Remedy]:
    """For a node with subgraphs, those of each kind of node inside."""
    nodes = [_as_ir(node) for suspect in culprit.suspects for node in _with_inner_nodes(suspect.proto)]
    for op_type, settings in dict.fromkeys((full_op_type(node), _settings(node)) for node in nodes):
        for spelling in spellings_of(op_type):
            yield Remedy(partial(_respell_alike, spelling, settings))


def _with_inner_nodes(node: onnx.NodeProto) -> list[onnx.NodeProto]:
    graphs = [graph for body in protos.subgraphs(node) for graph in protos.nested(body)]
    return [node, *(inner for graph in graphs for inner in graph.node)]


def _as_ir(node: onnx.NodeProto) -> ir.Node:
    plain = [given for given in node.attribute if not (given.HasField("g") or given.HasField("t"))]
    return ir.serde.deserialize_node(onnx.NodeProto(op_type=node.op_type, domain=node.domain, attribute=plain))


def _respell_alike(spelling: Spelling, settings: str, model: ir.Model, log: Log) -> None:
    """What a target gets wrong in one layer it will in the others, and each search for one takes several loads."""

    def is_alike(node: ir.Node) -> bool:
        return _settings(node) == settings

    # Written out in float16, an op would round after each of its steps. As one node it rounds once.
    widening = Log()
    if spelling.writes_out and set(spelling.op_types) <= set(without_float16.op_types):
        respell(model, replace(without_float16, op_types=spelling.op_types), widening, is_alike)
    if respell(model, spelling, log, is_alike):
        log.changes.update(widening.changes)


def _settings(node: ir.Node) -> str:
    """A node's attributes, but for its subgraphs and tensors."""
    held_apart = (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS, ir.AttributeType.TENSOR)
    return str(sorted((name, given.value) for name, given in node.attributes.items() if given.type not in held_apart))
