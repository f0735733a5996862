"""What a pass promises about its result, which decides how the result is checked."""

from __future__ import annotations

import inspect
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

    If `outputs` needs a second argument, that is the old feed. The result may have further outputs, which are not
    compared.
    """

    feed: Callable[[Values], Values] = dict
    outputs: Callable[[Values], Values] | Callable[[Values, Values], Values] = dict

    def new_outputs(self, old_outputs: Values, old_feed: Values) -> Values:
        mapping: Callable[..., Values] = self.outputs
        return mapping(old_outputs, old_feed) if _needs_two_arguments(mapping) else mapping(old_outputs)


def _needs_two_arguments(function: Callable[..., Any]) -> bool:
    """One with a default does not count, since `lambda old, name=name` only binds a variable."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # a built-in, such as dict
        return False
    positional = (each for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD))
    return sum(each.default is each.empty for each in positional) == 2


@dataclass(frozen=True, kw_only=True)
class PooledByMask(NewInterface):
    """The map of outputs reads this input, a mask of [batch, tokens], and holds for any mask."""

    mask: str


@dataclass(frozen=True, kw_only=True)
class TakesPixels(NewInterface):
    """This input is now uint8. The outputs are the old model's on what `old_feed` makes of a new feed.

    `feed` gives the nearest pixels, since most old feeds are no picture.
    """

    input: str
    old_feed: Callable[[Values], Values]


@dataclass(frozen=True)
class RenamedDims(NewInterface):
    """Only the names of dims changed. Inputs' and outputs' dims that have come to share a name have one size."""


@dataclass(frozen=True)
class InFloat32(NewInterface):
    """Every float is float32, and the outputs are the old ones but for rounding, or else within `budget`."""

    budget: float | None = None  # the user's own, which calls for real data
    is_exact = False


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
class FreedDim:
    """It takes its `traced` size, plus or minus any multiple of `step`, down to `least`."""

    traced: int
    step: int
    period: int  # at multiples of this from the traced size, every stride meets the far edge as it did
    least: int


@dataclass(frozen=True)
class Overlap:
    """An axis of an output at another size. Its entries at the indices `new` are those that were at `old`."""

    size: int
    old: Any
    new: Any


@dataclass(frozen=True)
class FreedDims:
    dims: Mapping[str, FreedDim]  # by name
    inputs: Mapping[str, Mapping[int, str]]  # those that have them, with the name on each axis
    # For each axis of each output that follows them: its overlap, from their sizes and from its own in the old model.
    outputs: Mapping[str, Mapping[int, Callable[[Mapping[str, int], int], Overlap]]]
    local: frozenset[str]  # the outputs in which an entry depends only on the places around it


@dataclass(frozen=True)
class AnyLength(Promise):
    """A text of any length gives what the old model gave for it when padded, or as the start of a longer one."""

    freed: FreedDims
    mask: str | None
    padding: Mapping[str, int]  # by input, an id that the graph looks for, and that may be its padding
    longest: int | None  # a longer text fails
    sees_padding: str | None  # a node that would take in the padding too, if there is one


@dataclass(frozen=True)
class AnySize(Promise):
    """The inputs take other sizes. Inside a larger one, the local outputs are what the old model gave for a crop."""

    freed: FreedDims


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


@dataclass(frozen=True)
class Ends:
    """The inputs and outputs of one of two joined models, each with the name of that value in the joined graph."""

    inputs: Mapping[str, str]
    outputs: Mapping[str, str]


@dataclass(frozen=True)
class InTurn(Promise):
    """The outputs of two models that are run in turn. `inputs` and `outputs` are those of the joined one."""

    first: Ends
    second: Ends
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
