"""The candidate computes in float32 what the old model computed in other float types.

Every value changes its type, so only whole-model runs can judge. Where no digit is lost, the outputs may differ by the
old model's own rounding. Where some are, the loss is measured if there is real data. If there is none, the outputs may
differ by float32's rounding, and nothing is said of other data.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property

import numpy as np
import onnx

from ... import protos
from ...closeness import WAY_TO_MEASURE, CloseOutputs
from ...errors import RefusedError
from ...promise import InFloat32
from ...protos.floats import OTHER_FLOAT_NAMES
from ...runtime.process import RunFailure
from .. import interface
from ..cases import Case, Run
from ..check import Check, Difference
from ..judges.compare import coarsest, is_float
from ..stages import Stage
from ..stages.form import check_form, check_random_ops
from ..stages.runs import compare_optimised
from .close_outputs import check_quality, with_one_float
from .new_interface import NewInterfaceContract

# By the coarsest type that either model computes in. The first is an error of about a thousandth of the outputs' size.
# The others leave room for the old model's own rounding, which the measure cannot tell from a loss.
_DEFAULT_BUDGETS = {"float32": 1e-6, "float16": 1e-4, "bfloat16": 5e-3}


class InFloat32Contract(NewInterfaceContract, promise=InFloat32):
    promise: InFloat32

    def stages(self, usual: list[Stage]) -> list[Stage]:
        return [check_form, check_random_ops, self._judge]

    def interface_problem(self, declared: onnx.ModelProto, strict: bool) -> str | None:
        return interface.difference(with_one_float(self.baseline.model.proto), with_one_float(declared), strict)

    def shared_ends(self) -> tuple[dict[str, str], dict[str, str]]:
        """With no output in common, no difference is excused on the strength of a region."""
        return super().shared_ends()[0], {}

    @cached_property
    def _old_types(self) -> dict[str, str]:
        """Of the old model's values that are other floats than float32, by name."""
        types = (protos.innermost(type_) for type_ in self.old.circuit.types.values())
        names = (protos.dtype_name(type_.tensor_type.elem_type) for type_ in types)
        return {value: name for value, name in zip(self.old.circuit.types, names) if name in OTHER_FLOAT_NAMES}

    @cached_property
    def rounding(self) -> str:
        """A weight that is only stored in a narrow type is widened exactly."""
        computed = (name for value, name in self._old_types.items() if value not in self.old.circuit.constants)
        return coarsest("float32", *computed)

    def _judge(self, check: Check) -> None:
        assert check.gauge is not None
        check.step.coverage = None
        if not self.old.loads():
            check.step.notes.append("ONNX Runtime does not load the original, so onnx's reference evaluator ran it.")
        loses_digits = "float64" in self._old_types.values()
        if self.promise.budget or (loses_digits and check.gauge.can_measure):
            check_quality(check, CloseOutputs(self.promise.budget or _DEFAULT_BUDGETS[self.rounding]))
            return
        try:
            check.accepted += map(check.compare, check.cases)
        except Difference as difference:
            if difference.output is None:  # it does not even run
                raise
            raise RefusedError(
                f"in float32, {difference}. That is more than {self.rounding}'s rounding. Whether it matters can be "
                f"measured on real data, as with float32:budget=0.001. {WAY_TO_MEASURE}"
            ) from None
        compare_optimised(check, self.baseline)
        check.step.notes.append(f"The outputs agree within {self.rounding}'s rounding, in runs of the whole model.")
        if loses_digits:
            check.step.notes.append("float64 has more digits. What that costs on real data needs --inputs to measure.")

    def cases(self) -> list[Case]:
        cases = super().cases()
        return cases if self.rounding != "float16" else [self._past_overflow(case) for case in cases]

    def _past_overflow(self, case: Case) -> Case:
        """Where float16 has overflowed it gives no answer, so any will do."""
        floats = {
            name: old for name, old in case.expected.items() if isinstance(old, np.ndarray) and is_float(old.dtype)
        }
        overflowed = {name: old for name, old in floats.items() if not np.isfinite(old).all()}
        if not overflowed:
            return case
        try:
            new = self.candidate.run(case.feed)
        except RunFailure:  # which the comparison then reports
            return case
        filled = {name: np.where(np.isfinite(old), old, new[name]) for name, old in overflowed.items()}
        return replace(case, runs=(Run(case.feed, case.expected | filled),))
