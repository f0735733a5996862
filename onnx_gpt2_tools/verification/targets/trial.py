"""Tries a model in a target as it is, for `verify` and `inspect`, which mend nothing."""

from __future__ import annotations

from ...report.record import TargetRun
from ...runtime.deployment import Deployment
from ...storage.snapshot import Snapshot
from ..circuit import Circuit
from .bisection import Bisection, Culprit
from .crosscheck import Fault
from .standards import Standard


def try_as_it_is(model: Snapshot, standard: Standard, deployment: Deployment) -> TargetRun | Culprit:
    try:
        return standard.judge(model, deployment)
    except Fault as fault:
        circuit = Circuit(model.sorted())
        return next(Bisection(standard, deployment).culprits(circuit, circuit.outputs, fault))
