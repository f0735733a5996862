"""How the ops that transformers and shape arithmetic are made of act on symbolic dims.

A rule that returns None leaves the node to ONNX's own inference. It is given only nodes that fit their schema.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from .. import ops
from .dims import Dim, Dims, all_fixed, never_negative, surely_equal, vanishes_with
from .inferred import CONTENT_LIMITS, MAX_CONTENT, CannotRun, Inferred, NodeView, as_content, axis_of
from .polynomial import is_small, terms

INT64, BOOL = ir.DataType.INT64, ir.DataType.BOOL
_DTYPES = {int(dtype): dtype for dtype in ir.DataType if dtype}
Rule = Callable[..., Inferred | list[Inferred] | None]
RULES: dict[str, Rule] = {}


def shape_rule(op_types: str | frozenset[str], domain: str = "") -> Callable[[Rule], Rule]:
    """Register a rule for a set from `ops`, or for ops of `domain` that are set apart by spaces."""
    names = ops.named(op_types, domain) if isinstance(op_types, str) else op_types

    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


@shape_rule("Identity")
def _identity(view: NodeView, data: Inferred) -> Inferred:
    """It hands on contents and sequences too."""
    return data


@shape_rule(ops.UNARY_KEEPING_TYPE - ops.DROPOUTS - {"Identity"})
@shape_rule(ops.SOFTMAXES | ops.CUMULATIVE | ops.LAYER_NORMS)
@shape_rule("GroupNormalization MeanVarianceNormalization RotaryEmbedding Trilu")
@shape_rule("BiasAdd BiasSoftmax GroupNorm QLinearSoftmax RotaryEmbedding", ops.RUNTIME_DOMAIN)
@shape_rule("QLinearLeakyRelu QLinearSigmoid", ops.RUNTIME_DOMAIN)
def _like_the_input(view: NodeView, data: Inferred, *_: Inferred) -> Inferred:
    return Inferred(data.dtype, data.dims)


@shape_rule(ops.DROPOUTS)
def _dropout(view: NodeView, data: Inferred, *_: Inferred) -> list[Inferred]:
    is_mask_bool = view.node.op_type == "TrainableDropout" or view.opset >= 10
    mask = Inferred(BOOL, data.dims) if is_mask_bool else Inferred()
    return [Inferred(data.dtype, data.dims), mask]


@shape_rule(ops.CASTS)
def _cast(view: NodeView, data: Inferred, like: Inferred | None = None) -> Inferred:
    dtype = like.dtype if like else _DTYPES.get(view.attribute("to"))
    keeps_values = data.content is not None and (dtype == BOOL) == (data.dtype == BOOL)
    return Inferred(dtype, data.dims, as_content(data.content, dtype) if keeps_values else None)


@shape_rule(ops.BROADCASTING)  # `layer_rules` has its own for the quantised ones
def _broadcasting(view: NodeView, *operands: Inferred) -> Inferred:
    dtype = _result_dtype(view.node.op_type, operands)
    dims = view.symbols.broadcast_shapes(*(operand.dims for operand in operands))
    return Inferred(dtype, dims, as_content(_result_content(view, operands), dtype))


def _result_dtype(op_type: str, operands: tuple[Inferred, ...]) -> ir.DataType | None:
    if op_type in ops.PREDICATES:
        return BOOL
    if op_type == "Pow":  # the exponent may have another type
        return operands[0].dtype
    typed_alike = operands[1:] if op_type == "Where" else operands
    return next((operand.dtype for operand in typed_alike if operand.dtype), None)


def _result_content(view: NodeView, operands: tuple[Inferred, ...]) -> np.ndarray | None:
    """Known only for the ops that shape arithmetic is made of."""
    contents = [operand.content for operand in operands if operand.content is not None]
    if len(contents) < len(operands):
        return None
    if len({content.size for content in contents} - {1}) > 1:  # they do not broadcast
        return None
    functions: dict[str, Callable[..., Any]] = {
        "Add": operator.add,
        "Sub": operator.sub,
        "Mul": operator.mul,
        "Div": view.symbols.divide,
        "Equal": surely_equal,
        "Where": lambda condition, yes, no: yes if condition else no,
    }
    if view.node.op_type not in functions:
        return None
    entry_by_entry = np.frompyfunc(functions[view.node.op_type], len(operands), 1)
    values = np.array(entry_by_entry(*contents), object)
    return None if None in values.flat else values


@shape_rule("Shape")
def _shape(view: NodeView, data: Inferred) -> Inferred:
    if data.dims is None:
        return Inferred(INT64, view.unknown_dims(1))
    dims = data.dims[view.attribute("start", 0) : view.attribute("end")]
    return Inferred(INT64, (len(dims),), as_content(list(dims), INT64))


@shape_rule("Size")
def _size(view: NodeView, data: Inferred) -> Inferred:
    return Inferred(INT64, (), None if data.dims is None else as_content(view.symbols.product(data.dims), INT64))


@shape_rule("Reshape")
def _reshape(view: NodeView, data: Inferred, shape: Inferred) -> Inferred:
    dims = view.sizes_in(shape)
    if dims is None:
        return Inferred(data.dtype)
    source = data.dims or view.unknown_dims(len(dims))
    if not view.attribute("allowzero", 0):
        if 0 in dims[len(source) :]:
            raise CannotRun
        dims = [source[axis] if dim == 0 else dim for axis, dim in enumerate(dims)]
        for axis in [axis for axis in range(min(len(dims), len(source))) if _may_copy(view, dims, source, axis)]:
            dims[axis] = view.symbols.size_or_copy(dims[axis], source[axis])
    if -1 in dims:
        rest = dims.index(-1)
        others = [dim for dim in dims if dim != -1]
        dims[rest] = source[rest] if data.dims is None else view.symbols.quotient(data.dims, others)
    return data.reshaped(dims)


def _may_copy(view: NodeView, target: list[Dim], source: Dims, axis: int) -> bool:
    """Whether a computed entry of a Reshape's target can be 0, and so copy a dim that is not."""
    dim = target[axis]
    others = target[:axis] + target[axis + 1 :]
    has_constant_term = () in terms(dim)
    if has_constant_term or vanishes_with(dim, source[axis]):
        return False
    if view.symbols.may_vanish(dim):
        return True
    # It takes an empty input. If the data is then empty too, another dim has to make up for the copy.
    symbols = {number for key in terms(dim) for number in key}
    makes_up = -1 in others or any(not symbols.isdisjoint(key) for other in others for key in terms(other))
    return makes_up and vanishes_with(dim, view.symbols.product(source))


@shape_rule("Flatten")
def _flatten(view: NodeView, data: Inferred) -> Inferred | None:
    if data.dims is None:
        return None
    axis = view.attribute("axis", 1)
    return Inferred(data.dtype, (view.symbols.product(data.dims[:axis]), view.symbols.product(data.dims[axis:])))


@shape_rule("Unsqueeze")
def _unsqueeze(view: NodeView, data: Inferred, *_: Inferred) -> Inferred:
    axes = view.integers("axes", 1)
    if data.dims is None or axes is None:
        return Inferred(data.dtype)
    dims = list(data.dims)
    for axis in sorted(axis_of(axis, len(data.dims) + len(axes)) for axis in axes):
        dims.insert(axis, 1)
    return data.reshaped(dims)


@shape_rule("Squeeze")
def _squeeze(view: NodeView, data: Inferred, *axes_input: Inferred) -> Inferred:
    axes = view.integers("axes", 1)
    if data.dims is None or axes is None:
        return Inferred(data.dtype)
    if not axes:  # every dim that is 1 goes, and a dynamic one may be; runtimes disagree on an empty list
        if not all_fixed(data.dims) or "axes" in view.node.attributes or any(view.node.inputs[1:]):
            return Inferred(data.dtype)
        axes = [axis for axis, dim in enumerate(data.dims) if dim == 1]
    gone = {axis_of(axis, len(data.dims)) for axis in axes}
    return data.reshaped([dim for axis, dim in enumerate(data.dims) if axis not in gone])


@shape_rule("Transpose")
def _transpose(view: NodeView, data: Inferred) -> Inferred:
    perm = view.attribute("perm")
    if perm is None:
        return Inferred(data.dtype, data.dims and data.dims[::-1])
    source = data.dims or view.unknown_dims(len(perm))
    if sorted(perm) != list(range(len(source))):
        raise CannotRun
    return Inferred(data.dtype, tuple(source[axis] for axis in perm))


@shape_rule("Expand")
def _expand(view: NodeView, data: Inferred, shape: Inferred) -> Inferred:
    sizes = view.sizes_in(shape)
    return Inferred(data.dtype, None if sizes is None else view.symbols.broadcast_shapes(data.dims, tuple(sizes)))


@shape_rule("Tile")
def _tile(view: NodeView, data: Inferred, repeats: Inferred) -> Inferred | None:
    times = view.sizes_in(repeats)
    if data.dims is None or times is None or len(times) != len(data.dims):
        return None
    return Inferred(data.dtype, tuple(map(view.symbols.product, zip(data.dims, times))))


@shape_rule("ConstantOfShape")
def _constant_of_shape(view: NodeView, shape: Inferred) -> Inferred:
    fill = view.attribute("value")
    sizes = view.sizes_in(shape)
    dtype = ir.DataType.FLOAT if fill is None else fill.dtype
    if sizes is None or (fill is not None and fill.size != 1):
        return Inferred(dtype)
    short = dtype in CONTENT_LIMITS and len(sizes) <= 1 and all(size in range(MAX_CONTENT + 1) for size in sizes)
    return Inferred(dtype, tuple(sizes), as_content(np.full(sizes, fill.numpy().item()), dtype) if short else None)


@shape_rule("Range")
def _range(view: NodeView, start: Inferred, limit: Inferred, delta: Inferred) -> Inferred | None:
    if start.content is None or limit.content is None or delta.content is None:
        return None
    if start.content.size * limit.content.size * delta.content.size != 1 or delta.content.item() == 0:
        raise CannotRun
    first = start.content.item()
    last = limit.content.item()
    step = delta.content.item()
    if all_fixed((first, last, step)):
        count = -((first - last) // step)  # rounded up
        return Inferred(start.dtype, (max(0, count),))
    counts_up = step == 1 and never_negative(last - first)
    return Inferred(start.dtype, (last - first if counts_up else view.symbols.of("range", first, last, step),))


@shape_rule("Concat")
def _concat(view: NodeView, *parts: Inferred) -> Inferred | None:
    known = [part.dims for part in parts if part.dims is not None]
    if len(known) < len(parts):
        return None
    if len(set(map(len, known))) > 1:
        raise CannotRun
    axis = axis_of(view.attribute("axis", 1), len(known[0]))
    # The other dims are equal in every part, though ONNX Runtime does not check an empty one. The last part is the one
    # that is computed, after a cache that is fed.
    filled = [dims for dims in known if dims[axis] != 0] or known
    dims = [next((dim for dim in column if isinstance(dim, int)), column[-1]) for column in zip(*filled)]
    total = sum(sizes[axis] for sizes in known)
    dims[axis] = total if is_small(total) else view.symbols.of(view.node.outputs[0], axis)
    contents = [part.content for part in parts if part.content is not None]
    content = as_content(np.concatenate(contents), parts[0].dtype) if len(contents) == len(parts) else None
    return Inferred(parts[0].dtype, tuple(dims), content)


@shape_rule("Gather")
def _gather(view: NodeView, data: Inferred, indices: Inferred) -> Inferred:
    if data.dims is None or indices.dims is None:
        return Inferred(data.dtype)
    axis = axis_of(view.attribute("axis", 0), len(data.dims))
    content = None
    picks = indices.as_array()
    if data.content is not None and picks is not None:
        if not all(-data.content.size <= pick < data.content.size for pick in picks.flat):
            raise CannotRun
        content = as_content(data.content[picks.astype(np.int64)], data.dtype)
    return Inferred(data.dtype, data.dims[:axis] + indices.dims + data.dims[axis + 1 :], content)


@shape_rule("Slice")
def _slice(view: NodeView, data: Inferred, *_: Inferred) -> Inferred:
    if data.dims is None:
        return Inferred(data.dtype)
    bounds = view.slice_bounds()
    if bounds is None:
        axes = [axis_of(axis, len(data.dims)) for axis in view.integers("axes", 3) or range(len(data.dims))]
        unknown = view.unknown_dims(len(data.dims))
        return Inferred(data.dtype, tuple(unknown[axis] if axis in axes else dim for axis, dim in enumerate(data.dims)))
    dims = tuple(
        view.symbols.sliced(dim, *bounds[axis]) if axis in bounds else dim for axis, dim in enumerate(data.dims)
    )
    content = None
    if data.content is not None and 0 in bounds and all_fixed(bounds[0]) and never_negative(bounds[0][2] - 1):
        content = data.content[slice(*bounds[0])]
    return Inferred(data.dtype, dims, content)


@shape_rule("Split")
def _split(view: NodeView, data: Inferred, *_: Inferred) -> list[Inferred] | None:
    sizes = view.numbers("split", 1)
    if data.dims is None or not sizes or not all(map(never_negative, sizes)):
        return None
    axis = axis_of(view.attribute("axis", 0), len(data.dims))
    return [Inferred(data.dtype, (*data.dims[:axis], size, *data.dims[axis + 1 :])) for size in sizes]


@shape_rule("MatMul")
def _matmul(view: NodeView, left: Inferred, right: Inferred) -> Inferred | None:
    if left.dims is None or right.dims is None or min(len(left.dims), len(right.dims)) < 2:
        return None
    batch = view.symbols.broadcast_shapes(left.dims[:-2], right.dims[:-2]) or ()
    return Inferred(left.dtype, (*batch, left.dims[-2], right.dims[-1]))


@shape_rule("Gemm")
def _gemm(view: NodeView, left: Inferred, right: Inferred, *_: Inferred) -> Inferred | None:
    if left.dims is None or right.dims is None or not len(left.dims) == len(right.dims) == 2:
        return None
    rows = left.dims[1 if view.attribute("transA") else 0]
    columns = right.dims[0 if view.attribute("transB") else 1]
    return Inferred(left.dtype, (rows, columns))


@shape_rule("Einsum")
def _einsum(view: NodeView, *operands: Inferred) -> Inferred:
    """ONNX's inference takes a label's size from the first operand that has it, although a 1 there is broadcast."""
    sources, arrow, result = view.attribute("equation").replace(" ", "").partition("->")
    sizes: dict[str | int, list[Dim]] = defaultdict(list)  # by letter, or by place from the end of the ellipsis
    for term, operand in zip(sources.split(","), operands):
        if operand.dims is None or (not arrow and term != term.lower()):  # runtimes sort capitals differently
            return Inferred(operands[0].dtype)
        head, _, tail = term.partition("...")
        for label, dim in zip([*head, *range(len(head + tail) - len(operand.dims), 0), *tail], operand.dims):
            sizes[label].append(dim)
    unrepeated = "".join(sorted(label for label in sources if label.isalpha() and sources.count(label) == 1))
    head, dots, tail = (result if arrow else f"...{unrepeated}").partition("...")
    labels = [*head, *sorted(label for label in sizes if dots and isinstance(label, int)), *tail]
    if not sizes.keys() >= set(labels):
        raise CannotRun
    return Inferred(operands[0].dtype, tuple(view.symbols.broadcast(*sizes[label]) for label in labels))


@shape_rule(ops.REDUCTIONS)
def _reduce(view: NodeView, data: Inferred, *_: Inferred) -> Inferred:
    axes = view.integers("axes", 1)
    if data.dims is None or axes is None:
        return Inferred(data.dtype)
    if not axes and view.attribute("noop_with_empty_axes"):
        return Inferred(data.dtype, data.dims)
    gone = {axis_of(axis, len(data.dims)) for axis in axes or range(len(data.dims))}
    keep = view.attribute("keepdims", 1)
    dims = tuple(1 if axis in gone else dim for axis, dim in enumerate(data.dims) if keep or axis not in gone)
    content = None
    if view.node.op_type == "ReduceProd" and data.content is not None and all(map(never_negative, data.content.flat)):
        content = as_content(np.full(dims, view.symbols.product([*data.content.flat]), object), data.dtype)
    return Inferred(data.dtype, dims, content)
