"""Chooses sizes for dynamic dims. Models rarely say which sizes they take, so each choice comes with fallbacks."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from ...signature.roles import Input
from ...signature.sizes import FeedShapes, Plan
from ..circuit import Circuit

_MAX_PIXELS, _MAX_SAMPLES = 1 << 17, 1 << 16


def plans(long: int) -> list[Plan]:
    """Batches and lengths share no factor, so that a mixed-up reshape cannot pass by luck."""
    return [
        Plan(2, (5, 3, 7, 4), past=0, rank=3),
        Plan(3, (7, 4, 5, 2), past=4, rank=2),
        Plan(1, (1,), past=0, rank=1),
        Plan(4, (1, 2, 3, 5), past=3, rank=4),
        Plan(1, (long, 6, 2, 3), past=2, rank=2),
    ]


def with_other_parity(plan: Plan) -> Plan:
    return replace(plan, lengths=tuple(length + 1 for length in plan.lengths))


def fallbacks(plan: Plan) -> Iterator[Plan]:
    """The plan, then what to try if the model does not run on it."""
    yield plan
    yield replace(plan, mask_as_declared=True)
    yield replace(plan, by_axis=True)
    yield replace(plan, with_states=True)
    first = plan.lengths[0]
    while first > 3:  # a position table may be short
        first = first // 2 + 1
        yield replace(plan, lengths=(first, *plan.lengths[1:]), past=min(plan.past, 2))
    yield replace(plan, batch=1)
    yield replace(plan, lengths=(plan.lengths[0],))
    yield replace(plan, lengths=(plan.batch,), past=plan.batch)
    yield replace(plan, lengths=(1,))
    yield from (replace(plan, rank=rank) for rank in (1, 2, 3, 4))


def rescues(weight_dims: list[int], variation: int) -> Iterator[Plan]:
    """For models that need particular sizes: images big enough to pool, frames of sound, or a weight's dim."""
    for size in dict.fromkeys([8, 32, 64, *weight_dims, 224, 256, 512, 576, 1024, 4000, 16000]):
        for length in dict.fromkeys([(size, size + 1, 2 * size)[variation], size]):
            shapes = [(2, (length,)), (2, (5, length)), (2, (length, 32, 32)), (1, (length,))]
            shapes += [(length, (length,))] * (length <= 256) + [(1, (1, length, length)), (1, (3, length, length))]
            yield from (
                Plan(batch, lengths, with_states=states) for batch, lengths in shapes for states in (False, True)
            )


def past_every_kernel(circuit: Circuit) -> Iterator[list[Plan]]:
    """Sizes at which the deepest kernel still lies on more than padding: first even at each stride, then odd."""
    strides, need, rank = dict[str, int](), 0, 1
    for node in circuit.nodes:
        stride = max((strides.get(name, 1) for name in node.reads), default=1)
        if "Conv" in node.op or node.op.endswith("Pool"):
            weight = next((circuit.constants[name] for name in node.inputs[1:] if name in circuit.constants), None)
            kernel = node.attributes.get("kernel_shape") or (weight.dims[2:] if weight else None) or [1]
            need = max(need, stride * max(kernel) * max(node.attributes.get("dilations", [1])))
            stride *= 1 if "Transpose" in node.op else max(node.attributes.get("strides", [1]))
            rank = max(rank, len(kernel))
        strides.update(dict.fromkeys(node.outputs, stride))
    if need > 1:
        most = _MAX_SAMPLES if rank == 1 else int(_MAX_PIXELS ** (1 / rank))
        step = min(2 ** math.ceil(math.log2(max(2, *strides.values()))), 2 ** int(math.log2(most)))
        even = min(-(-need // step), most // step) * step
        for height, width in ((even, even + step), (even + step + 1, even + 1)):
            yield [Plan(1, (*channels, height, width)) for channels in ((), (3,), (1,))] + [Plan(1, (even + step,))]


def mislabelled(inputs: list[Input], shapes: FeedShapes) -> Iterator[FeedShapes]:
    """Shapes in which inputs that share a dim name differ: real exports mislabel dims, and still run."""
    names = [{dim for dim in port.dims or [] if isinstance(dim, str)} for port in inputs]
    sharing = [port for port, own in zip(inputs, names) if sum(bool(own & other) for other in names) > 1]
    for port in sharing[:3]:
        for change in (lambda _: 1, lambda size: size + 2):
            dims = zip(port.dims or [], shapes[port.name])
            yield shapes | {port.name: tuple(change(size) if isinstance(dim, str) else size for dim, size in dims)}
