"""Puts a rounded weight into a model.

A rounded weight has parts: its `codes`, which are the narrow numbers, and the `scales` (and at times `columns`) by
which they are multiplied. Each part becomes an initializer, which is named as in `fc.weight.codes`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

import onnx_ir as ir

from ...graph.editor import Builder, Editor
from .arrays import FLOAT

Parts = Mapping[str, ir.TensorProtocol]
Stored = Mapping[str, ir.Value]  # the initializer of each part


def store(editor: Editor, old: ir.Value, tensor: ir.TensorProtocol, parts: Parts) -> Stored:
    """`old` holds `tensor`. Each part keeps that tensor's metadata, such as what was merged into it."""
    stored = {}
    for name, part in parts.items():
        part.metadata_props.update(tensor.metadata_props)
        stored[name] = editor.initializer(editor.fresh_name(f"{old.name}.{name}"), part)
    return stored


def holds_codes(value: ir.Value) -> bool:
    """Whether an earlier pass stored it so."""
    return str(value.name).endswith(".codes")


def holds_scales(value: ir.Value) -> bool:
    """Whether an earlier pass stored it so."""
    return str(value.name).endswith((".scales", ".columns"))


def replace_weight(
    editor: Editor, old: ir.Value, dtype: ir.DataType, compute: Callable[[Builder], ir.Value], keep_name: bool = False
) -> None:
    """Have the readers of a weight of this `dtype` read what `compute` builds, in float32, from its stored parts."""
    assert old.graph is not None
    op = editor.before(old.producer() or old.graph[0])
    new = compute(op)
    if dtype != FLOAT:
        new = op.Cast(new, to=int(dtype))
    if keep_name or old.is_graph_output():
        editor.redirect(old, new)
    else:
        old.replace_all_uses_with(new)
    editor.remove_if_unused(old)
