"""Chooses sizes for dynamic dims. Models rarely say which sizes they take, so each choice comes with fallbacks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ... import protos
from ...signature.roles import Input, Role, token_input, with_role
from ..circuit import Circuit

_MAX_PIXELS, _MAX_SAMPLES = 1 << 17, 1 << 16
Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Plan:
    batch: int
    lengths: tuple[int, ...]  # for the other dims in order of appearance, the sequence first
    past: int = 0
    rank: int = 2  # of inputs that declare none
    by_axis: bool = False  # ignore the names: dims on the same axis are equal
    mask_as_declared: bool = False
    with_states: bool = False  # in all inputs but the first, each dynamic dim is the batch

    def with_other_parity(self) -> Plan:
        return replace(self, lengths=tuple(length + 1 for length in self.lengths))


def plans(long: int) -> list[Plan]:
    """Batches and lengths share no factor, so that a mixed-up reshape cannot pass by luck."""
    return [
        Plan(2, (5, 3, 7, 4), past=0, rank=3),
        Plan(3, (7, 4, 5, 2), past=4, rank=2),
        Plan(1, (1,), past=0, rank=1),
        Plan(4, (1, 2, 3, 5), past=3, rank=4),
        Plan(1, (long, 6, 2, 3), past=2, rank=2),
    ]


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


def declared_dims(port: Input, rank: int) -> list[int | str | None]:
    type_ = port.type
    while (kind := type_.WhichOneof("value")) in ("sequence_type", "optional_type"):
        type_ = getattr(type_, kind).elem_type
    dims = protos.dims(type_)
    return [None] * rank if dims is None else dims


def resolve(inputs: list[Input], plan: Plan) -> Shapes:
    tokens, sizer = token_input(inputs), _Sizer(inputs, plan)
    # Tokens first and masks last, so that "past + sequence" finds both of its terms.
    ordered = sorted(inputs, key=lambda port: (port is not tokens, port.role is Role.MASK))
    shapes = {port.name: sizer.shape(port) for port in ordered}
    if tokens and len(shapes[tokens.name]) > 1 and with_role(inputs, Role.CACHE) and not plan.mask_as_declared:
        total = past_length(inputs, shapes) + shapes[tokens.name][1]
        for port in with_role(inputs, Role.MASK):
            if port.sizes[-1] is None:
                shapes[port.name] = (*shapes[port.name][:-1], total)
    return shapes


class _Sizer:
    """Gives each dynamic dim a size, and the same one to dims of one name."""

    def __init__(self, inputs: list[Input], plan: Plan) -> None:
        self._plan, self._first, self._has_tokens = plan, inputs[:1], token_input(inputs) is not None
        self._declared = {port.name: declared_dims(port, plan.rank) for port in inputs}
        self._lengths = itertools.cycle(plan.lengths)
        self._bound: dict[object, int] = {}

    def shape(self, port: Input) -> tuple[int, ...]:
        dims = enumerate(self._declared[port.name])
        return tuple(dim if isinstance(dim, int) else self._size(port, axis, dim) for axis, dim in dims)

    def _size(self, port: Input, axis: int, name: str | None) -> int:
        plan, bound = self._plan, self._bound
        if plan.with_states and port not in self._first:
            return plan.batch
        is_past = port.role is Role.CACHE and axis == port.past_axis
        place = "past" if is_past else "batch" if axis == port.batch_axis else axis
        terms = [term.strip() for term in str(name or "").split("+")]
        if len(terms) > 1 and not plan.by_axis and all(term in bound or term.isdecimal() for term in terms):
            return sum(bound[term] if term in bound else int(term) for term in terms)
        key = place if plan.by_axis or name in (None, "?") else name
        if key not in bound:
            bound[key] = self._fresh(port, axis, place)
            bound.setdefault(place, bound[key])
        return bound[key]

    def _fresh(self, port: Input, axis: int, place: str | int) -> int:
        rank = len(self._declared[port.name])
        for dims in self._declared.values() if self._plan.by_axis else ():
            if len(dims) == rank and isinstance(pinned := dims[axis], int):
                return pinned
        if place == "past":
            return self._plan.past
        if place == "batch" and (self._has_tokens or place not in self._bound):
            return self._bound.get(place, self._plan.batch)
        return next(self._lengths)


def past_length(inputs: list[Input], shapes: Shapes) -> int:
    return next((shapes[port.name][port.past_axis] for port in inputs if port.role is Role.CACHE), 0)


def mislabelled(inputs: list[Input], shapes: Shapes) -> Iterator[Shapes]:
    """Shapes in which inputs that share a dim name differ: real exports mislabel dims, and still run."""
    names = [{dim for dim in port.dims or [] if isinstance(dim, str)} for port in inputs]
    sharing = [port for port, own in zip(inputs, names) if sum(bool(own & other) for other in names) > 1]
    for port in sharing[:3]:
        for change in (lambda _: 1, lambda size: size + 2):
            dims = zip(port.dims or [], shapes[port.name])
            yield shapes | {port.name: tuple(change(size) if isinstance(dim, str) else size for dim, size in dims)}
