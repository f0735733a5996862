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
from ..references import Reference
from .base import Contract


class SameTensorsContract(Contract, promise=SameTensors):
    def interface_problem(self, declared: onnx.ModelProto, strict: bool) -> None:
        return None

    @cached_property
    def old(self) -> Program:
        """The same part, as the verifier cuts it out."""
        whole = self.baseline.program
        new = self.candidate.source.proto
        input_types = {info.name: info.type for info in protos.required_inputs(new)}
        part = whole.circuit.extract([info.name for info in new.graph.output], input_types)
        return Program(part, whole.runtime, made_repeatable=True)

    @property
    def reference(self) -> Reference:
        """No other knows the old model's inner tensors."""
        return self.old.run

    @cached_property
    def maker(self) -> FeedMaker:
        return FeedMaker(self.candidate.source)

    def cases(self) -> list[Case]:
        """The candidate is fed what its inputs held inside the old model, on the baseline's feeds."""
        whole = self.baseline.program
        new = self.candidate.source.proto
        inputs = [info.name for info in protos.feedable_inputs(new)]
        outputs = [info.name for info in new.graph.output]
        old_inputs = {info.name for info in whole.source.proto.graph.input}
        inner_values = whole.tap(name for name in inputs + outputs if name not in old_inputs)
        cases = []
        for case in self.baseline.cases:
            values = case.feed | inner_values(case.feed)
            feed = _only(values, inputs)
            cases.append(Case(case.name, (Run(feed, _only(values, outputs)),), feed, case.about))
        return cases

    def random_ops(self, before: Counter[RandomOp], after: Counter[RandomOp]) -> Counter[RandomOp]:
        return before & after  # those outside the part are gone


def _only(values: Values, names: list[str]) -> Values:
    return {name: values[name] for name in names if name in values}
