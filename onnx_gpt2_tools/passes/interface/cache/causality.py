"""Shows that no token attends to a later one, without which a cache cannot give the old outputs.

Masks are spelt in many ways, so they are not matched. The model is run instead, and the weights of each attention are
summed into a table of [query, key], which must be empty above its diagonal. A fused op does not give its weights, so
there the table is read off its mask.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

from ....errors import RefusedError
from ....graph import schemas
from ....graph.values import attribute, describe, full_op_type, input_at
from ....ops.masking import MASKING, NEGLIGIBLE_SCORE_GAP
from ..flow.trace import Trace
from .fused import FUSED_OPS
from .marks import Marks
from .tokens import Tokens

_NO_WEIGHT = 1e-9  # as a share of the largest weight; far less than a float32 sum can show


class NotCausal(RefusedError):
    def __init__(self, because: str) -> None:
        super().__init__(f"it is not causal: {because}, so no cache can give the same outputs.")


def check_masks(tokens: Tokens) -> None:
    fused = [found for found in tokens.attending.found if isinstance(found, ir.Node)]
    spreaders = {value: node for value, node in tokens.attending.must_be_causal.items() if value in tokens.marks}
    wanted = [(weights, tokens.marks[weights].axes()) for weights in spreaders]
    if fused:  # only to show that the model runs at the traced sizes
        wanted.append((fused[-1].outputs[0], []))
    sums = _summed_magnitudes(wanted, tokens.trace)
    for (weights, node), summed in zip(spreaders.items(), sums):
        _check_table(_table_of_weights(summed, tokens.marks[weights], tokens.measures.length), node)
    _check_fused([node for node in fused if node in tokens.plans], tokens)  # the others have only the last query


def _check_fused(nodes: list[ir.Node], tokens: Tokens) -> None:
    readers = {}  # by mask, since layers share one
    for node in nodes:
        fused = FUSED_OPS[full_op_type(node)]
        if attribute(node, fused.causal_attribute):
            continue
        mask = input_at(node, fused.masks[-1])
        if mask is None:
            raise _sees_later(node)
        readers[mask] = node
    for node, content in zip(readers.values(), tokens.trace.contents(list(readers))):
        _check_table(_table_of_mask(content, tokens.measures.length), node)


def _check_table(table: np.ndarray, node: ir.Node) -> None:
    if not table.any():
        raise RefusedError(
            f"it cannot be shown to be causal: with a mask of ones, {describe(node)} gives no weight to any token."
        )
    on_later_tokens = np.triu(table, 1)
    if on_later_tokens.max() > _NO_WEIGHT * table.max():
        raise _sees_later(node)


def _sees_later(node: ir.Node) -> RefusedError:
    return NotCausal(f"in {describe(node)} tokens attend to later ones")


def _table_of_mask(mask: np.ndarray, length: int) -> np.ndarray:
    """In how many rows and heads each query sees each key. A mask is boolean, or is added to the scores."""
    bias = np.where(mask, 0, -MASKING) if mask.dtype == bool else mask.astype(np.float64)
    bias = np.broadcast_to(bias, (*bias.shape[:-2], length, length))
    is_seen = bias > bias.max(axis=-1, keepdims=True) - NEGLIGIBLE_SCORE_GAP
    return is_seen.reshape(-1, length, length).sum(axis=0)


def _table_of_weights(weights: np.ndarray, marks: Marks, length: int) -> np.ndarray:
    """The queries and the keys may come in either order, and be merged with heads or with each other."""
    assert marks.new and marks.whole
    before_queries = marks.new.count_before(weights.shape)
    before_keys = marks.whole.count_before(weights.shape)
    before_first, before_second = sorted((before_queries, before_keys))
    between = before_second // (before_first * length)
    table = weights.reshape(before_first, length, between, length, -1).sum(axis=(0, 2, 4))
    if before_keys < before_queries:
        table = table.T
    return np.nan_to_num(table, nan=0)


def _summed_magnitudes(wanted: Sequence[tuple[ir.Value, list[int]]], trace: Trace) -> list[np.ndarray]:
    """For each tensor, the sum of its absolute values over all axes but those given, which leaves dims of 1.

    The sums are made within the run, so that the tensors themselves need not be handed back.
    """
    if not wanted:
        return []
    names = [f"traced_sum.{number}" for number in range(len(wanted))]
    probes = []
    for name, (value, kept_axes) in zip(names, wanted):
        axes = [axis for axis in range(len(trace.dims(value))) if axis not in kept_axes]
        probes += _summing_nodes(trace.tracer.names[value], axes, name, trace.opset)
    return trace.tracer.run(names, trace.feed, probes)


def _summing_nodes(source: str, axes: list[int], result: str, opset: int) -> list[onnx.NodeProto]:
    cast = helper.make_node("Cast", [source], [f"{result}.float"], to=onnx.TensorProto.FLOAT)
    if not axes:  # which a reduction would take for all of them
        return [cast, helper.make_node("Abs", cast.output, [result])]
    if schemas.second_input("ReduceL1", opset) != "axes":
        return [cast, helper.make_node("ReduceL1", cast.output, [result], axes=axes)]
    listed = helper.make_node("Constant", [], [f"{result}.axes"], value=numpy_helper.from_array(np.array(axes)))
    return [cast, listed, helper.make_node("ReduceL1", [*cast.output, *listed.output], [result])]
