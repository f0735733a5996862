"""What a pass promises about its result, which decides how the result is checked."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Values = dict[str, Any]  # a feed or a set of outputs, by name


class Promise:
    """Each kind has a contract in verification/contracts/, which says what is expected of the result."""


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
class NewInputDims(Promise):
    """The inputs take other sizes than before. With `row_by_row`, a batch gives what its rows gave one at a time."""

    row_by_row: bool = False


@dataclass(frozen=True)
class WithoutDropout(Promise):
    """The outputs of the model with its dropout switched off."""


@dataclass(frozen=True)
class SameTensors(Promise):
    """The new inputs and outputs are tensors of the old model, under the same names."""
