"""BatchNormalization and constant arithmetic, folded into the layer beside them.

A step is a node that scales and shifts each channel by constants. The steps in a row before or after a layer are its
run, which is again one scale and one shift. The scale goes into the layer's weight, and the shift into its bias.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ....graph.values import is_dequantised, is_op, only_reader, use_count
from ....rewriting.rules import rule
from ....rewriting.site import Declined, Replacement, Site, require
from .affine import Affine, affine_input, affine_of
from .layer import LINEAR_LAYERS, MATRIX_LAYERS, Layer

_MAX_INPUT_SHIFT = 16  # a larger one cancels against the input, which loses digits once both are summed apart


class _AffineRun(NamedTuple):
    steps: list[ir.Node]  # nearest first
    total: Affine  # what they do together


@rule(*LINEAR_LAYERS, "BatchNormalization", in_functions=False)
def fuse_scales(site: Site) -> Replacement:
    """Fold BatchNormalization, and Mul, Div, Add and Sub by constants, into the layer that they follow.

    The constant has one value for each channel, and the layer is a Conv, ConvTranspose, Gemm, MatMul or
    BatchNormalization. A folded weight gets a new name, ending in _fused. A weight that layers share is scaled only if
    all of them scale it alike. A layer is left if its result is needed elsewhere, if it is quantised or in training
    mode, if a caller may override a value that would be folded, or if the new weights would leave their type's range.

        BatchNormalization(Conv(x, w), scale, bias, mean, variance)  ->  Conv(x, w * k, bias - mean * k)
    """
    output = site.node.outputs[0]
    steps = [node for node in output.consumers() if affine_input(site, node) is output]
    if not steps or not _is_candidate(site) or _is_just_bias(site, steps[0]):
        return None
    with _declining_at(site, steps[0]):
        layer = Layer(site)
        return _fold_longest(layer, _runs_after(layer), _fold_after)
    return None


@rule(*LINEAR_LAYERS, in_functions=False)
def fuse_input_scales(site: Site) -> Replacement:
    """Fold the same into the layer that they lead to. A shift folds only where the layer does not pad.

    The shift must also be at most 16, the layer no ConvTranspose, and the type not float16.

        Conv(Add(Mul(x, a), b), w)  ->  Conv(x, w * a, sum(w * b))
    """
    step = site.x.producer()
    if step is None or affine_input(site, step) is None or not _is_candidate(site) or _ends_a_formula(site):
        return None
    with _declining_at(site, step):
        layer = Layer(site)
        return _fold_longest(layer, _runs_before(layer), _fold_before)
    return None


@contextmanager
def _declining_at(site: Site, step: ir.Node) -> Iterator[None]:
    """The report names the step that stays, and not the layer."""
    try:
        yield
    except Declined as reason:
        site.space.log.declined(step, str(reason))


def _is_candidate(site: Site) -> bool:
    """Not a product of two activations, or a normalisation in training mode."""
    if site.attribute("training_mode") or len(site.node.outputs) > 1 or not site.attribute("is_test", 1):
        return False
    if site.node.op_type not in MATRIX_LAYERS:
        return True
    weight = site.input(1)
    while maker := site.producer(weight, "Transpose", "Cast", "DequantizeLinear"):
        weight = maker.x
    return weight.is_initializer() or site.shapes.tensor(weight) is not None


def _is_just_bias(site: Site, step: ir.Node) -> bool:
    """MatMul has no bias of its own, so an Add behind it is as short as a layer gets, unless it adds zeros."""
    if not (is_op(site.node, "MatMul") and is_op(step, "Add")) or _next_step(site, step.outputs[0]):
        return False
    return not any(_is_stored_zeros(site, value) for value in step.inputs)


def _is_stored_zeros(site: Site, value: ir.Value | None) -> bool:
    array = site.constant(value)
    return array is not None and array.size > 0 and not array.any()


def _next_step(site: Site, value: ir.Value) -> ir.Node | None:
    node = only_reader(value)
    return node if node and node.graph is site.node.graph and affine_input(site, node) is value else None


def _ends_a_formula(site: Site) -> bool:
    """Runtimes fuse a spelt-out normalisation or Gelu, but only with the constants at its end."""
    value = site.x
    while source := affine_input(site, value.producer()):
        if is_op(value.producer(), "BatchNormalization"):
            return False
        value = source
    maker = site.producer(value, "Mul", "Div", "Cast")
    if maker is None:
        return False
    is_gate = any(site.producer(operand, "HardSigmoid", "Sigmoid") for operand in maker.inputs)
    return not is_gate


def _runs_after(layer: Layer) -> list[_AffineRun]:
    """The run of one step, that of two, and so on."""
    site = layer.site
    channels = layer.channels()
    value = site.node.outputs[0]
    require(_next_step(site, value), f"the {layer.op_type}'s result is needed elsewhere too")
    run = _AffineRun([], Affine.identity(channels.count))
    runs = []
    while step := _next_step(site, value):
        try:
            affine = affine_of(Site(site.space, step), channels)
        except Declined as reason:
            site.space.log.declined(step, str(reason))
            break
        run = _AffineRun([*run.steps, step], run.total.then(affine))
        runs.append(run)
        value = step.outputs[0]
    return runs


def _runs_before(layer: Layer) -> list[_AffineRun]:
    """The run of one step, that of two, and so on."""
    site = layer.site
    channels = layer.channels(of_input=True)
    value = site.x
    require(only_reader(value) and use_count(value) == 1, f"its result is needed elsewhere than in the {layer.op_type}")
    run = _AffineRun([], Affine.identity(channels.count))
    runs = []
    while step := value.producer():
        source = affine_input(site, step)
        if source is None or only_reader(value) is None:
            break
        try:
            _check_new_input(layer, step, source)
            affine = affine_of(Site(site.space, step), channels)
        except Declined as reason:
            site.space.log.declined(step, str(reason))
            break
        run = _AffineRun([*run.steps, step], affine.then(run.total))
        runs.append(run)
        value = source
    return runs


def _check_new_input(layer: Layer, step: ir.Node, source: ir.Value) -> None:
    """Declines unless the layer can read `source`, the step's input, in place of the step's result."""
    site = layer.site
    channels = layer.channels(of_input=True)
    require(step.graph is site.node.graph, f"it lies outside the {layer.op_type}'s subgraph")
    dims = site.dims(source)
    wanted = site.dim(step.outputs[0], channels.axis)
    has_every_channel = dims and len(dims) == channels.rank and dims[channels.axis] == wanted
    require(has_every_channel, "its input is not known to have all the channels")
    require(not is_dequantised(source), "its input is quantised, and a runtime might then make an integer layer")


def _fold_longest(
    layer: Layer, runs: list[_AffineRun], fold: Callable[[Layer, _AffineRun], ir.Value | None]
) -> Replacement:
    """Fold as many of the steps as can be."""
    for run in reversed(runs):
        with _declining_at(layer.site, run.steps[-1]):
            if result := fold(layer, run):
                has_norm = any(is_op(step, "BatchNormalization") for step in run.steps)
                layer.site.change = f"{'BatchNormalization' if has_norm else 'constants'} folded into {layer.op_type}"
                return result
    return None


def _gains_nothing(layer: Layer, run: _AffineRun) -> bool:
    """MatMul has no bias, so an Add would take the place of a single step that shifts."""
    is_one_arithmetic_step = len(run.steps) == 1 and not is_op(run.steps[0], "BatchNormalization")
    return layer.op_type == "MatMul" and run.total.shifts and is_one_arithmetic_step


def _fold_after(layer: Layer, run: _AffineRun) -> ir.Value | None:
    if _gains_nothing(layer, run):
        return None
    result = _rebuilt(layer, layer.site.x, run.total.scale, _bias_after(layer, run), of_input=False)
    layer.site.move_to(run.steps[-1].outputs[0])
    return result


def _bias_after(layer: Layer, run: _AffineRun) -> np.ndarray:
    return layer.bias() * run.total.scale + run.total.shift


def _fold_before(layer: Layer, run: _AffineRun) -> ir.Value | None:
    bias = layer.bias()
    if run.total.shifts:
        _check_input_shift(layer, run.total.shift)
        if _gains_nothing(layer, run):
            return None
        bias = bias + layer.response(run.total.shift)
    data = affine_input(layer.site, run.steps[-1])
    return _rebuilt(layer, data, run.total.scale, bias, of_input=True)


def _check_input_shift(layer: Layer, shift: np.ndarray) -> None:
    pads = any(layer.site.attribute("pads") or ()) or str(layer.site.attribute("auto_pad")).startswith("SAME")
    require(not pads and layer.op_type != "ConvTranspose", f"the {layer.op_type}'s borders would be shifted too")
    require(np.abs(shift).max() <= _MAX_INPUT_SHIFT, "its shift is so large that folding it would lose digits")
    require(layer.tensor.dtype != ir.DataType.FLOAT16, "folding its shift would lose digits in float16")


def _rebuilt(layer: Layer, data: ir.Value | None, scale: np.ndarray, bias: np.ndarray, of_input: bool) -> ir.Value:
    """The layer on `data`, with its weight scaled along its output or input channels, and with this bias."""
    site = layer.site
    layer.check_range(bias)
    weight = _scaled_weight(layer, scale, of_input) if (scale != 1).any() else layer.weight
    offset = _stored_bias(layer, bias)
    if layer.op_type == "MatMul":
        product = site.op.MatMul(data, weight)
        site.space.editor.inherit(product, site.node)
        return product if offset is None else site.op.Add(product, offset)
    return site.copy([data, weight, offset, *site.inputs[3:]], beta=None)[0]


def _stored_bias(layer: Layer, bias: np.ndarray) -> ir.Value | None:
    """None if the layer had none and needs none."""
    old = layer.site.input(2)
    if old is None and not bias.any():
        return None
    editor = layer.site.space.editor
    name = editor.fresh_name(f"{old.name}_fused" if old else f"{layer.weight.name}_bias")
    new = editor.initializer(name, ir.Tensor(bias.astype(layer.tensor.dtype.numpy())))
    layer.site.constants.append(new)
    return new


def _scaled_weight(layer: Layer, scale: np.ndarray, of_input: bool) -> ir.Value:
    """Layers that share a weight get one scaled copy, if all of them scale it alike."""
    space = layer.site.space
    factors = layer.factors(scale, of_input)
    key = ("scaled weight", layer.weight, factors.shape, factors.tobytes())
    if key not in space.shared:
        is_replaced_everywhere = _is_scaled_alike_everywhere(layer, factors)
        if layer.op_type in LINEAR_LAYERS:  # a BatchNormalization's is only a vector
            require(is_replaced_everywhere, f"the {layer.op_type}'s weight is shared, and would be stored twice")
        name = space.editor.fresh_name(f"{layer.weight.name}_fused")
        space.shared[key] = [space.editor.initializer(name, layer.scaled(factors))]
    return space.shared[key][0]


def _is_scaled_alike_everywhere(layer: Layer, factors: np.ndarray) -> bool:
    others = [node for node, index in layer.weight.uses() if node is not layer.site.node or index != 1]
    return not layer.weight.is_graph_output() and all(_scales_alike(layer, node, factors) for node in others)


def _scales_alike(layer: Layer, node: ir.Node, factors: np.ndarray) -> bool:
    """Whether `node` is another layer with this weight, whose own run will scale it by the same factors."""
    if node is layer.site.node or not is_op(node, layer.op_type) or node.inputs[0] is layer.weight:
        return False
    with suppress(Declined):
        other = Layer(Site(layer.site.space, node))
        runs = _runs_after(other) if other.weight is layer.weight else []
        if runs:
            other.check_range(_bias_after(other, runs[-1]))
            return np.array_equal(other.factors(runs[-1].total.scale), factors)
    return False
