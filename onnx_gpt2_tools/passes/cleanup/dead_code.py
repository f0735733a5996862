"""What no output depends on."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

import onnx_ir as ir

from ...graph.values import defined_values, is_used, roots, subgraphs, walk
from ...rewriting.driver import Rewrite
from ...rewriting.workspace import Workspace


class RemoveDeadCode(Rewrite):
    """Remove the nodes, initializers and local functions that no output depends on. Inputs stay.

    y = Relu(x); z = Cos(x)  ->  y = Relu(x), if only y is an output
    """

    def rewrite(self, space: Workspace) -> None:
        model = space.model
        annotated = cache(lambda: _quantisation_parameters(model.graph))
        for root in roots(model):
            self._sweep(root, space, annotated)
        for key in model.functions.keys() - _called_functions(model):
            del model.functions[key]
            space.log.changed("dead function removed")

    def _sweep(self, graph: ir.Graph, space: Workspace, annotated: Callable[[], set[str]]) -> None:
        for node in reversed(list(graph)):
            if any(map(is_used, node.outputs)):
                for body in subgraphs(node):
                    self._sweep(body, space, annotated)
            else:
                space.editor.remove(node)
                space.log.changed("dead node removed")
        for name, value in list(graph.initializers.items()):
            if not (is_used(value) or value.is_graph_input() or name in annotated()):
                del graph.initializers[name]
                space.log.changed("dead initializer removed")


def _called_functions(model: ir.Model) -> set[ir.OperatorIdentifier]:
    """Those that the main graph calls, itself or through others."""
    called: set[ir.OperatorIdentifier] = set()
    pending = [model.graph] if model.functions else []
    while pending:
        for node in walk(pending.pop()):
            key = node.op_identifier()
            if key in model.functions and key not in called:
                called.add(key)
                pending.append(model.functions[key].graph)
    return called


def _quantisation_parameters(graph: ir.Graph) -> set[str]:
    """Tensors that only a quantization_annotation refers to."""
    annotations = (value.meta.get("quant_parameter_tensor_names", {}) for value in defined_values(graph))
    return {name for annotation in annotations for name in annotation.values()}
