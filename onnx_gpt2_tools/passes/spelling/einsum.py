"""Einsum as Transpose, MatMul and ReduceSum.

Each axis of an operand has a *label*, a letter of the equation. The operands are multiplied from left to right, and a
label is summed over as soon as neither a later operand nor the result has it.
"""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass

import onnx_ir as ir

from ...graph.dims import Dim
from ...rewriting.site import Replacement, Site
from .axes import fixed_length
from .spelling import spelling

_ELLIPSIS = "..."
Labels = list[str]


@dataclass(frozen=True)
class _Operand:
    value: ir.Value
    labels: Labels


@spelling("Einsum as Transpose, MatMul and ReduceSum", "Einsum")
def einsum(site: Site) -> Replacement:
    """Einsum<"bqd,bkd->bqk">(q, k)  ->  MatMul(q, Transpose(k))"""
    operands, wanted = _parsed(site)
    result, *rest = (_diagonal(site, operand) for operand in operands)
    while rest:
        other = rest.pop(0)
        needed = {*wanted, *(label for later in rest for label in later.labels)}
        left = _summed(site, result, keep={*needed, *other.labels})
        right = _summed(site, other, keep={*needed, *result.labels})
        result = _product(site, left, right, needed)
    return _arranged(site, _summed(site, result, keep=set(wanted)), wanted)


def _parsed(site: Site) -> tuple[list[_Operand], Labels]:
    """The operands, and the labels of the result."""
    given, arrow, result = site.attribute("equation").replace(" ", "").partition("->")
    terms = given.split(",")
    site.require(len(terms) == len(site.inputs), "its equation does not fit its inputs")
    operands = []
    widest = 0
    for term, value in zip(terms, site.inputs):
        hidden = site.rank(value) - len(term.replace(_ELLIPSIS, "")) if _ELLIPSIS in term else 0
        widest = max(widest, hidden)
        operands.append(_Operand(value, _labels(term, hidden)))
    if not arrow:  # the result then has the letters that occur once, in order
        counts = Counter(filter(str.isalpha, given))
        result = _ELLIPSIS + "".join(sorted(letter for letter in counts if counts[letter] == 1))
    return operands, _labels(result, widest)


def _labels(term: str, hidden: int) -> Labels:
    """The axes that an ellipsis hides are numbered from the right, since they broadcast."""
    before, ellipsis, after = term.partition(_ELLIPSIS)
    numbers = [str(number) for number in range(hidden, 0, -1)] if ellipsis else []
    return [*before, *numbers, *after]


def _diagonal(site: Site, operand: _Operand) -> _Operand:
    """Where one operand has a label twice, only the entries with the same index on both axes count."""
    repeated = [label for label, count in Counter(operand.labels).items() if count > 1]
    if not repeated:
        return operand
    pair = [axis for axis, label in enumerate(operand.labels) if label == repeated[0]][:2]
    others = [axis for axis in range(len(operand.labels)) if axis not in pair]
    length = fixed_length(site, operand.value, pair[0])
    site.require(length > 0, "it takes the diagonal of an empty matrix")
    square_last = _transposed(site, operand.value, [*others, *pair])
    flat = site.op.Reshape(square_last, [0] * len(others) + [length * length])
    diagonal = site.op.Gather(flat, list(range(0, length * length, length + 1)), axis=len(others))
    return _diagonal(site, _Operand(diagonal, [operand.labels[axis] for axis in (*others, pair[0])]))


def _summed(site: Site, operand: _Operand, keep: set[str]) -> _Operand:
    axes = [axis for axis, label in enumerate(operand.labels) if label not in keep]
    if not axes:
        return operand
    total = site.op.ReduceSum(operand.value, axes=axes, keepdims=0)
    return _Operand(total, [label for label in operand.labels if label in keep])


def _product(site: Site, left: _Operand, right: _Operand, needed: set[str]) -> _Operand:
    """One label of each side gives MatMul its rows and its columns. All others broadcast, so no free dim is merged."""
    labels = list(dict.fromkeys([*left.labels, *right.labels]))
    inner = _inner_labels(site, left, right, needed)
    if not inner:
        return _Operand(site.op.Mul(_arranged(site, left, labels), _arranged(site, right, labels)), labels)

    row = next((label for label in reversed(left.labels) if label not in right.labels), "no row")
    column = next((label for label in reversed(right.labels) if label not in left.labels), "no column")
    batch = [label for label in labels if label not in (row, column, *inner)]
    right_batch = batch if set(batch) & set(right.labels) else []  # a plain matrix stays one
    if len(inner) == 1:
        a = _arranged(site, left, [*batch, row, *inner])
        b = _arranged(site, right, [*right_batch, *inner, column])
    else:
        a = _merged(site, left, [*batch, row], inner)
        b = _merged(site, right, [*right_batch, column], inner)
        last = len(right_batch) + 1
        b = _transposed(site, b, [*range(last - 1), last, last - 1])

    product = site.op.MatMul(a, b)
    made = [*batch, row, column]
    if stand_ins := [axis for axis, label in enumerate(made) if label not in labels]:
        product = site.op.Squeeze(product, axes=stand_ins)
    return _Operand(product, [label for label in made if label in labels])


def _inner_labels(site: Site, left: _Operand, right: _Operand, needed: set[str]) -> Labels:
    """Those that MatMul sums over: all that have one fixed length, or else a free one. ReduceSum takes the rest."""
    fixed = []
    free = []
    for label in left.labels:
        if label in needed or label not in right.labels:
            continue
        lengths = {_length(site, left, label), _length(site, right, label)}
        if len(lengths) == 1 and all(isinstance(length, int) and length > 0 for length in lengths):
            fixed.append(label)
        elif 1 not in lengths:  # MatMul would not broadcast it
            free.append(label)
    return fixed or free[:1]


def _length(site: Site, operand: _Operand, label: str) -> Dim | None:
    return site.dim(operand.value, operand.labels.index(label))


def _merged(site: Site, operand: _Operand, outer: Labels, inner: Labels) -> ir.Value:
    """The operand with the axes `outer`, and one more for all of `inner`."""
    length = math.prod(fixed_length(site, operand.value, operand.labels.index(label)) for label in inner)
    return site.op.Reshape(_arranged(site, operand, [*outer, *inner]), [0] * len(outer) + [length])


def _arranged(site: Site, operand: _Operand, labels: Labels) -> ir.Value:
    """The operand with its axes in this order, and an axis of 1 for each label that it lacks."""
    order = [operand.labels.index(label) for label in labels if label in operand.labels]
    value = _transposed(site, operand.value, order)
    missing = [axis for axis, label in enumerate(labels) if label not in operand.labels]
    return site.op.Unsqueeze(value, axes=missing) if missing else value


def _transposed(site: Site, value: ir.Value, order: list[int]) -> ir.Value:
    return value if order == sorted(order) else site.op.Transpose(value, perm=order)
