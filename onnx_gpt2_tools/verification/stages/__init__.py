"""A stage is a function of a Check. It raises Difference or Unchecked, or lets the candidate go on."""

from collections.abc import Callable

from ..check import Check
from .changes import examine_changes
from .drift import compare_with_origin
from .form import check_form, check_random_ops
from .runs import compare_put_off_runs, compare_runs

Stage = Callable[[Check], None]
STAGES: list[Stage] = [
    check_form,
    check_random_ops,
    compare_runs,
    examine_changes,
    compare_put_off_runs,
    compare_with_origin,
]
