"""Seeded feeds that exercise a model without help from its user."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import onnx

from ... import protos
from ...errors import RefusedError
from ...promise import Values
from ...signature.roles import Input, Role, describe_inputs, token_input, with_role
from ...signature.sizes import FeedShapes, Plan, past_length, planned_shapes
from ...storage.snapshot import Snapshot
from ...text import byte_size
from ..circuit import Circuit
from ..judges.compare import is_float
from . import sizes
from .attributes import vocabulary
from .ordinary import STYLES, TAME_STYLES, Ordinary, Style
from .pullback import landmarks

MAX_FEED_BYTES = 256 << 20
_LIGHT_WEIGHT_BYTES = 32 << 20  # below it a run costs next to nothing, so there are more and longer ones
_COSTLY = 1e12  # a feed's bytes times the weights': a run then takes a good part of a second
_MAX_OVERRIDE_BYTES = 1 << 20


class CannotGenerate(RefusedError):
    """No feed can be made that the model runs on."""


class Feed(NamedTuple):
    values: Values
    about: str = ""  # what sets it apart


Group = Iterator[Feed]  # alternatives, of which the first that the model runs on is the one to keep


class FeedMaker:
    def __init__(self, model: Snapshot) -> None:
        self.inputs = describe_inputs(model.proto)
        self.tokens = token_input(self.inputs)
        self.random = np.random.default_rng(0)
        self._model, self.weight_bytes = model, model.weight_bytes()
        self._smallest = planned_shapes(self.inputs, Plan(1, (1,)))
        caches = {port.name for port in with_role(self.inputs, Role.CACHE)}  # no weight is applied to them
        work = self._bytes({name: shape for name, shape in self._smallest.items() if name not in caches})
        self._is_costly = work * self.weight_bytes > _COSTLY
        self.is_light = self.weight_bytes < _LIGHT_WEIGHT_BYTES and not self._is_costly
        self._switches = [
            port.name
            for port in self.inputs
            if port.type.tensor_type.elem_type == onnx.TensorProto.BOOL or port.type.HasField("optional_type")
        ]

    @cached_property
    def circuit(self) -> Circuit:
        return Circuit(self._model)

    @cached_property
    def _named(self) -> dict[str, list[Any]]:
        """For each input of integers or strings, what the graph looks for in it."""
        ports = [
            port for port in self.inputs if port.role is Role.OTHER and "float" not in protos.describe_type(port.type)
        ]
        if not ports:
            return {}
        words = vocabulary(self.circuit, self.circuit.nodes)
        numbers = landmarks(
            self.circuit, (node for node in self.circuit.nodes if node.op == "Equal"), self.circuit.inputs
        )
        return {
            port.name: [word for word in words if isinstance(word, str)]
            if "string" in protos.describe_type(port.type)
            else [*numbers.get(port.name, ()), *(word for word in words if isinstance(word, int))]
            for port in ports
        }

    def groups(self) -> Iterator[Group]:
        plans = sizes.plans(long=(300 if self.tokens else 37) if self.is_light else 33)
        if self.tokens:
            plans = [replace(plan, rank=2) for plan in plans]
        self._check_size(self._smallest)
        # With an odd number of plans, the second round gives each of them the other value of every bool.
        if self.inputs and (self.is_light or self._switches):
            plans += [sizes.with_other_parity(plan) for plan in plans]
        usual = planned_shapes(self.inputs, plans[1])
        if not self.inputs or (self._is_costly and not self._switches):
            plans = plans[:1] if self._smallest == usual else [replace(plans[0], batch=1), replace(plans[1], batch=2)]
        for turn, plan in enumerate(plans):
            yield self._alternatives([*sizes.fallbacks(plan), *self._for_landmarks(turn)], turn)
        if self.tokens is None:
            yield from self._beyond_text(usual)

    def _for_landmarks(self, turn: int) -> Iterable[Plan]:
        """A branch that such a value picks may need sizes of its own."""
        return self._rescues(turn) if STYLES[turn % len(STYLES)].landmarks and any(self._named.values()) else ()

    def _beyond_text(self, usual: FeedShapes) -> Iterator[Group]:
        for shapes in sizes.mislabelled(self.inputs, usual):
            yield self.at(shapes, "unequal sizes for dims of one name")
        if planned_shapes(self.inputs, Plan(1, (2,))) != self._smallest:  # more than the batch is free
            for turn, alternatives in enumerate(sizes.past_every_kernel(self.circuit)):
                yield self._alternatives(alternatives, turn, "sizes that reach every kernel")

    def empty_feeds(self) -> Iterator[Feed]:
        """With one dim at 0. No text is empty, and ONNX Runtime is too apt to crash for a heavy model to be tried."""
        plans = [] if self.tokens or not self.is_light else [Plan(0, (3,)), Plan(2, (0, 3, 3, 3))]
        for shapes in {
            str(shapes): shapes for shapes in (planned_shapes(self.inputs, plan) for plan in plans)
        }.values():
            if shapes != planned_shapes(self.inputs, Plan(2, (3,))):
                with suppress(CannotGenerate):
                    yield from self.at(shapes, "an empty input")

    def is_left_padded(self, feed: Values) -> bool:
        masks = (feed[port.name] for port in with_role(self.inputs, Role.MASK) if port.name in feed)
        return any(mask.size and not mask[..., 0].all() for mask in masks)

    def rescue_groups(self) -> Iterator[Group]:
        """For a model that ran on none of the usual sizes."""
        return (self._alternatives(self._rescues(turn), turn) for turn in range(3))

    def _rescues(self, turn: int) -> Iterator[Plan]:
        weights = self._model.proto.graph.initializer
        return sizes.rescues([dim for tensor in weights[:8] for dim in tensor.dims[:2] if 1 < dim <= 4096], turn % 3)

    def _alternatives(self, plans: Iterable[Plan], turn: int, about: str = "") -> Group:
        tried: list[FeedShapes] = []
        for plan in plans:
            if (shapes := planned_shapes(self.inputs, plan)) not in tried and self.fits(shapes):
                tried.append(shapes)
                yield Feed(self.make(shapes, STYLES[turn % len(STYLES)], turn), about)
        for style in TAME_STYLES:  # it may be the values that the model rejects
            yield from (Feed(self.make(shapes, style, turn), about) for shapes in tried[:2])

    def at(self, shapes: FeedShapes, about: str) -> Group:
        """Plain values and no padding, at these sizes."""
        if self.fits(shapes):
            yield Feed(self.make(shapes, replace(STYLES[0], padding="none")), about)

    def _bytes(self, shapes: FeedShapes) -> int:
        widths = {port.name: protos.BIT_WIDTHS.get(port.type.tensor_type.elem_type, 64) for port in self.inputs}
        return sum(math.prod(filter(None, shape)) * max(widths[name], 32) // 8 for name, shape in shapes.items())

    def fits(self, shapes: FeedShapes) -> bool:
        return self._bytes(shapes) <= MAX_FEED_BYTES and all(len(shape) <= 32 for shape in shapes.values())

    def _check_size(self, smallest: FeedShapes) -> None:
        if not self.fits(smallest):
            raise CannotGenerate(
                f"The model cannot be verified: its smallest feed takes {byte_size(self._bytes(smallest))}, and "
                f"generated feeds are limited to {MAX_FEED_BYTES >> 20} MiB and 32 dims. "
                "Give a feed with --inputs FEED.npz, or skip verification with --no-verify."
            )

    def make(self, shapes: FeedShapes, style: Style, turn: int = 0) -> Values:
        """From turn to turn, the switches are all off, then all on, then in patterns in which any two differ."""
        ordinary = Ordinary(style, self.random, past_length(self.inputs, shapes))
        on = {name for index, name in enumerate(self._switches) if (turn & 2 * index + 1).bit_count() % 2}
        feed = {}
        for port in self.inputs:
            if not port.type.HasField("optional_type") or port.name in on:
                feed[port.name] = self._value(port, shapes[port.name], ordinary, port.name in on, 2 + turn % 2)
        return feed | (self._overrides(style) if style.overrides else {})

    def _value(self, port: Input, shape: tuple[int, ...], ordinary: Ordinary, on: bool, items: int) -> Any:
        type_ = port.type.optional_type.elem_type if port.type.HasField("optional_type") else port.type
        is_sequence = type_.HasField("sequence_type")
        if (held := protos.innermost(type_)).HasField("map_type"):
            maps = [ordinary.mapping(held.map_type, vocabulary(self.circuit, self.circuit.nodes)) for _ in range(items)]
            return maps if is_sequence else maps[0]
        element = (type_.sequence_type.elem_type if is_sequence else type_).tensor_type.elem_type
        if element not in protos.BIT_WIDTHS:
            raise CannotGenerate(
                f"The model cannot be verified: no feed can be made for {port.name!r}, which is "
                f"{protos.describe_type(port.type)}. Give one from Python, or skip verification with --no-verify."
            )
        dtype = onnx.helper.tensor_dtype_to_np_dtype(element)

        def array() -> np.ndarray:
            if dtype.kind == "b" and math.prod(shape) == 1 and port.role is not Role.MASK:
                return np.full(shape, on)
            return np.asarray(ordinary.values(port, dtype, shape, self._named.get(port.name, ()))).astype(dtype)

        return [array() for _ in range(items)] if is_sequence else array()

    def _overrides(self, style: Style) -> Values:
        """Other values for the initializers that are only defaults."""
        model = self._model.proto
        overridable = {info.name for info in protos.feedable_inputs(model)}
        feed, budget = {}, _MAX_OVERRIDE_BYTES
        for tensor in sorted(model.graph.initializer, key=protos.byte_count):
            budget -= protos.byte_count(tensor) if tensor.name in overridable else 0
            if tensor.name in overridable and budget >= 0 and tensor.data_type != onnx.TensorProto.STRING:
                default = self._model.array(tensor)
                if is_float(default.dtype):
                    default = (
                        default * self.random.uniform(0.8, 0.95, default.shape).astype(default.dtype)
                        + (default == 0) * 0.01
                    )
                elif default.dtype.kind == "b":
                    default = ~default
                elif style.positions == "random":  # in few feeds, since a size or an axis may take no other value
                    default = default + 1
                feed[tensor.name] = np.asarray(default, onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type))
        return feed


def describe_feed(feed: Values) -> dict[str, str]:
    def describe(value: Any) -> str:
        if isinstance(value, np.ndarray):
            return str(value.item()) if value.ndim == 0 else f"{value.dtype.name}{list(value.shape)}"
        return f"sequence of {len(value)}" if isinstance(value, list) else type(value).__name__

    return {str(name): describe(value) for name, value in feed.items()}
