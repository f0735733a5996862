"""Finds attention that is spelt out in small ops, in an onnx-ir graph for `fuse` and in a proto for `inspect`."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from .. import ops

_BEFORE_SOFTMAX = ops.ARITHMETIC | {"Where", "Cast", "Tanh", "Max", "Clip", "Reshape"}
_AFTER_SOFTMAX = ops.DROPOUTS | {"Cast", "Identity", "Where", "Mul", "Reshape"}
_MAX_STEPS = 12


class _HasOpType(Protocol):
    @property
    def op_type(self) -> str: ...


Node = TypeVar("Node", bound=_HasOpType)


@dataclass(frozen=True)
class AttentionNodes(Generic[Node]):
    product: Node  # the MatMul of queries and keys
    before: list[Node]  # from there to the Softmax: scales and masks
    softmax: Node
    after: list[Node]  # from there on: dropout, casts and guards
    mix: Node  # the MatMul of probabilities and values


@dataclass(frozen=True)
class GraphAccess(Generic[Node]):
    """How to get about in one kind of graph."""

    inputs: Callable[[Node], Sequence[Any]]
    producer: Callable[[Any], Node | None]
    is_weight: Callable[[Any], bool]

    def path_from(self, op_types: Container[str], through: Container[str], value: Any) -> list[Node] | None:
        """The nodes from the nearest one of these types to `value`, if only those `through` lie between."""
        paths = [[node]] if (node := self.producer(value)) is not None else []
        for path in paths:
            if path[0].op_type in op_types:
                return path
            if path[0].op_type in through and len(path) < _MAX_STEPS:
                operands = self.inputs(path[0])
                if path[0].op_type == "Where":  # its condition is a mask, and no score
                    operands = operands[1:]
                sources = map(self.producer, operands)
                paths += [[source, *path] for source in sources if source is not None]
        return None


def find_attention(
    nodes: Iterable[Node], access: GraphAccess[Node], products: Container[str] = ("MatMul",)
) -> Iterator[AttentionNodes[Node]]:
    for mix in nodes:
        if mix.op_type not in products or len(operands := access.inputs(mix)) != 2:
            continue
        after = access.path_from(["Softmax"], _AFTER_SOFTMAX, operands[0])
        scores = access.inputs(after[0]) if after else ()
        before = access.path_from(products, _BEFORE_SOFTMAX, scores[0]) if scores else None
        if after and before and not any(map(access.is_weight, access.inputs(before[0]))):  # else it is a classifier
            yield AttentionNodes(before[0], before[1:], after[0], after[1:], mix)
