"""Constant nodes as initializers."""

from __future__ import annotations

import onnx_ir as ir

from ...graph.values import constant_tensor
from ...rewriting.driver import Rewrite
from ...rewriting.workspace import Workspace


class ExtractInitializers(Rewrite):
    """Turn Constant nodes into initializers of the same name. Those in local functions stay: a function has none.

    A Constant that is an output, or sparse, stays too. IR version 3 is raised to 4.

        c = Constant(value=[1, 2]); y = Add(x, c)  ->  y = Add(x, c), with c = [1, 2] an initializer
    """

    def rewrite(self, space: Workspace) -> None:
        for node in space.nodes("Constant"):
            [old] = node.outputs
            graph = node.graph
            tensor = constant_tensor(old)
            if tensor is None:
                space.log.declined(node, "a sparse Constant gives a dense tensor, which a sparse initializer does not")
            elif graph is not None and not old.is_graph_output():  # runtimes want a node behind each output
                new = ir.Value(name=old.name, const_value=tensor, type=old.type, shape=old.shape)
                new.doc_string = old.doc_string or node.doc_string
                new.metadata_props.update(node.metadata_props | old.metadata_props)
                new.meta.update(old.meta)
                graph.register_initializer(new)
                old.replace_all_uses_with(new)
                space.editor.remove(node)
                space.log.changed("Constant to initializer")
