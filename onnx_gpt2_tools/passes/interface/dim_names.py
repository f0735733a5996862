"""Other names for free dims."""

from __future__ import annotations

from dataclasses import dataclass, field

import onnx_ir as ir

from ...errors import InputError
from ...graph.dim_names import dim_names, rename_dims
from ...graph.values import all_values
from ...promise import RenamedDims
from ...rewriting.base import Log, Pass
from ...text import listing, suggestion, unused_name
from .flow.building import declare_dim


@dataclass(frozen=True)
class RenameDims(Pass):
    """Rename free dims, each given as OLD=NEW, in the whole model and inside sums such as "past + sequence".

    One dim of an input or an output, with a name or without, also goes by NAME.AXIS. Dims that are given one name must
    have one size: an output that shows otherwise is refused, and so is a feed of your own.

        rename-dims:s77=batch:logits.1=tokens    logits[s77, ?, 2]  ->  logits[batch, tokens, 2]
    """

    names: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not self.names or not all(new.strip() for new in self.names.values()):
            raise InputError("rename-dims needs a new name for a dim, as in rename-dims:OLD=NEW.")
        for old, new in self.names.items():
            if new.removeprefix("-").isdecimal():
                raise InputError(
                    f"rename-dims: {new} is a size, not a name. To fix one, use static-shapes:{old}={new}."
                )

    def apply(self, model: ir.Model, log: Log) -> RenamedDims:
        interface = [*model.graph.inputs, *model.graph.outputs]
        known = dim_names(interface)
        dims = {(value, axis): dim for value in interface for axis, dim in enumerate(value.shape or ())}
        places = {f"{value.name}.{axis}": (value, axis) for value, axis in dims}
        free_places = [name for name, place in places.items() if not isinstance(dims[place], int)]
        for old in self.names:
            if old not in known and old not in free_places:
                raise _no_such_dim(old, known, free_places, is_fixed=old in places)

        values = all_values(model)
        # An inner dim that happens to have one of the new names is another dim, and must not be taken for it.
        taken = {*dim_names(values), *self.names.values()}
        in_the_way = [name for name in dim_names(values) if name in self.names.values() and name not in known]
        by_name = {old: new for old, new in self.names.items() if old in known}
        rename_dims(values, {name: unused_name(name, taken) for name in in_the_way} | by_name)
        for old, new in self.names.items():
            if old not in by_name:
                declare_dim(*places[old], new)
            log.changed(f"{old} to {new}")
        return RenamedDims()


def _no_such_dim(name: str, known: list[str], places: list[str], is_fixed: bool) -> InputError:
    if is_fixed:
        return InputError(f"rename-dims: {name} has a fixed size, and a name would not free it. See dynamic-batch.")
    offered = f"The names are {listing(known, 12) or 'none'}; by place, {listing(places, 12)}."
    return InputError(
        f"rename-dims: no input or output has a dim {name!r}.{suggestion(name, known + places)} "
        f"{offered if places else 'No dim is free.'}"
    )
