"""The `dynamic-size` pass."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from ....errors import InputError, RefusedError
from ....promise import AnySize
from ....rewriting.base import Log, Pass
from ....signature.names import suggests_state
from ....signature.roles import Input, Role
from ..flow.named_axes import named_axes
from ..flow.tracer import require_tracer
from .findings import Policy
from .freeing import Freeing, InputAxes, check_dim_names, check_it_runs_at, described, prepared, traced_subject

_USUAL_NAMES = {1: ("length",), 2: ("height", "width"), 3: ("depth", "height", "width")}
_MOST_COLOURS = 4  # of a picture: a dim up to this is taken for its channels
# If the inputs declare any size. Few models take neither multiples of 64, nor a second or two of sound.
_TRIED_SIZES = (256, 320)
_TRIED_LENGTHS_OF_SOUND = (16_000, 32_000)

Reading = dict[str, list[int]]  # by input, the axes that may hold its size


@dataclass(frozen=True)
class DynamicSize(Pass):
    """Make a model that was traced at one size of picture, or one length of sound, take others.

    Reshapes, Resize sizes, pools over the whole map, and constants that merely count places, such as a detector's grid,
    follow the size. A weight for each place is refused, and so is a number that may or may not stand for the size.
    A note says which multiples the sizes must be. Follow it with static-shapes to change one fixed size to another.

    By default it frees the height and width, or the length, of the largest input and of those of its size. `inputs`
    names the axes instead, as in dynamic-size:inputs=x.2+x.3, and `dims` their names, as in dims=rows+columns.

        x[1, 3, 64, 64]; Reshape(map, [1, 255, 64])  ->  x[1, 3, height, width]; Reshape(map, [1, 255, -1])
    """

    inputs: tuple[str, ...] = ()
    dims: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        check_dim_names(self.name, self.dims)

    def apply(self, model: ir.Model, log: Log) -> AnySize | None:
        branching = prepared(model, log)
        with require_tracer(model) as tracer:
            ports = {port.name: port for port in tracer.inputs}
            readings = [self._named_reading(tracer.inputs)] if self.inputs else _readings(tracer.inputs)
            choices = [self._fixed_axes(reading, ports) for reading in readings]
            if not all(choices):
                free = readings[choices.index({})]
                is_sound = all(len(ports[name].sizes) <= 2 for name in free)
                check_it_runs_at(tracer, free, _TRIED_LENGTHS_OF_SOUND if is_sound else _TRIED_SIZES, self.name)
                log.note("it takes any size already")
                return None

            subject = traced_subject(tracer, Policy(cuts_tables=False))
            dead_ends = []
            for axes in choices:
                freeing = Freeing(subject, axes, branching)
                try:
                    found = freeing.plan()
                except RefusedError as refusal:
                    dead_ends.append((freeing.follower.progress, refusal, axes))
                else:
                    return AnySize(freeing.carry_out(found, log))
        _, furthest, axes = max(dead_ends, key=lambda dead_end: dead_end[0])
        hint = "" if self.inputs else f" If that is wrong, say where it is with {self.name}:inputs=NAME.AXIS."
        raise RefusedError(f"{furthest}\nThe size was taken to be {described(axes)}.{hint}")

    def _named_reading(self, ports: list[Input]) -> Reading:
        reading: Reading = {}
        for name, axis in named_axes(self.name, self.inputs, ports, lambda port: None):
            port = next(port for port in ports if port.name == name)
            axes = _likely_axes(port)[0] if axis is None else [axis]
            reading[name] = sorted({*reading.get(name, ()), *axes})
        return reading

    def _fixed_axes(self, reading: Reading, ports: dict[str, Input]) -> InputAxes:
        """Those that are still to be freed, with their names."""
        counts = {len(axes) for axes in reading.values()}
        if len(counts) > 1:
            raise InputError(f"{self.name}: name as many axes of each input, since the inputs share their dims.")
        [count] = counts
        names = self.dims or _USUAL_NAMES.get(count, ())
        if len(names) != count:
            raise InputError(f"{self.name}: it frees {count} axes of an input, so `dims` must list {count} names.")
        fixed = {
            name: {axis: dim for axis, dim in zip(axes, names) if ports[name].sizes[axis] is not None}
            for name, axes in reading.items()
        }
        return {name: dims for name, dims in fixed.items() if dims}


def _readings(ports: list[Input]) -> list[Reading]:
    """The likeliest first. Further inputs join one if the graph needs them to be as large."""
    signals = [port for port in ports if port.role is Role.OTHER and port.sizes and not suggests_state(port.name)]
    if not signals:
        raise RefusedError(
            "no input holds a picture or a sound. Use dynamic-length for a text, "
            "or say where the size is with dynamic-size:inputs=NAME.AXIS."
        )
    main = max(signals, key=lambda port: (len(port.sizes), [size or 0 for size in reversed(port.sizes)]))
    readings = []
    for axes in _likely_axes(main):
        reading = {main.name: axes}
        for port in ports:
            # A mask may lack the channels, so axes are lined up at the last.
            own = [axis + len(port.sizes) - len(main.sizes) for axis in axes]
            is_alike = min(own) > 0 and [port.sizes[axis] for axis in own] == [main.sizes[axis] for axis in axes]
            if is_alike and (len(axes) > 1 or port.role is Role.MASK):  # a single dim is too often equal by chance
                reading[port.name] = own
        readings.append(reading)
    return readings


def _likely_axes(port: Input) -> list[list[int]]:
    """Where the size may be: behind the batch and the channels, or between them."""
    sizes = port.sizes
    rank = len(sizes)
    if rank == 0:
        raise InputError(f"dynamic-size: {port.name!r} is a single number, and has no size to free.")
    if rank <= 2:
        return [[rank - 1]]
    channels_first = list(range(2, rank))
    channels_last = list(range(1, rank - 1))

    def is_few(size: int | None) -> bool:
        return size is not None and size <= _MOST_COLOURS

    if is_few(sizes[-1]) and not is_few(sizes[1]):
        choices = [channels_last]
    elif is_few(sizes[1]):
        choices = [channels_first]
    elif rank == 3 and sizes[0] == 3:  # which may be a picture without a batch
        choices = [channels_first, channels_last, [1, 2]]
    else:
        choices = [channels_first, channels_last]
    # A dim of 1, as in a sound that is laid out as a picture, is no size.
    return [[axis for axis in axes if sizes[axis] != 1] or axes for axes in choices]
