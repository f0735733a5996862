"""Padding that a convolution or a pool can do itself."""

from __future__ import annotations

import math

import onnx_ir as ir

from ... import ops
from ...graph.values import is_dequantised, is_op
from ...rewriting.site import Replacement, Site, decline, require
from ...rewriting.workspace import is_settled
from .functions import cleanup_rule

_LAYERS = ops.WINDOW_POOLS | {"Conv"}
_SAME_DIMS = ops.UNARY_KEEPING_TYPE | {"BatchNormalization"}


@cleanup_rule("Pad")
def merge_pads(site: Site) -> Replacement:
    """Let the Conv or pool that reads a Pad do the padding, where that gives the same values.

    Conv, AveragePool and LpPool take zeros, and MaxPool takes -inf, or zeros behind Relu. It leaves a quantised input,
    ceil_mode, and a pool whose input may be empty.

        Conv(Pad(x, [0, 0, 1, 1, 0, 0, 1, 1]), w)  ->  Conv<pads=[1, 1, 1, 1]>(x, w)
    """
    [padded] = site.node.outputs
    layers = [Site(site.space, node) for node in padded.consumers() if is_op(node, *_LAYERS) and is_settled(node)]
    if not any(layer.input(0) is padded for layer in layers):
        return None
    mode = site.attribute("mode")
    require(mode == "constant", f"it pads in {mode} mode, which no Conv or pool does")
    is_only_data = sum(layer.input(0) is padded for layer in layers) == len(padded.uses())
    require(is_only_data and not padded.is_graph_output(), "the padded tensor is needed elsewhere too")
    require(not is_dequantised(site.x), "its input is quantised, and a runtime might then make an integer layer")
    pads = _spatial_pads(site)
    fill = _fill(site)
    changes = [_attributes(layer, site.x, pads, fill) for layer in layers]
    for layer, change in zip(layers, changes):
        layer.set(**change)
    site.change = f"Pad merged into {layers[0].node.op_type}"
    return site.x


def _spatial_pads(pad: Site) -> list[int]:
    """As a layer's `pads` lists them: without the batch and the channels."""
    view = pad.shapes.view(pad.node)
    pads = view.integers("pads", 1)
    axes = view.integers("axes", 3)
    if not pads or axes is None:
        decline("its amounts are not constant")
    count = len(pads) // 2
    rank = pad.rank() if axes else count
    begins = [0] * rank
    ends = [0] * rank
    for axis, begin, end in zip(axes or range(rank), pads[:count], pads[count:]):
        begins[axis % rank] = begin
        ends[axis % rank] = end
    require(min(pads) >= 0, "it crops")
    require(not any(begins[:2] + ends[:2]), "it pads the batch or the channels")
    return [*begins[2:], *ends[2:]]


def _fill(pad: Site) -> float:
    fill = pad.attribute("value", 0.0) if pad.input(2) is None else pad.scalar(pad.input(2))
    return decline("the value that it pads with is not constant") if fill is None else fill


def _attributes(layer: Site, data: ir.Value, pads: list[int], fill: float) -> dict[str, object]:
    """What changes in a layer that takes over the padding."""
    op_type = layer.node.op_type
    own = layer.attribute("pads") or [0] * len(pads)
    require(layer.attribute("auto_pad") in ("NOTSET", "VALID"), f"the {op_type} works out its own padding")
    require(len(own) == len(pads), f"its rank is not the {op_type}'s")
    total = [ours + theirs for ours, theirs in zip(pads, own)]
    changes: dict[str, object] = {"pads": total, "auto_pad": None}
    if op_type == "MaxPool":
        is_lowest = fill == -math.inf or (fill <= 0 and _is_never_negative(layer, data))
        require(is_lowest, f"it pads with {fill:g}, which may be a window's maximum")
        require(not layer.uses(1), "the MaxPool's indices count the padding")
        require(set(layer.attribute("dilations") or [1]) == {1}, "a dilated window may lie on padding alone")
    else:
        require(fill == 0, f"it pads with {fill:g}, and {op_type} pads with 0")
    if op_type == "AveragePool":
        require(layer.opset >= 7, "AveragePool counts padding only from opset 7")
        require(layer.attribute("count_include_pad") or not any(own), "the AveragePool does not count its own padding")
        changes["count_include_pad"] = 1
    if op_type != "Conv":
        _check_pool(layer, data, total)
    return changes


def _check_pool(pool: Site, data: ir.Value, pads: list[int]) -> None:
    require(not pool.attribute("ceil_mode"), "with ceil_mode, a pool drops a window that starts in its own padding")
    kernel = pool.attribute("kernel_shape") or []
    require(all(pad < size for pad, size in zip(pads, kernel * 2)), "a pool's padding must be smaller than its kernel")
    while maker := pool.producer(data, *_SAME_DIMS):
        data = maker.x
    sizes = (pool.dims(data) or (None,) * 3)[2:]
    is_filled = pool.producer(data, "Conv") or all(isinstance(size, int) and size for size in sizes)
    require(is_filled, "its input may be empty, which a pool takes only once it is padded")


def _is_never_negative(site: Site, value: ir.Value) -> bool:
    if clip := site.producer(value, "Clip"):
        low = clip.scalar(clip.input(1)) if clip.input(1) else clip.attribute("min", -math.inf)
        high = clip.scalar(clip.input(2)) if clip.input(2) else clip.attribute("max", math.inf)
        return low is not None and high is not None and 0 <= low <= high
    return site.producer(value, "Relu", "Sigmoid", "Abs") is not None
