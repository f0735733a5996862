"""The `rule` decorator: a pass from a function that says what one node becomes."""

from __future__ import annotations

from collections.abc import Callable

from ..errors import InputError
from ..graph.values import all_nodes, full_op_type
from .base import kebab_case
from .driver import Rewrite, RuleFunction, apply_and_log
from .workspace import Workspace


class Rule(Rewrite):
    def __init__(self, function: RuleFunction, op_types: frozenset[str], in_functions: bool) -> None:
        self.function, self.op_types, self.in_functions = function, op_types, in_functions
        self.name = kebab_case(function.__name__)
        self.__doc__, self.__module__ = function.__doc__, function.__module__

    def rewrite(self, space: Workspace) -> None:
        for node in all_nodes(space.model) if self.in_functions else space.nodes():
            if not self.op_types or full_op_type(node) in self.op_types:
                apply_and_log(self.function, space, node)


def rule(*op_types: str, in_functions: bool = True) -> Callable[[RuleFunction], Rule]:
    """Make a pass that calls a function with the Site of each of these ops, or of every node if none is named.

    The function returns what stands for the node's outputs, or None to leave it. The pass takes its name in kebab-case.
    """
    if not all(isinstance(op_type, str) for op_type in op_types):
        raise InputError('A rule names the ops that it is for, as in @rule("Pow").')
    return lambda function: Rule(function, frozenset(op_types), in_functions)
