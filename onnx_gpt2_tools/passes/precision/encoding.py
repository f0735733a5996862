"""One weight in one form: its tensors, its error, and the nodes that take the place of those that read it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ...graph.values import attribute, is_op
from ...protos.noise import relative_error
from ...rewriting.site import Site
from ...rewriting.workspace import Workspace
from .forms import Dynamic, Form, Stored
from .restored import Restored
from .rounding import balancing, levelling, outliers, quantise
from .scaling import restore
from .weights import FLOAT, Use, Weight, store

AnyForm = Form | Restored
_SAMPLE_ROWS, _SAMPLE_COLUMNS = 128, 128  # on which an error is estimated


def encode(form: AnyForm, samples: np.ndarray | None, fitted: bool) -> tuple[dict[str, ir.Tensor], float]:
    """The tensors to store, and the share by which the result is off. `samples` are rows of a product's input."""
    if isinstance(form, Restored):
        return form.encode()
    matrix = form.matrix()
    inputs = _Inputs.of(form, samples, _some_columns(matrix))
    fit = samples * inputs.factor if fitted and samples is not None else None
    codes, scales = quantise(matrix, form.grid, inputs.gain, fit)
    error = _error(form, inputs, samples, *(_some_columns(part) for part in (matrix, codes, scales)))
    tensors = dict(zip(("codes", "scales"), form.pack(codes, scales)))
    if inputs.loud.size:
        tensors |= {"outliers": ir.Tensor(inputs.loud), "exact": ir.Tensor(matrix[inputs.loud].astype(np.float32))}
    if (inputs.factor != 1).any():
        tensors["factor"] = ir.Tensor(inputs.factor)
    return tensors, error


def estimate(form: AnyForm, samples: np.ndarray | None) -> float:
    """The error that `encode` would give without fitting, from a few columns."""
    if isinstance(form, Restored):
        return form.estimate()
    matrix = _some_columns(form.matrix())
    inputs = _Inputs.of(form, samples, matrix)
    return _error(form, inputs, samples, matrix, *quantise(matrix, form.grid, inputs.gain))


class _Inputs(NamedTuple):
    """x @ W is taken as (x * factor) @ rounded(gain * W) + x[loud] @ W[loud]."""

    loud: np.ndarray
    factor: np.ndarray
    gain: np.ndarray | None

    @classmethod
    def of(cls, form: Form, samples: np.ndarray | None, matrix: np.ndarray) -> _Inputs:
        factor = np.ones(len(matrix), np.float32)
        if samples is None:
            return cls(np.zeros(0, np.int64), factor, None)
        is_table = "lookup" in form.weight.kinds  # which must stay as it is, for its lookups
        if not is_table:
            factor = balancing(samples, matrix)
        loud = outliers(samples * factor, form.careful)
        is_rounded = np.ones(len(matrix), np.float32)
        is_rounded[loud] = 0
        if is_table:
            return cls(loud, is_rounded, None)
        if isinstance(form, Dynamic):
            factor *= levelling(samples * factor * is_rounded)
        return cls(loud, is_rounded * factor, is_rounded / factor)


def _some_columns(matrix: np.ndarray) -> np.ndarray:
    return matrix[:, :: -(-matrix.shape[1] // _SAMPLE_COLUMNS)]


def _error(
    form: Form, inputs: _Inputs, samples: np.ndarray | None, old: np.ndarray, codes: np.ndarray, scales: np.ndarray
) -> float:
    old = old.astype(np.float32)
    new = (codes * scales.repeat(len(codes) // len(scales), axis=0))[: len(old)]
    if samples is None:
        return relative_error(old.T, new.T)
    rows = samples[:: -(-len(samples) // _SAMPLE_ROWS)]
    rest = form.as_rounded(rows * inputs.factor) @ new
    return relative_error(rows @ old, rest + rows[:, inputs.loud] @ old[inputs.loud])


def install(space: Workspace, weight: Weight, form: AnyForm, tensors: Mapping[str, ir.TensorProtocol]) -> None:
    """`weight` is the form's own, in this copy of the model."""
    form = replace(form, weight=weight)
    stored = store(space.editor, weight.value, weight.tensor, tensors)
    if isinstance(form, Restored) or not (weight.is_matrix or isinstance(form, Dynamic)):
        _replace_weight(space, form, stored)
    else:
        _replace_layers(space, form, stored)


def _replace_weight(space: Workspace, form: AnyForm, stored: Stored) -> None:
    old, tensor = form.weight.value, form.weight.tensor
    assert old.graph is not None
    site = Site(space, old.producer() or old.graph[0])
    new = restore(site.op, stored, tensor.shape.numpy()) if isinstance(form, Restored) else form.whole(site, stored)
    old.replace_all_uses_with(_cast(site, new, FLOAT, tensor.dtype), replace_graph_outputs=True)
    space.editor.remove_if_unused(old)


def _replace_layers(space: Workspace, form: Form, stored: Stored) -> None:
    editor, weight = space.editor, form.weight
    homes = {use.node.graph for use in weight.uses}
    if weight.is_matrix and len(homes) == 1 and (home := homes.pop()) not in (None, space.model.graph):
        for value in stored.values():  # ONNX Runtime fuses a product only with weights of its own graph
            home.register_initializer(space.model.graph.initializers.pop(value.name))  # type: ignore[arg-type]
    for use in weight.uses:
        site, read = Site(space, use.node), use.node.inputs[use.index]
        editor.replace(use.node, _cast(site, _result(site, use, form, stored), FLOAT, use.dtype))
        editor.remove_if_unused(read)
    editor.remove_if_unused(*stored.values())


def _result(site: Site, use: Use, form: Form, stored: Stored) -> ir.Value:
    if use.kind == "lookup":
        return form.look_up(site, site.input(1), stored)
    op, x = site.op, _cast(site, site.x, use.dtype, FLOAT)
    if use.kind == "convolution" and isinstance(form, Dynamic):
        return form.convolve(site, x, stored)
    rest = x
    if factor := stored.get("factor"):
        assert factor.const_value is not None
        [rest] = site.once((x, factor.const_value.tobytes()), lambda: [op.Mul(x, factor)])
    result = form.multiply(site, rest, stored)
    if "exact" in stored:
        result = op.Add(result, op.MatMul(op.Gather(x, stored["outliers"], axis=-1), stored["exact"]))
    if not is_op(use.node, "Gemm"):
        return result
    alpha, beta = attribute(use.node, "alpha", 1.0), attribute(use.node, "beta", 1.0)
    result = result if alpha == 1 else op.Mul(result, alpha)
    if (bias := site.input(2)) is None or beta == 0:
        return result
    bias = _cast(site, bias, use.dtype, FLOAT)
    return op.Add(result, bias if beta == 1 else op.Mul(bias, beta))


def _cast(site: Site, value: ir.Value, old: ir.DataType, new: ir.DataType) -> ir.Value:
    return value if old == new else site.op.Cast(value, to=int(new))
