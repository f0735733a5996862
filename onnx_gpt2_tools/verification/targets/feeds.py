"""The cases that a target is held to: the user's own, and those generated ones that a deployed model must expect.

The verifier also tries feeds that ONNX Runtime merely tolerates. Other runtimes may reject those, and are right to.
"""

from __future__ import annotations

from dataclasses import replace

from ... import protos
from ...promise import Values
from ...runtime.process import RunFailure
from ...signature.roles import Role, with_role
from ...signature.sizes import planned_shapes
from ..cases import Baseline, Case, CaseFinder, Run
from ..feeds.series import PAST_EVERY_KERNEL
from ..feeds.sizes import past_every_kernel
from ..interface import honours_dim_names
from ..judges.compare import arrays_in
from ..settings import Settings


def cases_for_targets(baseline: Baseline, settings: Settings) -> list[Case]:
    given = {name for name, _ in settings.inputs}
    own = [case for case in baseline.cases if case.name in given]
    generated = [case for case in baseline.cases if case.name not in given]
    # A picture or a sound that is smaller than a kernel has no defined result.
    roomy = [case for case in generated if case.about == PAST_EVERY_KERNEL]
    if roomy:
        generated = roomy + _roomy_batch(baseline)
    else:
        generated = [case for case in generated if _is_ordinary(case.feed, baseline)]
    on_defaults = (_on_defaults(case, baseline) for case in generated)
    return [*own, *filter(None, on_defaults)] or list(baseline.cases)


def _is_ordinary(feed: Values, baseline: Baseline) -> bool:
    """Dims of one name are equal in it, and only a cache is empty."""
    caches = {port.name for port in with_role(baseline.maker.inputs, Role.CACHE)}
    arrays = arrays_in([value for name, value in feed.items() if name not in caches])
    return all(array.size for array in arrays) and honours_dim_names(baseline.model.proto, feed)


def _roomy_batch(baseline: Baseline) -> list[Case]:
    """The verifier's roomy feeds have one row. This one has two, if the model takes them."""
    maker = baseline.maker
    plans = [replace(plan, batch=2) for plan in next(past_every_kernel(maker.circuit), [])]
    feeds = (feed for plan in plans for feed in maker.at(planned_shapes(maker.inputs, plan), ""))
    finder = CaseFinder.asking(baseline.program.run, [])
    return [replace(case, name="a batch") for case in finder.first_of_each([feeds], "batch")]


def _on_defaults(case: Case, baseline: Baseline) -> Case | None:
    """Other runtimes take an input that has a default for a constant."""
    required = {info.name for info in protos.required_inputs(baseline.model.proto)}
    if required >= case.feed.keys():
        return case
    feed = {name: value for name, value in case.feed.items() if name in required}
    try:
        return replace(case, runs=(Run(feed, baseline.program.run(feed)),))
    except RunFailure:
        return None
