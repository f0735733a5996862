"""Ops that state the size of their result: Reshape, Expand, Tile, Range, Resize and their like."""

from __future__ import annotations

import math
from collections.abc import Mapping
from fractions import Fraction

import onnx_ir as ir

from ..... import ops
from .....graph.values import describe, producer, upstream
from ...flow.building import Size
from ...flow.operands import stated_sizes
from ..extents import Extent
from ..makeups import Free, Makeup, SizeDoubt, as_one_factor, has_numbers, is_free, product, traced_size
from ..measured import Entry, Unknown
from ..regrouping import Regrouping
from ..sizer import Sizer
from ..visit import Demand, Visit, size_rule

_LARGEST_DENOMINATOR = 1000  # of a scale, which is stored as a float
_SEARCH_LIMIT = 32  # of the values between a Resize and the layer before it

# Reshapes


@size_rule("Reshape", "Flatten")
def _reshape(at: Visit) -> None:
    entries = at.entries(1) if at.node.op_type == "Reshape" else []
    follow_as_reshape(at, entries=entries, is_edited=at.node.op_type == "Reshape")


@size_rule("Squeeze")
def _squeeze(at: Visit) -> None:
    """One that names no axes would drop a freed one whenever that is 1."""
    if not at.traced.axes(1):
        follow_as_reshape(at)


def follow_as_reshape(at: Visit, index: int = 0, entries: list[Entry] | None = None, is_edited: bool = True) -> None:
    """For a node whose result is this input, with every entry in its order. `entries` are those of its target."""
    traced = at.traced
    source = [at.take(index, axis) for axis in range(traced.rank(index))]
    target = [product([dim]) for dim in traced.result_dims]
    at.settled.update(range(traced.result_rank))
    if any(map(is_free, source)):
        open_axes = [axis for axis, entry in enumerate(entries or ()) if not isinstance(entry, int) or entry == -1]
        regrouping = Regrouping(traced.result_dims, open_axes, at.node is at.found.makes_pieces)
        unclear = (
            f"turns {list(traced.dims(index))} into {list(traced.result_dims)}, "
            "and it cannot be told where the freed dim goes"
        )
        target = regrouping.of(source) or at.refuse(unclear)
        at.found.met += regrouping.equal
        if regrouping.has_guessed:
            at.found.unclear_splits.append(SizeDoubt(at.node, unclear))
        if is_edited:
            at.edit(lambda sizer: _restate_reshape(at, index, source, target, sizer), "Reshape freed")

    for axis, makeup in enumerate(target):
        at.give(axis, makeup)

        def route(demanded: Makeup, axis: int = axis) -> list[Demand]:
            wanted = Regrouping(traced.dims(index)).of([*target[:axis], demanded, *target[axis + 1 :]])
            return [Demand(index, own, makeup) for own, makeup in enumerate(wanted or ()) if not is_free(source[own])]

        at.routes[0, axis] = route


def _restate_reshape(at: Visit, index: int, source: list[Makeup], target: list[Makeup], sizer: Sizer) -> None:
    data = at.traced.input(index)
    result = at.node.outputs[0]
    old_target = stated_sizes(at.node)  # a size that is not known here is copied, or taken from this, or else left open
    old_dims = at.subject.shapes.dims(data) or ()
    old_result_dims = at.subject.shapes.dims(result) or ()
    source_sizes = [_known_size(at, data, axis, makeup, sizer) for axis, makeup in enumerate(source)]
    sizes: list[Size] = []
    for axis, makeup in enumerate(target):
        size = _known_size(at, result, axis, makeup, sizer)
        is_copied = axis < min(len(old_dims), len(old_result_dims)) and old_dims[axis] == old_result_dims[axis]
        if size is None and is_copied and makeup == source[axis]:
            size = source_sizes[axis] = sizer.dim(data, axis)
        elif size is None and old_target is not None and not is_free(makeup):
            size = sizer.entry(old_target, axis)
            if size == 0:
                size = source_sizes[axis] = sizer.dim(data, axis)
        sizes.append(-1 if size is None else size)
    if sizes.count(-1) > 1:
        at.refuse("merges the freed dim with another free one in a way that cannot be restated")
    copyable = [-1 if size is None else size for size in source_sizes]
    sizer.become(at.node, "Reshape", [at.node.inputs[index], sizer.reshape_target(sizes, copyable)])


def _known_size(at: Visit, value: ir.Value, axis: int, makeup: Makeup, sizer: Sizer) -> Size | None:
    """None if a number in the makeup may stand for a dim that was free already, such as the batch."""
    return None if has_numbers(makeup) and at.subject.was_free(value, axis) else sizer.size(makeup)


# Repeats


def _asked_for(at: Visit, axis: int, entry: Entry) -> Makeup:
    """The makeup of an axis for which the node states this entry, and on which its input has nothing to say."""
    if isinstance(entry, tuple):
        return entry
    return at.stated(axis)


def _restate(at: Visit, index: int, makeups: Mapping[int, Makeup]) -> None:
    """Put these sizes in the input at `index`, by their place in it. Its other entries stay, as do measured ones."""
    entries = at.entries(index)
    makeups = {place: makeup for place, makeup in makeups.items() if not isinstance(entries[place], tuple)}
    for place, makeup in makeups.items():
        if is_free(makeup) and has_numbers(makeup) and isinstance(entries[place], Unknown):
            at.refuse("merges the freed dim with another free one in a way that cannot be restated")

    def carry_out(sizer: Sizer) -> None:
        old = at.traced.input(index)
        sizes = [entry if isinstance(entry, int) else sizer.entry(old, place) for place, entry in enumerate(entries)]
        for place, makeup in makeups.items():
            sizes[place] = sizer.size(makeup)
        sizer.set_input(at.node, index, sizer.vector(sizes))

    if makeups:
        at.edit(carry_out)


@size_rule("Expand", "ConstantOfShape")
def _expand(at: Visit) -> None:
    traced = at.traced
    index = ops.RESULT_DIMS_INPUT[at.node.op_type]
    entries = at.entries(index)
    data_rank = traced.rank() if at.node.op_type == "Expand" else 0
    restated = {}
    for axis in range(traced.result_rank):
        place = axis - traced.result_rank + len(entries)
        entry = entries[place] if place >= 0 else 1
        data_axis = axis - traced.result_rank + data_rank
        if data_axis >= 0 and (traced.dims()[data_axis] != 1 or is_free(at.makeup(0, data_axis))):
            at.tie([(0, data_axis)], [(0, axis)])
            makeup = at.meet([(0, data_axis)], also=entry if isinstance(entry, tuple) else ()) or ()
            if is_free(makeup) and entry != 1:
                restated[place] = product([1])  # the input has all of that axis
        else:
            makeup = _asked_for(at, axis, entry) if entry != 1 else ()
            if is_free(makeup):
                restated[place] = makeup
        at.give(axis, makeup)
    _restate(at, index, restated)


@size_rule("Tile")
def _tile(at: Visit) -> None:
    restated = {}
    for axis, entry in enumerate(at.entries(1)):
        own = at.take(0, axis)
        if entry == 1:
            at.tie([(0, axis)], [(0, axis)])
        elif own == ():
            makeup = _asked_for(at, axis, entry)
            at.give(axis, makeup)
            if is_free(makeup):
                restated[axis] = makeup
        else:
            count = at.traced.result_dims[axis] // traced_size(own)
            repeats = entry if isinstance(entry, tuple) else (count,)
            at.give(axis, product([*repeats, *own]))
    _restate(at, 1, restated)


@size_rule("Range")
def _range(at: Visit) -> None:
    measured = at.found.measured.values
    start, limit, delta = (at.traced.input(index) for index in range(3))
    if start in measured or delta in measured:
        return
    first, step = (array.item() for array in at.traced.trace.contents([start, delta]))
    if first < 0 or step <= 0:  # it may count towards the end
        return
    [entry] = at.entries(1)
    row = as_one_factor(entry) if isinstance(entry, tuple) else None
    if row and step == 1 and first == int(first):
        at.give(0, (row.scaled(plus=-int(first), steady=row.extent.traced),))
        return
    if isinstance(entry, tuple) and step == 1 and first == 0:  # it numbers the places of merged dims
        at.give(0, entry)
        at.mixes = True
        return
    makeup = at.stated(0, is_awaited=limit in measured and not at.subject.was_free(at.node.outputs[0], 0))
    at.give(0, makeup)

    def carry_out(sizer: Sizer) -> None:
        count = sizer.op.Squeeze(sizer.vector([sizer.size(makeup)]), axes=[0])
        dtype = at.traced.trace.content(start).dtype
        span = sizer.op.Mul(sizer.op.Cast(count, to=int(ir.DataType.from_numpy(dtype))), delta)
        sizer.set_input(at.node, 1, sizer.op.Add(start, span))

    if is_free(makeup) and limit not in measured:
        at.edit(carry_out)


# Resampling


@size_rule("Resize", "Upsample")
def _resize(at: Visit) -> None:
    traced = at.traced
    is_stretched = traced.attribute("keep_aspect_ratio_policy", "stretch") == "stretch"
    if not is_stretched or traced.attribute("coordinate_transformation_mode") == "tf_crop_and_resize":
        return
    axes = [axis % traced.rank() for axis in traced.attribute("axes", range(traced.rank()))]
    if traced.has_input(3) and traced.dims(3) != (0,):
        _resize_to_sizes(at, axes)
        return
    scales_index = 1 if len(at.node.inputs) < 3 else 2  # opset 11 put the region before them
    for axis, scale in zip(axes, traced.numbers("scales", scales_index)):
        if scale != 1 and (row := at.take_row(axis)):
            ratio = Fraction(scale).limit_denominator(_LARGEST_DENOMINATOR)
            extent = row.extent.scaled(times=ratio.numerator, over=ratio.denominator)
            at.give(axis, (_resampled(at, row, extent),))


def _resize_to_sizes(at: Visit, axes: list[int]) -> None:
    restated = {}
    for place, (axis, entry) in enumerate(zip(axes, at.entries(3))):
        size = at.traced.result_dims[axis]
        row = at.take_row(axis)
        asked = as_one_factor(entry) if isinstance(entry, tuple) else None
        if row is None:
            makeup = _asked_for(at, axis, entry)
            at.mixes |= is_free(makeup)
        elif asked:
            makeup = (_resampled(at, row, asked.extent),)
        elif at.node not in at.found.fixed_resizes and (guess := _likely_target(at, row, size)):
            makeup = (guess,)
        else:
            makeup = at.stated(axis, is_awaited=entry is Unknown.MEASURED)
            at.mixes = True
            if not is_free(makeup):
                at.found.notes.append(f"{describe(at.node)} goes on resizing to a fixed size")
        at.give(axis, makeup)
        if is_free(makeup):
            restated[place] = makeup
    _restate(at, 3, restated)


def _likely_target(at: Visit, row: Free, size: int) -> Free | None:
    """What a fixed `size` stands for: that of an earlier map, or a whole multiple or part of the input's own."""
    old = row.extent
    target: Extent | None
    if size == old.traced:
        target = old
    else:
        in_proportion = old.slope * size / old.traced
        earlier = [extent for extent in at.found.extents if extent.dim == old.dim and extent.traced == size]
        target = min(earlier, key=lambda extent: abs(extent.slope - in_proportion), default=None)
    if target is None and size % old.traced == 0:
        target = old.scaled(times=size // old.traced)
    if target is None and old.traced % size == 0:
        target = old.scaled(over=old.traced // size)
    if target is None:
        return None
    guess = _resampled(at, row, target)
    # A decoder enlarges its maps. But a picture may be brought to a fixed size as it comes in, and so may a map.
    if size > old.traced and (old.slope < 1 or _follows_a_layer(at.traced.input())):
        return guess
    return guess.doubted(
        at.node, f"resizes {old.traced:,} places to {size:,}, which may or may not be meant to be fixed"
    )


def _follows_a_layer(value: ir.Value) -> bool:
    sources = upstream(value, ops.ELEMENTWISE | ops.MOVES | ops.NORMS, _SEARCH_LIMIT)
    return any(producer(source, *ops.LAYERS) for source in sources)


def _resampled(at: Visit, row: Free, target: Extent) -> Free:
    """Entries stay as the input grows only if each keeps its place in it, which takes a constant ratio."""
    old = row.extent
    ratio = Fraction(target.traced, old.traced)
    is_in_proportion = target.dim == old.dim and target.slope == old.slope * ratio
    mode = at.traced.attribute("coordinate_transformation_mode", "half_pixel")
    if not is_in_proportion or at.traced.attribute("antialias") or (mode == "align_corners" and ratio != 1):
        at.mixes = True
    reach = 2 if at.traced.attribute("mode") == "cubic" else 1  # how many places ahead it may read
    return Free(target, max(math.floor((row.steady - reach) * ratio), 0), row.doubts)
