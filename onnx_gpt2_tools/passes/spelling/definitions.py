"""Spellings that ONNX's own history gives, so that they need no rule here.

An op's *definition* is the body of smaller ops that its schema holds. Its *older form* is what `opsetN` makes of it on
the way down: `Pad<mode="wrap">` becomes a Gather, and Trilu a Where. Either is then written in the model's opset.
"""

from __future__ import annotations

from functools import cache, partial
from itertools import zip_longest

import numpy as np
import onnx
import onnx_ir as ir

from ...graph import schemas
from ...graph.values import walk
from ...rewriting.driver import RuleFunction, apply_at
from ...rewriting.site import Replacement, Site, require
from ...rewriting.workspace import is_settled
from ...runtime.kernels import has_definition
from ..opset import table
from ..opset.narrowing import narrow
from ..opset.rules.bodies import function_body
from .spelling import Spelling

_NOT_BY_DEFINITION = ("Bernoulli",)  # its definition draws other random numbers


@cache
def older_forms(op_type: str) -> list[Spelling]:
    """One for each opset that changed the op, newest first. The last may do without the op."""
    changes = table.history(op_type)
    versions = sorted((version for version, change in changes.items() if change.down), reverse=True)
    return [
        Spelling(f"{op_type} as before opset {version}", (op_type,), partial(_as_before, version), writes_out=True)
        for version in versions
    ]


@cache
def definition(op_type: str) -> list[Spelling]:
    """One, or none if ONNX does not define the op by others."""
    if op_type in _NOT_BY_DEFINITION or not onnx.defs.has(op_type) or not has_definition(onnx.defs.get_schema(op_type)):
        return []
    return [Spelling(f"{op_type} by its definition", (op_type,), _by_definition, writes_out=True)]


def _by_definition(site: Site) -> Replacement:
    schema = schemas.schema(site.node.op_type, site.source)
    require(schema and has_definition(schema), f"ONNX has no definition of it in opset {site.source}")
    draft = _Draft(site)
    try:
        draft.apply(function_body, Site(site.space, draft.copy))
    except ir.serde.SerdeError:
        site.decline("ONNX's definition of it is malformed for these attributes")
    return draft.finish()


def _as_before(version: int, site: Site) -> Replacement:
    if site.source < version:
        return None
    draft = _Draft(site)
    draft.convert(draft.copy, version - 1)
    return draft.finish()


class _Draft:
    """A copy of a node, which is converted step by step in front of it. After a decline the node is as it was."""

    def __init__(self, site: Site) -> None:
        require(is_settled(site.node), "its attributes are set by the function's caller")
        self._site = site
        bodies = {
            name: given.value.clone(allow_outer_scope_values=True)
            for name, given in site.node.attributes.items()
            if given.type is ir.AttributeType.GRAPH
        }
        results = site.copy(site.inputs, **bodies)
        self.copy = site.added[-1]
        # Each output in use gets a reader, or a step would remove the copy as dead.
        self._readers: dict[int, ir.Node] = {}
        for index, (result, output) in enumerate(zip(results, site.node.outputs)):
            site.shapes.assume(result, site.shapes[output])
            if not output.name:
                result.name = ""
            if site.uses(index):
                self._readers[index] = site.op.Identity(result).producer()

    def apply(self, rule: RuleFunction, step: Site) -> None:
        try:
            apply_at(step, rule)
        finally:
            self._site.added += step.added

    def convert(self, node: ir.Node, target: int) -> None:
        """Take a node to the target opset, and with it each node of the same op that a step makes."""
        space = self._site.space
        while node.graph is not None and (found := table.step(node.op_type, space.shapes.version(node), target)):
            node.version, version, rule = found
            step = Site(space, node, version)
            if rule is not None:
                self.apply(rule, step)
            if node.graph is not None and version < step.source:
                self.apply(narrow, step)
            node.version = version
            for added in step.added:
                if added.op_type == node.op_type:
                    self.convert(added, target)

    def finish(self) -> Replacement:
        """Write it all in the model's opset. Returns what stands for the outputs, unless that is the same node."""
        site = self._site
        for made in site.added:  # the list grows on the way
            for node in walk([made]):
                self.convert(node, site.space.opset)
        made_nodes = [node for node in site.added if node.graph and node not in self._readers.values()]
        if len(set(made_nodes)) == 1 and _is_same(site, Site(site.space, made_nodes[0])):
            return None
        site.space.editor.adopt(made_nodes)
        results = {index: reader.inputs[0] for index, reader in self._readers.items()}
        return [results.get(index) for index in range(len(site.node.outputs))]


def _is_same(old: Site, new: Site) -> bool:
    if old.node.op_type != new.node.op_type:
        return False
    names = {*old.node.attributes, *new.node.attributes}
    if any(old.attribute(name) != new.attribute(name) for name in names):
        return False
    return all(_is_same_input(old, *pair) for pair in zip_longest(old.inputs, new.inputs))


def _is_same_input(site: Site, old: ir.Value | None, new: ir.Value | None) -> bool:
    if old is new:
        return True
    old_array = site.constant(old)
    new_array = site.constant(new)
    return old_array is not None and new_array is not None and np.array_equal(old_array, new_array)
