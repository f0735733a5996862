"""What can be told without a run."""

from ..check import Check, Difference
from ..randomness import inventory, inventory_difference
from ..validity import new_errors


def check_form(check: Check) -> None:
    baseline = check.contract.baseline
    problem = check.contract.interface_problem(check.declared.proto, check.strict)
    if not problem and check.strict:
        problem = next(iter(new_errors(baseline.model, check.model)), None)
    if problem:
        raise Difference(problem, baseline.cases[0])


def check_random_ops(check: Check) -> None:
    before = inventory(check.contract.baseline.model)
    after = inventory(check.model)
    if problem := inventory_difference(check.contract.random_ops(before, after), after):
        raise Difference(problem, check.cases[0])
