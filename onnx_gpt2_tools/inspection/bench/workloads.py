"""Feeds like those that a model meets in use, the same for every model of a comparison.

An entrant is one of those models. A workload is one job, such as a prompt of 128 tokens, with a feed for each entrant.
"""

from __future__ import annotations

import math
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
from ...signature import names
from ...signature.lookups import lookups
from ...signature.roles import Input, Role, find_mask, with_role
from ...signature.sizes import FeedShapes, Plan, past_length, planned_shapes
from ...verification.feeds import sizes
from ...verification.feeds.ordinary import TAME_STYLES, UNPADDED_STYLE, Style
from .entrants import Entrant, incomparable

# In tokens.
_SHORT_TEXT = 16
_TEXT = 128
_PADDED_TEXT = 64
_SHORT_CACHE = 64
_LONG_CACHE = 1024
_POWERS_OF_TWO = [2**power for power in range(11)]  # up to the long cache: what to fall back on
_CONTEXT = (128,) * 8  # for the other dims of a text model, such as an encoder's length

_PADDED_ROWS = 4  # of the batch that is timed with padding

# Common sizes, in the order in which they are tried.
_IMAGES = [(224, 224), (256, 256), (512, 512), (640, 640), (48, 320), (32, 320), (64, 64), (32, 32), (28, 28)]
_SAMPLE_RATE = 16_000
_SAMPLES = [_SAMPLE_RATE, 512, 256]
_FRAMES = [256, 3000, 128]

_FEEDS_PER_SOURCE = 3  # of a folder or a file of many, since each is timed for seconds
_MAX_SETTINGS = 4  # so few floats are settings, such as a speed, and not data


class Workload(NamedTuple):
    name: str
    feeds: list[Values]  # one for each model


Alternatives = Iterator[Workload]  # of which the first that every model runs on is timed


def read_given(inputs: Inputs, tokenizer: object, entrants: Sequence[Entrant]) -> UserData:
    """A feed may hold the inputs of every model. Text is made into feeds for the one that takes most."""
    taken = set().union(*map(_input_names, entrants))
    fullest = max(entrants, key=lambda entrant: len(entrant.inputs))
    return read_inputs(inputs, fullest.snapshot, tokenizer, _taking_any_of(taken), _FEEDS_PER_SOURCE)


def _input_names(entrant: Entrant) -> set[str]:
    return {info.name for info in protos.feedable_inputs(entrant.snapshot.proto)}


def given_workload(feed: GivenFeed, entrants: Sequence[Entrant]) -> Workload:
    """Each model takes the values that it has inputs for, by name or as another model's counterpart."""
    label = feed.label.removeprefix("given ")
    given = feed.values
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


def _taking_any_of(inputs: set[str]) -> onnx.ModelProto:
    anything = onnx.helper.make_optional_type_proto(onnx.TypeProto())
    infos = [onnx.helper.make_value_info(name, anything) for name in sorted(inputs)]
    return onnx.ModelProto(graph=onnx.GraphProto(input=infos))


def usual_workloads(entrants: Sequence[Entrant]) -> list[Alternatives]:
    if len({entrant.tokens is None for entrant in entrants}) > 1:
        raise incomparable(entrants)
    ports = [entrant.pinned_by(entrants) for entrant in entrants]
    first = entrants[0]
    main = next((port for port in ports[0] if first.main and port.name == first.main.name), None)
    fixed_batch = main.sizes[0] if main and main.sizes else None
    batch = fixed_batch or 1
    groups = _text_plans(entrants) if first.tokens else [_other_plans(first, main)]
    workloads = [_alternatives(entrants, ports, (replace(plan, batch=batch) for plan in plans)) for plans in groups]
    if all(entrant.tokens and _padding_mask(entrant) for entrant in entrants):
        texts = [plan for plans in groups for plan in plans if 1 < plan.lengths[0] <= _PADDED_TEXT]
        texts.sort(key=lambda plan: plan.lengths[0], reverse=True)
        batches = (replace(plan, batch=rows) for plan in texts for rows in (fixed_batch or _PADDED_ROWS, batch))
        workloads.append(_padded(entrants, _alternatives(entrants, ports, batches)))
    return workloads


def _padding_mask(entrant: Entrant) -> Input | None:
    mask = find_mask(entrant.inputs)
    return mask if mask and len(mask.sizes) == 2 else None


def _padded(entrants: Sequence[Entrant], unpadded: Alternatives) -> Alternatives:
    """The same texts, padded on the right. Their lengths are spread evenly, so half of the tokens are real."""
    for workload in unpadded:
        feeds = []
        for entrant, feed in zip(entrants, workload.feeds):
            mask = _padding_mask(entrant)
            assert mask is not None
            rows, length = feed[mask.name].shape
            real_counts = np.ceil(length * (np.arange(rows) + 0.5) / rows)
            is_real = np.arange(length) < real_counts[:, None]
            feeds.append(feed | {mask.name: is_real.astype(mask.dtype)})
        yield Workload(f"{workload.name}, half padding", feeds)


def _text_plans(entrants: Sequence[Entrant]) -> list[list[Plan]]:
    """A table's rows may be the position limit, less an offset. Only a run tells, unless an input indexes it."""
    limits = [port.limit for entrant in entrants for port in with_role(entrant.inputs, Role.POSITIONS) if port.limit]
    tables = {table.rows for entrant in entrants for table in lookups(flattened(entrant.snapshot.proto))}
    pinned = [entrant.tokens.sizes[1] for entrant in entrants if entrant.tokens and entrant.tokens.sizes[1]]

    def totals(wanted: int) -> list[int]:
        """Lengths of the whole text to try, the longest first."""
        after_offset = [rows - 2 for rows in tables]  # RoBERTa's and OPT's positions begin at the third row
        longest = min([wanted, *limits])
        found = {wanted, *limits, *tables, *after_offset, *_POWERS_OF_TWO}
        return sorted((total for total in found if 0 < total <= longest), reverse=True)

    def texts(wanted: int) -> list[Plan]:
        return [Plan(1, (total, *_CONTEXT)) for total in (*pinned, *totals(wanted))]

    def steps(past: int) -> list[Plan]:
        return [Plan(1, (1, *_CONTEXT), total - 1) for total in totals(past + 1)]

    if not any(entrant.has_cache for entrant in entrants):
        return [texts(_SHORT_TEXT), texts(_TEXT)]
    prompts = [] if 1 in pinned else [texts(_TEXT)]
    return [*prompts, steps(_SHORT_CACHE), steps(_LONG_CACHE)]


def _other_plans(entrant: Entrant, main: Input | None) -> Iterator[Plan]:
    """An image, a second of sound or some frames, by the main input's rank. Then whatever the verifier would try."""
    dims = main.sizes if main and main.dims is not None else ()
    free = dims[1:].count(None)
    if len(dims) == 4 and free > 1:
        channel_choices = [(3,), (1,)] if free == 3 else [()]
        for image in _IMAGES:
            yield from (Plan(1, (*channels, *image)) for channels in channel_choices)
    elif len(dims) in (2, 3):
        width = math.prod(filter(None, dims[1:]))
        is_waveform = width <= 2 and free == 1
        yield from (Plan(1, (length,)) for length in (_SAMPLES if is_waveform else _FRAMES))
    if len(dims) == 4:
        yield Plan(1, (224,))
    yield Plan(1, (32,))
    if not dims:
        yield Plan(1, (3, *_IMAGES[0]), rank=4)
    yield from sizes.rescues(entrant.snapshot.proto)
    yield from sizes.fallbacks(Plan(1, (3,)))


def _alternatives(entrants: Sequence[Entrant], ports: list[list[Input]], plans: Iterable[Plan]) -> Alternatives:
    tried: list[list[FeedShapes]] = []
    for plan in chain.from_iterable(map(_variants, plans)):
        # Without a cache, the next token costs a run on the whole text.
        whole = replace(plan, lengths=(plan.past + plan.lengths[0], *plan.lengths[1:]), past=0)
        shapes = [planned_shapes(own, plan if entrant.has_cache else whole) for entrant, own in zip(entrants, ports)]
        fits = all(entrant.maker.fits(own) for entrant, own in zip(entrants, shapes))
        if not fits or shapes in tried:
            continue
        is_same_work = len(set(map(_work, entrants, shapes))) == 1
        if is_same_work:
            tried.append(shapes)
            yield Workload(_name(entrants, shapes), _feeds(entrants, shapes, UNPADDED_STYLE))
    for style in TAME_STYLES:  # it may be the values that a model rejects
        yield from (Workload(_name(entrants, shapes), _feeds(entrants, shapes, style)) for shapes in tried[:1])


def _variants(plan: Plan) -> Iterator[Plan]:
    """The same sizes, with the dims tied in each way that a model may need."""
    yield plan
    yield replace(plan, mask_as_declared=True)
    yield replace(plan, with_states=True)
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
    batch, total = _work(entrant, own)
    past = _past(entrant, own)
    is_one_token = total - past == 1
    text = "1 token" if is_one_token else f"{total - past:,} tokens"
    if past:
        text = f"{'step' if is_one_token else text} at a cache of {past:,}"
    elif entrant.has_cache:
        text = f"prompt of {text}"
    return text if batch == 1 else f"{text}, batch of {batch}"


def _feeds(entrants: Sequence[Entrant], shapes: list[FeedShapes], style: Style) -> list[Values]:
    """Later models get the first one's values wherever those fit, since a model's time may depend on them."""
    feeds = [_feed(entrant, own, style) for entrant, own in zip(entrants, shapes)]
    for entrant, feed in zip(entrants[1:], feeds[1:]):
        for port in entrant.inputs:
            twin = entrants[0].counterpart(port, entrant)
            own = feed.get(port.name)
            first = feeds[0].get(twin.name) if twin and twin.limit == port.limit else None
            if isinstance(first, np.ndarray) and isinstance(own, np.ndarray) and first.shape == own.shape:
                feed[port.name] = first.astype(own.dtype, copy=False) if first.ndim else own
    return feeds


def _feed(entrant: Entrant, shapes: FeedShapes, style: Style) -> Values:
    feed = entrant.maker.make(shapes, style, np.random.default_rng(0))
    if style is not UNPADDED_STYLE:
        return feed
    for port in with_role(entrant.inputs, Role.OTHER):
        drawn = feed.get(port.name)
        if isinstance(drawn, np.ndarray) and port is not entrant.main:
            setting = _usual_setting(port.name, drawn, entrant, shapes)
            if setting is not None:
                feed[port.name] = np.full_like(drawn, setting)
    return feed


def _usual_setting(name: str, drawn: np.ndarray, entrant: Entrant, shapes: FeedShapes) -> int | None:
    """What an input holds in use, if it is one that decides how much work a run is. None for any other."""
    kind = drawn.dtype.kind
    if kind == "b" and names.suggests_cache_switch(name):
        return _past(entrant, shapes) > 0
    if kind in "iu" and drawn.ndim <= 1 and names.suggests_length(name) and entrant.main:
        free_sizes = [size for size, fixed in zip(_work(entrant, shapes), entrant.main.sizes) if fixed is None]
        return max(free_sizes, default=None)
    if kind in "iu" and drawn.size == 1 and names.suggests_sample_rate(name):
        return _SAMPLE_RATE
    if kind == "f" and drawn.size <= _MAX_SETTINGS:
        return 1
    return None
