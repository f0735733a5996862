"""Finds the initializers that the tensors of a dict or a `state_dict` belong in.

An exporter may store a weight under another name, transposed, twice, or folded into something else. A tensor goes
wherever the model itself shows that it lies, and whatever might be left stale is a doubt.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from ..adapters.pytorch import is_tensor, to_array
from ..errors import InputError
from ..storage.bits import same_bits
from ..text import listing
from .arrays import cast_exactly, shape_of
from .exporters import Provenance, is_folded_by_torchscript

_BOOKKEEPING = ("num_batches_tracked", "_extra_state")  # no export computes with these
_MARKS_OF_OUR_FOLDS = ("_folded", "_fused")  # in the names of the constants that `cleanup` and `fuse` work out


@dataclass
class Placement:
    values: dict[str, np.ndarray] = field(default_factory=dict)  # by the model's names
    unplaced: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)


def place(
    weights: Mapping[str, Any], model: onnx.ModelProto, old: Mapping[str, ir.TensorProtocol], may_guess: bool
) -> Placement:
    """With `may_guess`, a likely place will do, since the caller checks the result.

    Weights that the exporter stored as one, and that now differ, get initializers of their own in `model`.
    """
    return _Placer(weights, model, old, may_guess).run()


class _Placer:
    def __init__(
        self, weights: Mapping[str, Any], model: onnx.ModelProto, old: Mapping[str, ir.TensorProtocol], may_guess: bool
    ) -> None:
        self._origins = Provenance(model)
        self._may_guess = may_guess
        self._aliases = {alias: kept for alias, kept in self._origins.aliases.items() if alias not in old}
        self._old = {**old, **{alias: old[kept] for alias, kept in self._aliases.items()}}
        self._is_whole = hasattr(weights, "_metadata")  # as only a module's `state_dict` has
        self._is_from_pytorch = any(map(is_tensor, weights.values()))
        given = _arrays(weights, self._old)
        self._given = _with_the_models_prefix(given, self._known_names()) if self._is_whole else given
        self._values = {name: array for name, array in self._given.items() if name in self._old}
        self._used = set(self._values)
        self._old_array: Callable[[str], np.ndarray] = cache(lambda name: self._old[name].numpy())

    def _known_names(self) -> set[str]:
        anonymous = filter(self._origins.is_anonymous, self._old)
        return {*self._old, *(weight for name in anonymous for weight in self._origins.linear_weights(name))}

    def run(self) -> Placement:
        named = [name for name in self._values if not self._origins.is_anonymous(name)]
        for name in self._old:
            if name not in self._values and (self._is_whole or self._origins.is_anonymous(name)):
                self._place_in(name, named)
        unplaced = [name for name in self._given if name not in self._used and not self._is_tied(name)]
        placement = Placement(dict(self._values), unplaced=unplaced, doubts=list(self._doubts()))
        for alias, kept in self._aliases.items():
            if alias not in self._values:
                continue
            if _are_equal(self._values[alias], self._values.get(kept, self._old_array(kept))):
                del placement.values[alias]
            else:
                self._origins.unshare(alias)
        placement.values |= {name: self._given[name] for name in unplaced if not self._may_guess}
        return placement

    def _place_in(self, name: str, named: list[str]) -> None:
        """For a tensor that an exporter or a pass named."""
        layers = self._origins.linear_weights(name)
        is_trusted = self._may_guess or self._origins.is_surely_transposed(name)
        if layers and is_trusted and layers <= self._given.keys():
            first, *others = (self._given[layer] for layer in sorted(layers))
            if first.T.shape == shape_of(self._old[name]) and all(_are_equal(first, other) for other in others):
                self._values[name] = first.T
                self._used |= layers
                return
        for source in named:  # as a tied head is a copy of its table
            if (turn := self._way_to(name, self._old[source].numpy, shape_of(self._old[source]))) is not None:
                self._values[name] = turn(self._given[source])
                return
        for source in layers & self._given.keys():  # a frozen layer is still what it was
            if (turn := self._way_to(name, self._given[source].view, self._given[source].shape)) is not None:
                self._values[name] = turn(self._given[source])
                self._used.add(source)

    def _way_to(
        self, name: str, read: Callable[[], np.ndarray], shape: tuple[int, ...]
    ) -> Callable[[np.ndarray], np.ndarray] | None:
        """What makes the model's matrix `name` of another, if it is that or its transpose."""
        if len(shape) != 2 or sorted(shape) != sorted(shape_of(self._old[name])):
            return None
        other = read()
        turns: tuple[Callable[[np.ndarray], np.ndarray], ...] = (np.asarray, np.transpose)
        fitting = [turn for turn in turns if _are_equal(turn(other), self._old_array(name))]
        return fitting[0] if len(fitting) == 1 and _is_telling(other) else None

    def _is_tied(self, name: str) -> bool:
        """Whether it is another name for a tensor that has its place."""
        array = self._given[name]
        return _is_telling(array) and any(_are_equal(array, self._given[other]) for other in self._used)

    def _would_change_a_constant(self, name: str) -> bool:
        if not self._origins.may_be_a_constant_too(name):
            return False
        old = self._old_array(name)
        return not _is_telling(old) and not _are_equal(self._values[name], old)

    def _may_come_from_a_weight(self, name: str) -> bool:
        """Our own passes fold plain constants too, so there it takes a weight of the same size to raise a doubt."""
        if is_folded_by_torchscript(name):
            return True
        is_our_own = any(mark in name for mark in _MARKS_OF_OUR_FOLDS)
        return is_our_own and any(array.size == self._old[name].size for array in self._given.values())

    def _doubts(self) -> Iterator[str]:
        for name, tensor in self._old.items():
            if name in self._values:
                if self._is_from_pytorch and self._origins.holds_batch_norm(name):
                    yield f"{name!r} has a BatchNorm folded into it."
                if self._is_from_pytorch and self._would_change_a_constant(name):
                    yield f"{name!r} was exported with one value throughout, and may stand for an equal constant too."
            elif sources := self._given.keys() & set(self._origins.folded_from.get(name, ())):
                given = listing(map(repr, sorted(sources)))
                yield f"{name!r} was computed from {given}, and would keep its old values."
            elif self._is_whole and tensor.dtype.is_floating_point() and self._may_come_from_a_weight(name):
                yield f"{name!r} may have been computed from some weight, and would keep its old values."
            elif self._is_from_pytorch and self._aliases.get(name) in self._values:
                yield f"{name!r} is stored as {self._aliases[name]!r}, and would change with it. Give both."


def _arrays(weights: Mapping[str, Any], old: Mapping[str, ir.TensorProtocol]) -> dict[str, np.ndarray]:
    arrays = {}
    for name, value in weights.items():
        if not isinstance(name, str):
            raise InputError(f"Weights go by their names, and {name!r} is none.")
        if name not in old and name.endswith(_BOOKKEEPING):
            continue
        if isinstance(value, Mapping):
            raise InputError(f"{name!r} holds a dict, and no tensor. If this is a checkpoint, give its weights alone.")
        try:
            arrays[name] = _as_weight(to_array(value))
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"{name!r} cannot be read as a tensor: {error}") from error
    return arrays


def _as_weight(array: np.ndarray) -> np.ndarray:
    """Strings as ONNX holds them, and numbers in this machine's byte order."""
    if array.dtype.kind not in "OSU":
        native = array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
        ir.DataType.from_numpy(native.dtype)  # raises TypeError for what ONNX has no type for
        return native
    if not all(isinstance(item, str | bytes) for item in array.flat):
        raise TypeError("it holds neither numbers nor strings.")
    items = [item.encode() if isinstance(item, str) else bytes(item) for item in array.flat]
    return np.array(items, object).reshape(array.shape)


def _with_the_models_prefix(given: dict[str, np.ndarray], known: Collection[str]) -> dict[str, np.ndarray]:
    """A module is often wrapped for its export, or for training, and each wrapper puts a word before every name."""
    if not given.keys().isdisjoint(known):
        return given
    given = {name.replace("_orig_mod.", ""): array for name, array in given.items()}  # from torch.compile
    if all(name.startswith("module.") for name in given) and given.keys().isdisjoint(known):
        given = {name.removeprefix("module."): array for name, array in given.items()}
    prefixes: Counter[str] = Counter()
    for name in known:
        cuts = [0, *(index + 1 for index, letter in enumerate(name) if letter == ".")]
        prefixes.update(name[:cut] for cut in cuts if name[cut:] in given)
    covering = [prefix for prefix in prefixes if prefixes[prefix] == max(prefixes.values())]
    if len(covering) != 1:  # it could be either of two parts
        return given
    return {covering[0] + name: array for name, array in given.items()}


def _are_equal(first: np.ndarray, second: np.ndarray) -> bool:
    """In value, whatever their types."""
    if first.shape != second.shape or "O" in (first.dtype.kind, second.dtype.kind):
        return False
    head = cast_exactly(first.flat[:1], second.dtype)  # nearly every pair differs there already
    if head is None or not same_bits(head, second.flat[:1]):
        return False
    alike = cast_exactly(first, second.dtype)
    return alike is not None and same_bits(alike, second)


def _is_telling(array: np.ndarray) -> bool:
    """Many tensors begin as all zeros or all ones, so those are equal without being the same."""
    return array.size > 1 and bool((array != array.flat[0]).any())
