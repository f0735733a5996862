"""Each weight keeps a stated precision, and the rest of the graph is the same, node for node."""

from __future__ import annotations

import math

import numpy as np

from ...closeness import RoundedWeights
from ...protos.noise import row_blocks, worst_line_error
from ...report.record import Rounding
from ...runtime.process import RunFailure
from ..cases import Run
from ..check import Check, Difference
from ..judges.compare import is_float
from ..program import Program
from ..quality.parts import run_optimised
from ..quality.tally import NOT_FINITE, unmeasurable
from ..reweighted import OtherGraph, changed_weights
from ..stages import Stage
from ..stages.form import check_form, check_random_ops
from .base import Contract


class RoundedWeightsContract(Contract, promise=RoundedWeights):
    def stages(self, usual: list[Stage]) -> list[Stage]:
        return [check_form, check_random_ops, check_precision, check_runs]


def check_precision(check: Check) -> None:
    contract = check.contract
    precision = contract.promise.precision
    case = contract.baseline.cases[0]  # a Difference names one, though no feed plays a part here
    errors = []
    try:
        for name, old, new in changed_weights(contract.baseline.model, check.model, contract.candidate.runtime):
            error = _largest_error(old, new)
            errors.append(error)
            if not error <= precision:  # which holds for NaN too
                problem = f"a row or a column of {name!r} is off by {error:.2%}, where {precision:.2%} is allowed"
                raise Difference(problem, case)
    except OtherGraph as other:
        raise Difference(f"more than its weights changed: {other}", case) from None
    check.step.coverage = None
    check.step.rounding = Rounding(len(errors), precision, max(errors, default=0.0))


def _largest_error(old: np.ndarray, new: np.ndarray) -> float:
    """Of any slice along any axis."""
    if (old.dtype, old.shape) != (new.dtype, new.shape) or not is_float(old.dtype) or old.ndim < 2:
        return math.inf
    return worst_line_error(old, (new[rows] for rows in row_blocks(old)))


def check_runs(check: Check) -> None:
    """It must run as users load it. These feeds are not real, so the outputs need only stay finite."""
    contract = check.contract
    cases = contract.baseline.cases if contract.maker.is_light else contract.baseline.cases[:1]
    runs = [case.runs[0] for case in cases]
    try:
        for number, outputs in enumerate(run_optimised(contract.candidate, runs)):
            for name, expected in cases[number].expected.items():
                if unmeasurable(expected, outputs[name]) == NOT_FINITE:
                    raise Difference(f"output {name!r} {NOT_FINITE}", cases[number])
    except RunFailure as failure:
        if _runs_optimised(contract.old, runs):
            raise Difference(f"under ONNX Runtime's default optimiser, it fails: {failure}", cases[0]) from None
        check.step.notes.append("under ONNX Runtime's default optimiser, the original too fails")


def _runs_optimised(program: Program, runs: list[Run]) -> bool:
    try:
        list(run_optimised(program, runs))
    except RunFailure:
        return False
    return True
