"""The feeds that every model is tried on.

Models rarely say which sizes and values they take, so feeds come in groups of alternatives. The caller runs a group's
feeds until one works. Each group has a turn, its number in the series, which picks its style and its switches.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from ...signature.sizes import FeedShapes, Plan, planned_shapes
from . import sizes
from .maker import CannotGenerate, Feed, FeedMaker, Group
from .ordinary import TAME_STYLES, style_of_turn

# The length of the one long feed.
_LONG_TEXT = 300  # past what a byte counts, and past windows of 128 or 256 tokens
_LONG_DIM = 37  # outside text, where several dims may take it
_LONG_IF_HEAVY = 33

PAST_EVERY_KERNEL = "sizes that reach every kernel"  # what such a feed is said to be about
_TAMED_SHAPES = 2  # how many of a group's shapes are tried again with tame values


class Series:
    """Its feeds are drawn one after another from one seed, so make a new series for each use."""

    def __init__(self, maker: FeedMaker) -> None:
        self._maker = maker
        self._random = np.random.default_rng(0)

    def groups(self) -> Iterator[Group]:
        """Raises CannotGenerate."""
        self._maker.refuse_if_too_large()
        plans = self._usual_plans()
        roomy = self._shapes(plans[1])  # no free dim is 1 in it
        for turn, plan in enumerate(self._affordable(plans, roomy)):
            yield self._alternatives([*sizes.fallbacks(plan), *self._plans_for_landmarks(turn)], turn)
        if self._maker.tokens is None:
            yield from self._groups_beyond_text(roomy)

    def rescue_groups(self) -> Iterator[Group]:
        """For a model that ran on none of the usual sizes."""
        for turn in range(sizes.RESCUE_VARIATIONS):
            yield self._alternatives(sizes.rescues(self._maker.model.proto, turn), turn)

    def empty_feeds(self) -> Iterator[Feed]:
        """With one dim at 0. No text is empty, and ONNX Runtime is too apt to crash for a heavy model to be tried."""
        if self._maker.tokens or not self._maker.is_light:
            return
        seen = [self._shapes(Plan(2, (3,)))]  # what a plan gives if the dim that it empties is not free
        for plan in (Plan(0, (3,)), Plan(2, (0, 3, 3, 3))):
            shapes = self._shapes(plan)
            if shapes not in seen:
                seen.append(shapes)
                with suppress(CannotGenerate):
                    yield from self._maker.at(shapes, "an empty input", self._random)

    def _shapes(self, plan: Plan) -> FeedShapes:
        return planned_shapes(self._maker.inputs, plan)

    def _usual_plans(self) -> list[Plan]:
        maker = self._maker
        if maker.tokens is None:
            return sizes.plans(_LONG_DIM if maker.is_light else _LONG_IF_HEAVY)
        plans = sizes.plans(_LONG_TEXT if maker.is_light else _LONG_IF_HEAVY)
        return [replace(plan, rank=2) for plan in plans]

    def _affordable(self, plans: list[Plan], roomy: FeedShapes) -> list[Plan]:
        """More of them where runs are cheap, and fewer where they are slow."""
        maker = self._maker
        if not maker.inputs or (maker.is_costly and not maker.switches):
            if roomy == maker.smallest_shapes:  # no dim is free
                return plans[:1]
            return [replace(plans[0], batch=1), replace(plans[1], batch=2)]
        if maker.is_light or maker.switches:
            # With an odd number of plans, the second round gives each of them the other value of every bool.
            return plans + [sizes.with_other_parity(plan) for plan in plans]
        return plans

    def _plans_for_landmarks(self, turn: int) -> Iterable[Plan]:
        """A value that the graph looks for may pick a branch that needs sizes of its own."""
        if style_of_turn(turn).landmarks and any(self._maker.sought.values()):
            return sizes.rescues(self._maker.model.proto, turn)
        return ()

    def _groups_beyond_text(self, roomy: FeedShapes) -> Iterator[Group]:
        for shapes in sizes.mislabelled(self._maker.inputs, roomy):
            yield self._maker.at(shapes, "unequal sizes for dims of one name", self._random)
        has_free_lengths = self._shapes(Plan(1, (2,))) != self._maker.smallest_shapes
        if has_free_lengths:
            for turn, plans in enumerate(sizes.past_every_kernel(self._maker.circuit)):
                yield self._alternatives(plans, turn, PAST_EVERY_KERNEL)

    def _alternatives(self, plans: Iterable[Plan], turn: int, about: str = "") -> Group:
        tried: list[FeedShapes] = []
        for plan in plans:
            shapes = self._shapes(plan)
            if shapes not in tried and self._maker.fits(shapes):
                tried.append(shapes)
                yield Feed(self._maker.make(shapes, style_of_turn(turn), self._random, turn), about)
        for style in TAME_STYLES:  # it may be the values that the model rejects
            for shapes in tried[:_TAMED_SHAPES]:
                yield Feed(self._maker.make(shapes, style, self._random, turn), about)
