"""BatchNormalization and constant arithmetic, folded into the layer beside them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from ....graph.values import is_dequantised, is_op, only_reader, use_count
from ....rewriting.rules import rule
from ....rewriting.site import Declined, Replacement, Site, require
from .affine import Affine, affine_input, affine_of
from .layer import LINEAR, Layer

_MAX_INPUT_SHIFT = 16  # a larger one cancels against the input, which loses digits once both are summed apart


@dataclass
class _Run:
    """The steps next to a layer, nearest first, and what they do together up to each."""

    nodes: list[ir.Node] = field(default_factory=list)
    totals: list[Affine] = field(default_factory=list)


@rule(*LINEAR, "BatchNormalization", in_functions=False)
def fuse_scales(site: Site) -> Replacement:
    """Fold BatchNormalization, and Mul, Div, Add and Sub by constants, into the layer that they follow.

    BatchNormalization(Conv(x, w), scale, bias, mean, variance)  ->  Conv(x, w * k, bias - mean * k)
    """
    output = site.node.outputs[0]
    steps = [node for node in output.consumers() if affine_input(site, node) is output]
    if not steps or not _is_candidate(site) or _is_just_bias(site, steps[0]):
        return None
    with _declining_at(site, steps[0]):
        layer = Layer(site)
        return _fold_longest(layer, _run_after(layer), _fold_after)
    return None


@rule(*LINEAR, in_functions=False)
def fuse_input_scales(site: Site) -> Replacement:
    """Fold the same into the layer that they lead to. A shift folds only where the layer does not pad.

    Conv(Add(Mul(x, a), b), w)  ->  Conv(x, w * a, sum(w * b))
    """
    step = site.x.producer()
    if step is None or affine_input(site, step) is None or not _is_candidate(site) or _ends_a_formula(site):
        return None
    with _declining_at(site, step):
        layer = Layer(site)
        return _fold_longest(layer, _run_before(layer), _fold_before)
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
    weight = site.input(1)
    while maker := site.producer(weight, "Transpose", "Cast", "DequantizeLinear"):
        weight = maker.x
    return (
        site.node.op_type not in ("MatMul", "Gemm") or weight.is_initializer() or site.shapes.tensor(weight) is not None
    )


def _is_just_bias(site: Site, step: ir.Node) -> bool:
    """MatMul has no bias of its own, so an Add behind it is as short as a layer gets, unless it adds zeros."""
    if not (is_op(site.node, "MatMul") and is_op(step, "Add")) or _next_step(site, step.outputs[0]):
        return False
    return not any(
        (bias := site.shapes.tensor(value)) and bias.size and not bias.numpy().any() for value in step.inputs
    )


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
    return maker is not None and not any(site.producer(operand, "HardSigmoid", "Sigmoid") for operand in maker.inputs)


def _run_after(layer: Layer) -> _Run:
    site, run, channels = layer.site, _Run(), layer.channels()
    value, total = site.node.outputs[0], Affine.identity(channels.count)
    require(_next_step(site, value), f"the {layer.op_type}'s result is needed elsewhere too")
    while node := _next_step(site, value):
        with _declining_at(site, node):
            total = total.then(affine_of(Site(site.space, node), channels))
            run.nodes.append(node)
            run.totals.append(total)
        if node not in run.nodes[-1:]:
            break
        value = node.outputs[0]
    return run


def _run_before(layer: Layer) -> _Run:
    site, run, channels = layer.site, _Run(), layer.channels(of_input=True)
    value, total = site.x, Affine.identity(channels.count)
    require(only_reader(value) and use_count(value) == 1, f"its result is needed elsewhere than in the {layer.op_type}")
    while (node := value.producer()) and (source := affine_input(site, node)) and only_reader(value):
        with _declining_at(site, node):
            require(node.graph is site.node.graph, f"it lies outside the {layer.op_type}'s subgraph")
            dims = site.dims(source)
            keeps_dims = dims and len(dims) == channels.rank and dims[channels.axis] == site.dim(value, channels.axis)
            require(keeps_dims, "its input is not known to have all the channels")
            require(
                not is_dequantised(source), "its input is quantised, and a runtime might then make an integer layer"
            )
            total = affine_of(Site(site.space, node), channels).then(total)
            run.nodes.append(node)
            run.totals.append(total)
        if node not in run.nodes[-1:]:
            break
        value = source
    return run


def _fold_longest(
    layer: Layer, run: _Run, fold: Callable[[Layer, list[ir.Node], Affine], ir.Value | None]
) -> Replacement:
    """Fold as many of the steps as can be."""
    for count in range(len(run.nodes), 0, -1):
        with _declining_at(layer.site, run.nodes[count - 1]):
            if result := fold(layer, run.nodes[:count], run.totals[count - 1]):
                kinds = (
                    "BatchNormalization"
                    if any(is_op(node, "BatchNormalization") for node in run.nodes[:count])
                    else "constants"
                )
                layer.site.change = f"{kinds} folded into {layer.op_type}"
                return result
    return None


def _fold_after(layer: Layer, steps: list[ir.Node], total: Affine) -> ir.Value | None:
    if layer.op_type == "MatMul" and total.shifts and len(steps) == 1 and not is_op(steps[0], "BatchNormalization"):
        return None  # an Add would take its place
    bias = layer.bias() * total.scale + total.shift
    result = _rebuilt(layer, layer.site.x, total.scale, bias, of_input=False)
    layer.site.move_to(steps[-1].outputs[0])
    return result


def _fold_before(layer: Layer, steps: list[ir.Node], total: Affine) -> ir.Value | None:
    site, bias = layer.site, layer.bias()
    if total.shifts:
        pads = any(site.attribute("pads") or ()) or str(site.attribute("auto_pad")).startswith("SAME")
        require(not pads and layer.op_type != "ConvTranspose", f"the {layer.op_type}'s borders would be shifted too")
        require(
            np.abs(total.shift).max() <= _MAX_INPUT_SHIFT, "its shift is so large that folding it would lose digits"
        )
        require(layer.tensor.dtype != ir.DataType.FLOAT16, "folding its shift would lose digits in float16")
        if layer.op_type == "MatMul" and len(steps) == 1 and not is_op(steps[0], "BatchNormalization"):
            return None
        bias = bias + layer.response(total.shift)
    return _rebuilt(layer, affine_input(site, steps[-1]), total.scale, bias, of_input=True)


def _rebuilt(layer: Layer, data: ir.Value | None, scale: np.ndarray, bias: np.ndarray, of_input: bool) -> ir.Value:
    site, editor = layer.site, layer.site.space.editor
    layer.check_range(bias)
    weight = _scaled_weight(layer, scale, of_input) if (scale != 1).any() else layer.weight
    offset = None
    if bias.any() or site.input(2) is not None:
        name = editor.fresh_name(f"{site.input(2).name}_fused" if site.input(2) else f"{layer.weight.name}_bias")
        site.constants.append(offset := editor.initializer(name, ir.Tensor(bias.astype(layer.tensor.dtype.numpy()))))
    if layer.op_type == "MatMul":
        product = site.op.MatMul(data, weight)
        editor.inherit(product, site.node)
        return product if offset is None else site.op.Add(product, offset)
    return site.copy([data, weight, offset, *site.inputs[3:]], beta=None)[0]


def _scaled_weight(layer: Layer, scale: np.ndarray, of_input: bool) -> ir.Value:
    """Layers that share a weight get one scaled copy, if all of them scale it alike."""
    site, editor, factors = layer.site, layer.site.space.editor, layer.factors(scale, of_input)
    key = ("scaled weight", layer.weight, factors.shape, factors.tobytes())
    if key not in site.space.shared:
        others = [node for node, index in layer.weight.uses() if node is not site.node or index != 1]
        is_own = not layer.weight.is_graph_output() and all(_scales_alike(layer, node, factors) for node in others)
        require(
            is_own or layer.op_type not in LINEAR,
            f"the {layer.op_type}'s weight is shared, and would be stored twice",
        )
        site.space.shared[key] = [
            editor.initializer(editor.fresh_name(f"{layer.weight.name}_fused"), layer.scaled(factors))
        ]
    return site.space.shared[key][0]


def _scales_alike(layer: Layer, node: ir.Node, factors: np.ndarray) -> bool:
    if node is layer.site.node or not is_op(node, layer.op_type) or node.inputs[0] is layer.weight:
        return False
    with suppress(Declined):
        other = Layer(Site(layer.site.space, node))
        if other.weight is layer.weight and (run := _run_after(other)).totals:
            other.check_range(other.bias() * run.totals[-1].scale + run.totals[-1].shift)
            return np.array_equal(other.factors(run.totals[-1].scale), factors)
    return False
