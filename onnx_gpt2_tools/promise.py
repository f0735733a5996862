"""What a pass promises about its result, which decides how the result is checked."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

Values = dict[str, Any]  # a feed or a set of outputs, by name


class Promise:
    """Each kind has a contract in verification/contracts/, which says what is expected of the result."""

    is_exact: ClassVar[bool] = True  # otherwise the outputs change, and later passes are held to those of the result

    @property
    def allowed_loss(self) -> float:
        """On real data. It is 0 for a promise that is not about a loss."""
        return 0.0


@dataclass(frozen=True)
class SameOutputs(Promise):
    """The same interface and the same outputs. A pass that returns no promise makes this one."""

    except_at_padding: bool = False  # outputs at masked-out tokens may differ


@dataclass(frozen=True)
class NewInterface(Promise):
    """Inputs or outputs changed. `feed` turns an old feed into a new one; `outputs` does the same for the outputs.

    The result may have further outputs, which are not compared.
    """

    feed: Callable[[Values], Values] = dict
    outputs: Callable[[Values], Values] = dict


@dataclass(frozen=True)
class FrozenWeights(NewInterface):
    """These inputs are gone, and the outputs are those that their defaults gave."""

    names: frozenset[str] = frozenset()

    @classmethod
    def of(cls, names: frozenset[str]) -> FrozenWeights:
        return cls(feed=lambda old: {name: value for name, value in old.items() if name not in names}, names=names)


@dataclass(frozen=True)
class NewInputDims(Promise):
    """The inputs take other sizes than before. With `row_by_row`, a batch gives what its rows gave one at a time."""

    row_by_row: bool = False


@dataclass(frozen=True)
class BatchAxis:
    """An output's `axis` is `outer` x the rows x `inner`, of which one is -1 for the rest."""

    axis: int
    outer: int = -1
    inner: int = 1
    is_new: bool = False  # the old output lacks this axis


@dataclass(frozen=True)
class AnyBatch(Promise):
    """Any number of rows gives what the old model gave for them in groups of `size`."""

    size: int
    inputs: Mapping[str, int]  # those that hold the rows, each with its axis
    outputs: Mapping[str, BatchAxis]  # likewise; the others are as they were


@dataclass(frozen=True)
class WithCache(Promise):
    """A text that is fed in pieces, with the cache handed on, gives what the old model gave for the whole of it."""

    caches: Mapping[str, str]  # each new input, with the output that is fed to it in the next run
    inputs: Mapping[str, int]  # those that hold the new tokens, each with its axis; the text's own is first
    mask: str | None  # the input that covers past and new tokens
    outputs: Mapping[str, tuple[int, int | None]]  # the axis of the new tokens, and that of all tokens if there is one
    counted_positions: bool = False  # the past positions are taken to count up to the first new one
    guard: str | None = None  # names the nodes that stop a run whose cache the old model would not have had


@dataclass(frozen=True)
class TokenAxes:
    """Where an output has the rows and their tokens."""

    batch: int
    tokens: int

    def lay_out(self, mask: Any, dims: tuple[int, ...]) -> Any:
        """A mask of [batch, tokens], so that it broadcasts against such an output, which is about its last tokens."""
        covered = mask[:, mask.shape[1] - dims[self.tokens] :]
        shape = [1] * len(dims)
        shape[self.batch], shape[self.tokens] = covered.shape
        ordered = covered if self.batch < self.tokens else covered.T
        return ordered.reshape(shape)


@dataclass(frozen=True)
class ZeroAtPadding(Promise):
    """These outputs are 0 wherever the mask is. All their other entries, and all other outputs, are as they were."""

    mask: str
    outputs: Mapping[str, TokenAxes]


@dataclass(frozen=True)
class WithoutDropout(Promise):
    """The outputs of the model with its dropout switched off."""


@dataclass(frozen=True)
class SameTensors(Promise):
    """The new inputs and outputs are tensors of the old model, under the same names."""
