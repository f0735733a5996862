"""Nodes that give back their input."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ... import ops
from ...graph.editor import can_become_output
from ...graph.shapes import Shapes
from ...graph.values import attribute, constant, constant_tensor, input_at, is_op, is_random, is_used
from ...rewriting.site import Replacement, Site
from .functions import cleanup_rule

_SOMETIMES_IDLE = (
    "Cast CastLike Concat Dropout Expand Flatten Identity Max Min Pad Reshape Resize Slice Split Sum Tile Transpose"
)
_MAX_NEUTRAL_SIZE = 4096


@cleanup_rule(*ops.NEUTRAL_OPERAND, *_SOMETIMES_IDLE.split())
def remove_no_ops(site: Site) -> Replacement:
    """Remove nodes that give back their input bit for bit. A float `x + 0.0` stays, since it turns -0.0 into 0.0.

    So do tiny epsilons, and dropout in training mode.

        Relu(Cast(Identity(x), to=float))  ->  Relu(x), if x is float
    """
    node = site.node
    if not node.inputs or not node.outputs or any(map(is_used, node.outputs[1:])):
        return None
    if (same := _unchanged_input(node, site.shapes)) is not None:
        site.change = "no-op removed"
        output = node.outputs[0]
        names_an_output = is_op(node, "Identity") and output.is_graph_output() and not can_become_output(same, output)
        return None if names_an_output else same
    if is_op(node, "CastLike") and (dtype := site.shapes[node.inputs[1]].dtype):
        return site.op.Cast(site.x, to=int(dtype), **node.attributes)
    return None


def _unchanged_input(node: ir.Node, shapes: Shapes) -> ir.Value | None:
    data = node.inputs[0]
    if node.op_type in ops.NEUTRAL_OPERAND:
        positions = (0, 1) if node.op_type in ops.COMMUTATIVE else (1,)
        return next((node.inputs[1 - at] for at in positions if _is_neutral(node, at, shapes)), None)
    return data if _returns_first_input(node, shapes) else None


def _returns_first_input(node: ir.Node, shapes: Shapes) -> bool:
    match node.op_type:
        case "Identity":
            return True
        case "Dropout":
            return not is_random(node)
        case "Concat" | "Sum" | "Max" | "Min":
            return len(node.inputs) == 1
        case "Split":
            return len(node.outputs) == 1
        case "Transpose":
            perm = attribute(node, "perm")
            return shapes.rank(node.inputs[0]) in (0, 1) if perm is None else list(perm) == sorted(perm)
        case "Pad":
            pads = shapes.view(node).integers("pads", 1)
            return bool(pads) and not any(pads or ())
        case "Resize":
            return _keeps_every_pixel(node, shapes)
        case "Cast" | "CastLike":
            dtype = shapes[node.inputs[0]].dtype
            saturates = dtype is not None and dtype.name.startswith("FLOAT8")
            return dtype is not None and dtype == shapes[node.outputs[0]].dtype and not saturates
    return _keeps_layout(node, shapes)


def _keeps_every_pixel(resize: ir.Node, shapes: Shapes) -> bool:
    if str(attribute(resize, "coordinate_transformation_mode")).startswith("tf_"):
        return False  # these crop or shift
    sizes = shapes[input_at(resize, 3)].content
    if sizes is not None and sizes.size:
        return attribute(resize, "axes") is None and tuple(sizes.flat) == shapes.dims(resize.inputs[0])
    scales = constant(input_at(resize, 1 if shapes.opset < 11 else 2))
    return scales is not None and scales.size > 0 and bool((scales == 1).all())


def _keeps_layout(node: ir.Node, shapes: Shapes) -> bool:
    """Of Reshape, Flatten, Expand, Tile and Slice."""
    before = shapes.dims(node.inputs[0])
    after = shapes.dims(node.outputs[0])
    if before is None or after is None or len(before) != len(after):
        return False
    if node.op_type == "Slice":
        bounds = shapes.view(node).slice_bounds()
        return before == after and bounds is not None and all(step == 1 for _, _, step in bounds.values())
    return after == (shapes.symbols.as_reshaped(before, after) if node.op_type == "Reshape" else before)


def _is_neutral(node: ir.Node, position: int, shapes: Shapes) -> bool:
    operand = input_at(node, position)
    tensor = constant_tensor(operand)
    if tensor is None or (shapes[operand].size or 0) > _MAX_NEUTRAL_SIZE:
        return False
    values = tensor.numpy()
    if not (values == ops.NEUTRAL_OPERAND[node.op_type]).all():
        return False
    if tensor.dtype.is_floating_point() and node.op_type in ("Add", "Sub"):
        # Only x + -0.0 and x - 0.0 keep the sign of an x that is -0.0.
        needs_negative_zero = node.op_type == "Add"
        if (np.signbit(values.astype(np.float32)) != needs_negative_zero).any():
            return False
    if node.op_type == "Pow" and shapes[node.inputs[0]].dtype not in (ir.DataType.FLOAT, ir.DataType.DOUBLE):
        return False  # integers go through floating point
    other = shapes.dims(node.inputs[1 - position])
    return values.ndim == 0 or (other is not None and shapes.symbols.covers(other, values.shape))
