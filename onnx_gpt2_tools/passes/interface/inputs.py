"""Other names and types for a model's inputs and outputs."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from ...errors import InputError
from ...graph.editor import Editor
from ...graph.values import all_graphs, defined_values
from ...promise import NewInterface, Values
from ...rewriting.base import Log, Pass
from ...text import suggestion


@dataclass(frozen=True)
class Rename(Pass):
    """Rename inputs and outputs, each given as OLD=NEW: rename:input_ids=tokens:logits=scores"""

    names: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not self.names or not all(self.names.values()):
            raise InputError("rename needs a new name for something, as in rename:OLD=NEW.")

    def apply(self, model: ir.Model, log: Log) -> NewInterface:
        interface = {value.name or "": value for value in (*model.graph.inputs, *model.graph.outputs)}
        taken = {value.name for graph in all_graphs(model) for value in defined_values(graph)} - self.names.keys()
        for old, new in self.names.items():
            if old not in interface:
                raise InputError(f"rename: the model has no input or output {old!r}.{suggestion(old, interface)}")
            if new in taken:
                raise InputError(f"rename: the name {new!r} is taken.")
            taken.add(new)
        editor = Editor(model)
        for old in self.names:  # first out of each other's way, so that two can swap
            interface[old].name = editor.fresh_name(f"{old}_renamed")
        for old, new in self.names.items():
            interface[old].name = new
            log.changed(f"{old} to {new}")
        return NewInterface(feed=self._renamed, outputs=self._renamed)

    def _renamed(self, values: Values) -> Values:
        return {self.names.get(name, name): value for name, value in values.items()}


@dataclass(frozen=True)
class Int32Inputs(Pass):
    """Take int32 in place of int64, for runtimes and languages that have no 64-bit integers.

    An input that has a default, or is also an output, stays as it is.

        input_ids: int64  ->  input_ids: int32, cast inside the graph
    """

    name = "int32-inputs"

    def apply(self, model: ir.Model, log: Log) -> NewInterface | None:
        graph = model.graph
        editor = Editor(model)
        wide = [value for value in graph.inputs if _can_be_narrowed(value)]
        if not wide:
            return None
        for value in wide:
            if uses := value.uses():
                widened = editor.before(graph[0]).Cast(value, to=int(ir.DataType.INT64))
                for node, index in uses:
                    node.replace_input_with(index, widened)
            value.type = ir.TensorType(ir.DataType.INT32)
            log.changed("input narrowed to int32")
        names = [value.name or "" for value in wide]
        return NewInterface(feed=lambda old: old | {name: old[name].astype(np.int32) for name in names})


def _can_be_narrowed(value: ir.Value) -> bool:
    """An input that has a default, or is an output too, must keep the type of that."""
    is_int64 = value.type == ir.TensorType(ir.DataType.INT64)
    return is_int64 and not value.is_initializer() and not value.is_graph_output()
