"""Where a graph may be cut, so that the nodes behind the cut can be run on made-up values.

A right rewrite may rely on the structure of a value: that it holds whole numbers, or that its two halves are equal.
Made-up values would lack that structure and raise a false alarm, so the cut must lie further back.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from ... import ops
from ..circuit import Circuit, Node

# Their results lie on a grid, repeat themselves, have zeros around them or add up to one.
_GIVING_STRUCTURE = ops.CASTS | ops.ROUNDINGS | ops.REPEATS | {"DequantizeLinear", "Pad", "Softmax"}
_KEEPING_TWINS = {"Cast", "Cos", "Sin", "Neg", "Mul", "Div"}  # what lies between a rotary embedding's angles and use
_MAX_TABLE_WIDTH = 1024  # a rotary table is as wide as one head; a wider one is not read


def free_values(circuit: Circuit) -> set[str]:
    """The tensors of data that could hold any values, for all that the ops which make them tell."""
    return circuit.data - _structured(circuit) - _with_twin_channels(circuit)


def table_indices(circuit: Circuit, nodes: Iterable[Node]) -> set[str]:
    """The indices from the feed by which these nodes read stored tables. With a cut there, any row can be asked for."""
    lookups = (node for node in nodes if node.op == "Gather" and node.inputs[0] in circuit.constants)
    return {node.inputs[1] for node in lookups} & circuit.varying


def _structured(circuit: Circuit) -> set[str]:
    found: set[str] = set()
    for node in circuit.nodes:
        passes_structure_on = node.op in ops.MOVES and not found.isdisjoint(node.inputs[:1])
        if node.op in _GIVING_STRUCTURE or passes_structure_on:
            found.update(node.outputs)
    return found


def _with_twin_channels(circuit: Circuit) -> set[str]:
    """Tensors that hold each value twice, as the cosines of a rotary embedding do."""
    found: set[str] = set()
    for node in circuit.nodes:
        if _makes_twins(circuit, node) or _keeps_twins(circuit, node, found):
            found.update(node.outputs)
    return found


def _makes_twins(circuit: Circuit, node: Node) -> bool:
    if node.op == "Concat":
        return len(set(node.inputs)) < len(node.inputs)
    return node.op in ("Gather", "GatherND", "Slice") and _is_table_of_twins(circuit, node.inputs[0])


def _keeps_twins(circuit: Circuit, node: Node, with_twins: set[str]) -> bool:
    if node.op in ops.MOVES:
        return not with_twins.isdisjoint(node.inputs[:1])
    if node.op not in _KEEPING_TWINS or with_twins.isdisjoint(node.inputs):
        return False
    others = [name for name in node.inputs if name not in with_twins]
    return all(circuit.constant(name, max_values=1) is not None for name in others)


def _is_table_of_twins(circuit: Circuit, name: str) -> bool:
    """Judged by its last row, since the first row of a table of cosines is all ones anyway."""
    table = circuit.constants.get(name)
    if table is None or len(table.dims) < 2 or 0 in table.dims:
        return False
    width = table.dims[-1]
    if width > _MAX_TABLE_WIDTH or not circuit.dtype_name(name).startswith("float"):
        return False
    last_row = circuit.snapshot.array(table).reshape(-1, width)[-1]
    return 2 * len(np.unique(last_row)) <= width
