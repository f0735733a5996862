"""Makes one feed for a model, at given shapes and in a given style of values, with no help from its user.

A switch is an input that is a bool, or an optional one, which is on when present. A turn is the number of a feed in
its series, and decides which switches are on.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import onnx

from ... import protos
from ...errors import RefusedError
from ...promise import Values
from ...signature.feeds import make_feed
from ...signature.roles import Input, Role, describe_inputs, token_input, with_role
from ...signature.sizes import FeedShapes, Plan, Shape, past_length, planned_shapes
from ...storage.snapshot import Snapshot
from ...text import byte_size
from ..circuit import Circuit
from .attributes import vocabulary
from .ordinary import UNPADDED_STYLE, Ordinary, Style
from .pullback import landmarks

MAX_FEED_BYTES = 256 << 20  # every feed is kept in memory, with its answers
_MAX_RANK = 32  # what every release of NumPy can hold and broadcast
_MIN_DRAWN_BITS = 32  # narrower values are drawn in a wider type, and then cast
_LIGHT_WEIGHT_BYTES = 32 << 20  # below it a run costs next to nothing, so there are more and longer ones
_COSTLY_WORK = 1e12  # a feed's bytes times the weights': a run then takes a good part of a second
_MAX_OVERRIDE_BYTES = 1 << 20  # some files list every weight as an input, and a feed should not copy them all


class CannotGenerate(RefusedError):
    """No feed can be made that the model runs on."""


class Feed(NamedTuple):
    values: Values
    about: str = ""  # what sets it apart


Group = Iterator[Feed]  # alternatives, of which the first that the model runs on is the one to keep


@dataclass(frozen=True, eq=False)
class FeedMaker:
    """It knows the model and holds no random generator, so what it makes never depends on what it made before."""

    model: Snapshot
    described: list[Input] | None = None  # the inputs, if the caller knows their roles better than the graph tells

    @cached_property
    def inputs(self) -> list[Input]:
        return describe_inputs(self.model.proto) if self.described is None else self.described

    @cached_property
    def tokens(self) -> Input | None:
        return token_input(self.inputs)

    @cached_property
    def switches(self) -> list[str]:
        return [port.name for port in self.inputs if _is_bool(port) or _is_optional(port)]

    @cached_property
    def circuit(self) -> Circuit:
        return Circuit(self.model)

    @cached_property
    def weight_bytes(self) -> int:
        return self.model.weight_bytes()

    @cached_property
    def smallest_shapes(self) -> FeedShapes:
        return planned_shapes(self.inputs, Plan(1, (1,)))

    @cached_property
    def is_costly(self) -> bool:
        """Whether even the smallest run is slow."""
        return self.work(self.smallest_shapes) > _COSTLY_WORK

    def work(self, shapes: FeedShapes) -> int:
        """A feed's bytes times the weights', as a measure of how long its run takes."""
        caches = {port.name for port in with_role(self.inputs, Role.CACHE)}  # no weight is applied to them
        return self._bytes({name: shape for name, shape in shapes.items() if name not in caches}) * self.weight_bytes

    @property
    def is_light(self) -> bool:
        """Whether runs are so quick that many can be afforded."""
        return self.weight_bytes < _LIGHT_WEIGHT_BYTES and not self.is_costly

    @cached_property
    def sought(self) -> dict[str, list[Any]]:
        """For each input of integers or strings that has no role, the values that the graph looks for in it."""
        types = {port.name: protos.describe_type(port.type) for port in with_role(self.inputs, Role.OTHER)}
        types = {name: type_ for name, type_ in types.items() if "float" not in type_}
        if not types:
            return {}
        keys = vocabulary(self.circuit, self.circuit.nodes)
        words = [key for key in keys if isinstance(key, str)]
        numbers = [key for key in keys if isinstance(key, int)]
        equalities = [node for node in self.circuit.nodes if node.op == "Equal"]
        compared = landmarks(self.circuit, equalities, self.circuit.inputs)
        return {
            name: words if "string" in type_ else [*compared.get(name, ()), *numbers] for name, type_ in types.items()
        }

    def is_left_padded(self, feed: Values) -> bool:
        masks = (feed[port.name] for port in with_role(self.inputs, Role.MASK) if port.name in feed)
        return any(mask.size and not mask[..., 0].all() for mask in masks)

    def fits(self, shapes: FeedShapes) -> bool:
        """Whether a feed of these shapes is small enough to be made."""
        return self._bytes(shapes) <= MAX_FEED_BYTES and all(len(shape) <= _MAX_RANK for shape in shapes.values())

    def refuse_if_too_large(self) -> None:
        if not self.fits(self.smallest_shapes):
            size = byte_size(self._bytes(self.smallest_shapes))
            raise CannotGenerate(
                f"The model cannot be verified: its smallest feed takes {size}, and "
                f"generated feeds are limited to {MAX_FEED_BYTES >> 20} MiB and {_MAX_RANK} dims. "
                "Give a feed with --inputs FEED.npz, or skip verification with --no-verify."
            )

    def _bytes(self, shapes: FeedShapes) -> int:
        """A dim of 0 counts as 1, so that an empty cache still weighs as much as one token's."""
        widths = {port.name: protos.BIT_WIDTHS.get(port.type.tensor_type.elem_type, 64) for port in self.inputs}
        total = 0
        for name, shape in shapes.items():
            count = math.prod(size or 1 for size in shape)
            total += count * max(widths[name], _MIN_DRAWN_BITS) // 8
        return total

    def at(self, shapes: FeedShapes, about: str, random: np.random.Generator | None = None) -> Group:
        """A feed without padding, or none if it would be too large. Unless `random` is given, the shapes seed it."""
        if self.fits(shapes):
            random = random or np.random.default_rng([size for shape in shapes.values() for size in shape])
            yield Feed(self.make(shapes, UNPADDED_STYLE, random), about)

    def make(self, shapes: FeedShapes, style: Style, random: np.random.Generator, turn: int = 0) -> Values:
        ordinary = Ordinary(style, random, past_length(self.inputs, shapes))
        on = {name for index, name in enumerate(self.switches) if _is_on(index, turn)}
        present = [port for port in self.inputs if port.name in on or not _is_optional(port)]
        item_count = 2 + turn % 2  # of a sequence

        def fill(port: Input, shape: Shape) -> Any:
            return self._value(port, shape, ordinary, port.name in on, item_count)

        feed = make_feed(present, shapes, fill)
        if style.overrides:
            feed |= self._overrides(ordinary)
        return feed

    def _value(self, port: Input, shape: Shape, ordinary: Ordinary, is_on: bool, item_count: int) -> Any:
        """A tensor, a map, or a sequence of either."""
        type_ = port.type.optional_type.elem_type if _is_optional(port) else port.type
        is_sequence = type_.HasField("sequence_type")
        held = protos.innermost(type_)
        if held.HasField("map_type"):
            keys = vocabulary(self.circuit, self.circuit.nodes)
            maps = [ordinary.mapping(held.map_type, keys) for _ in range(item_count)]
            return maps if is_sequence else maps[0]
        if is_sequence:
            item_type = type_.sequence_type.elem_type
            return [self._tensor(port, item_type, shape, ordinary, is_on) for _ in range(item_count)]
        return self._tensor(port, type_, shape, ordinary, is_on)

    def _tensor(self, port: Input, type_: onnx.TypeProto, shape: Shape, ordinary: Ordinary, is_on: bool) -> np.ndarray:
        if type_.tensor_type.elem_type not in protos.BIT_WIDTHS:
            raise CannotGenerate(
                f"The model cannot be verified: no feed can be made for {port.name!r}, which is "
                f"{protos.describe_type(port.type)}. Give one from Python, or skip verification with --no-verify."
            )
        dtype = onnx.helper.tensor_dtype_to_np_dtype(type_.tensor_type.elem_type)
        if dtype.kind == "b" and math.prod(shape) == 1 and port.role is not Role.MASK:
            return np.full(shape, is_on)
        values = ordinary.values(port, dtype, shape, self.sought.get(port.name, ()))
        return np.asarray(values).astype(dtype)

    def _overrides(self, ordinary: Ordinary) -> Values:
        """Other values for the initializers that are only defaults, the smallest first."""
        overridable = {info.name for info in protos.feedable_inputs(self.model.proto)}
        defaults = [tensor for tensor in self.model.proto.graph.initializer if tensor.name in overridable]
        feed = {}
        budget = _MAX_OVERRIDE_BYTES
        for tensor in sorted(defaults, key=protos.byte_count):
            budget -= protos.byte_count(tensor)
            if budget < 0:
                break
            if tensor.data_type != onnx.TensorProto.STRING:
                other = ordinary.other_than(self.model.array(tensor))
                feed[tensor.name] = np.asarray(other, onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type))
        return feed


def _is_bool(port: Input) -> bool:
    return port.type.tensor_type.elem_type == onnx.TensorProto.BOOL


def _is_optional(port: Input) -> bool:
    return port.type.HasField("optional_type")


def _is_on(switch: int, turn: int) -> bool:
    """All switches are off in turn 0 and on in turn 1. After that, each follows a pattern of its own.

    Each switch watches its own set of the turn's bits, and is on when an odd number of them are set. Every set has the
    lowest bit, which gives the first two turns. No two sets are equal, so any two switches differ in some turn.
    """
    watched_bits = 2 * switch + 1
    set_bits = (turn & watched_bits).bit_count()
    return set_bits % 2 == 1


def describe_feed(feed: Values) -> dict[str, str]:
    return {str(name): _describe(value) for name, value in feed.items()}


def _describe(value: Any) -> str:
    if isinstance(value, list):
        return f"sequence of {len(value)}"
    if not isinstance(value, np.ndarray):
        return type(value).__name__
    return str(value.item()) if value.ndim == 0 else f"{value.dtype.name}{list(value.shape)}"
