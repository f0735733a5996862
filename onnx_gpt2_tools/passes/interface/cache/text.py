"""Which inputs of a decoder hold its text, and how each dim in its graph follows from their sizes."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

import onnx_ir as ir

from ....errors import RefusedError
from ....promise import Values
from ....signature.roles import Input, Role, find_mask, token_input, with_role
from ..flow.trace import Trace, Tracer, does_not_run, sample

BATCH, LENGTH = "batch", "length"
_SIZES = [(2, 7), (1, 7), (2, 3), (1, 3)]  # the later ones are for a hard-coded batch, and a very short context
_OTHER_SIZE = 3
_VARIED = {2: 3, 3: 2, 7: 5}


@dataclass(frozen=True)
class Text:
    tokens: Input
    axes: dict[str, int]  # the inputs that hold one entry for each token, with that axis; the tokens first
    positions: list[str]  # those among them that count the tokens
    mask: Input | None

    @property
    def axis(self) -> int:
        return self.axes[self.tokens.name]

    @property
    def batch_axis(self) -> int | None:
        return None if len(self.tokens.sizes) == 1 else 1 - self.axis

    @property
    def fixed_length(self) -> int | None:
        lengths = [self.tokens.sizes[self.axis], self.mask.sizes[-1] if self.mask else None]
        return next(filter(None, lengths), None)

    def symbol(self, port: Input, axis: int) -> Hashable:
        """What stands for a free dim."""
        name = (port.dims or [])[axis]
        if axis == self.axes.get(port.name) or (port is self.mask and axis == len(port.sizes) - 1):
            return LENGTH
        is_like_batch = name and self.batch_axis is not None and name == (self.tokens.dims or [])[self.batch_axis]
        is_first = axis == (self.axes.get(port.name) == 0)
        return BATCH if is_like_batch or is_first else (name,) if name else (port.name, axis)


def readings(ports: list[Input]) -> Iterator[Text]:
    """With the batch first, as is usual; then with the tokens first."""
    if cache := next(iter(with_role(ports, Role.CACHE)), None):
        raise RefusedError(f"it has a cache already, in its input {cache.name!r}.")
    lists = (port for port in with_role(ports, Role.TOKENS) if port.sizes)
    tokens = token_input(ports) or next(lists, None) or next((port for port in ports if len(port.sizes) == 3), None)
    if tokens is None:
        raise RefusedError("it is not a causal decoder: no input holds token ids or a sequence of embeddings.")
    mask = _mask([port for port in ports if "encoder" not in port.name and port is not tokens])
    for axis in [1, 0][len(tokens.sizes) == 1 :]:
        axes = {tokens.name: axis}
        for port in ports:
            if port not in (tokens, mask) and (found := _token_axis(port, tokens, axis)) is not None:
                axes[port.name] = found
        yield Text(tokens, axes, [port.name for port in with_role(ports, Role.POSITIONS) if port.name in axes], mask)


def _mask(ports: list[Input]) -> Input | None:
    """Under an exporter's default name, it is the integer input that is shaped like the tokens."""
    unnamed = (port for port in with_role(ports, Role.MASK) if port.dtype.kind in "iub" and "mask" not in port.name)
    mask = find_mask(ports) or next(unnamed, None)
    if mask and len(mask.sizes) > 2:
        raise RefusedError(
            f"whether it is causal is up to its input {mask.name!r}, which is no mask of [batch, tokens]."
        )
    return mask


def _token_axis(port: Input, tokens: Input, axis: int) -> int | None:
    dims, length = port.dims or [], (tokens.dims or [])[axis]
    if isinstance(length, str) and length in dims:
        return dims.index(length)
    if port.role not in (Role.TOKENS, Role.POSITIONS) and not (isinstance(length, int) and len(dims) > 2):
        return None
    axis = len(dims) - 1 if port.role is Role.POSITIONS and axis else axis
    return axis if axis < len(dims) and port.sizes[axis] == tokens.sizes[min(axis, len(tokens.sizes) - 1)] else None


@dataclass(frozen=True)
class Monomial:
    factor: int
    symbols: tuple[Hashable, ...]


class Measures:
    """One trace, and one more for each free dim at another size."""

    def __init__(self, tracer: Tracer, text: Text, tries_sizes: bool) -> None:
        """Unless it `tries_sizes`, the model is taken to run at the usual ones."""
        self.text, self._tracer = text, tracer
        self.sources = {  # an input and an axis at which each symbol can be read
            text.symbol(port, axis): (port.name, axis)
            for port in sorted(tracer.inputs, key=lambda port: port is text.tokens)
            for axis, size in enumerate(port.sizes)
            if size is None
        }
        self.sizes = self._choose_sizes(tries_sizes)
        self.length, self.batch = self.sizes[LENGTH], self.sizes[BATCH]
        self.trace = Trace(tracer, self._feed(self.sizes))
        fixed: dict[Hashable, object] = {LENGTH: text.fixed_length, BATCH: self._fixed_batch() or self.batch == 1}
        self.varied = {
            symbol: Trace(tracer, self._feed(self.sizes | {symbol: _VARIED[self.sizes[symbol]]}))
            for symbol in self.sources
            if not fixed.get(symbol)
        }

    def _fixed_batch(self) -> int | None:
        return 1 if self.text.batch_axis is None else self.text.tokens.sizes[self.text.batch_axis]

    def _choose_sizes(self, tries_sizes: bool) -> dict[Hashable, int]:
        failures = []
        for batch, length in dict.fromkeys((self._fixed_batch() or b, self.text.fixed_length or n) for b, n in _SIZES):
            sizes = dict.fromkeys(self.sources, _OTHER_SIZE) | {BATCH: batch, LENGTH: length}
            shorter = [] if self.text.fixed_length else [sizes | {LENGTH: _VARIED[length]}]
            runs = (self._tracer.failure_on(self._feed(tried)) for tried in [sizes, *shorter] if tries_sizes)
            if (failure := next(filter(None, runs), None)) is None:
                return sizes
            failures.append(failure)
        raise does_not_run(failures[0])

    def _feed(self, sizes: dict[Hashable, int]) -> Values:
        """A shorter one is the start of a longer one."""
        feed = {}
        for port in self._tracer.inputs:
            dims = [
                sizes[self.text.symbol(port, axis)] if size is None else size for axis, size in enumerate(port.sizes)
            ]
            feed[port.name] = sample(port, dims)
        return feed

    def alias(self, new: ir.Value, old: ir.Value) -> None:
        for trace in (self.trace, *self.varied.values()):
            trace.alias(new, old)

    def grows(self, value: ir.Value, axis: int, symbol: Hashable = LENGTH) -> bool:
        other = self.varied.get(symbol)
        return other is not None and other.dims(value)[axis : axis + 1] != self.trace.dims(value)[axis : axis + 1]

    def monomials(self, value: ir.Value) -> list[Monomial] | None:
        """The value's dims, if each is a product of the inputs' dims and a number."""
        found = []
        for axis, dim in enumerate(self.trace.dims(value)):
            symbols: list[Hashable] = []
            for symbol, trace in self.varied.items():
                size, other = self.sizes[symbol], trace.dims(value)[axis : axis + 1]
                powers = (n for n in range(3) if other and dim * _VARIED[size] ** n == other[0] * size**n)
                if (power := next(powers, None)) is None:
                    return None
                symbols += [symbol] * power
            found.append(Monomial(dim // math.prod(self.sizes[symbol] for symbol in symbols), tuple(symbols)))
        return found
