"""The `rule` decorator: a pass from a function that says what one node becomes."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator

import onnx
import onnx_ir as ir

from ..errors import InputError, RefusedError, ToolError
from ..graph.values import all_nodes, describe, full_op_type, roots
from ..promise import Promise
from .base import Log, kebab_case
from .driver import Rewrite, RuleFunction, apply_and_log
from .workspace import Workspace


class Rule(Rewrite):
    def __init__(self, function: RuleFunction, op_types: frozenset[str], in_functions: bool) -> None:
        self.function = function
        self.op_types = op_types
        self.in_functions = in_functions
        self.name = kebab_case(function.__name__)
        self.__doc__ = function.__doc__
        self.__module__ = function.__module__

    def apply(self, model: ir.Model, log: Log) -> Promise | None:
        for name in sorted(self.op_types.difference(map(full_op_type, all_nodes(model)))):
            if "." not in name and not onnx.defs.has(name):
                log.note(f"{name!r} is neither a standard op nor in the model; one of another domain is DOMAIN.{name}")
        return super().apply(model, log)

    def nodes(self, space: Workspace) -> Iterator[ir.Node]:
        for root in roots(space.model) if self.in_functions else [space.model.graph]:
            yield from space.nodes_in(root, self.op_types)

    def rewrite(self, space: Workspace) -> None:
        for node in self.nodes(space):
            try:
                apply_and_log(self.function, space, node)
            except ToolError:
                raise
            except Exception as error:
                raise RefusedError(self._failure(error, node)) from error

    def _failure(self, error: Exception, node: ir.Node) -> str:
        frames = traceback.walk_tb(error.__traceback__)
        own = [f", on line {line}" for frame, line in frames if frame.f_globals.get("__name__") == self.__module__]
        return f"at {describe(node)}{''.join(own[-1:])}, it raised {type(error).__name__}: {error}"


def rule(*op_types: str, in_functions: bool = True) -> Callable[[RuleFunction], Rule]:
    """Make a pass that calls a function with the Site of each of these ops, or of every node if none is named.

    The function returns what stands for the node's outputs, or None to leave it. The pass takes its name in kebab-case.
    """
    if not all(isinstance(op_type, str) for op_type in op_types):
        raise InputError('A rule names the ops that it is for, as in @rule("Pow").')
    return lambda function: Rule(function, frozenset(op_types), in_functions)
