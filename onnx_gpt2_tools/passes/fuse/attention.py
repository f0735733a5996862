"""Scaled dot-product attention."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from itertools import dropwhile
from typing import Any

import numpy as np
import onnx_ir as ir

from ...graph.dims import Dim, all_fixed
from ...graph.editor import Builder
from ...graph.shapes import Shapes
from ...graph.values import is_op, only_reader, producer, scalar, walk
from ...rewriting.attention import AttentionNodes, GraphAccess, find_attention
from ...rewriting.driver import Rewrite, apply_and_log
from ...rewriting.site import Declined, Replacement, Site
from ...rewriting.workspace import Workspace
from .heads import STRAIGHT, SWAPPED, TOKENS_FIRST, Heads, heads_behind
from .masks import needs_twins, shared_mask
from .scores import ScoreStep, near_miss, read_steps
from .target import require_op


class FuseAttention(Rewrite):
    """Replace attention by the op (opset 23), with its scale, masks, split into heads and key/value cache.

    MatMul(Softmax(Where(causal, MatMul(q, kT) / 8, -inf) + padding), v)  ->  Attention(q, k, v, mask)
    """

    def rewrite(self, space: Workspace) -> None:
        blocks = []
        order = {node: index for index, node in enumerate(space.nodes())}
        for found in find_attention(order, _ACCESS):
            try:
                blocks.append(_match(found, Site(space, found.softmax), order))
            except Declined as reason:
                space.log.declined(found.softmax, str(reason))
        for block in blocks:
            apply_and_log(partial(_build, block), space, block.mix)
        if any(block.caches for block in blocks):
            space.model.graph.sort()  # whatever read a cache now comes after the Attention that extends it


def _standard_producer(value: ir.Value | None) -> ir.Node | None:
    node = None if value is None else value.producer()
    return None if node is None or node.domain else node


_ACCESS = GraphAccess[ir.Node](
    lambda node: node.inputs, _standard_producer, lambda value: not value or value.is_initializer()
)


@dataclass
class _Block:
    product: ir.Node  # of the queries and the keys
    mix: ir.Node  # of the probabilities and the values
    steps: list[ScoreStep]
    scale: float
    guarded: bool  # NaN probabilities become zeros
    caches: bool = False


def _operands(product: ir.Node, mix: ir.Node, shapes: Shapes) -> tuple[Heads, Heads, Heads]:
    query, key = heads_behind(product.inputs[0], STRAIGHT, shapes), heads_behind(product.inputs[1], SWAPPED, shapes)
    return query, key, heads_behind(mix.inputs[1], STRAIGHT, shapes, scales=False)


def _match(found: AttentionNodes[ir.Node], softmax: Site, order: dict[ir.Node, int]) -> _Block:
    shapes, product, mix = softmax.shapes, found.product, found.mix
    _check_probabilities(found)
    if any(shapes.rank(value) != 4 for value in (*product.inputs, mix.inputs[1], softmax.x)):
        near_miss("its tensors are not known to be [batch, heads, tokens, size]")
    if softmax.attribute("axis") % 4 != 3:
        near_miss("its Softmax is not over the keys")
    steps = read_steps([product, *found.before], shapes)
    query, key, value = _operands(product, mix, shapes)
    scale = query.scale * key.scale * math.prod(step.number for step in steps if step.kind == "scale")
    if not 0 < scale < math.inf:
        near_miss(f"its scale is {scale:g}")
    heads, key_heads, value_heads = (operand.dims(shapes)[1] for operand in (query, key, value))
    mask_adds_heads = softmax.dim(product.outputs[0], 1) == 1 != softmax.dim(softmax.x, 1)
    if mask_adds_heads or key_heads != value_heads or key_heads not in (1, heads):
        near_miss("its queries, keys, values and mask are not known to have the same heads")
    require_op(softmax, "Attention", 23, shapes[softmax.x].dtype)
    block = _Block(product, mix, list(dropwhile(lambda step: step.kind == "scale", steps)), scale, bool(found.after))
    block.caches = _can_extend_caches(block, shapes, order)
    if block.caches and needs_twins(block.steps, shapes[softmax.x].dtype):
        near_miss("it fills its scores with a number that Attention could match only by copying the cache")
    _check_never_empty(softmax, [query, key, value], block.caches)
    return block


def _check_never_empty(softmax: Site, operands: list[Heads], caches: bool) -> None:
    """ONNX Runtime's kernel fails on no rows, no queries or no new keys."""
    shapes = softmax.shapes
    new = [pair[1] for heads in operands if caches and (pair := heads.cached(shapes))]
    shown = [softmax.dims() or (), *(heads.dims(shapes) for heads in (*operands, *new))]
    if any(shapes.symbols.may_vanish(dims[0], dims[2]) for dims in shown):
        near_miss("its batch or tokens may be empty when no input is, and ONNX Runtime's kernel would then fail")


def _check_probabilities(found: AttentionNodes[ir.Node]) -> None:
    """They must go straight to the values, or through Where(IsNaN(p), 0, p), which Attention does too."""
    [weights], between = found.softmax.outputs, found.after
    if len(between) == 1 and is_op(guard := between[0], "Where") and guard.inputs[2] is weights:
        check = producer(guard.inputs[0], "IsNaN")
        is_only_guarded = set(weights.consumers()) == {guard, check} and not weights.is_graph_output()
        if is_only_guarded and scalar(guard.inputs[1]) == 0:
            [weights], between = guard.outputs, []
    if between:
        advice = "; put strip-dropout first" if "Dropout" in between[0].op_type else ""
        near_miss(f"its probabilities go through a {between[0].op_type}{advice}")
    if only_reader(weights) is None:
        near_miss("its probabilities are also used elsewhere")


def _can_extend_caches(block: _Block, shapes: Shapes, order: dict[ir.Node, int]) -> bool:
    """Whether the op can take over the two Concats that append the new keys and values."""
    query, key, value = _operands(block.product, block.mix, shapes)
    parts = [*(key.cached(shapes) or ()), *(value.cached(shapes) or ())]
    concats = [node for whole in (key, value) if (node := whole.value.producer()) and node.graph is block.mix.graph]
    if len(parts) < 4 or len(set(concats)) < 2:
        return False
    batch = (shapes.dims(block.product.outputs[0]) or ())[:1]
    needed = [query.value, *(part.value for part in parts), *(step.value for step in block.steps)]
    has_every_row = all(shapes.symbols.covers(whole.dims(shapes)[:1], batch) for whole in (key, value))
    return has_every_row and not _depends_on(needed, concats, order)


def _depends_on(values: list[ir.Value | None], nodes: list[ir.Node], order: dict[ir.Node, int]) -> bool:
    earliest = min(order[node] for node in nodes)
    pending, seen = list(values), set()
    while pending:
        value = pending.pop()
        node = None if value is None else value.producer()
        if node is not None and node not in seen and order[node] >= earliest:
            seen.add(node)
            pending += [read for inner in walk([node]) for read in inner.inputs]
    return not seen.isdisjoint(nodes)


def _merge_of_heads(mix: ir.Node, shapes: Shapes) -> ir.Node | None:
    """The Reshape that joins the heads' results into [batch, tokens, heads * size]."""
    transpose = only_reader(mix.outputs[0])
    if transpose is None or not is_op(transpose, "Transpose") or shapes.permutation(transpose) != list(TOKENS_FIRST):
        return None
    reshape = only_reader(transpose.outputs[0])
    if reshape is None or not is_op(reshape, "Reshape") or reshape.graph is not mix.graph:
        return None
    split, joined = shapes.dims(transpose.outputs[0]) or (), shapes.dims(reshape.outputs[0]) or ()
    same = len(joined) == 3 and joined[2] == split[2] * split[3] and shapes.symbols.covers(split[:2], joined[:2])
    return reshape if same else None


def _broadcast(
    operands: list[ir.Value], mask: ir.Value | None, block: _Block, op: Builder, shapes: Shapes
) -> list[ir.Value]:
    """MatMul and Add broadcast a batch of 1, and a single query, but Attention does not."""
    covers = shapes.symbols.covers
    batch, _, queries, _ = shapes.dims(block.mix.outputs[0]) or ()
    # A cache fixes the batch: it could not be extended by more rows than it has.
    sources = [*operands, *([mask] if mask is not None and shapes.rank(mask) == 4 and not block.caches else [])]
    widened = []
    for index, value in enumerate(operands):
        ones = [1] * ((shapes.rank(value) or 0) - 1)
        for source in sources:
            own = (shapes.dims(value) or ())[:1]
            if not covers(own, [batch]) and not covers(own, (shapes.dims(source) or ())[:1]):
                value = op.Expand(value, op.Concat(op.Shape(source, start=0, end=1), ones, axis=0))
        if index == 0 and mask is not None and not covers((shapes.dims(value) or ())[-2:-1], [queries]):
            value = op.Expand(value, op.Concat(op.Shape(mask, start=-2, end=-1), [1], axis=0))
        widened.append(value)
    return widened


def _build(block: _Block, site: Site) -> Replacement:
    shapes, op = site.shapes, site.op
    query, *whole = _operands(block.product, block.mix, shapes)
    pairs = [pair for heads in whole if block.caches and (pair := heads.cached(shapes))]
    operands = [query, *([new for _, new in pairs] or whole)]
    (_, _, queries, size), (_, _, keys, _) = query.dims(shapes), operands[1].dims(shapes)
    (q, k, v), head_counts = _build_operands(operands, site)
    past = [old.build(op) for old, _ in pairs]
    if block.steps and _may_have_one_key(whole, shapes):  # which a mask would broadcast
        k = op.Expand(k, op.Concat(op.Shape(v, start=-2, end=-1), [1], axis=0))

    causal = [step.kind for step in block.steps] == ["causal"] and queries == keys
    mask = None
    if block.steps and not causal:
        shared = shared_mask(site, block.steps, q, k, next(iter(past), None), block.guarded)
        mask, (k, v) = shared.value, shared.lengthen(site, k, v)
    usual_scale = isinstance(size, int) and math.isclose(block.scale, size**-0.5, rel_tol=2e-7)
    result, *presents = op.Attention(
        *_broadcast([q, k, v], mask, block, op, shapes),
        mask,
        *past,
        outputs=1 + len(past),
        is_causal=1 if causal else None,
        scale=None if usual_scale else block.scale,
        **head_counts,
    )
    _replace_caches(whole, presents, site)
    site.change = "Attention fused"
    return result


def _build_operands(operands: list[Heads], site: Site) -> tuple[list[Any], dict[str, Dim]]:
    """The op splits and joins the heads itself where it can. Then it needs their counts, and the site moves on."""
    merge, unsplit = _merge_of_heads(site.node, site.shapes), [heads.unsplit(site.shapes) for heads in operands]
    counts = {"q_num_heads": operands[0].dims(site.shapes)[1], "kv_num_heads": operands[1].dims(site.shapes)[1]}
    if merge is None or None in unsplit or not all_fixed(counts.values()):
        return [heads.build(site.op) for heads in operands], {}
    site.move_to(merge.outputs[0])
    return unsplit, counts


def _may_have_one_key(keys_and_values: list[Heads], shapes: Shapes) -> bool:
    keys, values = (heads.dims(shapes)[2:3] for heads in keys_and_values)
    return not any(heads.cached(shapes) for heads in keys_and_values) and not shapes.symbols.covers(keys, values)


def _replace_caches(old: list[Heads], presents: list[ir.Value], site: Site) -> None:
    for heads, present in zip(old, presents):
        inverse = np.argsort(heads.perm).tolist()
        site.space.editor.redirect(
            heads.value, present if heads.perm == STRAIGHT else site.op.Transpose(present, perm=inverse)
        )
        site.space.editor.remove_if_unused(heads.value)
