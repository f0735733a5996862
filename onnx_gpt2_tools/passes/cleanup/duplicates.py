"""Work that is done twice, and weights that are stored twice."""

from __future__ import annotations

from collections import ChainMap, defaultdict
from collections.abc import Hashable, MutableMapping

import numpy as np
import onnx_ir as ir

from ... import ops
from ...graph.values import attribute_key, constant_tensor, is_op, is_random, is_used, nested_graphs, subgraphs
from ...protos import merges
from ...rewriting.driver import Rewrite
from ...rewriting.workspace import Workspace
from ...storage.bits import same_bits

_NEVER_MERGED = ops.QUANTIZATION | {"Identity"}  # runtimes pair a quantisation op with the one beside it
_SAMPLED_VALUES = 256
_MAX_RANK = 8  # so few integers are most likely a shape, or axes


class MergeNodes(Rewrite):
    """Compute once what several nodes compute alike. Random, quantisation and custom ops are never merged.

    Add(Sin(x), Sin(x))  ->  s = Sin(x); Add(s, s)
    """

    def rewrite(self, space: Workspace) -> None:
        for root in space.roots():
            self._visit(root, {}, space)

    def _visit(self, graph: ir.Graph, seen: MutableMapping[Hashable, ir.Node], space: Workspace) -> None:
        for node in list(graph):
            if bodies := subgraphs(node):
                for body in bodies:
                    self._visit(body, ChainMap({}, seen), space)
            elif node.domain == "" and not is_random(node) and node.op_type not in _NEVER_MERGED:
                twin = seen.setdefault(_computation(node), node)
                # Replacing an output's Constant would only bring an Identity to fold again.
                if twin is not node and not (is_op(node, "Constant") and node.outputs[0].is_graph_output()):
                    space.editor.replace(node, *twin.outputs)
                    space.log.changed("duplicate node merged")


def _computation(node: ir.Node) -> Hashable:
    """Equal for nodes that give the same results."""
    inputs = frozenset(node.inputs) if node.op_type in ops.COMMUTATIVE else node.inputs
    omitted_outputs = tuple(not value.name for value in node.outputs)
    return node.op_type, inputs, attribute_key(node), omitted_outputs


class MergeInitializers(Rewrite):
    """Store equal initializers once, and tie a head that is a transposed copy of an embedding table.

    The one that stays records the others, for `inject`. Overridable initializers are left, and 0.0 is not -0.0.

        MatMul(h, copy_of_wte_transposed)  ->  MatMul(h, Transpose(wte))
    """

    def rewrite(self, space: Workspace) -> None:
        kept = _merge_equal(space)
        tables = dict.fromkeys(node.inputs[0] for node in space.nodes("Gather"))
        for table in tables:
            tensor = constant_tensor(table)
            if table is None or table.graph is not space.model.graph or not table.is_initializer() or tensor is None:
                continue
            if tensor.dtype.is_floating_point() and len(tensor.shape) == 2 and tensor.size >= _SAMPLED_VALUES:
                transposed = tensor.numpy().T
                for copy in kept.get(_sample_key(tensor.dtype, transposed), []):
                    if copy not in tables and copy.graph is not None and _holds(copy, transposed):
                        _tie(copy, table, space)


def _merge_equal(space: Workspace) -> dict[Hashable, list[ir.Value]]:
    """Returns the initializers that stay, by their sample keys."""
    main = space.model.graph
    kept: dict[Hashable, list[ir.Value]] = defaultdict(list)
    # ONNX Runtime updates a training BatchNormalization's running statistics in place.
    running = {value for node in space.nodes("BatchNormalization") if node.outputs[1:] for value in node.inputs[3:]}
    for graph in nested_graphs(main):
        for name, value in list(graph.initializers.items()):
            tensor = constant_tensor(value)
            if tensor is None or value.is_graph_output() or not is_used(value) or value in running:
                continue
            array = tensor.numpy()
            alike = kept[_sample_key(tensor.dtype, array)]
            twin = next((other for other in alike if other.graph in (main, graph) and _holds(other, array)), None)
            if twin is None:
                alike.append(value)
            else:
                _record_merge(value, twin, transposed=False)
                value.replace_all_uses_with(twin)
                del graph.initializers[name]
                space.log.changed("duplicate initializer merged")
    return kept


def _sample_key(dtype: ir.DataType, array: np.ndarray) -> Hashable:
    """A key that reads a few values, so that weights which differ are never read whole."""
    if array.dtype.kind in "OSU":
        return dtype, array.shape, tuple(array.flat)
    return dtype, array.shape, array.flat[:: max(1, array.size // _SAMPLED_VALUES)].tobytes()


def _holds(value: ir.Value, array: np.ndarray) -> bool:
    """Whether an initializer is `array` bit for bit, given that the two have one sample key."""
    assert value.const_value is not None
    if array.size < 2 * _SAMPLED_VALUES or array.dtype.kind in "OSU":
        return True  # the key holds it all
    held = value.const_value.numpy()
    # A transposed table is read faster along its own rows.
    return same_bits(held, array) if array.flags.c_contiguous else same_bits(held.T, array.T)


def _record_merge(gone: ir.Value, kept: ir.Value, transposed: bool) -> None:
    """Scalars and shapes are merged by the thousand, and their names would outweigh them."""
    assert gone.const_value is not None and kept.const_value is not None
    tensor = gone.const_value
    is_weight = tensor.size > (1 if tensor.dtype.is_floating_point() else _MAX_RANK)
    merged = merges.read(kept.const_value.metadata_props)
    merged[str(gone.name) if is_weight else merges.UNNAMED] = transposed
    for name, was_transposed in merges.read(tensor.metadata_props).items():
        merged[name] = was_transposed != transposed
    kept.const_value.metadata_props.update(merges.written(merged))


def _tie(copy: ir.Value, table: ir.Value, space: Workspace) -> None:
    _record_merge(copy, table, transposed=True)
    readers = set(copy.consumers())
    main = space.model.graph
    first = next(node for node in main if node in readers or subgraphs(node))
    copy.replace_all_uses_with(space.editor.before(first).Transpose(table, perm=[1, 0]))
    space.editor.remove_if_unused(copy)
    space.log.changed("transposed copy tied to its table")
