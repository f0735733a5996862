"""Compares what two models take and give."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable

import numpy as np
import onnx

from .. import protos
from ..errors import RefusedError
from ..promise import Values
from ..storage.snapshot import Snapshot
from ..text import listing


def difference(before: onnx.ModelProto, after: onnx.ModelProto, with_dims: bool) -> str | None:
    sides = [
        ("input", protos.required_inputs(before), protos.required_inputs(after)),
        ("overridable input", protos.feedable_inputs(before), protos.feedable_inputs(after)),
        ("output", list(before.graph.output), list(after.graph.output)),
    ]
    for kind, old, new in sides:
        old_names, new_names = [info.name for info in old], [info.name for info in new]
        if kind == "overridable input" and not with_dims:  # offering more takes nothing away
            new_names = [name for name in new_names if name in old_names]
        if problem := name_difference(kind, old_names, new_names):
            return problem
        if old_names != new_names and (kind == "output" or (kind == "input" and with_dims)):
            return f"the {kind}s changed order, to {listing(new_names)}"
        types = {info.name: info.type for info in new}
        for info in old:
            if _retyped(info.type, types[info.name], with_dims):
                was, now = protos.describe_type(info.type), protos.describe_type(types[info.name])
                return f"{kind} {info.name!r} changed from {was} to {now}"
    return None


def frozen_weights(before: onnx.ModelProto, after: onnx.ModelProto) -> list[str]:
    """The inputs with a default that `after` no longer lists."""
    others = {info.name for info in (*protos.required_inputs(before), *after.graph.input)}
    return [info.name for info in protos.feedable_inputs(before) if info.name not in others]


def with_frozen(model: Snapshot, names: Collection[str]) -> Snapshot:
    """The model with these inputs fixed at their defaults."""
    result = model.copy()
    result.proto.graph.ClearField("input")
    result.proto.graph.input.extend(info for info in model.proto.graph.input if info.name not in names)
    result.proto.ir_version = max(result.proto.ir_version, 4)  # older ones must list every weight
    return result


def name_difference(kind: str, old: Iterable[str], new: Iterable[str]) -> str | None:
    old, new = set(old), set(new)
    changes = [
        f"{verb} {listing(sorted(map(repr, names)))}"
        for verb, names in (("lost", old - new), ("gained", new - old))
        if names
    ]
    return f"the {kind}s changed: {'; '.join(changes)}" if changes else None


def _retyped(old: onnx.TypeProto, new: onnx.TypeProto, with_dims: bool) -> bool:
    """Declaring what was unknown is no change."""
    if old.WhichOneof("value") is None or (new.WhichOneof("value") is None and not with_dims):
        return False
    if (old.WhichOneof("value"), old.tensor_type.elem_type) != (new.WhichOneof("value"), new.tensor_type.elem_type):
        return True
    old_dims, new_dims = protos.dims(old), protos.dims(new)
    if not with_dims or old_dims is None:
        return False
    return (
        new_dims is None
        or len(old_dims) != len(new_dims)
        or any(a not in (None, b) for a, b in zip(old_dims, new_dims))
    )


def apply_mapping(mapping: Callable[[Values], Values], values: Values) -> Values:
    """A feed or outputs after one of a NewInterface's mappings, which is the user's code. Raises RefusedError."""
    try:
        mapped = mapping(dict(values))
        return {name: np.asarray(value) if isinstance(value, np.generic) else value for name, value in mapped.items()}
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise RefusedError(f"its NewInterface must map a dict to a dict, but {cause}") from error


def honours_dim_names(model: onnx.ModelProto, feed: Values) -> bool:
    """Whether dims that share a name have one size in the feed."""
    dims = (
        pair
        for info in model.graph.input
        for pair in zip(protos.dims(info.type) or (), getattr(feed.get(info.name), "shape", ()))
    )
    named = {(dim, size) for dim, size in dims if isinstance(dim, str)}
    return len(named) == len(dict(named))
