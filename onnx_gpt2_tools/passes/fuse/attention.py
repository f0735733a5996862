"""Scaled dot-product attention."""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import dropwhile

import numpy as np
import onnx_ir as ir

from ...graph.editor import Builder
from ...graph.shapes import Shapes
from ...graph.values import attribute, is_op, only_reader, scalar, subgraphs, walk
from ...promise import SameOutputs
from ...rewriting.formulas import is_available
from ..cleanup.chains import permutation
from ..rewrite import Rewrite, Workspace
from .heads import STRAIGHT, SWAPPED, TOKENS_FIRST, Heads, trace
from .masks import Masks
from .scores import NearMiss, Step, path_to_product, read_steps


@dataclass(frozen=True)
class FuseAttention(Rewrite):
    """Replace attention by the op (opset 23), with its scale, masks, split into heads and key/value cache.

    MatMul(Softmax(Where(causal, MatMul(q, kT) / 8, -inf) + padding), v)  ->  Attention(q, k, v, mask)
    """

    def rewrite(self, space: Workspace) -> SameOutputs:
        blocks = []
        order = {node: index for index, node in enumerate(space.nodes())}
        for softmax in space.nodes("Softmax"):
            try:
                block = _match(softmax, order, space)
            except NearMiss as reason:
                space.log.declined(softmax, f"nearly Attention, but {reason}")
                continue
            if block and is_available(softmax, "Attention", 23, space.shapes[softmax.outputs[0]].dtype, space):
                blocks.append(block)
        masks = Masks(space)
        for block in blocks:
            _build(block, masks, space)
        masks.remove_unused_lengths()
        if any(block.caches for block in blocks):
            space.model.graph.sort()  # whatever read a cache now comes after the Attention that extends it
        return SameOutputs(except_at_padding=True)


@dataclass
class _Block:
    product: ir.Node  # of the queries and the keys
    mix: ir.Node  # of the probabilities and the values
    steps: list[Step]
    scale: float
    caches: bool


def _operands(block_product: ir.Node, mix: ir.Node, space: Workspace) -> tuple[Heads, Heads, Heads]:
    query, key = (trace(*each, space.shapes) for each in zip(block_product.inputs, (STRAIGHT, SWAPPED)))
    return query, key, trace(mix.inputs[1], STRAIGHT, space.shapes, scales=False)


def _match(softmax: ir.Node, order: dict[ir.Node, int], space: Workspace) -> _Block | None:
    shapes, path = space.shapes, path_to_product(softmax.inputs[0])
    if path is None or any(each is None or each.is_initializer() for each in path[0].inputs):
        return None  # a classifier, not attention
    product, mix = path[0], _mix(softmax)
    if mix is None:
        return None
    if any(shapes.rank(each) != 4 for each in (*product.inputs, mix.inputs[1], softmax.inputs[0])):
        raise NearMiss("its tensors are not known to be [batch, heads, tokens, size]")
    if attribute(softmax, "axis", -1 if space.opset >= 13 else 1) % 4 != 3:
        raise NearMiss("its Softmax is not over the keys")
    steps = read_steps(path, space)
    query, key, value = _operands(product, mix, space)
    scale = query.scale * key.scale * math.prod(step.number for step in steps if step.kind == "scale")
    if not 0 < scale < math.inf:
        raise NearMiss(f"its scale is {scale:g}")
    q, k, v = (each.dims(shapes) for each in (query, key, value))
    scores, masked = shapes.dims(product.outputs[0]) or (), shapes.dims(softmax.inputs[0]) or ()
    if scores[1] == 1 != masked[1] or k[1] != v[1] or k[1] not in (1, q[1]):
        raise NearMiss("its queries, keys, values and mask are not known to have the same heads")

    steps = list(dropwhile(lambda step: step.kind == "scale", steps))
    parts = [part for each in (key, value) for part in each.cached(shapes) or ()]
    needed = [query.value, *(part.value for part in parts), *(step.value for step in steps)]
    concats = [node for each in (key, value) if (node := each.value.producer())]
    caches = len(parts) == 4 and key.value is not value.value and all(node.graph is mix.graph for node in concats)
    caches = caches and all(shapes.symbols.covers(each[:1], scores[:1]) for each in (k, v))
    return _Block(product, mix, steps, scale, caches and not _depends_on(needed, concats, order))


def _mix(softmax: ir.Node) -> ir.Node | None:
    """The MatMul that applies the probabilities to the values."""
    [weights] = softmax.outputs
    readers = weights.consumers()
    # Where(IsNaN(p), 0, p) zeroes a row that is masked out whole, as Attention does.
    guard = next((node for node in readers if is_op(node, "Where") and node.inputs[2] is weights), None)
    if guard and len(readers) == 2 and scalar(guard.inputs[1]) == 0 and not weights.is_graph_output():
        check = guard.inputs[0].producer() if guard.inputs[0] else None
        if is_op(check, "IsNaN") and check in readers:
            [weights] = guard.outputs
    direct = [node for node in weights.consumers() if is_op(node, "MatMul") and node.inputs[0] is weights]
    if direct and only_reader(weights) is None:
        raise NearMiss("its probabilities are also used elsewhere")
    for node in () if direct else weights.consumers():
        if any(is_op(later, "MatMul") for later in node.successors()):
            advice = "; put strip-dropout first" if "Dropout" in node.op_type else ""
            raise NearMiss(f"its probabilities go through a {node.op_type}{advice}")
    return direct[0] if direct else None


def _depends_on(values: list[ir.Value | None], nodes: list[ir.Node], order: dict[ir.Node, int]) -> bool:
    earliest = min(order[node] for node in nodes)
    pending, seen = list(values), set()
    while pending:
        value = pending.pop()
        node = None if value is None else value.producer()
        if node is not None and node not in seen and order[node] >= earliest:
            seen.add(node)
            pending += [
                each for inner in (node, *(n for body in subgraphs(node) for n in walk(body))) for each in inner.inputs
            ]
    return not seen.isdisjoint(nodes)


def _merge_of_heads(mix: ir.Node, space: Workspace) -> ir.Node | None:
    """The Reshape that joins the heads' results into [batch, tokens, heads * size]."""
    transpose = only_reader(mix.outputs[0])
    if (
        transpose is None
        or not is_op(transpose, "Transpose")
        or permutation(transpose, space.shapes) != list(TOKENS_FIRST)
    ):
        return None
    reshape = only_reader(transpose.outputs[0])
    if reshape is None or not is_op(reshape, "Reshape") or reshape.graph is not mix.graph:
        return None
    split, joined = space.shapes.dims(transpose.outputs[0]) or (), space.shapes.dims(reshape.outputs[0]) or ()
    same = len(joined) == 3 and joined[2] == split[2] * split[3] and space.shapes.symbols.covers(split[:2], joined[:2])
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


def _build(block: _Block, masks: Masks, space: Workspace) -> None:
    shapes, editor = space.shapes, space.editor
    query, *whole = _operands(block.product, block.mix, space)
    pairs = [each.cached(shapes) if block.caches else None for each in whole]
    pasts = [pair[0] for pair in pairs if pair]
    operands = [query, *(pair[1] if pair else each for pair, each in zip(pairs, whole))]
    (_, heads, queries, size), (_, key_heads, keys, _) = query.dims(shapes), operands[1].dims(shapes)

    merge = _merge_of_heads(block.mix, space)
    inputs = [each.unsplit(shapes) for each in operands]
    flat = merge is not None and None not in inputs and isinstance(heads, int) and isinstance(key_heads, int)
    last = merge if flat and merge else block.mix
    op = editor.before(last)
    q, k, v = (given if flat and given else each.build(op) for given, each in zip(inputs, operands))
    past = [each.build(op) for each in pasts]

    if (
        block.steps
        and not any(each.cached(shapes) for each in whole)
        and not shapes.symbols.covers([keys], operands[2].dims(shapes)[2:3])
    ):
        k = op.Expand(k, op.Concat(op.Shape(v, start=-2, end=-1), [1], axis=0))  # a mask can broadcast a single key

    causal = [step.kind for step in block.steps] == ["causal"] and queries == keys
    mask = None if causal or not block.steps else masks.get(block.steps, last, q, k, past[0] if past else None)
    q, k, v = _broadcast([q, k, v], mask, block, op, space.shapes)
    usual_scale = isinstance(size, int) and math.isclose(block.scale, size**-0.5, rel_tol=2e-7)
    result, *presents = editor.add(
        last,
        "Attention",
        [q, k, v, mask, *past],
        1 + len(past),
        is_causal=1 if causal else None,
        scale=None if usual_scale else block.scale,
        q_num_heads=heads if flat else None,
        kv_num_heads=key_heads if flat else None,
    )
    for old, present in zip(whole, presents):
        restored = present if old.perm == STRAIGHT else op.Transpose(present, perm=np.argsort(old.perm).tolist())
        editor.redirect(old.value, restored)
    space.replace(last, result, change="Attention fused")
    editor.remove_if_unused(*(each.value for each in whole))
