"""The limits in a region: the integers that its nodes set against a size or a position that varies with the feed."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from ...runtime.session import Runtime
from ..circuit import Circuit, Node
from ..feeds.pullback import GATES, pull_back
from .integers import Kind, Meeting, is_count, meetings
from .meters import Meter, Meters
from .parts import Inputs
from .regions import Region, Side

_SMALL = 8  # the ordinary feeds' sizes lie around any limit below it


class Need(IntEnum):
    """How far the verifier goes to get past a limit."""

    IF_CHEAP = 0  # both sides have it
    IF_POSSIBLE = 1
    ALWAYS = 2  # the change is unchecked if no feed can be that large


@dataclass(frozen=True)
class Limit:
    node: Node
    size: int
    meters: Meters
    meter: Meter
    need: Need


def limits(region: Region, samples: list[Inputs], runtime: Runtime, with_cheap: bool) -> list[Limit]:
    """The smallest first, and each once."""
    found: dict[Hashable, Limit] = {}
    least = Need.IF_CHEAP if with_cheap else Need.IF_POSSIBLE
    for side, needs in zip(region.sides, _needs(region)):
        wanted = {meeting: need for meeting, need in needs.items() if need >= least}
        for limit in _measured(side, wanted, samples, runtime) if wanted else ():
            # Meters that read alike on every feed follow one size.
            key = limit.size, tuple(reading.get(limit.meter) for reading in limit.meters.usual)
            if key not in found or limit.need > found[key].need:
                found[key] = limit
    return sorted(found.values(), key=lambda limit: limit.size)


def _needs(region: Region) -> Iterator[dict[Meeting, Need]]:
    """For each side, as far as can be told without a run."""
    old, new = (_varying(side) for side in region.sides)
    for side, own, others in ((region.old, old, new), (region.new, new, old)):
        shared = {_mark(meeting) for meeting in others}
        needs = {}
        for meeting in own:
            is_shared = meeting.node not in side.changed or _mark(meeting) in shared
            if is_shared and meeting.size < _SMALL:
                continue
            if is_shared:
                needs[meeting] = Need.IF_CHEAP
            elif _is_sure(side.circuit, meeting) and not (meeting.kind is Kind.ROWS and _has_rows_within(old, meeting)):
                needs[meeting] = Need.ALWAYS
            else:
                needs[meeting] = Need.IF_POSSIBLE
        yield needs


def _varying(side: Side) -> list[Meeting]:
    return [meeting for meeting in meetings(side.circuit, side.nodes) if _may_vary(side, meeting)]


def _mark(meeting: Meeting) -> tuple[str, int]:
    """A table ends where it ends, whatever op reads it."""
    return "" if meeting.kind is Kind.ROWS else meeting.node.op, meeting.size


def _has_rows_within(old: list[Meeting], meeting: Meeting) -> bool:
    """The original itself fails past the end of its own table."""
    return any(other.kind is Kind.ROWS and not other.limits_dims and other.size <= meeting.size for other in old)


def _may_vary(side: Side, meeting: Meeting) -> bool:
    circuit = side.circuit
    if not meeting.limits_dims:
        # Values that are fed are given the limit itself, as a hard value.
        fed = side.inputs.keys() & circuit.inputs
        is_fed = pull_back(circuit, meeting.subject, np.zeros(()), fed, exact=True)
        return is_count(circuit, meeting.subject) and not is_fed
    dims = circuit.outline(meeting.subject)[1]
    is_fixed = dims and all(dims[axis] is not None for axis in _axes(meeting, len(dims)))
    return _is_tensor(circuit, meeting.subject) and not is_fixed


def _is_tensor(circuit: Circuit, name: str) -> bool:
    return name not in circuit.types or circuit.types[name].HasField("tensor_type")


def _is_sure(circuit: Circuit, meeting: Meeting) -> bool:
    """Whether the node surely acts otherwise past it, on what grows with the feed's sizes."""
    if meeting.limits_dims:
        return meeting.kind is Kind.SETTING
    if meeting.kind is Kind.SCALE or meeting.subject in circuit.data:
        return False
    return meeting.subject not in circuit.varying or meeting.kind is Kind.ROWS or meeting.node.op in GATES


def _axes(meeting: Meeting, rank: int) -> list[int]:
    if meeting.axes is not None:
        return [axis % rank for axis in meeting.axes if -rank <= axis < rank]
    has_batch = rank > 2  # an op that names no axes works within each row
    return list(range(1 if has_batch else 0, rank))


def _measured(side: Side, needs: dict[Meeting, Need], samples: list[Inputs], runtime: Runtime) -> Iterator[Limit]:
    circuit = side.circuit
    nodes = (meeting.node for meeting in needs if meeting.limits_dims or _may_be_a_width(meeting))
    around = {node: _tensors_around(circuit, node) for node in nodes}
    dims_of = dict.fromkeys(name for names in around.values() for name in names)
    values_of = dict.fromkeys(meeting.subject for meeting in needs if not meeting.limits_dims)
    meters = Meters(side, dims_of, values_of, samples, runtime)
    for meeting, need in needs.items():
        if meeting.limits_dims:
            dims = meters.dims(meeting.subject)
            candidates = [dims[axis] for axis in _axes(meeting, len(dims))]
        else:
            candidates = meters.values(meeting.subject)
        if _may_be_a_width(meeting) and meters.fixed_dims(around[meeting.node])[meeting.size]:
            if meeting.kind is Kind.ROWS:
                continue
            need = min(need, Need.IF_POSSIBLE)
        for meter in filter(meters.may_grow, candidates):
            yield Limit(meeting.node, meeting.size, meters, meter, need)


def _may_be_a_width(meeting: Meeting) -> bool:
    """Such as a layer's number of outputs. What is said of one axis, or set against a value, is not."""
    return meeting.axes is None and (meeting.limits_dims or meeting.kind is Kind.ROWS)


def _tensors_around(circuit: Circuit, node: Node) -> list[str]:
    names = (*node.reads, *node.outputs[:1])
    return [name for name in names if name in circuit.dependent and _is_tensor(circuit, name)]
