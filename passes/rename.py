"""onnx-gpt2 transform model.onnx --load passes/rename.py --passes rename:input_ids=tokens:logits=scores"""

from dataclasses import dataclass, field

import onnx_ir as ir

from onnx_gpt2_tools import Editor, InputError, Log, NewInterface, Pass


@dataclass(frozen=True)
class Rename(Pass):
    """Rename inputs and outputs, each given as OLD=NEW."""

    names: dict[str, str] = field(default_factory=dict)

    def apply(self, model: ir.Model, log: Log) -> NewInterface:
        ends = {value.name: value for value in (*model.graph.inputs, *model.graph.outputs)}
        editor = Editor(model)
        for old, new in self.names.items():
            if old not in ends:
                raise InputError(f"rename: the model has no input or output {old!r}.")
            if editor.fresh_name(new) != new:
                raise InputError(f"rename: the name {new!r} is taken.")
            ends[old].name = new
            log.changed(f"{old} to {new}")

        def renamed(values: dict) -> dict:
            return {self.names.get(name, name): value for name, value in values.items()}

        return NewInterface(feed=renamed, outputs=renamed)
