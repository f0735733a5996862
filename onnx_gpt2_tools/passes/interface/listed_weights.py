"""Weights that are listed as inputs too. A caller may then override them, so no pass may count on their values."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from ...errors import InputError
from ...graph.editor import require_ir_version
from ...promise import FrozenWeights
from ...rewriting.base import Log, Pass
from ...text import suggestion


@dataclass(frozen=True)
class FreezeWeights(Pass):
    """Take weights off the list of inputs, where old exporters put them, so that they can be folded and quantised.

    They can then no longer be fed. `keep` names inputs whose default is meant to be overridden: freeze-weights:keep=A+B

    While a caller may override a weight, no pass folds, merges or quantises it. It refuses to freeze an input that one
    of your --inputs feeds.

        inputs x, w = [...]  ->  input x, constant w = [...]
    """

    keep: tuple[str, ...] = ()

    def apply(self, model: ir.Model, log: Log) -> FrozenWeights:
        listed = {str(value.name): value for value in model.graph.inputs if value.is_initializer()}
        for name in self.keep:
            if name not in listed:
                raise InputError(f"freeze-weights: no input {name!r} has a default.{suggestion(name, listed)}")
        if self.keep and model.ir_version < 4:
            raise InputError("freeze-weights: below IR version 4 no weight can be fed, so there is none to keep.")
        frozen = frozenset(listed).difference(self.keep)
        if frozen:
            kept = [value for value in model.graph.inputs if value.name not in frozen]
            model.graph.inputs.clear()
            model.graph.inputs.extend(kept)
            require_ir_version(model, 4)
        log.changed("weight taken off the inputs", len(frozen))
        return FrozenWeights.of(frozen)


def count_listed_weights(model: ir.Model) -> int:
    """0 unless they are most of the model. A few inputs with defaults are options, and are meant to be fed."""
    if model.ir_version < 4:  # it lists every weight, and none can be fed
        return 0
    weights = {value: value.const_value for value in model.graph.initializers.values() if value.const_value is not None}
    listed = [tensor for value, tensor in weights.items() if value.is_graph_input()]
    has_matrix = any(len(tensor.shape) >= 2 for tensor in listed)
    listed_entries = sum(tensor.size for tensor in listed)
    all_entries = sum(tensor.size for tensor in weights.values())
    return len(listed) if has_matrix and listed_entries > all_entries / 2 else 0


def note_listed_weights(model: ir.Model, log: Log) -> None:
    if count := count_listed_weights(model):
        log.note(f"Weights that are listed as inputs cannot be folded, and it has {count:,}. Put freeze-weights first.")
