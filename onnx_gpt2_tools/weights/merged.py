"""One initializer may stand for several that were equal. A file may change it only by giving them all one value."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np
import onnx
import onnx_ir as ir

from ..protos import merges
from ..storage.bits import digest
from ..text import listing

_WAY_ON = "Inject into the model as it was before, or make this one with optimize:skip=merge-initializers."


class MergedWeights:
    def __init__(self, initializers: Mapping[str, object], tensors: Mapping[str, ir.TensorProtocol]) -> None:
        self._tensors = tensors
        self._groups: dict[str, merges.Merged] = {}  # by the name that stayed
        for name, held in initializers.items():
            metadata = held.metadata_props if isinstance(held, onnx.TensorProto) else ()
            if merged := merges.read({entry.key: entry.value for entry in metadata}):
                self._groups[name] = merged
        self._homes = {
            gone: kept
            for kept, merged in self._groups.items()
            for gone in merged
            if gone != merges.UNNAMED and gone not in tensors
        }
        self._values: dict[str, dict[str, bytes]] = {}  # by group, the digest of each member's value

    def gone(self) -> dict[str, ir.TensorProtocol]:
        """The tensors that the model no longer has under their own names."""
        return {name: self._as_it_was(name, kept) for name, kept in self._homes.items()}

    def _as_it_was(self, name: str, kept: str) -> ir.TensorProtocol:
        tensor = self._tensors[kept]
        if not self._groups[kept][name]:
            return tensor
        return ir.LazyTensor(lambda: ir.Tensor(tensor.numpy().T), tensor.dtype, ir.Shape(tensor.shape.numpy()[::-1]))

    def note(self, name: str, array: np.ndarray) -> None:
        """Take note of a value that the file gives, before it is stored."""
        kept = self._homes.get(name, name)
        if kept in self._groups:
            if kept not in self._values:
                self._values[kept] = dict.fromkeys([kept, *self._groups[kept]], digest(self._tensors[kept].numpy()))
            is_transposed = name != kept and self._groups[kept][name]
            self._values[kept][name] = digest(array.T if is_transposed else array)

    def problems(self) -> Iterator[str]:
        for kept, values in self._values.items():
            if len(set(values.values())) > 1:
                others = listing(repr(name) if name else "other constants" for name in self._groups[kept])
                yield f"{kept!r} was merged with {others}, and the file would make them differ. {_WAY_ON}"
