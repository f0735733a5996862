"""One weight in one form: its tensors, its error, and the nodes that take the place of those that read it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from ...graph.values import attribute, is_op
from ...protos.noise import relative_error
from ...rewriting.site import Site
from ...rewriting.workspace import Workspace
from .forms import Dynamic, Form, Stored
from .rounding import levelling, outliers, quantise
from .weights import FLOAT, Use, Weight

_SAMPLE_ROWS, _SAMPLE_COLUMNS = 64, 256  # on which an error is estimated


def encode(form: Form, samples: np.ndarray | None, fitted: bool) -> tuple[dict[str, ir.Tensor], float]:
    """The tensors to store, and the share by which the result is off. `samples` are rows of a product's input.

    Outlying inputs are taken in float, as `exact` rows. The `factor` zeroes them for the rest, and may level those.
    """
    matrix, tensors = form.matrix(), dict[str, ir.Tensor]()
    factor, gain, loud = np.ones(len(matrix), np.float32), None, np.zeros(0, np.int64)
    if samples is not None:
        factor[loud := outliers(samples)] = 0
        if isinstance(form, Dynamic) and "lookup" not in form.weight.kinds:
            gain = 1 / (levels := levelling(samples * factor))
            factor *= levels
        if loud.size:
            tensors |= {"outliers": ir.Tensor(loud), "exact": ir.Tensor(matrix[loud].astype(np.float32))}
        if loud.size or gain is not None:
            tensors["factor"] = ir.Tensor(factor)
    codes, scales = quantise(matrix, form.grid, gain, samples * factor if fitted and samples is not None else None)

    columns = slice(None, None, -(-matrix.shape[1] // _SAMPLE_COLUMNS))
    old = matrix[:, columns].astype(np.float32)
    new = (codes[:, columns] * scales[:, columns].repeat(len(codes) // len(scales), axis=0))[: len(old)]
    if samples is None:
        old, new = old.T, new.T
    else:
        rows = samples[:: -(-len(samples) // _SAMPLE_ROWS)]
        inputs = _as_rounded(rows * factor) if isinstance(form, Dynamic) else rows * factor
        old, new = rows @ old, inputs @ new + rows[:, loud] @ old[loud]
    tensors["codes"], tensors["scales"] = form.pack(codes, scales)
    return tensors, relative_error(old, new)


def _as_rounded(rows: np.ndarray) -> np.ndarray:
    steps = np.abs(rows).max(axis=1, keepdims=True) / 127 + 1e-30
    return np.rint(rows / steps) * steps


def install(space: Workspace, weight: Weight, form: Form, tensors: Mapping[str, ir.TensorProtocol]) -> None:
    """`weight` is the form's own, in this copy of the model."""
    editor, form = space.editor, replace(form, weight=weight)
    stored = {
        part: editor.initializer(editor.fresh_name(f"{weight.value.name}.{part}"), tensor)
        for part, tensor in tensors.items()
    }
    if not (weight.is_matrix or isinstance(form, Dynamic)):
        assert weight.value.graph is not None
        site = Site(space, weight.value.producer() or weight.value.graph[0])
        whole = _cast(site, form.whole(site, stored), FLOAT, weight.tensor.dtype)
        weight.value.replace_all_uses_with(whole, replace_graph_outputs=True)
        return editor.remove_if_unused(weight.value)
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
