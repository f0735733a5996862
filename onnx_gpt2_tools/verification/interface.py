"""A model's interface is what it takes and gives. Compares two, and carries values from one to another.

An overridable input is a weight that is also listed as an input, so that its stored value is only a default.
"""

from __future__ import annotations

from collections.abc import Callable, Collection

import numpy as np
import onnx

from .. import protos
from ..errors import RefusedError
from ..promise import Values
from ..storage.snapshot import Snapshot
from ..text import listing


def difference(before: onnx.ModelProto, after: onnx.ModelProto, with_dims: bool) -> str | None:
    """The first, in words. Without `with_dims`, inputs may change their order, and overridable ones may be added."""
    old_feedable = protos.feedable_inputs(before)
    new_feedable = protos.feedable_inputs(after)
    if not with_dims:
        old_names = {info.name for info in old_feedable}
        new_feedable = [info for info in new_feedable if info.name in old_names]
    sides = [  # each with whether its order counts
        ("input", protos.required_inputs(before), protos.required_inputs(after), with_dims),
        ("overridable input", old_feedable, new_feedable, False),
        ("output", list(before.graph.output), list(after.graph.output), True),
    ]
    for kind, old, new, is_ordered in sides:
        if problem := _list_difference(kind, old, new, is_ordered, with_dims):
            return problem
    return None


def _list_difference(
    kind: str, old: list[onnx.ValueInfoProto], new: list[onnx.ValueInfoProto], is_ordered: bool, with_dims: bool
) -> str | None:
    old_names = [info.name for info in old]
    new_names = [info.name for info in new]
    if problem := name_difference(kind, old_names, new_names):
        return problem
    if is_ordered and old_names != new_names:
        return f"the {kind}s changed order, to {listing(new_names)}"
    new_types = {info.name: info.type for info in new}
    for info in old:
        if _retyped(info.type, new_types[info.name], with_dims):
            was = protos.describe_type(info.type)
            now = protos.describe_type(new_types[info.name])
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


def name_difference(kind: str, old: Collection[str], new: Collection[str]) -> str | None:
    changes = []
    if lost := set(old) - set(new):
        changes.append(f"lost {listing(sorted(map(repr, lost)))}")
    if gained := set(new) - set(old):
        changes.append(f"gained {listing(sorted(map(repr, gained)))}")
    return f"the {kind}s changed: {'; '.join(changes)}" if changes else None


def _retyped(old: onnx.TypeProto, new: onnx.TypeProto, with_dims: bool) -> bool:
    """Declaring what was unknown is no change."""
    old_kind = old.WhichOneof("value")
    new_kind = new.WhichOneof("value")
    if old_kind is None or (new_kind is None and not with_dims):
        return False
    if old_kind != new_kind or old.tensor_type.elem_type != new.tensor_type.elem_type:
        return True
    old_dims = protos.dims(old)
    new_dims = protos.dims(new)
    if not with_dims or old_dims is None:
        return False
    if new_dims is None or len(old_dims) != len(new_dims):
        return True
    # Some exporters write a question mark for a dim without a name.
    return any(old_dim not in (None, "?", new_dim) for old_dim, new_dim in zip(old_dims, new_dims))


def apply_mapping(mapping: Callable[..., Values], values: Values, *context: Values) -> Values:
    """A feed or outputs after one of a NewInterface's mappings, which is the user's code. Raises RefusedError.

    The mapping gets read-only views, since later checks need these arrays as they are. One that it hands on untouched
    comes back as the very array that was given. `context` holds its further arguments.
    """
    views = {name: _read_only(value) for name, value in values.items()}
    viewed = {id(views[name]): value for name, value in values.items()}
    further = [{name: _read_only(value) for name, value in each.items()} for each in context]
    try:
        mapped = {name: viewed.get(id(value), value) for name, value in mapping(dict(views), *further).items()}
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        if "read-only" in cause:
            raise RefusedError(f"its NewInterface must make new arrays, and not change the old: {cause}") from error
        raise RefusedError(f"its NewInterface must map a dict to a dict, but {cause}") from error
    return {name: np.asarray(value) if isinstance(value, np.generic) else value for name, value in mapped.items()}


def _read_only(value: object) -> object:
    if not isinstance(value, np.ndarray):
        return value
    view = value.view()
    view.flags.writeable = False
    return view


def honours_dim_names(model: onnx.ModelProto, feed: Values) -> bool:
    """Whether dims that share a name have one size in the feed."""
    sizes: dict[str, int] = {}
    for info in model.graph.input:
        shape = getattr(feed.get(info.name), "shape", ())
        for dim, size in zip(protos.dims(info.type) or (), shape):
            if isinstance(dim, str) and sizes.setdefault(dim, size) != size:
                return False
    return True
