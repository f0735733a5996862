"""Decides whether spelt-out attention is exactly what the op computes, and with which settings."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from functools import partial
from itertools import dropwhile, pairwise

import onnx_ir as ir

from ....graph.polynomial import divide_exactly
from ....graph.shapes import Shapes
from ....graph.values import attribute, is_op, producer, scalar, walk
from ....rewriting.attention import AttentionNodes
from ....rewriting.site import Site
from ..heads import HEADS_FIRST, PACKED, Heads, Layout
from ..target import require_float, require_op
from .masks import needs_twins
from .operands import Operands, Restrictions, choose
from .scores import ScoreStep, check_only_moves, near_miss, read_steps

_HALF, _SINGLE = ir.DataType.FLOAT16, ir.DataType.FLOAT


@dataclass(frozen=True)
class Block:
    operands: Operands
    steps: list[ScoreStep]  # from the first mask on
    scale: float
    softcap: float | None
    dtype: ir.DataType  # in which the op runs
    softmax_dtype: ir.DataType | None
    guarded: bool  # NaN probabilities become zeros


def match(found: AttentionNodes[ir.Node], softmax: Site, order: dict[ir.Node, int]) -> Block:
    """`order` numbers the nodes as they stood before any was fused."""
    shapes, packed_heads = softmax.shapes, _packed_heads(found, softmax.shapes)
    query, key, result, value = _views(found, shapes, packed_heads)
    if softmax.attribute("axis") % softmax.rank() != softmax.rank() - 1:
        near_miss("its Softmax is not over the keys")
    guarded = _check_probabilities(found, shapes, packed_heads)
    _check_unshared(found)
    steps = read_steps([found.product, *found.before], shapes, packed_heads)
    masks, softcap = _split_off_cap(steps)
    if key.sizes["h"] != value.sizes["h"] or not shapes.symbols.covers([query.sizes["h"]], [result.sizes["h"]]):
        near_miss("its queries, keys, values and mask are not known to have the same heads")
    dtypes = {shapes[query.value].dtype, shapes[value.value].dtype, *(step.dtype for step in masks)}
    dtype = _SINGLE if dtypes == {_HALF, _SINGLE} else shapes[query.value].dtype
    dtype = require_float("Attention", dtype)

    is_uncast = shapes[query.value].dtype == shapes[value.value].dtype == dtype
    masks_by_head = any(_differs_by_head(step, shapes) for step in masks)
    restrictions = Restrictions(
        keeps_repeats=masks_by_head,
        keeps_heads_apart=masks_by_head and guarded,
        keeps_groups_apart=dtype == _HALF,
    )
    operands = choose(query, key, value, result, restrictions, partial(_may_append, is_uncast, masks, order))
    scale = operands.query.scale * operands.key.scale * math.prod(step.factor for step in steps)
    if not 0 < scale < math.inf:
        near_miss(f"its scale is {scale:g}")
    if operands.caches and needs_twins(masks, dtype):
        near_miss("it fills its scores with a number that Attention could match only by copying the cache")
    for view in (query, key, result, operands.key, operands.value):  # ONNX Runtime's kernel fails on none
        if shapes.symbols.may_vanish(view.sizes["b"], view.sizes["t"]):
            near_miss("its batch or tokens may be empty when no input is, and ONNX Runtime's kernel would then fail")
    if masks and softcap:
        near_miss("it has both a cap and a mask, which ONNX Runtime before 1.27 applies in the wrong order")
    if masks_by_head and operands.is_grouped:
        near_miss("it has a mask for each head beside grouped heads, on which ONNX Runtime before 1.25 fails")
    require_op(softmax, "Attention", 23, dtype)
    return Block(operands, masks, scale, softcap, dtype, shapes[softmax.x].dtype, guarded)


def _differs_by_head(step: ScoreStep, shapes: Shapes) -> bool:
    heads = (shapes.dims(step.value) or ())[-3:-2]
    return bool(step.packed_heads) or heads not in ((), (1,))


def _packed_heads(found: AttentionNodes[ir.Node], shapes: Shapes) -> int:
    """How many heads lie with the batch on the first axis of three. One is always right, but says least."""
    if not is_op(found.product, "MatMul") or not is_op(found.mix, "MatMul"):
        return 1
    first_dims = [(shapes.dims(value) or (None,))[0] for value in (*found.product.inputs, found.mix.inputs[1])]
    if shapes.rank(found.product.outputs[0]) != 3 and shapes.rank(found.mix.outputs[0]) != 3:
        return 1
    flatten = producer(found.product.inputs[0], "Reshape")
    scores = [node.outputs[0] for node in (found.product, *found.before, *found.after)]
    for dims in map(shapes.dims, [*scores, *(flatten.inputs[:1] if flatten else ())]):
        heads = dims[1] if dims and len(dims) == 4 else None
        if isinstance(heads, int) and all(dim and divide_exactly(dim, heads) for dim in first_dims):
            return heads
    return 1


def _views(found: AttentionNodes[ir.Node], shapes: Shapes, packed_heads: int) -> list[Heads]:
    """The queries, keys, result and values, as the two products have them."""
    rank = shapes.rank(found.product.outputs[0])
    values = [*found.product.inputs, found.mix.outputs[0], found.mix.inputs[1]]
    layouts = []
    if rank in (3, 4) and shapes.rank(found.mix.inputs[0]) == rank:
        query, key, scores = _terms(found.product, rank)
        weights, value, result = _terms(found.mix, rank)
        layouts = [*_layouts(scores, query, key), *_layouts(weights, result, value)]
    if [len(layout) for layout in layouts] != [shapes.rank(value) for value in values]:
        near_miss("its tensors are not known to be [batch, heads, tokens, size], or to have three such dims")
    return [Heads.of(shapes, value, layout, packed_heads) for value, layout in zip(values, layouts)]


def _terms(product: ir.Node, rank: int) -> list[str]:
    """The labels of the axes of its two inputs and its output."""
    equation = attribute(product, "equation", "{0}ij,{0}jk->{0}ik".format("bh"[: rank - 2]))
    terms = re.split(",|->", equation.replace(" ", "").replace("...", "<>"[: rank - 2]))
    return terms if len(terms) == 3 else ["", "", ""]


def _layouts(scores: str, by_query: str, by_key: str) -> list[Layout]:
    """Of a product's two other tensors, which have a place for each query and for each key. Empty if they do not."""
    sizes = set(by_query) - set(scores)
    if len(scores) < 3 or len(sizes) != 1:
        return []
    letters = dict(zip(scores, PACKED[:1] if len(scores) == 3 else HEADS_FIRST[:2])) | {sizes.pop(): "d"}
    layouts = [
        tuple((letters | {tokens: "t"}).get(label, "") for label in term)
        for term, tokens in ((by_query, scores[-2]), (by_key, scores[-1]))
    ]
    return layouts if all(sorted(layout) == sorted([*letters.values(), "t"]) for layout in layouts) else []


def _check_probabilities(found: AttentionNodes[ir.Node], shapes: Shapes, packed_heads: int) -> bool:
    """They may only be cast and reshaped, or go through Where(IsNaN(p), 0, p), as in Attention. True if they do."""
    guarded = False
    for previous, node in pairwise([found.softmax, *found.after]):
        if is_op(node, "Cast", "Reshape"):
            check_only_moves(node, shapes, packed_heads)
        elif _is_guard(node, previous.outputs[0]):
            guarded = True
        else:
            advice = "; put strip-dropout first" if "Dropout" in node.op_type else ""
            near_miss(f"its probabilities go through a {node.op_type}{advice}")
    return guarded


def _is_guard(node: ir.Node, weights: ir.Value) -> bool:
    check = producer(node.inputs[0], "IsNaN") if is_op(node, "Where") else None
    return check is not None and check.inputs[0] is weights is node.inputs[2] and scalar(node.inputs[1]) == 0


def _check_unshared(found: AttentionNodes[ir.Node]) -> None:
    path = [found.product, *found.before, found.softmax, *found.after, found.mix]
    for index, (node, following) in enumerate(pairwise(path)):
        [value] = node.outputs
        own = {following, producer(following.inputs[0], "IsNaN")}  # the latter of a guard
        if value.is_graph_output() or any(node not in own and not is_op(node, "Shape") for node in value.consumers()):
            near_miss(f"its {'scores' if index <= len(found.before) else 'probabilities'} are also used elsewhere")


def _split_off_cap(steps: list[ScoreStep]) -> tuple[list[ScoreStep], float | None]:
    """The steps from the first mask on, and the cap in `cap * Tanh(scores / cap)`."""
    rest = list(dropwhile(lambda step: step.kind == "scale", steps))
    softcap = math.prod((step.factor for step in rest), start=1.0) if rest and rest[0].kind == "tanh" else None
    masks = list(dropwhile(lambda step: step.kind == "scale", rest[softcap is not None :]))
    if any(step.kind == "tanh" for step in masks):
        near_miss("its scores go through a Tanh after a mask or another Tanh, and Attention caps them first")
    if softcap is not None and not softcap > 0:
        near_miss(f"its cap is {softcap:g}")
    return masks, softcap


def _may_append(is_uncast: bool, masks: list[ScoreStep], order: dict[ir.Node, int], operands: Operands) -> bool:
    """Whether the op can take over the two Concats that append the new keys and values."""
    graph, covers = operands.result.value.graph, operands.query.shapes.symbols.covers
    concats = {node for cache in operands.caches if (node := cache.value.producer()) and node.graph is graph}
    # A cache cannot be extended by more rows than it has. That of the keys has as many as that of the values.
    has_every_row = any(covers([cache.sizes["b"]], [operands.query.sizes["b"]]) for cache in operands.caches)
    needed = [*operands.reads, *(step.value for step in masks)]
    return is_uncast and len(concats) == 2 and has_every_row and not _depends_on(needed, concats, order)


def _depends_on(values: list[ir.Value | None], nodes: set[ir.Node], order: dict[ir.Node, int]) -> bool:
    earliest = min(order.get(node, 0) for node in nodes)
    pending, seen = list(values), set()
    while pending:
        value = pending.pop()
        node = None if value is None else value.producer()
        if node is not None and node not in seen and order.get(node, earliest) >= earliest:
            seen.add(node)
            pending += [read for inner in walk([node]) for read in inner.inputs]
    return not seen.isdisjoint(nodes)
