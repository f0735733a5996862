"""Feeds like those that a model meets in use, the same for every model of a comparison."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

from ... import protos
from ...errors import InputError
from ...inputs.fitting import fit_feed
from ...inputs.sources import GivenFeed, Inputs, UserData, read_inputs
from ...promise import Values
from ...protos.functions import flattened
from ...signature.roles import Input, Role, lookups, with_role
from ...signature.sizes import FeedShapes, Plan, past_length, planned_shapes
from ...verification.feeds import sizes
from ...verification.feeds.ordinary import TAME_STYLES, Style
from .entrants import Entrant, incomparable

_SHORT_TEXT, _TEXT, _SHORT_CACHE, _LONG_CACHE = 16, 128, 64, 1024
_CONTEXT = (128,) * 8  # for the other dims of a text model, such as an encoder's length
_IMAGES = [(224, 224), (256, 256), (512, 512), (640, 640), (48, 320), (32, 320), (64, 64), (32, 32), (28, 28)]
_SAMPLES, _FRAMES = [16_000, 512, 256], [256, 3000, 128]
_FEEDS_PER_SOURCE = 3  # of a folder or a file of many, since each is timed for seconds
_MAX_SETTINGS = 4  # so few floats are settings, such as a speed, and not data
_STYLE = Style(integers="tame", padding="none", landmarks=True)


class Workload(NamedTuple):
    name: str
    feeds: list[Values]  # one for each model


Choices = Iterator[Workload]  # alternatives, of which the first that every model runs on is timed


def read_given(inputs: Inputs, tokenizer: object, entrants: Sequence[Entrant]) -> UserData:
    """A feed may hold the inputs of every model. Text is made into feeds for the one that takes most."""
    names = set().union(*map(_input_names, entrants))
    fullest = max(entrants, key=lambda entrant: len(entrant.inputs))
    return read_inputs(inputs, fullest.snapshot, tokenizer, _taking_any_of(names), _FEEDS_PER_SOURCE)


def _input_names(entrant: Entrant) -> set[str]:
    return {info.name for info in protos.feedable_inputs(entrant.snapshot.proto)}


def given_workload(feed: GivenFeed, entrants: Sequence[Entrant]) -> Workload:
    """Each model takes the values that it has inputs for, by name or as another model's counterpart."""
    label, given = feed.label.removeprefix("given "), feed.values
    feeds = []
    for entrant in entrants:
        twins = ((port, other.counterpart(port, entrant)) for port in entrant.inputs for other in entrants)
        values = {port.name: given[twin.name] for port, twin in twins if twin and twin.name in given}
        values |= {name: value for name, value in given.items() if name in _input_names(entrant)}
        feeds.append(fit_feed(values, entrant.snapshot.proto, f"{label}, for {entrant.label},"))
    work = {_work(entrant, _shapes_of(feed)) for entrant, feed in zip(entrants, feeds)}
    if len(work) > 1:
        raise InputError(f"{label} does not give these models the same work, as when only one of them takes its cache.")
    return Workload(Path(label).name, feeds)


def _taking_any_of(names: set[str]) -> onnx.ModelProto:
    anything = onnx.helper.make_optional_type_proto(onnx.TypeProto())
    inputs = [onnx.helper.make_value_info(name, anything) for name in sorted(names)]
    return onnx.ModelProto(graph=onnx.GraphProto(input=inputs))


def usual_workloads(entrants: Sequence[Entrant]) -> list[Choices]:
    if len({entrant.tokens is None for entrant in entrants}) > 1:
        raise incomparable(entrants)
    ports = [entrant.pinned_by(entrants) for entrant in entrants]
    main = next((port for port in ports[0] if entrants[0].main and port.name == entrants[0].main.name), None)
    batch = (main and main.sizes and main.sizes[0]) or 1
    groups = _text_plans(entrants) if entrants[0].tokens else [_other_plans(entrants[0], main)]
    return [_choices(entrants, ports, (replace(plan, batch=batch) for plan in plans)) for plans in groups]


def _text_plans(entrants: Sequence[Entrant]) -> list[list[Plan]]:
    """A table's rows may be the position limit, less an offset. Only a run tells, unless an input indexes it."""
    limits = [port.limit for entrant in entrants for port in with_role(entrant.inputs, Role.POSITIONS) if port.limit]
    tables = {table.rows for entrant in entrants for table in lookups(flattened(entrant.snapshot.proto))}
    pinned = [entrant.tokens.sizes[1] for entrant in entrants if entrant.tokens and entrant.tokens.sizes[1]]

    def totals(wanted: int) -> list[int]:
        found = {wanted, *limits, *tables, *(rows - 2 for rows in tables), *(2**power for power in range(11))}
        return sorted((total for total in found if 0 < total <= min([wanted, *limits])), reverse=True)

    def texts(wanted: int) -> list[Plan]:
        return [Plan(1, (total, *_CONTEXT)) for total in (*pinned, *totals(wanted))]

    if not any(entrant.has_cache for entrant in entrants):
        return [texts(_SHORT_TEXT), texts(_TEXT)]
    steps = [[Plan(1, (1, *_CONTEXT), total - 1) for total in totals(past + 1)] for past in (_SHORT_CACHE, _LONG_CACHE)]
    return steps if 1 in pinned else [texts(_TEXT), *steps]


def _other_plans(entrant: Entrant, main: Input | None) -> Iterator[Plan]:
    """An image, a second of sound or some frames, by the main input's rank. Then whatever the verifier would try."""
    dims = main.sizes if main and main.dims is not None else ()
    free = dims[1:].count(None)
    if len(dims) == 4 and free > 1:
        for image in _IMAGES:
            yield from (Plan(1, (*channels, *image)) for channels in ([(3,), (1,)] if free == 3 else [()]))
    elif len(dims) in (2, 3):
        is_waveform = math.prod(filter(None, dims[1:])) <= 2 and free == 1
        yield from (Plan(1, (length,)) for length in (_SAMPLES if is_waveform else _FRAMES))
    yield from (Plan(1, (length,)) for length in (224, 32)[len(dims) != 4 :])
    if not dims:
        yield Plan(1, (3, *_IMAGES[0]), rank=4)
    yield from sizes.rescues(entrant.snapshot.proto)
    yield from sizes.fallbacks(Plan(1, (3,)))


def _choices(entrants: Sequence[Entrant], ports: list[list[Input]], plans: Iterable[Plan]) -> Choices:
    tried: list[list[FeedShapes]] = []
    for plan in chain.from_iterable(map(_variants, plans)):
        # Without a cache, the next token costs a run on the whole text.
        whole = replace(plan, lengths=(plan.past + plan.lengths[0], *plan.lengths[1:]), past=0)
        shapes = [planned_shapes(own, plan if entrant.has_cache else whole) for entrant, own in zip(entrants, ports)]
        fits = all(entrant.maker.fits(own) for entrant, own in zip(entrants, shapes))
        if fits and shapes not in tried and len(set(map(_work, entrants, shapes))) == 1:
            tried.append(shapes)
            yield Workload(_name(entrants, shapes), _feeds(entrants, shapes, _STYLE))
    for style in TAME_STYLES:  # it may be the values that a model rejects
        yield from (Workload(_name(entrants, shapes), _feeds(entrants, shapes, style)) for shapes in tried[:1])


def _variants(plan: Plan) -> Iterator[Plan]:
    yield from (plan, replace(plan, mask_as_declared=True), replace(plan, with_states=True))
    yield replace(plan, by_axis=True)
    if plan.past:  # an encoder's keys count as a cache, and its mask must be as long as they are
        yield replace(plan, lengths=(plan.lengths[0], *[plan.past] * len(_CONTEXT)), mask_as_declared=True)


def _shapes_of(feed: Values) -> FeedShapes:
    return {name: getattr(value, "shape", ()) for name, value in feed.items()}


def _work(entrant: Entrant, shapes: FeedShapes) -> tuple[int, ...]:
    """What must be equal for times to be compared: the main input's shape, with the cache counted as text."""
    shape = shapes.get(entrant.main.name, ()) if entrant.main else ()
    return (shape[0], shape[1] + _past(entrant, shapes)) if entrant.tokens and len(shape) > 1 else shape


def _past(entrant: Entrant, shapes: FeedShapes) -> int:
    caches = [
        port for port in with_role(entrant.inputs, Role.CACHE) if len(shapes.get(port.name, ())) == len(port.sizes)
    ]
    return past_length(caches, shapes) if entrant.has_cache else 0


def _name(entrants: Sequence[Entrant], shapes: list[FeedShapes]) -> str:
    entrant, own = max(zip(entrants, shapes), key=lambda pair: pair[0].has_cache)
    if entrant.tokens is None:
        return f"{entrant.main.name} {list(own[entrant.main.name])}" if entrant.main else "no input"
    (batch, total), past = _work(entrant, own), _past(entrant, own)
    text = f"{total - past:,} token{'s' * (total - past != 1)}"
    if entrant.has_cache:
        text = f"{'step' if total - past == 1 else text} at a cache of {past:,}" if past else f"prompt of {text}"
    return text if batch == 1 else f"{text}, batch of {batch}"


def _feeds(entrants: Sequence[Entrant], shapes: list[FeedShapes], style: Style) -> list[Values]:
    """Later models get the first one's values wherever those fit, since a model's time may depend on them."""
    feeds = [_feed(entrant, own, style) for entrant, own in zip(entrants, shapes)]
    for entrant, feed in zip(entrants[1:], feeds[1:]):
        for port in entrant.inputs:
            twin, own = entrants[0].counterpart(port, entrant), feed.get(port.name)
            first = feeds[0].get(twin.name) if twin and twin.limit == port.limit else None
            if isinstance(first, np.ndarray) and isinstance(own, np.ndarray) and first.shape == own.shape:
                feed[port.name] = first.astype(own.dtype, copy=False) if first.ndim else own
    return feeds


def _feed(entrant: Entrant, shapes: FeedShapes, style: Style) -> Values:
    feed, main = entrant.maker.make(shapes, style, np.random.default_rng(0)), entrant.main
    free = [size for size, fixed in zip(_work(entrant, shapes), main.sizes if main else ()) if fixed is None]
    for port in with_role(entrant.inputs, Role.OTHER) if style is _STYLE else ():
        value, name = feed.get(port.name), port.name.lower()
        if not isinstance(value, np.ndarray) or port is entrant.main:
            continue
        if value.dtype.kind == "b" and "cache" in name:  # a merged decoder's switch
            feed[port.name] = np.full_like(value, _past(entrant, shapes) > 0)
        elif value.dtype.kind in "iu" and value.ndim <= 1 and "len" in name and free:
            feed[port.name] = np.full_like(value, max(free))
        elif value.dtype.kind in "iu" and value.size == 1 and re.fullmatch("sr|sampl(e|ing)_rate", name):
            feed[port.name] = np.full_like(value, _SAMPLES[0])
        elif value.dtype.kind == "f" and value.size <= _MAX_SETTINGS:
            feed[port.name] = np.ones_like(value)
    return feed
