"""The candidate's inputs and outputs are tensors of the old model, under the same names."""

from __future__ import annotations

from collections import Counter
from functools import cached_property

import onnx

from ... import protos
from ...promise import SameTensors, Values
from ...protos.random_ops import RandomOp
from ..cases import Case, Run
from ..feeds.maker import FeedMaker
from ..program import Program
from .base import Contract


class SameTensorsContract(Contract, promise=SameTensors):
    def interface_problem(self, declared: onnx.ModelProto, strict: bool) -> None:
        return None

    @cached_property
    def reference(self) -> Program:
        """The same part, as the verifier cuts it out."""
        old, new = self.baseline.program, self.candidate.source.proto
        inner = {info.name: info.type for info in protos.required_inputs(new)}
        return Program(
            old.circuit.extract([info.name for info in new.graph.output], inner), old.runtime, made_repeatable=True
        )

    @cached_property
    def maker(self) -> FeedMaker:
        return FeedMaker(self.candidate.source)

    def cases(self) -> list[Case]:
        new, old_inputs = (
            self.candidate.source.proto,
            {info.name for info in self.baseline.program.source.proto.graph.input},
        )
        inputs, outputs = [info.name for info in protos.feedable_inputs(new)], [info.name for info in new.graph.output]
        tap = self.baseline.program.tap(name for name in inputs + outputs if name not in old_inputs)
        known = [(case, case.feed | tap(case.feed)) for case in self.baseline.cases]
        return [
            Case(case.name, (Run(_only(values, inputs), _only(values, outputs)),), _only(values, inputs), case.about)
            for case, values in known
        ]

    def random_ops(self, before: Counter[RandomOp], after: Counter[RandomOp]) -> Counter[RandomOp]:
        return before & after


def _only(values: Values, names: list[str]) -> Values:
    return {name: values[name] for name in names if name in values}
