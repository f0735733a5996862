"""A model as the verifier runs it: in some runtime, with its random ops made repeatable."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

import onnx

from ..promise import Values
from ..runtime.process import Aborted, RunFailure
from ..runtime.session import LoadFailure, Runtime
from ..storage.snapshot import Snapshot
from .circuit import Circuit
from .interface import honours_dim_names
from .randomness import choose_seeds, has_generators, repeatable


class Program:
    def __init__(
        self,
        source: Snapshot,
        runtime: Runtime,
        like: Program | None = None,
        dropout_off: bool = False,
        made_repeatable: bool = False,
    ) -> None:
        """Generators draw what their counterparts in `like` draw. A program's part is `made_repeatable` already."""
        self.source = source
        self.runtime = runtime
        self._seeds: dict[str, int] = {} if made_repeatable else choose_seeds(source, like._seeds if like else {})
        self.repeatable = source if made_repeatable else repeatable(source, self._seeds, dropout_off)
        self._stateful = has_generators(source)

    def run(self, feed: Values, optimise: bool = False, limit: float = math.inf) -> Values:
        try:
            return self.runtime.run(self.repeatable, feed, self._stateful, optimise, limit)
        except (Aborted, LoadFailure):
            raise
        except RunFailure:
            # ONNX Runtime plans its buffers by dim names, which a feed that tests for mislabelled dims contradicts.
            if honours_dim_names(self.source.proto, feed):
                raise
        return self.runtime.run(self._without_dim_names, feed, self._stateful, optimise, limit)

    def loads(self) -> bool:
        try:
            self.runtime.session(self.repeatable)
        except LoadFailure:
            return False
        return True

    def gives_same_bits(self, feed: Values, other: Program, other_feed: Values, limit: float) -> bool:
        """In their first outputs. Raises RunFailure."""
        runs = [(self.repeatable, feed), (other.repeatable, other_feed)]
        return not (self._stateful or other._stateful) and self.runtime.give_same_bits(runs, limit)

    @cached_property
    def _without_dim_names(self) -> Snapshot:
        result = self.repeatable.copy()
        graph = result.proto.graph
        for info in (*graph.input, *graph.output, *graph.value_info):
            for dim in info.type.tensor_type.shape.dim:
                dim.ClearField("dim_param")
        return result

    @cached_property
    def circuit(self) -> Circuit:
        return Circuit(self.repeatable)

    def tap(self, names: Iterable[str]) -> Callable[[Values], Values]:
        """A function from a feed to these inner values."""
        return tap(self.circuit, names, self.runtime)


def tap(
    circuit: Circuit, names: Iterable[str], runtime: Runtime, more: Sequence[onnx.NodeProto] = ()
) -> Callable[[Values], Values]:
    """A function from a feed to these values, which runs only the nodes that they need."""
    model = circuit.extract(list(dict.fromkeys(names)), more=more)
    inputs = {info.name for info in model.proto.graph.input}
    stateful = has_generators(model)

    def run(feed: Values) -> Values:
        given = {name: value for name, value in (circuit.defaults | feed).items() if name in inputs}
        return runtime.run(model, given, stateful) if model.proto.graph.output else {}

    return run
