"""The limits in a region: the integers that its nodes set against a size or a position that grows with the feed.

A region is a place where two graphs differ, and a side is one graph's nodes there. A *meeting* is an integer that a
node holds, with a value that it may limit. The graph alone tells which meetings could matter, and how much. Runs on the
ordinary feeds then tell which of those values really vary: a *meter* reads one dim or entry of such a value.

The integer may be an operand, an attribute, the rows of a table, or the end of a narrower type, such as 255 for uint8.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from ...runtime.session import Runtime
from ..circuit import Circuit, Node
from ..feeds.pullback import GATES, pull_back
from .integers import IntegerUse, Meeting, is_count
from .meters import Meter, Meters
from .parts import RegionInputs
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
    meters: Meters  # all those of the node's side
    meter: Meter  # the one that is to reach `size`
    need: Need


def limits(region: Region, usual_inputs: list[RegionInputs], runtime: Runtime, with_shared: bool) -> list[Limit]:
    """The smallest first, and each once. Those that both sides have are left out, unless `with_shared`."""
    found: dict[Hashable, Limit] = {}
    for side, needs in zip(region.sides, _needs(region)):
        wanted = {meeting: need for meeting, need in needs.items() if with_shared or need > Need.IF_CHEAP}
        if not wanted:
            continue
        for limit in _measured(side, wanted, usual_inputs, runtime):
            # Meters that read alike on every feed follow one size.
            readings = tuple(reading.get(limit.meter) for reading in limit.meters.usual)
            key = (limit.size, readings)
            if key not in found or limit.need > found[key].need:
                found[key] = limit
    return sorted(found.values(), key=lambda limit: limit.size)


# --- What the graph alone tells. ---


def _needs(region: Region) -> list[dict[Meeting, Need]]:
    """Those of the old side, and those of the new."""
    old = _open_meetings(region.old)
    new = _open_meetings(region.new)
    return [_needs_of(region.old, old, others=new, old=old), _needs_of(region.new, new, others=old, old=old)]


def _needs_of(side: Side, own: list[Meeting], others: list[Meeting], old: list[Meeting]) -> dict[Meeting, Need]:
    on_other_side = {_identity(meeting) for meeting in others}
    needs = {}
    for meeting in own:
        is_shared = meeting.node not in side.changed or _identity(meeting) in on_other_side
        if is_shared:
            if meeting.size >= _SMALL:
                needs[meeting] = Need.IF_CHEAP
        elif _surely_limits(side.circuit, meeting) and not _lies_past_an_old_table(meeting, old):
            needs[meeting] = Need.ALWAYS
        else:
            needs[meeting] = Need.IF_POSSIBLE
    return needs


def _open_meetings(side: Side) -> list[Meeting]:
    """Those whose value could be brought to the limit by a feed of other sizes."""
    return [meeting for meeting in side.meetings if _may_vary_with_sizes(side, meeting)]


def _may_vary_with_sizes(side: Side, meeting: Meeting) -> bool:
    circuit = side.circuit
    if meeting.limits_dims:
        dims = circuit.outline(meeting.subject).dims
        is_fixed = bool(dims) and all(dims[axis] is not None for axis in _limited_axes(meeting, len(dims)))
        return _is_tensor(circuit, meeting.subject) and not is_fixed
    # Values that are fed need no other sizes: they are simply given the limit itself.
    fed = side.inputs.keys() & circuit.inputs
    is_fed = pull_back(circuit, meeting.subject, np.zeros(()), fed, exact=True) is not None
    return is_count(circuit, meeting.subject) and not is_fed


def _identity(meeting: Meeting) -> tuple[str, int]:
    """Equal for one limit on two sides. A table ends where it ends, whatever op reads it."""
    op = "" if meeting.use is IntegerUse.ROWS else meeting.node.op
    return op, meeting.size


def _surely_limits(circuit: Circuit, meeting: Meeting) -> bool:
    """Whether the node surely acts otherwise past it, on what grows with the feed's sizes."""
    if meeting.limits_dims:
        return meeting.use is IntegerUse.SETTING
    if meeting.use is IntegerUse.SCALE or meeting.subject in circuit.data:
        return False
    follows_only_sizes = meeting.subject not in circuit.varying
    return follows_only_sizes or meeting.use is IntegerUse.ROWS or meeting.node.op in GATES


def _lies_past_an_old_table(meeting: Meeting, old: list[Meeting]) -> bool:
    """The original itself fails past the end of its own table, so the end of a longer one does not matter."""
    if meeting.use is not IntegerUse.ROWS:
        return False
    return any(other.use is IntegerUse.ROWS and not other.limits_dims and other.size <= meeting.size for other in old)


def _limited_axes(meeting: Meeting, rank: int) -> list[int]:
    if meeting.axes is not None:
        return [axis % rank for axis in meeting.axes if -rank <= axis < rank]
    has_batch = rank > 2  # an op that names no axes works within each row
    return list(range(1 if has_batch else 0, rank))


def _is_tensor(circuit: Circuit, name: str) -> bool:
    return name not in circuit.types or circuit.types[name].HasField("tensor_type")


# --- What runs tell. ---


def _measured(
    side: Side, needs: dict[Meeting, Need], usual_inputs: list[RegionInputs], runtime: Runtime
) -> Iterator[Limit]:
    with_dims = [meeting.node for meeting in needs if meeting.limits_dims or _may_be_a_width(meeting)]
    tensors_around = {node: _tensors_around(side.circuit, node) for node in with_dims}
    dims_of = dict.fromkeys(name for names in tensors_around.values() for name in names)
    contents_of = dict.fromkeys(meeting.subject for meeting in needs if not meeting.limits_dims)
    meters = Meters(side, dims_of, contents_of, usual_inputs, runtime)

    for meeting, need in needs.items():
        is_a_width = _may_be_a_width(meeting) and meters.has_fixed_dim(tensors_around[meeting.node], meeting.size)
        if is_a_width and meeting.use is IntegerUse.ROWS:
            continue
        if is_a_width:
            need = min(need, Need.IF_POSSIBLE)
        for meter in _meters_for(meeting, meters):
            if meters.may_grow(meter):
                yield Limit(meeting.node, meeting.size, meters, meter, need)


def _meters_for(meeting: Meeting, meters: Meters) -> list[Meter]:
    if not meeting.limits_dims:
        return meters.on_contents(meeting.subject)
    by_axis = meters.on_dims(meeting.subject)
    return [by_axis[axis] for axis in _limited_axes(meeting, len(by_axis))]


def _may_be_a_width(meeting: Meeting) -> bool:
    """Such as a layer's number of outputs. What is said of one axis, or set against a value, is not."""
    return meeting.axes is None and (meeting.limits_dims or meeting.use is IntegerUse.ROWS)


def _tensors_around(circuit: Circuit, node: Node) -> list[str]:
    names = (*node.reads, *node.outputs[:1])
    return [name for name in names if name in circuit.dependent and _is_tensor(circuit, name)]
