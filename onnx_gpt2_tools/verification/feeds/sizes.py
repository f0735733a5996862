"""Which sizes to try. Models rarely say which they take, so each choice comes with fallbacks.

A plan gives the wanted batch, lengths and cache, and `signature.sizes` turns it into a shape for each input.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import onnx

from ...signature.roles import Input
from ...signature.sizes import FeedShapes, Plan, Shape
from ..circuit import Circuit, Node

_ORDINARY_SIZES = (8, 32, 64)
_MEDIA_SIZES = (224, 256, 512, 576, 1024, 4000, 16000)  # sides of images, then frames and stretches of sound
RESCUE_VARIATIONS = 3  # each size as it is, one larger, and doubled
_FIRST_WEIGHTS = 8  # the first layers' weights are those that an input must fit
_MAX_WEIGHT_DIM = 4096  # a larger one is likely a vocabulary
_MAX_BATCH = 256  # where a rescue makes the batch as large as the other dims

# The most that is spent on reaching every kernel: an image of about 360 x 360, or four seconds of sound.
_MAX_PIXELS = 1 << 17
_MAX_SAMPLES = 1 << 16

_MAX_MISLABELLED = 3  # inputs, since each costs two feeds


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
    # Its dims may be tied otherwise than their names say.
    yield replace(plan, mask_as_declared=True)
    yield replace(plan, by_axis=True)
    yield replace(plan, with_states=True)
    # Its position table may be short.
    length = plan.lengths[0]
    while length > 3:
        length = length // 2 + 1
        yield replace(plan, lengths=(length, *plan.lengths[1:]), past=min(plan.past, 2))
    # It may take only one row, only equal sizes, or only one step.
    yield replace(plan, batch=1)
    yield replace(plan, lengths=(plan.lengths[0],))
    yield replace(plan, lengths=(plan.batch,), past=plan.batch)
    yield replace(plan, lengths=(1,))
    # It may not declare the rank that it needs.
    for rank in (1, 2, 3, 4):
        yield replace(plan, rank=rank)


def rescues(model: onnx.ModelProto, turn: int = 0) -> Iterator[Plan]:
    """For models that need particular sizes: images big enough to pool, frames of sound, or a weight's dim."""
    first_weights = model.graph.initializer[:_FIRST_WEIGHTS]
    weight_dims = [dim for weight in first_weights for dim in weight.dims[:2] if 1 < dim <= _MAX_WEIGHT_DIM]
    for size in dict.fromkeys([*_ORDINARY_SIZES, *weight_dims, *_MEDIA_SIZES]):
        varied = (size, size + 1, 2 * size)[turn % RESCUE_VARIATIONS]
        for length in dict.fromkeys([varied, size]):
            for plan in _plans_around(length):
                yield plan
                yield replace(plan, with_states=True)


def _plans_around(length: int) -> Iterator[Plan]:
    """With this size in each place that may need it."""
    yield Plan(2, (length,))
    yield Plan(2, (5, length))  # as the features of a sequence
    yield Plan(2, (length, 32, 32))  # as channels
    yield Plan(1, (length,))
    if length <= _MAX_BATCH:
        yield Plan(length, (length,))
    yield Plan(1, (1, length, length))  # as the sides of a grey image
    yield Plan(1, (3, length, length))  # and of one in colour


class _Kernels(NamedTuple):
    """What a graph's convolutions and pools come to, in entries of the input."""

    span: int  # the most that one kernel covers
    stride: int  # the most that one step covers
    rank: int  # the most axes that a kernel has


def past_every_kernel(circuit: Circuit) -> Iterator[list[Plan]]:
    """Sizes at which the deepest kernel still lies on more than padding: first even at each stride, then odd."""
    kernels = _kernels(circuit)
    if kernels.span <= 1:
        return
    longest = _MAX_SAMPLES if kernels.rank == 1 else int(_MAX_PIXELS ** (1 / kernels.rank))
    # A power of two, so that every halving of a multiple comes out even.
    step = 2 ** min(math.ceil(math.log2(max(2, kernels.stride))), math.floor(math.log2(longest)))
    steps = min(math.ceil(kernels.span / step), longest // step)
    even = steps * step
    for height, width in ((even, even + step), (even + step + 1, even + 1)):
        yield [
            Plan(1, (height, width)),
            Plan(1, (3, height, width)),  # where the channels are free too
            Plan(1, (1, height, width)),
            Plan(1, (even + step,)),  # where only a square will do
        ]


def _kernels(circuit: Circuit) -> _Kernels:
    strides: dict[str, int] = {}  # for each value, how many entries of the input lie between two of its own
    span = 0
    rank = 1
    for node in circuit.nodes:
        stride = max((strides.get(name, 1) for name in node.reads), default=1)
        if _is_windowed(node):
            kernel = _kernel_shape(circuit, node)
            dilation = max(node.attributes.get("dilations", [1]))
            span = max(span, stride * max(kernel) * dilation)
            rank = max(rank, len(kernel))
            if "Transpose" not in node.op:  # whose strides enlarge
                stride *= max(node.attributes.get("strides", [1]))
        strides.update(dict.fromkeys(node.outputs, stride))
    return _Kernels(span, max(strides.values(), default=1), rank)


def _is_windowed(node: Node) -> bool:
    """Vendors have many more than the standard, such as NhwcConv and QLinearAveragePool, and name them alike."""
    return "Conv" in node.op or node.op.endswith("Pool")


def _kernel_shape(circuit: Circuit, node: Node) -> list[int]:
    if declared := node.attributes.get("kernel_shape"):
        return declared
    weights = [circuit.constants[name] for name in node.inputs[1:] if name in circuit.constants]
    if weights and len(weights[0].dims) > 2:
        return weights[0].dims[2:]
    return [1]


def mislabelled(inputs: list[Input], shapes: FeedShapes) -> Iterator[FeedShapes]:
    """Shapes in which inputs that share a dim name differ: real exports mislabel dims, and still run."""
    sharing = [port for port in inputs if _shares_a_dim_name(port, inputs)]
    for port in sharing[:_MAX_MISLABELLED]:
        shape = shapes[port.name]
        yield shapes | {port.name: _with_named_dims(port, shape, [1] * len(shape))}
        yield shapes | {port.name: _with_named_dims(port, shape, [size + 2 for size in shape])}


def _shares_a_dim_name(port: Input, inputs: list[Input]) -> bool:
    own = {dim for dim in port.dims or [] if isinstance(dim, str)}
    return any(own.intersection(other.dims or []) for other in inputs if other is not port)


def _with_named_dims(port: Input, shape: Shape, new_sizes: list[int]) -> Shape:
    dims = zip(port.dims or [], shape, new_sizes)
    return tuple(new if isinstance(dim, str) else old for dim, old, new in dims)
