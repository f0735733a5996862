"""Ops that make a row of places longer or shorter by a rule: convolutions, pools, padding and rearranged blocks."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NamedTuple

from ..... import ops
from .....graph.values import describe, is_used, producer
from ...flow.traced_node import TracedNode
from ..extents import Extent
from ..findings import WeightForEachPlace
from ..makeups import Free, as_one_factor, is_free
from ..visit import Demand, Visit, size_rule

# A window of up to this many places is an ordinary one, even where the map has become as small as that.
_ORDINARY_WINDOW = 3
_ADAPTIVE_POOL = re.compile("adaptive_?(avg|max)_?pool", re.IGNORECASE)  # as torch.export records its source
_GLOBAL_POOLS = {"AveragePool": "GlobalAveragePool", "MaxPool": "GlobalMaxPool"}


class _Window(NamedTuple):
    """On one axis."""

    span: int  # with its dilation
    stride: int
    front: int  # padding
    back: int


def _windows(at: Visit) -> dict[int, _Window]:
    """By axis. Under `auto_pad`, the padding is that of the traced size."""
    traced = at.traced
    count = traced.rank() - 2
    weights = 3 if at.node.op_type == "QLinearConv" else 1
    kernel = traced.attribute("kernel_shape") or traced.dims(weights)[2:]
    strides = traced.attribute("strides") or [1] * count
    dilations = traced.attribute("dilations") or [1] * count
    pads = traced.attribute("pads") or [0] * 2 * count
    windows = {}
    for index in range(count):
        axis = index + 2
        window = _Window((kernel[index] - 1) * dilations[index] + 1, strides[index], pads[index], pads[index + count])
        if _pads_itself(at):
            shorter, longer = sorted([traced.dims()[axis], traced.result_dims[axis]])
            total = max((shorter - 1) * window.stride + window.span - longer, 0)
            front = total // 2 if traced.attribute("auto_pad") == "SAME_UPPER" else total - total // 2
            window = window._replace(front=front, back=total - front)
        windows[axis] = window
    return windows


def _pads_itself(at: Visit) -> bool:
    return at.traced.attribute("auto_pad", "").startswith("SAME")


def _map(at: Visit, axis: int, mapped: Callable[[Free], Free]) -> None:
    """Give an axis of the result the extent that follows from the input's. A demand goes on if the two are the same."""
    row = at.take_row(axis)
    at.give(axis, (mapped(row),) if row else ())
    any_row = Free(Extent("", at.traced.dims()[axis]), 0)
    if mapped(any_row).extent == any_row.extent:
        at.routes[0, axis] = lambda makeup: [Demand(0, axis, makeup)] if as_one_factor(makeup) else []


def _slide(at: Visit, axis: int, window: _Window) -> None:
    span, stride, front, back = window
    if window == _Window(1, 1, 0, 0):  # it works place by place, so dims may be merged on this axis
        at.tie([(0, axis)], [(0, axis)])
        return
    last_start = front + back - span  # how far past the input's size a window may start, counting the padding
    if _pads_itself(at):
        last_start = -1
    elif at.traced.attribute("ceil_mode"):  # but no window starts in the padding at the back
        last_start = min(last_start + stride - 1, front - 1)

    def mapped(row: Free) -> Free:
        return row.scaled(plus=last_start + stride, over=stride, steady=(row.steady + front - span) // stride + 1)

    _map(at, axis, mapped)
    if stride > 1 and _is_padded_for_its_size(at, axis, window) and (row := at.take_row(axis)):
        remainder = row.extent.traced % stride
        strides = row.scaled(plus=-remainder, over=stride, steady=0)
        at.found.met.append((row, strides.scaled(times=stride, plus=remainder, steady=0)))
        at.found.guarded.add(row.extent.dim)


def _is_padded_for_its_size(at: Visit, axis: int, window: _Window) -> bool:
    """Uneven padding is mostly TensorFlow's "same", written out, which holds only at the same remainder."""
    front = window.front
    back = window.back
    if pad := producer(at.traced.input(), "Pad"):
        more_front, more_back = TracedNode(pad, at.traced.trace).paddings().get(axis, (0, 0))
        front += more_front
        back += more_back
    return back == front + 1 and not _pads_itself(at)


def _covered_axes(at: Visit, windows: dict[int, _Window]) -> list[int]:
    """The free axes on which one large window takes in all places."""
    covered = []
    for axis, window in windows.items():
        is_whole = window.span == at.traced.dims()[axis] and window.front == window.back == 0
        if is_whole and window.span > _ORDINARY_WINDOW and at.take_row(axis):
            covered.append(axis)
    return covered


@size_rule(*ops.FORWARD_CONVOLUTIONS)
def _convolution(at: Visit) -> None:
    windows = _windows(at)
    if is_free(at.take(0, 1)) or _covered_axes(at, windows):
        raise WeightForEachPlace(at.node)
    for axis, window in windows.items():
        _slide(at, axis, window)


@size_rule(*ops.WINDOW_POOLS)
def _pool(at: Visit) -> None:
    windows = _windows(at)
    if any(map(is_used, at.node.outputs[1:])):  # indices, which count through the whole tensor
        return
    if _covered_axes(at, windows):
        _make_global(at, windows)
        return
    for axis, window in windows.items():
        if _may_be_adaptive(at, axis, window) and at.take_row(axis):
            at.refuse(f"has windows of {window.span:,}, which may have been worked out from the traced size")
        _slide(at, axis, window)


def _may_be_adaptive(at: Visit, axis: int, window: _Window) -> bool:
    """Exporters write a pool into a fixed number of bins as windows that tile the map. Such bins are few and large."""
    if window != _Window(window.span, window.span, 0, 0):
        return False
    is_said_to_be = any(_ADAPTIVE_POOL.search(text) for text in at.node.metadata_props.values())
    return is_said_to_be or window.span > max(at.traced.result_dims[axis], _ORDINARY_WINDOW)


def _make_global(at: Visit, windows: dict[int, _Window]) -> None:
    """Exporters write a global pool as a window of the traced size."""
    is_dilated = any(dilation != 1 for dilation in at.traced.attribute("dilations", ()))
    covers_all = all(window.span == at.traced.dims()[axis] for axis, window in windows.items())
    if is_dilated or not covers_all or set(at.traced.result_dims[2:]) != {1} or at.node.op_type not in _GLOBAL_POOLS:
        at.refuse("has a window as large as the traced size, which may or may not stand for the whole axis")
    for axis in windows:
        at.mix([(0, axis)])
    at.found.sees_padding.append(describe(at.node))
    at.edit(lambda sizer: sizer.become(at.node, _GLOBAL_POOLS[at.node.op_type], at.node.inputs), "pool made global")


@size_rule("ConvTranspose")
def _transposed_convolution(at: Visit) -> None:
    if at.traced.attribute("output_shape"):
        return
    for axis, window in _windows(at).items():
        gain = at.traced.result_dims[axis] - at.traced.dims()[axis] * window.stride
        _spread(at, axis, window.stride, gain, lost=window.front)


def _spread(at: Visit, axis: int, times: int, plus: int = 0, lost: int = 0) -> None:
    _map(at, axis, lambda row: row.scaled(times, plus, steady=row.steady * times - lost))


@size_rule("DepthToSpace")
def _depth_to_space(at: Visit) -> None:
    for axis in (2, 3):
        _spread(at, axis, at.traced.attribute("blocksize"))


@size_rule("SpaceToDepth")
def _space_to_depth(at: Visit) -> None:
    block = at.traced.attribute("blocksize")
    for axis in (2, 3):
        _slide(at, axis, _Window(block, block, 0, 0))
        if row := at.take_row(axis):
            at.found.met.append((row, row.scaled(over=block, steady=0).scaled(times=block, steady=0)))


@size_rule("STFT")
def _short_time_fourier(at: Visit) -> None:
    traced = at.traced
    [stride] = traced.numbers("frame_step", 1)
    [span] = traced.numbers("frame_length", 3) or traced.dims(2)
    _slide(at, 1, _Window(span, stride, 0, 0))


@size_rule("DFT")
def _fourier(at: Visit) -> None:
    """Along the other axes. The axis of the transform is by default 1, and from opset 20 the last of the signal."""
    traced = at.traced
    default = traced.rank() - 2 if traced.trace.opset >= 20 else traced.attribute("axis", 1) % traced.rank()
    transformed = traced.axes(2) or [default]
    for axis in range(traced.rank() - 1):
        if axis not in transformed:
            at.tie([(0, axis)], [(0, axis)])


@size_rule("Pad")
def _pad(at: Visit) -> None:
    traced = at.traced
    if traced.has_input(1):
        if not all(isinstance(entry, int) for entry in at.entries(1)) and traced.input(1) in at.found.measured.values:
            at.refuse("pads by an amount that is computed from the freed dim, which cannot be followed")
        if traced.input(1) in at.subject.from_data:
            at.settled.update(range(traced.rank()))
            return
    for axis, (front, back) in traced.paddings().items():
        _pad_axis(at, axis, front, back)


def _pad_axis(at: Visit, axis: int, front: int, back: int) -> None:
    mode = at.traced.attribute("mode", "constant")

    def mapped(row: Free) -> Free:
        front_sees_the_end = front > 0 and (mode == "wrap" or (mode != "constant" and row.steady <= front))
        return row.scaled(plus=front + back, steady=0 if front_sees_the_end else row.steady + front)

    _map(at, axis, mapped)
    if mode == "reflect" and (row := at.take_row(axis)):
        at.found.filled.add(row.extent.scaled(plus=-max(front, back)))


@size_rule("GridSample")
def _grid_sample(at: Visit) -> None:
    """The grid's coordinates are shares of the picture's size, whatever that is."""
    for axis in range(2, at.traced.rank()):
        at.mix([(0, axis)])
        at.tie([(1, axis - 1)], [(0, axis)])
