"""Picks the rule that says which entries of a node's results are wrong, that is, may change when tokens are skipped.

The rules are in `entries.py`, `mixing.py` and `attention.py`. Any other op goes by its lanes alone, which can only
make more entries wrong than really are.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

import onnx_ir as ir

from .... import ops
from ....graph.values import constant_tensor, full_op_type, is_op
from ..cache.fused import FUSED_OPS
from ..flow.operands import operands
from ..flow.traced_node import TracedNode
from . import mixing
from .attention import fused_attention
from .entries import ENTRY_RULES, Entries
from .mixing import Given, Outcome
from .probes import Probes

_FLOAT_PRODUCTS = ("MatMul", "Einsum", "com.microsoft.FusedMatMul")
_PICKS = ops.GATHERS | ops.CUTS | {"Pad", "Tile"}
_RULES: dict[str, Callable[[TracedNode, Given], Outcome]] = {
    **dict.fromkeys(ops.RESHAPES, mixing.reshaped),
    **dict.fromkeys(_FLOAT_PRODUCTS, mixing.product),
    **dict.fromkeys(("ReduceMax", "ReduceMin", *ops.ARG_REDUCTIONS), mixing.extreme),
    **dict.fromkeys(FUSED_OPS, fused_attention),
    "Transpose": mixing.transposed,
    "Concat": mixing.joined,
    "Softmax": mixing.softmax,
}


def outcome(traced: TracedNode, given: Given) -> Outcome:
    op_type = full_op_type(traced.node)
    if _has_wrong_settings(traced.node, given):
        return mixing.along_lanes(traced, given)
    if op_type in ENTRY_RULES:
        result = ENTRY_RULES[op_type](*(entries.with_rank(traced.result_rank) for entries in given.values()))
        return Outcome([result, Entries.right(traced.result_rank)])  # the second is for a Dropout's mask
    if op_type in _RULES:
        return _RULES[op_type](traced, given)
    found = mixing.along_lanes(traced, given)
    has_known_settings = all(entries.content is not None for index, entries in given.items() if index)
    if found.spreads and op_type in _PICKS and has_known_settings:
        return mixing.picked(traced, given)
    return found


def _has_wrong_settings(node: ir.Node, given: Given) -> bool:
    """Such as dims or axes, which the rules take for granted."""
    has_settings = is_op(node, "Expand", *ops.RESHAPES, *ops.REDUCTIONS)
    return has_settings and any(entries.wrong.any() for index, entries in given.items() if index)


def telling_operands(node: ir.Node, probes: Probes) -> Iterator[ir.Value]:
    """Those whose contents a probe can tell, and the node's rule can use. Weights are left unread."""
    op_type = full_op_type(node)
    for value in operands(node).values():
        if value in probes.fed or not probes.trace.has_dims(value):
            continue
        if op_type in _FLOAT_PRODUCTS:
            is_telling = value in probes.from_mask
        elif op_type in ENTRY_RULES:
            dims = probes.trace.dims(value)
            is_bias_or_gain = constant_tensor(value) is not None and len(dims) == 1 and dims[0] > 1
            is_telling = not is_bias_or_gain and op_type != "Expand"
        else:
            is_telling = op_type in _PICKS or op_type in FUSED_OPS or op_type == "Concat"
        if is_telling:
            yield value
