"""Brings the channels of a tensor nearer to one size, since they must all share one range of bytes.

Relu, pools and sums do not mind if a channel is multiplied by a positive number. So the convolutions that make the
channel can multiply it, and those that read it can divide by the same number. The outputs stay as they were, and no
node is added. The values that must be scaled alike, such as all along a residual path, are a family.

The channels of a coarse map are left nearer to how they are: one that is quiet there may only lack its subject.

What a channel gains, the weights that read it lose. The two therefore meet halfway, as in SmoothQuant.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ....graph.editor import Editor
from ....graph.values import attribute, constant, input_at, is_op, use_count
from ....protos.noise import TINY
from ..weights import Weight
from .survey import Survey

_INDIFFERENT = ("Add", "AveragePool", "GlobalAveragePool", "LeakyRelu", "MaxPool", "Relu")
_QUIETEST = 1 / 32  # of the loudest channel: one that is quieter on these feeds may not be so on others


class _Family(NamedTuple):
    values: set[ir.Value]
    makers: list[ir.Node]  # convolutions
    readers: list[ir.Node]


def balance_channels(model: ir.Model, weights: list[Weight], survey: Survey) -> None:
    """Only these convolutions' weights may be changed."""
    editor = Editor(model)
    layers = [weight.layer for weight in weights if use_count(weight.value) == 1 and len(weight.uses) == 1]
    for family in _families(layers):
        gains = _gains(family, survey)
        if gains is None:
            continue
        for maker in family.makers:
            _scale_results(editor, maker, gains)
        for reader in family.readers:
            _scale_inputs(editor, reader, 1 / gains)


def _families(layers: list[ir.Node]) -> Iterator[_Family]:
    """Those that only these layers make and read."""
    seen: set[ir.Value] = set()
    for layer in layers:
        if layer.outputs[0] in seen:
            continue
        values = _scaled_alike(layer.outputs[0])
        seen |= values
        makers = {value.producer() for value in values}
        readers = {node for value in values for node in value.consumers()}
        others = (makers | readers).difference(layers)
        if all(map(_is_indifferent, others)) and not any(value.is_graph_output() for value in values):
            yield _Family(
                values, [node for node in layers if node in makers], [node for node in layers if node in readers]
            )


def _scaled_alike(start: ir.Value) -> set[ir.Value]:
    found = {start}
    pending = [start]
    while pending:
        value = pending.pop()
        for node in filter(_is_indifferent, (value.producer(), *value.consumers())):
            assert node is not None
            new = {other for other in (*node.inputs, node.outputs[0]) if other} - found
            found |= new
            pending += new
    return found


def _is_indifferent(node: ir.Node | None) -> bool:
    return is_op(node, *_INDIFFERENT)


def _gains(family: _Family, survey: Survey) -> np.ndarray | None:
    """What to multiply each channel by. None if a sum broadcasts across the channels."""
    layouts = {(len(weight), weight.ndim) for weight in map(_weight_of, family.makers)}
    names = [value.name for value in family.values if value.name in survey.extents]
    if len(layouts) > 1 or not names or not family.readers:
        return None
    extents = [survey.extents[name] for name in names]
    peaks = np.max([_shares(np.maximum(high, -low).max(axis=0)) for low, high in extents], axis=0)
    reach = np.max([_shares(_weight_peaks(reader)) for reader in family.readers], axis=0)
    floor = max(_QUIETEST, min(map(survey.coarseness, names)))
    return np.sqrt(np.maximum(reach, floor) / np.maximum(peaks, floor)).astype(np.float32)


def _shares(peaks: np.ndarray) -> np.ndarray:
    return peaks / (peaks.max() + TINY)


def _weight_of(layer: ir.Node) -> np.ndarray:
    weight = constant(layer.inputs[1])
    assert weight is not None
    return weight


def _by_group(layer: ir.Node) -> np.ndarray:
    """Its weight as [groups, results, inputs, the kernel's size]."""
    weight = _weight_of(layer)
    groups = attribute(layer, "group", 1)
    return weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)


def _weight_peaks(layer: ir.Node) -> np.ndarray:
    """For each input channel, how much of their results' ranges its weights take."""
    sizes = np.abs(_by_group(layer)).max(axis=3)
    shares = sizes / (sizes.max(axis=2, keepdims=True) + TINY)
    return np.sqrt(np.square(shares).mean(axis=1)).ravel()


def _scale_results(editor: Editor, layer: ir.Node, gains: np.ndarray) -> None:
    weight = _weight_of(layer)
    _set_input(editor, layer, 1, (weight.T * gains).T)
    bias = constant(input_at(layer, 2))
    if bias is not None:
        _set_input(editor, layer, 2, bias * gains)


def _scale_inputs(editor: Editor, layer: ir.Node, gains: np.ndarray) -> None:
    grouped = _by_group(layer)
    scaled = grouped * gains.reshape(len(grouped), 1, -1, 1)
    _set_input(editor, layer, 1, scaled.reshape(_weight_of(layer).shape))


def _set_input(editor: Editor, layer: ir.Node, index: int, array: np.ndarray) -> None:
    old = layer.inputs[index]
    assert old is not None
    tensor = ir.Tensor(np.ascontiguousarray(array))
    if old.is_initializer() and use_count(old) == 1 and not old.is_graph_output():
        old.const_value = tensor
    else:
        layer.replace_input_with(index, editor.initializer(editor.fresh_name(str(old.name)), tensor))
        editor.remove_if_unused(old)
