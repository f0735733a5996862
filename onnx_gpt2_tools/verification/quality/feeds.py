"""Feeds like those that a model meets in use. Those that a result is judged on play no part in making it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from enum import Enum
from functools import cached_property
from itertools import chain

import numpy as np

from ...errors import RefusedError
from ...promise import Values
from ...protos.roles import Role, with_role
from ...report.record import FeedKind
from ...runtime.process import RunFailure
from ..cases import CaseFinder, Run
from ..feeds import sizes
from ..feeds.maker import Feed, FeedMaker, Group
from ..feeds.ordinary import Style
from ..feeds.sizes import Plan, Shapes
from ..judges.compare import arrays_in, is_float
from ..program import Program
from .text import Writer

_TOKENS = 384  # in one set, at an effort of 1
_SYNTHETIC_FEEDS, _TINY_FEEDS, _TINY_VALUES = 4, 32, 1024
_MAX_SETTINGS = 4  # so few floats are settings, such as a speed, and not data
_COMMON_SHARE = 0.25
_STYLES = [Style(integers="tame", padding="none", landmarks=True), Style(integers="tame")]


class Purpose(Enum):
    FIT = 1  # rounding is fitted to them
    TRIAL = 2  # layers are chosen by them
    JUDGE = 3


class Feeds:
    def __init__(self, program: Program, given: list[Values], only_given: bool) -> None:
        self._program, self._given, self._only_given = program, given, only_given
        self._maker = FeedMaker(program.source)
        self._maker.random = np.random.default_rng(1)  # the verifier's own feeds come from seed 0
        self.inputs = self._maker.inputs
        self._shapes: list[Shapes] = []  # those that last ran

    @cached_property
    def _writer(self) -> Writer | None:
        """None too where the user's own text is enough."""
        tokens = self._maker.tokens
        if tokens is None or (self._given and self._only_given):
            return None
        if sum(np.size(feed[tokens.name]) for feed in self._given) >= _TOKENS:
            return None
        return Writer.of(self._program, self.inputs)

    @property
    def kind(self) -> FeedKind:
        if self._given:
            return "given and sampled" if self._writer else "given"
        return "sampled" if self._writer else "synthetic"

    def make(self, purpose: Purpose, effort: int, share_given: bool, tell: Callable[[str], None]) -> Iterator[Run]:
        """With their answers, unless they are for fitting. Generated feeds are fresh each time.

        Without `share_given`, all the user's feeds are for this purpose.
        """
        feeds = self._halves[purpose is Purpose.JUDGE] if share_given else self._given
        if self._writer:
            feeds = [*feeds, *self._writer.feeds(_TOKENS * effort, tell)]
        if not feeds:
            yield from self._synthetic(effort)
        for feed in feeds:
            yield Run(feed, {} if purpose is Purpose.FIT else self._program.run(feed))

    def share_of_a_set(self, feeds: list[Values]) -> float:
        """How much these hold, as a share of what a generated set should."""
        if tokens := self._maker.tokens:
            return sum(np.size(feed[tokens.name]) for feed in feeds) / (0.9 * _TOKENS)
        firsts = (np.shape(next(arrays_in(list(feed.values())), ())) for feed in feeds)
        return sum(shape[0] if len(shape) > 1 else 1 for shape in firsts) / _SYNTHETIC_FEEDS

    def extreme(self, usual: list[Values]) -> list[Values]:
        """Loud, quiet and padded ones, as for an exact pass, to show how large values can get."""
        if self._given and self._only_given:
            return []
        feeds = [case.feed for case in self._finder().generated(self._maker, required=False)]
        if not (feeds and self._maker.tokens):
            return feeds
        return feeds + [self._with_common_tokens(feed, 1) for feed in (feeds[-1:] if self._writer else usual)]

    def _with_common_tokens(self, feed: Values, share: float) -> Values:
        """Vocabularies begin with special tokens and punctuation, at which a model's values are by far the largest."""
        random, changed = self._maker.random, {}
        for port in with_role(self.inputs, Role.TOKENS):
            if port.limit and isinstance(ids := feed.get(port.name), np.ndarray):
                common = np.floor((port.limit + 1) ** random.random(ids.shape)) - 1
                changed[port.name] = np.where(random.random(ids.shape) < share, common, ids).astype(ids.dtype)
        return feed | changed

    def _finder(self) -> CaseFinder:
        return CaseFinder(lambda feed: (Run(feed, self._program.run(feed)),), [])

    @cached_property
    def _halves(self) -> tuple[list[Values], list[Values]]:
        """The user's feeds, to choose by and to judge on. A single one is split by rows, or else imitated."""
        if len(self._given) != 1:
            return self._given[::2], self._given[1::2]
        [feed] = self._given
        with suppress(RunFailure):
            halves = [self._rows(feed, slice(start, None, 2)) for start in (0, 1)]
            if any(np.size(value) > np.size(halves[0][name]) for name, value in feed.items()):
                for half in halves:
                    self._program.run(half)
                return halves[:1], halves[1:]
        random = np.random.default_rng(0)
        data = {name: value for name, value in feed.items() if _is_data(value) and "mask" not in name}
        noisy = (
            {name: (value * random.normal(1, 0.05, value.shape)).astype(value.dtype) for name, value in data.items()}
            for _ in range(_SYNTHETIC_FEEDS if data else 0)
        )
        return [feed | other for other in noisy], [feed]

    def _rows(self, feed: Values, rows: slice) -> Values:
        batched = {
            port.name: port.batch_axis
            for port in self.inputs
            if isinstance(value := feed.get(port.name), np.ndarray)
            and value.ndim > port.batch_axis
            and value.shape[port.batch_axis] > 1
            and port.sizes[port.batch_axis] is None
        }
        return feed | {name: feed[name][(*[slice(None)] * axis, rows)] for name, axis in batched.items()}

    def _synthetic(self, effort: int) -> Iterator[Run]:
        finder, made, wanted = self._finder(), 0, _SYNTHETIC_FEEDS
        while made < wanted * effort:
            if (case := next(finder.first_of_each([self._alternatives(made)]), None)) is None:
                raise RefusedError("it runs on none of the generated feeds. Give real ones with --inputs FEED.npz.")
            yield case.runs[0]
            made += 1
            if self._maker.is_light and sum(map(np.size, case.feed.values())) <= _TINY_VALUES:
                wanted = _TINY_FEEDS

    def _alternatives(self, turn: int) -> Group:
        maker, tried = self._maker, list[Shapes]()
        for shapes in chain(self._shapes, (sizes.resolve(self.inputs, plan) for plan in self._plans())):
            if shapes not in tried and maker.fits(shapes):
                tried.append(shapes)
                self._shapes = [shapes]
                yield Feed(self._lifelike(maker.make(shapes, _STYLES[turn % 2], turn)))
        self._shapes = []
        yield from chain.from_iterable(chain(maker.groups(), maker.rescue_groups()))

    def _lifelike(self, feed: Values) -> Values:
        tokens, random = self._maker.tokens, self._maker.random
        for port in (port for port in self.inputs if port.role is Role.OTHER):
            if not isinstance(value := feed.get(port.name), np.ndarray):
                continue
            if value.ndim == 4 and is_float(value.dtype):
                feed[port.name] = _picture(value, random)
            elif tokens and value.ndim == 1 and is_float(value.dtype) and value.size <= _MAX_SETTINGS:
                feed[port.name] = np.asarray(random.uniform(0.7, 1, value.shape), value.dtype)
            elif tokens and value.ndim == 1 and "len" in port.name:
                feed[port.name] = np.full_like(value, feed[tokens.name].shape[1])
        return self._with_common_tokens(feed, _COMMON_SHARE)

    def _plans(self) -> Iterator[Plan]:
        """Larger sizes than an exact check needs, since a mean is wanted."""
        maker = self._maker
        if not maker.tokens:
            smallest = sizes.resolve(self.inputs, Plan(1, (1,)))
            if sizes.resolve(self.inputs, Plan(1, (2,))) != smallest:
                yield from next(sizes.past_every_kernel(maker.circuit), ())
            row = sum(int(np.prod(shape)) for shape in sizes.resolve(self.inputs, Plan(1, (16,))).values())
            yield Plan(max(1, min(64, (1 << 15) // max(1, row))), (16,))
        yield from sizes.fallbacks(Plan(4, (32, 24, 16), past=8))
        yield from sizes.rescues([], 0)


def _is_data(value: object) -> bool:
    return isinstance(value, np.ndarray) and is_float(value.dtype) and value.size > _MAX_SETTINGS


def _picture(noise: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Patches of every size, as in a photograph. White noise would average out in the first layers."""
    is_spatial = [axis > 0 and size >= 16 for axis, size in enumerate(noise.shape)]
    layers = [noise / 3]
    for patch in (2, 4, 8, 16, 32, 64):
        places = [np.arange(size) // (patch if spatial else 1) for size, spatial in zip(noise.shape, is_spatial)]
        shape = [-(-size // patch) if spatial else size for size, spatial in zip(noise.shape, is_spatial)]
        layers.append(random.standard_normal(shape, np.float32)[np.ix_(*places)])
    return (sum(layers) / np.sqrt(6)).astype(noise.dtype)
