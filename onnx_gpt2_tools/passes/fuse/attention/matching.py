"""Decides whether spelt-out attention is exactly what the op computes, and with which settings.

The op scales the scores, may cap them with a Tanh, adds a mask, and takes a Softmax over the keys. Anything else on the
way is a near miss, which is declined with its reason.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from itertools import dropwhile, pairwise

import onnx_ir as ir

from .... import ops
from ....graph.dims import all_fixed
from ....graph.shapes import Shapes
from ....graph.values import is_op, producer, scalar, walk
from ....rewriting.attention import AttentionNodes
from ....rewriting.site import Site
from ..target import require_float, require_op
from .masks import needs_twins
from .operands import Operands, Restrictions, choose
from .products import ProductViews, count_packed_heads, views_at_products, without_folds
from .scores import ScoreStep, check_only_moves, near_miss, read_steps


@dataclass(frozen=True)
class Block:
    operands: Operands
    steps: list[ScoreStep]  # from the first mask on
    scale: float
    softcap: float | None
    dtype: ir.DataType  # in which the op runs
    softmax_dtype: ir.DataType | None
    guarded: bool  # NaN probabilities become zeros
    repeats_heads: bool  # the keys and values come with fewer heads than the op can take here


def match(found: AttentionNodes[ir.Node], softmax: Site, order: dict[ir.Node, int]) -> Block:
    """`order` numbers the nodes as they stood before any was fused."""
    shapes = softmax.shapes
    packed_heads = count_packed_heads(found, shapes)
    views = views_at_products(found, shapes, packed_heads)
    unfolded, views = without_folds(found, views)
    is_folded = unfolded != found
    if softmax.attribute("axis") % softmax.rank() != softmax.rank() - 1:
        near_miss("its Softmax is not over the keys")
    guarded = _check_probabilities(unfolded, shapes, packed_heads)
    _check_unshared(found)
    steps = read_steps([unfolded.product, *unfolded.before], shapes, packed_heads)
    masks, softcap = _split_off_cap(steps)
    _check_heads(views, shapes, is_folded)
    dtype = _dtype_of_the_op(views, masks, shapes)

    masks_by_head = any(_differs_by_head(step, shapes) for step in masks)
    repeats_heads = is_folded and (masks_by_head or views.key.sizes["h"] != views.value.sizes["h"])
    restrictions = Restrictions(
        keeps_repeats=masks_by_head or repeats_heads,
        keeps_heads_apart=repeats_heads or (masks_by_head and guarded),
        keeps_groups_apart=dtype == ir.DataType.FLOAT16,
    )
    is_uncast = shapes[views.query.value].dtype == shapes[views.value.value].dtype == dtype
    is_read_as_cached = is_uncast and not repeats_heads
    operands = choose(views, restrictions, partial(_may_append, is_read_as_cached, masks, order))
    scale = operands.query.scale * operands.key.scale * math.prod(step.factor for step in steps)
    if not 0 < scale < math.inf:
        near_miss(f"its scale is {scale:g}")
    if operands.caches and needs_twins(masks, dtype):
        near_miss("it fills its scores with a number that Attention could match only by copying the cache")

    for view in (views.query, views.key, views.result, operands.key, operands.value):
        if shapes.symbols.may_vanish(view.sizes["b"], view.sizes["t"]):
            near_miss("its batch or tokens may be empty when no input is, and ONNX Runtime's kernel would then fail")
    if masks and softcap:
        near_miss("it has both a cap and a mask, which ONNX Runtime before 1.27 applies in the wrong order")
    if masks_by_head and operands.is_grouped and not repeats_heads:
        near_miss("it has a mask for each head beside grouped heads, on which ONNX Runtime before 1.25 fails")
    require_op(softmax, "Attention", dtype)
    return Block(operands, masks, scale, softcap, dtype, shapes[softmax.x].dtype, guarded, repeats_heads)


def _check_heads(views: ProductViews, shapes: Shapes, is_folded: bool) -> None:
    has_every_head = shapes.symbols.covers([views.query.sizes["h"]], [views.result.sizes["h"]])
    are_alike = views.key.sizes["h"] == views.value.sizes["h"]
    can_be_made_alike = is_folded and all_fixed([view.sizes["h"] for view in views])
    if not (has_every_head and (are_alike or can_be_made_alike)):
        near_miss("its queries, keys, values and mask are not known to have the same heads")


def _dtype_of_the_op(views: ProductViews, masks: list[ScoreStep], shapes: Shapes) -> ir.DataType:
    """The op takes one type, so a block that mixes float16 and float32 gets the wider."""
    of_queries = shapes[views.query.value].dtype
    dtypes = {of_queries, shapes[views.value.value].dtype, *(step.dtype for step in masks)}
    if dtypes == {ir.DataType.FLOAT16, ir.DataType.FLOAT}:
        return ir.DataType.FLOAT
    return require_float("Attention", of_queries)


def _differs_by_head(step: ScoreStep, shapes: Shapes) -> bool:
    dims = shapes.dims(step.value) or ()
    return bool(step.packed_heads) or (len(dims) >= 3 and dims[-3] != 1)


def _check_probabilities(found: AttentionNodes[ir.Node], shapes: Shapes, packed_heads: int) -> bool:
    """They may only be cast, reshaped or guarded against NaN. True if they are guarded."""
    guarded = False
    for previous, node in pairwise([found.softmax, *found.after]):
        if is_op(node, "Cast", "Reshape"):
            check_only_moves(node, shapes, packed_heads)
        elif _is_guard(node, previous.outputs[0]):
            guarded = True
        else:
            advice = "; put strip-dropout first" if node.op_type in ops.DROPOUTS else ""
            near_miss(f"its probabilities go through a {node.op_type}{advice}")
    return guarded


def _is_guard(node: ir.Node, probabilities: ir.Value) -> bool:
    """Whether it is Where(IsNaN(p), 0, p)."""
    if not is_op(node, "Where"):
        return False
    condition, if_true, if_false = node.inputs
    test = producer(condition, "IsNaN")
    return test is not None and test.inputs[0] is probabilities and scalar(if_true) == 0 and if_false is probabilities


def _check_unshared(found: AttentionNodes[ir.Node]) -> None:
    scoring = [found.product, *found.before]
    for node, following in pairwise([*scoring, found.softmax, *found.after, found.mix]):
        [value] = node.outputs
        test_of_a_guard = producer(following.inputs[0], "IsNaN")
        others = [reader for reader in value.consumers() if reader not in (following, test_of_a_guard)]
        if value.is_graph_output() or not all(is_op(reader, "Shape") for reader in others):
            near_miss(f"its {'scores' if node in scoring else 'probabilities'} are also used elsewhere")


def _split_off_cap(steps: list[ScoreStep]) -> tuple[list[ScoreStep], float | None]:
    """The steps from the first mask on, and the cap in `cap * Tanh(scores / cap)`."""
    masks = _after_scales(steps)
    softcap = None
    if masks and masks[0].kind == "tanh":
        softcap = math.prod((step.factor for step in masks), start=1.0)
        masks = _after_scales(masks[1:])
    if any(step.kind == "tanh" for step in masks):
        near_miss("its scores go through a Tanh after a mask or another Tanh, and Attention caps them first")
    if softcap is not None and not softcap > 0:
        near_miss(f"its cap is {softcap:g}")
    return masks, softcap


def _after_scales(steps: list[ScoreStep]) -> list[ScoreStep]:
    return list(dropwhile(lambda step: step.kind == "scale", steps))


def _may_append(is_read_as_cached: bool, masks: list[ScoreStep], order: dict[ir.Node, int], operands: Operands) -> bool:
    """Whether the op can take over the two Concats that append the new keys and values."""
    makers = (cache.value.producer() for cache in operands.caches)
    concats = {node for node in makers if node and node.graph is operands.result.value.graph}
    # A cache cannot be extended by more rows than it has. That of the keys has as many as that of the values.
    covers = operands.query.shapes.symbols.covers
    has_every_row = any(covers([cache.sizes["b"]], [operands.query.sizes["b"]]) for cache in operands.caches)
    if not (is_read_as_cached and len(concats) == 2 and has_every_row):
        return False
    # The op cannot wait for a cache that it gives itself.
    needed = [*operands.reads, *(step.value for step in masks)]
    return not _depends_on(needed, concats, order)


def _depends_on(values: list[ir.Value | None], nodes: set[ir.Node], order: dict[ir.Node, int]) -> bool:
    earliest = min(order.get(node, 0) for node in nodes)  # nothing before it can depend on them
    pending = list(values)
    seen = set()
    while pending:
        value = pending.pop()
        node = None if value is None else value.producer()
        if node is not None and node not in seen and order.get(node, earliest) >= earliest:
            seen.add(node)
            pending += [read for inner in walk([node]) for read in inner.inputs]
    return not seen.isdisjoint(nodes)
