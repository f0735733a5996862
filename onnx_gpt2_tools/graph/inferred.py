"""What is known of one value, and of the inputs of one node."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from .. import ops
from .dims import Dim, Dims, Symbols, all_fixed, never_negative
from .polynomial import is_small, terms
from .values import attribute, input_at

MAX_CONTENT = 64  # elements: axes, pads and scales are as small, and weights are not
CONTENT_LIMITS: dict[ir.DataType | None, int] = {
    ir.DataType.INT64: 2**63,
    ir.DataType.INT32: 2**31,
    ir.DataType.BOOL: 2,
}
_NEVER_EMPTYING = ops.FORWARD_CONVOLUTIONS | ops.REORDERINGS | {"Reshape"}


class CannotRun(Exception):
    """The node fails whenever it is reached, as one in a branch that is never taken may."""


@dataclass(frozen=True, slots=True)
class Inferred:
    """None stands for what is unknown."""

    dtype: ir.DataType | None = None
    dims: Dims | None = None
    content: np.ndarray | None = None  # of a short integer or bool vector, or a scalar: an object array of dims
    container: onnx.TypeProto | None = None  # of a sequence or an optional, which has none of the above

    @classmethod
    def of_type(cls, type_: ir.TypeProtocol | None) -> Inferred:
        if not isinstance(type_, ir.SequenceType | ir.OptionalType):
            return cls(type_.dtype if isinstance(type_, ir.TensorType) else None)
        proto = onnx.TypeProto()
        ir.serde.serialize_type_into(proto, type_)
        return cls(container=proto)

    @classmethod
    def of_tensor(cls, tensor: ir.TensorProtocol) -> Inferred:
        dtype = tensor.dtype
        dims = tuple(tensor.shape.numpy())
        is_short = dtype in CONTENT_LIMITS and len(dims) <= 1 and math.prod(dims) <= MAX_CONTENT
        return cls(dtype, dims, as_content(tensor.numpy(), dtype) if is_short else None)

    @property
    def type(self) -> ir.TypeProtocol | None:
        if self.container is not None:
            return ir.serde.deserialize_type_proto_for_type(self.container)
        return None if self.dtype is None else ir.TensorType(self.dtype)

    @property
    def is_typed(self) -> bool:
        return self.dtype is not None or self.container is not None

    @property
    def size(self) -> int | None:
        """The number of elements, if it is fixed."""
        return math.prod(self.dims) if self.dims is not None and all_fixed(self.dims) else None

    def reshaped(self, dims: list[Dim]) -> Inferred:
        """The same values under other dims."""
        if self.content is None or len(dims) > 1 or math.prod(dims) != self.content.size:
            return Inferred(self.dtype, tuple(dims))
        return Inferred(self.dtype, tuple(dims), self.content.reshape([-1] * len(dims)))

    def as_array(self) -> np.ndarray | None:
        """The content, if it holds no symbol."""
        if self.content is None or self.dtype is None or not all_fixed(self.content.flat):
            return None
        return self.content.astype(self.dtype.numpy())

    def as_proto(self, names: dict[Dim, str]) -> onnx.TypeProto:
        """The type, with each symbolic dim under its entry in `names`, which is added to."""
        if self.dtype is None:
            return self.container or onnx.TypeProto()
        dims = [dim if isinstance(dim, int) else names.setdefault(dim, f"d{len(names)}") for dim in self.dims or ()]
        return onnx.helper.make_tensor_type_proto(int(self.dtype), None if self.dims is None else dims)


def as_content(values: Any, dtype: ir.DataType | None) -> np.ndarray | None:
    """None unless `values` is short and sure to fit `dtype`."""
    if values is None or (limit := CONTENT_LIMITS.get(dtype)) is None:
        return None
    array = np.array(values.tolist() if isinstance(values, np.ndarray) else values, object)
    if array.ndim > 1 or array.size > MAX_CONTENT:
        return None
    return array if all(_fits(dim, limit) for dim in array.flat) else None


@lru_cache(4096)
def _fits(dim: Dim, limit: int) -> bool:
    return is_small(dim) and all(-limit <= factor < limit for factor in terms(dim).values())


def axis_of(axis: int, rank: int) -> int:
    """Counted from the front."""
    if not -rank <= axis < rank:
        raise CannotRun
    return axis % rank


@dataclass(slots=True)
class NodeView:
    """A node, with what is known of its inputs."""

    node: ir.Node
    opset: int
    inputs: list[Inferred]
    symbols: Symbols

    def attribute(self, name: str, default: Any = None) -> Any:
        return attribute(self.node, name, default)

    def numbers(self, name: str, index: int) -> list[Any] | None:
        """A list that is an attribute in old opsets and an input in new ones. Empty if absent, None if unknown."""
        if (value := self.attribute(name)) is not None:
            return list(value) if isinstance(value, tuple | list) else [value]
        if input_at(self.node, index) is None:
            return []
        content = self.inputs[index].content
        return None if content is None else content.reshape(-1).tolist()

    def integers(self, name: str, index: int) -> list[int] | None:
        found = self.numbers(name, index)
        return list(found) if found is not None and all_fixed(found) else None

    def slice_bounds(self) -> dict[int, tuple[Dim, Dim, Dim]] | None:
        """The start, end and step of a Slice on each axis that it names."""
        rank = len(self.inputs[0].dims or ())
        starts = self.numbers("starts", 1)
        ends = self.numbers("ends", 2)
        axes = self.integers("axes", 3)
        steps = self.numbers("steps", 4)
        if not rank or axes is None or starts is None or ends is None or steps is None:
            return None
        bounds = zip(starts, ends, steps or [1] * len(starts))
        return {axis % rank: bound for axis, bound in zip(axes or range(len(starts)), bounds)}

    def sizes_in(self, shape: Inferred) -> list[Dim] | None:
        """The entries of a shape tensor, with a new symbol for each that is unknown or might be negative."""
        if shape.content is not None:
            sizes = shape.content.ravel().tolist()
            if all(isinstance(dim, int) or never_negative(dim) for dim in sizes):
                return sizes
            entries = zip(sizes, self.unknown_dims(len(sizes)))
            return [dim if isinstance(dim, int) or never_negative(dim) else new for dim, new in entries]
        if shape.dims and isinstance(length := shape.dims[0], int) and length <= MAX_CONTENT:
            return list(self.unknown_dims(length))
        return None

    def unknown_dims(self, rank: int, output: int = 0) -> Dims:
        """A symbol of its own for each dim of an output."""
        value = self.node.outputs[output]
        may_vanish = not self._stays_filled()
        return tuple(self.symbols.of(value, axis, may_vanish=may_vanish) for axis in range(rank))

    def _stays_filled(self) -> bool:
        """Whether the outputs are empty only if an input of the model is."""
        dims = self.inputs[0].dims if self.inputs else None
        if dims is None or self.symbols.may_vanish(*dims):
            return False
        if self.node.op_type == "Pad":
            return min(self.integers("pads", 1) or [-1]) >= 0
        if self.node.op_type.endswith("Pool"):
            return str(self.attribute("auto_pad")).startswith("SAME")
        return self.node.op_type in _NEVER_EMPTYING
