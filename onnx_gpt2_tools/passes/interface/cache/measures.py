"""Finds how each dim in a decoder's graph follows from the sizes of its inputs, by tracing it at several sizes.

A trace has every tensor's dims on one feed. A symbol, such as BATCH or LENGTH, stands for a free dim of the inputs.
Beside the main trace there is one for each symbol, in which only that has another size. A dim that goes from 84 to 60
as the length goes from 7 to 5 is then 12 x LENGTH.
"""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass

import onnx_ir as ir

from ....promise import Values
from ....signature.feeds import make_feed
from ....signature.sizes import shapes_by
from ..flow.trace import Trace
from ..flow.tracer import Tracer, does_not_run
from .text import BATCH, LENGTH, TextInputs

SymbolSizes = dict[Hashable, int]
# A batch and a length. The later pairs are for a hard-coded batch, and for a very short context.
_BATCHES_AND_LENGTHS = [(2, 7), (1, 7), (2, 3), (1, 3)]
_OTHER_SIZE = 3  # for any other symbol
_VARIED = {2: 3, 3: 2, 7: 5}  # by a symbol's size, its other one. A length gets shorter, so that the text still fits
_HIGHEST_POWER = 2  # of one symbol in a dim, as when the scores of all pairs of tokens are flattened


@dataclass(frozen=True)
class SymbolProduct:
    """A dim, as a number times the sizes of these symbols."""

    factor: int
    symbols: tuple[Hashable, ...]


class Measures:
    def __init__(self, tracer: Tracer, text: TextInputs, tries_sizes: bool) -> None:
        """Unless it `tries_sizes`, the model is taken to run at the usual ones."""
        self.text = text
        self._tracer = tracer
        self.sources = self._find_sources()
        self.sizes = self._choose_sizes(tries_sizes)
        self.length = self.sizes[LENGTH]
        self.batch = self.sizes[BATCH]
        self.trace = Trace(tracer, self._feed(self.sizes))
        self.varied = {
            symbol: Trace(tracer, self._feed(_with_varied(self.sizes, symbol)))
            for symbol in self.sources
            if self._can_vary(symbol)
        }

    @property
    def shorter(self) -> Trace | None:
        """The trace of a shorter text, unless the length is fixed."""
        return self.varied.get(LENGTH)

    def _find_sources(self) -> dict[Hashable, tuple[str, int]]:
        """For each symbol, an input and an axis at which its size can be read. The tokens' own are preferred."""
        sources = {}
        for port in sorted(self._tracer.inputs, key=lambda port: port is self.text.tokens):
            for axis, size in enumerate(port.sizes):
                if size is None:
                    sources[self.text.symbol(port, axis)] = (port.name, axis)
        return sources

    def _can_vary(self, symbol: Hashable) -> bool:
        if symbol == LENGTH:
            return not self.text.fixed_length
        if symbol == BATCH:  # a free batch is traced at 1 only if the graph fails on more
            return not self.text.fixed_batch and self.batch != 1
        return True

    def _choose_sizes(self, tries_sizes: bool) -> SymbolSizes:
        text = self.text
        pairs = [(text.fixed_batch or batch, text.fixed_length or length) for batch, length in _BATCHES_AND_LENGTHS]
        failures = []
        for batch, length in dict.fromkeys(pairs):
            sizes = dict.fromkeys(self.sources, _OTHER_SIZE) | {BATCH: batch, LENGTH: length}
            failure = self._failure_at(sizes) if tries_sizes else None
            if failure is None:
                return sizes
            failures.append(failure)
        raise does_not_run(failures[0])

    def _failure_at(self, sizes: SymbolSizes) -> str | None:
        """The shorter text must run too."""
        failure = self._tracer.failure_on(self._feed(sizes))
        if failure or self.text.fixed_length:
            return failure
        return self._tracer.failure_on(self._feed(_with_varied(sizes, LENGTH)))

    def _feed(self, sizes: SymbolSizes) -> Values:
        ports = self._tracer.inputs
        return make_feed(ports, shapes_by(ports, lambda port, axis: sizes[self.text.symbol(port, axis)]))

    def alias(self, new: ir.Value, old: ir.Value) -> None:
        """Let a value that was made after the traces stand for one in them."""
        for trace in (self.trace, *self.varied.values()):
            trace.alias(new, old)

    def grows(self, value: ir.Value, axis: int, symbol: Hashable = LENGTH) -> bool:
        """Whether this dim depends on the symbol."""
        varied = self.varied.get(symbol)
        return varied is not None and _dim(varied, value, axis) != _dim(self.trace, value, axis)

    def dims_as_products(self, value: ir.Value) -> list[SymbolProduct] | None:
        """None if a dim is no such product, as length + 1 is not."""
        products = []
        for axis, dim in enumerate(self.trace.dims(value)):
            symbols: list[Hashable] = []
            for symbol, varied in self.varied.items():
                power = _power(dim, _dim(varied, value, axis), self.sizes[symbol])
                if power is None:
                    return None
                symbols += [symbol] * power
            factor = dim // math.prod(self.sizes[symbol] for symbol in symbols)
            products.append(SymbolProduct(factor, tuple(symbols)))
        return products


def _with_varied(sizes: SymbolSizes, symbol: Hashable) -> SymbolSizes:
    return sizes | {symbol: _VARIED[sizes[symbol]]}


def _dim(trace: Trace, value: ir.Value, axis: int) -> int | None:
    """None if the tensor lacks the axis in this trace."""
    dims = trace.dims(value)
    return dims[axis] if 0 <= axis < len(dims) else None


def _power(dim: int, varied_dim: int | None, size: int) -> int | None:
    """How often a symbol of this `size` is a factor of a dim that becomes `varied_dim` when the symbol is varied."""
    if varied_dim is None:
        return None
    for power in range(_HIGHEST_POWER + 1):
        if dim * _VARIED[size] ** power == varied_dim * size**power:
            return power
    return None
