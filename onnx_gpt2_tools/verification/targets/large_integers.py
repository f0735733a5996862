"""A feed for inputs that hold large integers, such as hashed ids and timestamps.

Some runtimes keep an int64 in 32 bits, or take a remainder in float32, with no error. Generated integers are too small
to show that. But most integer inputs are lengths, steps or indices, which never get large, and no target is held to
large values of those. So an input gets them only where the graph shows that it expects them.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ... import ops
from ...signature.names import suggests_length
from ...signature.roles import Input, Role
from ..cases import Case, Run
from ..circuit import Circuit, Node

LARGE_INTEGERS = "a feed of large integers"

# The low 32 bits of each value are large too, so that a comparison with a small number holds in either width.
_LOW_BITS = (2**30, 2**31)
_HIGH_BITS = 2**40  # as a time in milliseconds has
_WIDE = ("int64", "uint64")
_LEAST_UNIT = 1000  # a factor or an offset from which integers are a hash or a time, as milliseconds in a second
_FLOAT_DIGITS = 2**24  # a float is scaled or shifted by so much only if it is that large itself
_MAX_CONSTANT_VALUES = 1024  # more are a weight


class LargeIntegers:
    def __init__(self, circuit: Circuit, ports: list[Input]) -> None:
        """`ports` are the inputs that `may_be_large`."""
        self._circuit = circuit
        self._ports: list[Input] = []
        self.ends: list[str] = []  # where such integers leave the graph, or turn into something else
        for port in ports:
            reached = self._reach(port.name)
            readers = [node for node in circuit.nodes if not reached.isdisjoint(node.value_reads)]
            if not any(_counts_on_small(node, reached) for node in readers) and self._are_expected(reached, readers):
                self._ports.append(port)
                ends = [name for node in readers for name in node.outputs if name and name not in reached]
                ends += [name for name in circuit.outputs if name in reached and name in circuit.maker]
                self.ends += [name for name in ends if name not in self.ends]

    def case(self, like: Case) -> Case:
        """It has no answers, since the rest of the model may make nonsense of such values."""
        random = np.random.default_rng(0)
        feed = dict(like.feed)
        for port in self._ports:
            values = random.integers(*_LOW_BITS, np.shape(feed[port.name]))
            if port.dtype.name in _WIDE:
                values += _HIGH_BITS
            feed[port.name] = np.asarray(values, port.dtype)
        return Case(LARGE_INTEGERS, (Run(feed, {}),), feed)

    def _reach(self, name: str) -> set[str]:
        """The input, and the integers that are large if it is."""
        reached = {name}
        for node in self._circuit.nodes:
            if node.op != "Mod" and not reached.isdisjoint(node.value_reads):
                reached.update(output for output in node.outputs if "int" in self._circuit.dtype_name(output))
        return reached

    def _are_expected(self, reached: set[str], readers: list[Node]) -> bool:
        """Whether they are hashed, brought to other units, or only picked from, as a ranker's ids are."""
        if not any(self._circuit.dtype_name(name) in _WIDE for name in reached):
            return False
        if any(node.op in ops.CASTS and self._narrows(node) for node in readers):
            return False
        if readers and all(node.op in ops.MOVES for node in readers):
            return any(node.op in ops.GATHERS for node in readers)
        return any(map(self._shows_large_values, readers))

    def _narrows(self, cast: Node) -> bool:
        """The model then takes them to fit."""
        source = self._circuit.dtype_name(cast.inputs[0])
        result = self._circuit.dtype_name(cast.outputs[0])
        return source in _WIDE and "int" in result and result not in _WIDE

    def _shows_large_values(self, node: Node) -> bool:
        if node.op in ops.CASTS:
            return any(self._brings_far_down(later) for later in self._circuit.nodes if node.outputs[0] in later.reads)
        return node.op == "Mod" or any(size >= _LEAST_UNIT for size in self._constant_sizes(node))

    def _brings_far_down(self, node: Node) -> bool:
        """Neither an epsilon that is added does, nor a factor that makes a mask."""
        if node.op == "Mul":
            return any(size <= 1 / _FLOAT_DIGITS for size in self._constant_sizes(node))
        return any(size >= _FLOAT_DIGITS for size in self._constant_sizes(node))

    def _constant_sizes(self, node: Node) -> Iterator[float]:
        """The magnitudes, other than 0, in the constant operands of arithmetic."""
        for name in node.inputs if node.op in ops.ARITHMETIC else ():
            constant = self._circuit.constant(name, _MAX_CONSTANT_VALUES)
            if constant is not None:
                yield from np.abs(constant[constant != 0].astype(np.float64)).tolist()


def may_be_large(port: Input) -> bool:
    if not port.type.HasField("tensor_type") or port.limit or suggests_length(port.name):
        return False
    return port.role in (Role.OTHER, Role.TOKENS) and port.dtype.name in ("int32", *_WIDE)


def _counts_on_small(node: Node, reached: set[str]) -> bool:
    """Whether it takes one of them for a size, an index or an exponent, or does with them what is not known here."""
    if node.op in ops.MOVES_OF_FIRST_INPUT or node.op in ("Pad", "Pow", "BitShift"):
        return not reached.isdisjoint(node.inputs[1:])
    return node.op not in ops.ELEMENTWISE | ops.REDUCTIONS | {"Concat"}
