"""How the ops that transformers and shape arithmetic are made of act on symbolic dims.

A rule that returns None leaves the node to ONNX's own inference.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx_ir as ir

from .dims import Dim, Dims, never_negative
from .polynomial import is_small, terms
from .values import attribute, subgraphs

if TYPE_CHECKING:
    from .shapes import Shapes

INT64, BOOL = ir.DataType.INT64, ir.DataType.BOOL
_LIMITS = {INT64: 2**63, ir.DataType.INT32: 2**31, BOOL: 2}
MAX_CONTENT = 64


@dataclass(frozen=True, slots=True)
class Facts:
    dtype: ir.DataType | None = None
    dims: Dims | None = None
    content: np.ndarray | None = None  # of a short integer or bool vector, or a scalar: an object array of dims


def as_content(values: Any, dtype: ir.DataType | None) -> np.ndarray | None:
    """None unless `values` is short and sure to fit `dtype`."""
    limit = _LIMITS.get(dtype)  # type: ignore[arg-type]
    if values is None or limit is None:
        return None
    array = np.array(values.tolist() if isinstance(values, np.ndarray) else values, object)
    if array.ndim > 1 or array.size > MAX_CONTENT:
        return None
    fits = all(
        is_small(each) and all(-limit <= factor < limit for factor in terms(each).values()) for each in array.flat
    )
    return array if fits else None


Rule = Callable[..., Facts | list[Facts] | None]
RULES: dict[str, Rule] = {}


def _rule(op_types: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(op_types.split(), rule))
        return rule

    return register


def _viewed(data: Facts, dims: list[Dim] | Dims) -> Facts:
    """The same values under other dims."""
    keeps_content = data.content is not None and len(dims) <= 1 and all(isinstance(dim, int) for dim in dims)
    return Facts(data.dtype, tuple(dims), data.content.reshape(dims) if keeps_content else None)  # type: ignore[union-attr, arg-type]


def broadcast(shapes: Shapes, *operands: Dims | None) -> Dims | None:
    known = [dims for dims in operands if dims is not None]
    if len(known) < len(operands):
        return None
    rank = max(map(len, known))
    padded = [(1,) * (rank - len(dims)) + dims for dims in known]
    return tuple(shapes.symbols.broadcast(*column) for column in zip(*padded))


@_rule("Identity")
def _identity(shapes: Shapes, node: ir.Node, data: Facts) -> Facts:
    return data


@_rule(
    "Abs Ceil Clip Cos CumSum Erf Exp Floor Gelu LayerNormalization Log LogSoftmax Neg Not Reciprocal Relu Sigmoid Sin "
    "Softmax Sqrt Tanh Trilu Dropout TrainableDropout com.microsoft.FastGelu com.microsoft.Gelu com.microsoft.BiasGelu "
    "com.microsoft.SkipLayerNormalization"
)
def _same_dims(shapes: Shapes, node: ir.Node, data: Facts, *_: Facts) -> list[Facts]:
    is_mask_bool = node.op_type == "TrainableDropout" or (node.op_type == "Dropout" and shapes.opset >= 10)
    return [Facts(data.dtype, data.dims), Facts(BOOL, data.dims) if is_mask_bool else Facts()]


@_rule("Cast CastLike")
def _cast(shapes: Shapes, node: ir.Node, data: Facts, like: Facts | None = None) -> Facts:
    dtype = like.dtype if like else ir.DataType(attribute(node, "to"))
    keeps_values = data.content is not None and (dtype == BOOL) == (data.dtype == BOOL)
    return Facts(dtype, data.dims, as_content(data.content, dtype) if keeps_values else None)


def _equal(left: Dim, right: Dim) -> bool | None:
    if left == right:
        return True
    gap = left - right
    apart = any(never_negative(each - 1) for each in (gap, -gap))
    return False if apart else None


def _divide(left: Dim, right: Dim, shapes: Shapes) -> Dim | None:
    if not (never_negative(left) and never_negative(right)) or right == 0:
        return None
    return (
        left // right if isinstance(left, int) and isinstance(right, int) else shapes.symbols.quotient([left], [right])
    )


_COMPARISONS = "Equal Less Greater LessOrEqual GreaterOrEqual"


@_rule(f"Add Sub Mul Div Pow Mod Max Min Sum And Or Xor Where {_COMPARISONS}")
def _elementwise(shapes: Shapes, node: ir.Node, *operands: Facts) -> Facts:
    op_type = node.op_type
    typed = operands[:1] if op_type == "Pow" else operands[1:] if op_type == "Where" else operands
    dtype = BOOL if op_type in _COMPARISONS.split() else next((each.dtype for each in typed if each.dtype), None)
    dims = broadcast(shapes, *(each.dims for each in operands))
    if any(each.content is None for each in operands):
        return Facts(dtype, dims)
    functions: dict[str, Callable[..., Any]] = {
        "Add": operator.add,
        "Sub": operator.sub,
        "Mul": operator.mul,
        "Div": lambda left, right: _divide(left, right, shapes),
        "Equal": _equal,
        "Where": lambda condition, yes, no: yes if condition else no,
    }
    if op_type not in functions:
        return Facts(dtype, dims)
    values = np.array(np.frompyfunc(functions[op_type], len(operands), 1)(*(each.content for each in operands)), object)
    return Facts(dtype, dims, None if any(each is None for each in values.flat) else as_content(values, dtype))


@_rule("Shape")
def _shape(shapes: Shapes, node: ir.Node, data: Facts) -> Facts:
    if data.dims is None:
        return Facts(INT64, shapes.unknown_dims(node.outputs[0], 1))
    dims = data.dims[attribute(node, "start", 0) : attribute(node, "end")]
    return Facts(INT64, (len(dims),), as_content(list(dims), INT64))


@_rule("Size")
def _size(shapes: Shapes, node: ir.Node, data: Facts) -> Facts:
    return Facts(INT64, (), None if data.dims is None else as_content(shapes.symbols.product(data.dims), INT64))


def _sizes(shapes: Shapes, node: ir.Node, shape: Facts) -> list[Dim] | None:
    """The entries of a shape tensor, with a new symbol for each that is unknown or might be negative."""
    if shape.content is not None:
        unknown = shapes.unknown_dims(node.outputs[0], shape.content.size)
        return [
            dim if isinstance(dim, int) or never_negative(dim) else other
            for dim, other in zip(shape.content.flat, unknown)
        ]
    if shape.dims and isinstance(length := shape.dims[0], int) and length <= MAX_CONTENT:
        return list(shapes.unknown_dims(node.outputs[0], length))
    return None


@_rule("Reshape")
def _reshape(shapes: Shapes, node: ir.Node, data: Facts, shape: Facts) -> Facts:
    dims = _sizes(shapes, node, shape)
    if dims is None:
        return Facts(data.dtype)
    source = data.dims or shapes.unknown_dims(node.outputs[0], len(dims))
    if not attribute(node, "allowzero", 0):
        dims = [source[axis] if dim == 0 else dim for axis, dim in enumerate(dims)]
        for axis, (dim, copied) in enumerate(zip(dims, source)):
            if dim != copied and shapes.symbols.may_vanish(dim):
                dims[axis] = shapes.symbols.of("size or copy", dim, copied)
    if -1 in dims:
        others = [dim for dim in dims if dim != -1]
        rest = source[dims.index(-1)] if data.dims is None else shapes.symbols.quotient(data.dims, others)
        dims[dims.index(-1)] = shapes.solved.get(node.outputs[0], rest)
    return _viewed(data, dims)


@_rule("Flatten")
def _flatten(shapes: Shapes, node: ir.Node, data: Facts) -> Facts | None:
    axis, product = attribute(node, "axis", 1), shapes.symbols.product
    return None if data.dims is None else Facts(data.dtype, (product(data.dims[:axis]), product(data.dims[axis:])))


@_rule("Unsqueeze")
def _unsqueeze(shapes: Shapes, node: ir.Node, data: Facts, *_: Facts) -> Facts:
    axes = shapes.integers(node, "axes", 1)
    if data.dims is None or axes is None:
        return Facts(data.dtype)
    dims = list(data.dims)
    for axis in sorted(axis % (len(data.dims) + len(axes)) for axis in axes):
        dims.insert(axis, 1)
    return _viewed(data, dims)


@_rule("Squeeze")
def _squeeze(shapes: Shapes, node: ir.Node, data: Facts, *axes_input: Facts) -> Facts:
    axes = shapes.integers(node, "axes", 1)
    if data.dims is None or axes is None:
        return Facts(data.dtype)
    if not axes:  # every dim that is 1 goes, and a dynamic one may be; runtimes disagree on an empty list
        if not all(isinstance(dim, int) for dim in data.dims) or "axes" in node.attributes or any(node.inputs[1:]):
            return Facts(data.dtype)
        axes = [axis for axis, dim in enumerate(data.dims) if dim == 1]
    gone = {axis % len(data.dims) for axis in axes}
    return _viewed(data, [dim for axis, dim in enumerate(data.dims) if axis not in gone])


@_rule("Transpose")
def _transpose(shapes: Shapes, node: ir.Node, data: Facts) -> Facts:
    perm = attribute(node, "perm")
    if perm is None:
        return Facts(data.dtype, data.dims and data.dims[::-1])
    source = data.dims or shapes.unknown_dims(node.outputs[0], len(perm))
    return Facts(data.dtype, tuple(source[axis] for axis in perm))


@_rule("Expand")
def _expand(shapes: Shapes, node: ir.Node, data: Facts, shape: Facts) -> Facts:
    sizes = _sizes(shapes, node, shape)
    return Facts(data.dtype, None if sizes is None else broadcast(shapes, data.dims, tuple(sizes)))


@_rule("ConstantOfShape")
def _constant_of_shape(shapes: Shapes, node: ir.Node, shape: Facts) -> Facts:
    fill, sizes = attribute(node, "value"), _sizes(shapes, node, shape)
    dtype = ir.DataType.FLOAT if fill is None else fill.dtype
    if sizes is None:
        return Facts(dtype)
    short = (
        dtype in _LIMITS and len(sizes) <= 1 and all(isinstance(size, int) and size <= MAX_CONTENT for size in sizes)
    )
    return Facts(dtype, tuple(sizes), as_content(np.full(sizes, fill.numpy().item()), dtype) if short else None)


@_rule("Range")
def _range(shapes: Shapes, node: ir.Node, start: Facts, limit: Facts, delta: Facts) -> Facts | None:
    if start.content is None or limit.content is None or delta.content is None:
        return None
    first, last, step = start.content.item(), limit.content.item(), delta.content.item()
    if all(isinstance(each, int) for each in (first, last, step)):
        return Facts(start.dtype, (max(0, -((first - last) // step)),))
    counts_up = step == 1 and never_negative(last - first)
    return Facts(start.dtype, (last - first if counts_up else shapes.symbols.of("range", first, last, step),))


@_rule("Concat")
def _concat(shapes: Shapes, node: ir.Node, *parts: Facts) -> Facts | None:
    known = [part.dims for part in parts if part.dims is not None]
    if len(known) < len(parts):
        return None
    axis = attribute(node, "axis") % len(known[0])
    # The other dims are equal in every part. The last part is the one that is computed, after a cache that is fed.
    dims = [next((dim for dim in column if isinstance(dim, int)), column[-1]) for column in zip(*known, strict=True)]
    total = sum(each[axis] for each in known)
    dims[axis] = total if is_small(total) else shapes.symbols.of(node.outputs[0], axis)
    contents = [part.content for part in parts if part.content is not None]
    content = as_content(np.concatenate(contents), parts[0].dtype) if len(contents) == len(parts) else None
    return Facts(parts[0].dtype, tuple(dims), content)


@_rule("Gather")
def _gather(shapes: Shapes, node: ir.Node, data: Facts, indices: Facts) -> Facts:
    if data.dims is None or indices.dims is None:
        return Facts(data.dtype)
    axis = attribute(node, "axis", 0) % len(data.dims)
    content = None
    if (
        data.content is not None
        and indices.content is not None
        and all(isinstance(each, int) for each in indices.content.flat)
    ):
        content = as_content(data.content[indices.content.astype(np.int64)], data.dtype)
    return Facts(data.dtype, data.dims[:axis] + indices.dims + data.dims[axis + 1 :], content)


def slice_bounds(shapes: Shapes, node: ir.Node) -> dict[int, tuple[Dim, Dim, Dim]] | None:
    """The start, end and step of a Slice on each axis that it names."""
    rank, axes = shapes.rank(node.inputs[0]), shapes.integers(node, "axes", 3)
    starts, ends, steps = (shapes.numbers(node, *where) for where in (("starts", 1), ("ends", 2), ("steps", 4)))
    if not rank or axes is None or starts is None or ends is None or steps is None:
        return None
    bounds = zip(starts, ends, steps or [1] * len(starts))
    return {axis % rank: each for axis, each in zip(axes or range(len(starts)), bounds)}


@_rule("Slice")
def _slice(shapes: Shapes, node: ir.Node, data: Facts, *_: Facts) -> Facts:
    if data.dims is None:
        return Facts(data.dtype)
    bounds = slice_bounds(shapes, node)
    if bounds is None:
        axes = [axis % len(data.dims) for axis in shapes.integers(node, "axes", 3) or range(len(data.dims))]
        unknown = shapes.unknown_dims(node.outputs[0], len(data.dims))
        return Facts(data.dtype, tuple(unknown[axis] if axis in axes else dim for axis, dim in enumerate(data.dims)))
    dims = tuple(
        shapes.symbols.sliced(dim, *bounds[axis]) if axis in bounds else dim for axis, dim in enumerate(data.dims)
    )
    content = None
    if data.content is not None and all(isinstance(each, int) for each in bounds[0]) and bounds[0][2] > 0:  # type: ignore[operator]
        content = data.content[slice(*bounds[0])]
    return Facts(data.dtype, dims, content)


@_rule("Split")
def _split(shapes: Shapes, node: ir.Node, data: Facts, *_: Facts) -> list[Facts] | None:
    sizes = shapes.numbers(node, "split", 1)
    if data.dims is None or not sizes or not all(map(never_negative, sizes)):
        return None
    axis = attribute(node, "axis", 0) % len(data.dims)
    return [Facts(data.dtype, (*data.dims[:axis], size, *data.dims[axis + 1 :])) for size in sizes]


@_rule("MatMul")
def _matmul(shapes: Shapes, node: ir.Node, left: Facts, right: Facts) -> Facts | None:
    if left.dims is None or right.dims is None or min(len(left.dims), len(right.dims)) < 2:
        return None
    batch = broadcast(shapes, left.dims[:-2], right.dims[:-2]) or ()
    return Facts(left.dtype, (*batch, left.dims[-2], right.dims[-1]))


@_rule("Gemm")
def _gemm(shapes: Shapes, node: ir.Node, left: Facts, right: Facts, *_: Facts) -> Facts | None:
    if left.dims is None or right.dims is None:
        return None
    return Facts(left.dtype, (left.dims[bool(attribute(node, "transA"))], right.dims[not attribute(node, "transB")]))


@_rule("ReduceMean ReduceSum ReduceProd ReduceMax ReduceMin")
def _reduce(shapes: Shapes, node: ir.Node, data: Facts, *_: Facts) -> Facts:
    axes = shapes.integers(node, "axes", 1)
    if data.dims is None or axes is None:
        return Facts(data.dtype)
    if not axes and attribute(node, "noop_with_empty_axes"):
        return Facts(data.dtype, data.dims)
    gone = {axis % len(data.dims) for axis in axes or range(len(data.dims))}
    keep = attribute(node, "keepdims", 1)
    dims = tuple(1 if axis in gone else dim for axis, dim in enumerate(data.dims) if keep or axis not in gone)
    content = None
    if node.op_type == "ReduceProd" and data.content is not None and all(map(never_negative, data.content.flat)):
        content = as_content(np.full(dims, shapes.symbols.product([*data.content.flat]), object), data.dtype)
    return Facts(data.dtype, dims, content)


@_rule("Attention")
def _attention(
    shapes: Shapes, node: ir.Node, query: Facts, key: Facts, value: Facts, *rest: Facts
) -> list[Facts] | None:
    if query.dims is None or key.dims is None or value.dims is None:
        return None
    width = value.dims[-1]
    if len(query.dims) == 3:
        width = shapes.symbols.quotient([width, attribute(node, "q_num_heads")], [attribute(node, "kv_num_heads")])
    caches = [
        Facts(past.dtype, (query.dims[0], past.dims[1], past.dims[2] + key.dims[-2], past.dims[3]))
        if past.dims
        else Facts()
        for past in rest[1:3]
    ]
    return [Facts(query.dtype, (*query.dims[:-1], width)), *caches]


@_rule("If")
def _if(shapes: Shapes, node: ir.Node, condition: Facts) -> list[Facts]:
    found = []
    for output, *branches in zip(node.outputs, *(graph.outputs for graph in subgraphs(node))):
        one, other = (shapes[each] for each in branches)
        dims = None
        if one.dims is not None and other.dims is not None and len(one.dims) == len(other.dims):
            # What one branch implies about a size need not hold when the other runs, so only agreement counts.
            either = zip(one.dims, other.dims, shapes.unknown_dims(output, len(one.dims)))
            dims = tuple(ours if ours == theirs else unknown for ours, theirs, unknown in either)
        found.append(Facts(one.dtype or other.dtype, dims))
    return found
