"""The cases that a target is held to: the user's own, and those generated ones that a deployed model must expect.

The verifier also tries feeds that ONNX Runtime merely tolerates. Other runtimes may reject those, and are right to.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice

import numpy as np

from ... import ops, protos
from ...promise import Values
from ...runtime.process import RunFailure
from ...signature.roles import Role, with_role
from ...signature.sizes import planned_shapes
from ..cases import Baseline, Case, CaseFinder, Run
from ..circuit import Circuit
from ..feeds.maker import Group, describe_feed
from ..feeds.series import PAST_EVERY_KERNEL, Series
from ..feeds.sizes import past_every_kernel
from ..interface import honours_dim_names
from ..judges.compare import arrays_in, is_float
from ..settings import Settings
from .overlaps import ON_A_THRESHOLD, feeds_on_thresholds
from .windows import Windows

_SIZES = 2  # that are wanted at the least
_LEARNT_BYTES = 1024  # a graph with fewer holds only settings, as one that prepares or decodes data does
_LOUD = 300  # a plain Exp of it overflows float32, and its square float16
_AT_EASE_WITH_INFINITY = ops.MOVES | ops.CASTS | ops.SOFTMAXES | {"Constant", "IsInf", "IsNaN"}


def cases_for_targets(baseline: Baseline, settings: Settings) -> list[Case]:
    given = {name for name, _ in settings.inputs}
    own = [case for case in baseline.cases if case.name in given]
    generated = [case for case in baseline.cases if case.name not in given]
    if generated:
        on_defaults = (_on_defaults(case, baseline) for case in _expectable(generated, baseline))
        generated = [case for case in on_defaults if case]
    if generated and baseline.maker.is_light:
        generated += _at_the_edges(generated[0], baseline)
    return own + generated or list(baseline.cases)


def _expectable(generated: list[Case], baseline: Baseline) -> list[Case]:
    windows = Windows(baseline.program)
    roomy = [case for case in generated if case.about == PAST_EVERY_KERNEL]
    if not roomy:
        return [case for case in generated if _is_ordinary(case.feed, baseline) and windows.fit(case.feed)]
    # It takes pictures or sounds of any size, and the other feeds are far smaller than real ones.
    found = [case for case in roomy if windows.fit(case.feed)]
    finder = CaseFinder.asking(windows.answer, [])
    found += [replace(case, name="a batch") for case in finder.first_of_each([_roomy_batches(baseline)], "batch")]
    if len({str(describe_feed(case.feed)) for case in found}) < _SIZES:
        found += islice(finder.first_of_each(Series(baseline.maker).rescue_groups(), "further feed"), _SIZES)
    return found


def _is_ordinary(feed: Values, baseline: Baseline) -> bool:
    """Dims of one name are equal in it, and only a cache is empty."""
    caches = {port.name for port in with_role(baseline.maker.inputs, Role.CACHE)}
    arrays = arrays_in([value for name, value in feed.items() if name not in caches])
    return all(array.size for array in arrays) and honours_dim_names(baseline.model.proto, feed)


def _roomy_batches(baseline: Baseline) -> Group:
    """The verifier's roomy feeds have one row, and these have two."""
    maker = baseline.maker
    for plan in next(past_every_kernel(maker.circuit), []):
        yield from maker.at(planned_shapes(maker.inputs, replace(plan, batch=2)), "")


def _at_the_edges(like: Case, baseline: Baseline) -> Iterator[Case]:
    """Values at which kernels take short cuts. A model with learnt weights never sees loud ones."""
    masks = {port.name for port in with_role(baseline.maker.inputs, Role.MASK)}
    arrays = {name: value for name, value in like.feed.items() if isinstance(value, np.ndarray)}
    floats = {name: array for name, array in arrays.items() if is_float(array.dtype) and name not in masks}
    if not floats:
        return
    edges: dict[str, Callable[[np.ndarray], np.ndarray]] = {"a feed of zeros": np.zeros_like}
    if baseline.model.weight_bytes() < _LEARNT_BYTES:
        edges["a feed of ties"] = lambda values: np.round(2 * values) / 2
        edges["a loud feed"] = lambda values: _LOUD * values
        if _takes_infinities(baseline.program.circuit):
            edges["a feed with an infinity"] = _with_an_infinity
    for name, change in edges.items():
        feed = like.feed | {key: np.asarray(change(value), value.dtype) for key, value in floats.items()}
        with suppress(RunFailure):
            yield Case(name, (Run(feed, baseline.program.run(feed)),), feed)
    for feed in feeds_on_thresholds(baseline.program.circuit, like.feed):
        with suppress(RunFailure):
            yield Case(ON_A_THRESHOLD, (Run(feed, baseline.program.run(feed)),), feed)


def _takes_infinities(circuit: Circuit) -> bool:
    """Whether an infinity is an ordinary value to each node. In arithmetic each kernel makes NaN of it otherwise."""
    for node in circuit.nodes:
        makes_integers = node.op in ops.CASTS and "int" in circuit.dtype_name(node.outputs[0])  # which is undefined
        if node.op not in _AT_EASE_WITH_INFINITY or makes_integers:
            return False
    return True


def _with_an_infinity(values: np.ndarray) -> np.ndarray:
    """One, and negative, as a mask is. A softmax has no result for a positive one, or for a row of them."""
    changed = values.copy()
    changed.flat[:1] = -np.inf
    return changed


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
