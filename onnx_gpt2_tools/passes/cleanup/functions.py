"""What lets `cleanup` work inside local functions, whose attributes and inputs differ from call to call."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from graphlib import TopologicalSorter

import onnx_ir as ir

from ...graph.dims import Dim, Symbols
from ...graph.inferred import Inferred
from ...graph.values import all_nodes, input_at, producer, walk
from ...rewriting.driver import RuleFunction
from ...rewriting.rules import Rule
from ...rewriting.workspace import Workspace, is_settled


class _CleanupRule(Rule):
    def nodes(self, space: Workspace) -> Iterator[ir.Node]:
        return space.settled_nodes(*self.op_types)


def cleanup_rule(*op_types: str) -> Callable[[RuleFunction], Rule]:
    """As `rule`, but it passes over a node whose attributes a function's caller sets."""
    return lambda function: _CleanupRule(function, frozenset(op_types), in_functions=True)


def settled_producer(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    node = producer(value, *op_types)
    return node if node is not None and is_settled(node) else None


def learn_function_inputs(space: Workspace) -> None:
    """Tell the analysis what holds of each function's inputs at all of its calls."""
    functions = space.model.functions
    shapes = space.shapes
    calls = defaultdict(list)
    for node in all_nodes(space.model) if functions else ():
        calls[node.op_identifier()].append(node)
    called = {key: {node.op_identifier() for node in walk(function.graph)} for key, function in functions.items()}
    callers_first = list(TopologicalSorter(called).static_order())[::-1]
    for key in callers_first:
        if key not in functions or not calls[key]:
            continue
        for index, formal in enumerate(functions[key].inputs):
            given = [shapes[input_at(call, index)] for call in calls[key]]
            shapes.assume(formal, _common(given, shapes.symbols))


def _common(given: list[Inferred], symbols: Symbols) -> Inferred:
    dtype = given[0].dtype if all(known.dtype == given[0].dtype for known in given) else None
    shapes = [known.dims for known in given if known.dims is not None]
    if len(shapes) < len(given) or len(set(map(len, shapes))) > 1:
        return Inferred(dtype)

    def common(dims: tuple[Dim, ...]) -> Dim:
        """Two dims get one symbol if they are equal at every call."""
        if isinstance(dims[0], int) and len(set(dims)) == 1:
            return dims[0]
        return symbols.of("by call", *dims, may_vanish=symbols.may_vanish(*dims))

    return Inferred(dtype, tuple(map(common, zip(*shapes))))
