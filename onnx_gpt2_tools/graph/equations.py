"""Solves dims from what a node asks of its inputs. That holds on every feed that the model runs on.

torch.export splits heads by `Reshape(x, [batch, tokens, -1, 64])` with the batch of another input than x's, so the
heads are `12 * one batch / the other`. Only a later node, such as a Concat with a cache of 12 heads, settles that.

A demand is the set of sizes at which a node runs. A quotient is a symbol that stands for the -1 of a Reshape, and its
ratio is what remains of it without its whole factors, as `one batch / the other` above.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from fractions import Fraction

import onnx_ir as ir

from .. import ops
from .dims import Dim, Dims, Symbols, all_fixed
from .polynomial import Monomial, symbol, terms
from .values import attribute, full_op_type, is_op

DimsOf = Callable[[ir.Value | None], Dims | None]
Ratio = tuple[Monomial, Monomial]
_MEETING = ops.BROADCASTING | {"Concat", "Expand", "MatMul"}  # they set their operands' dims against each other


def solve(graph: ir.Graph, dims_of: DimsOf, symbols: Symbols) -> bool:
    """Whether anything new was found. Subgraphs are no evidence, since they may never run."""
    sizes: dict[Dim, set[int]] = {}  # for each symbol, those that every demand allows
    in_reshapes: set[Dim] = set()
    for node in graph:
        for dim, allowed in _demands(node, dims_of, symbols):
            _narrow(sizes, dim, allowed)
        if symbols.quotients and is_op(node, "Reshape"):
            in_reshapes.update(dims_of(node.outputs[0]) or ())
    solved = [symbols.solve(dim, min(allowed)) for dim, allowed in sizes.items() if len(allowed) == 1]
    if symbols.is_trusting:
        solved += [symbols.solve(dim, equal) for dim, equal in _of_caches(graph, dims_of, symbols)]
    quotients = {dim: parts for dim, parts in symbols.quotients.items() if dim in in_reshapes}
    solved += [_solve_ratio(ratio, factors, sizes, symbols) for ratio, factors in _multiples(quotients).items()]
    return any(solved)


def _narrow(sizes: dict[Dim, set[int]], dim: Dim, allowed: set[int]) -> None:
    """If `dim` is a multiple of one symbol, keep only the sizes of that symbol which meet the demand."""
    if len(terms(dim)) != 1:
        return
    [(product, factor)] = terms(dim).items()
    if len(product) != 1:
        return
    lone = symbol(product[0])
    whole = {size // factor for size in allowed if size % factor == 0}
    sizes[lone] = sizes.get(lone, whole) & whole


def _demands(node: ir.Node, dims_of: DimsOf, symbols: Symbols) -> Iterator[tuple[Dim, set[int]]]:
    """Dims of the node's inputs, with the sizes at which it runs."""
    if is_op(node, "MatMul") and len(node.inputs) == 2:
        left, right = map(dims_of, node.inputs)
        if left and right and len(right) > 1 and isinstance(right[-2], int):
            yield left[-1], {right[-2]}
    if symbols.quotients and node.inputs and node.outputs:
        yield from (demand for demand in _meetings(node, dims_of) if demand[0] in symbols.quotients)


def _meetings(node: ir.Node, dims_of: DimsOf) -> Iterator[tuple[Dim, set[int]]]:
    """Dims that are split into fixed parts, or joined or broadcast with a fixed size."""
    if is_op(node, "Split"):
        columns = zip(*(dims_of(value) or () for value in (node.inputs[0], *node.outputs)))
        yield from ((dim, {sum(parts)}) for dim, *parts in columns if all_fixed(parts))
    if full_op_type(node) not in _MEETING:
        return
    result = dims_of(node.outputs[0]) or ()
    tensors = node.inputs[:1] if is_op(node, "Expand") else node.inputs
    operands = [dims_of(value) or () for value in tensors]
    for axis, size in enumerate(result, -len(result)):
        if isinstance(size, int) and _meets_at(node, axis, operands):
            allowed = {size} if is_op(node, "Concat") else {1, size}
            yield from ((dims[axis], allowed) for dims in operands if len(dims) >= -axis)


def _of_caches(graph: ir.Graph, dims_of: DimsOf, symbols: Symbols) -> list[tuple[Dim, Dim]]:
    """Dims of the caches that are fed, each with what it must be equal to."""
    pairs: list[tuple[Dim, Dim]] = []
    for node in graph:
        if not is_op(node, "Concat") or len(node.inputs) < 2:
            continue
        cache = node.inputs[0]
        if cache is None or not cache.is_graph_input():
            continue
        fed = dims_of(cache) or ()
        result = dims_of(node.outputs[0]) or ()
        pairs += [pair for axis, pair in enumerate(zip(fed, result), -len(fed)) if _meets_at(node, axis, [fed])]

    # Cross-attention's cache is read as it is. Broadcasting it to the queries' rows would copy it at every step.
    by_name: dict[str | None, Dim] = {}
    for dim, equal in pairs:
        by_name.setdefault(symbols.name(dim), equal)
    for value in graph.inputs:
        dims = dims_of(value) or ()
        if len(dims) == 4 and _is_only_read(value):
            batch_name = symbols.name(dims[0])
            if batch_name and batch_name in by_name:
                pairs.append((dims[0], by_name[batch_name]))
    return pairs


def _is_only_read(value: ir.Value) -> bool:
    return all(is_op(node, "MatMul", "Transpose", "Reshape", "Shape", "Identity") for node in value.consumers())


def _meets_at(node: ir.Node, axis: int, operands: list[Dims]) -> bool:
    """Whether the operands are set against each other on this axis, counted from the end."""
    if is_op(node, "Concat"):
        return attribute(node, "axis") not in (axis, axis + len(operands[0]))
    if is_op(node, "MatMul"):  # only the axes in front of its matrices
        return axis < -2 and min(map(len, operands)) > 1
    return True


def _multiples(quotients: dict[Dim, tuple[Dim, Dim]]) -> dict[Ratio, dict[Dim, Fraction]]:
    """Quotients that are multiples of one ratio, as the heads of queries and of keys are, with their factors."""
    multiples: dict[Ratio, dict[Dim, Fraction]] = {}
    for dim, (dividend, divisor) in quotients.items():
        if dividend == 0 or divisor == 0 or len(terms(dividend)) != 1 or len(terms(divisor)) != 1:
            continue
        [(above, times)] = terms(dividend).items()
        [(below, over)] = terms(divisor).items()
        multiples.setdefault((above, below), {})[dim] = Fraction(times, over)
    return multiples


def _solve_ratio(ratio: Ratio, factors: dict[Dim, Fraction], sizes: dict[Dim, set[int]], symbols: Symbols) -> bool:
    """Each multiple narrows the ratio down, and must be a whole number."""
    above, below = ratio
    options = [{size / factor for size in sizes[dim]} for dim, factor in factors.items() if dim in sizes]
    if symbols.is_trusting and _are_named_alike(above, below, symbols):
        options.append({Fraction(1)})
    shared = set.intersection(*options) if options else set()
    possible = [option for option in shared if all((option * factor).denominator == 1 for factor in factors.values())]
    if len(possible) != 1:
        return False
    [value] = possible
    solved = [symbols.solve(dim, int(value * factor)) for dim, factor in factors.items()]
    if value == 1 and len(above) == len(below) == 1:  # the two symbols are equal
        earlier, later = sorted(ratio)
        solved.append(symbols.solve(symbol(*later), symbol(*earlier)))
    return any(solved)


def _are_named_alike(one: Monomial, other: Monomial, symbols: Symbols) -> bool:
    ours = Counter(symbols.name(symbol(number)) for number in one)
    theirs = Counter(symbols.name(symbol(number)) for number in other)
    return ours == theirs and None not in ours
