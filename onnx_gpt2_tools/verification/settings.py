"""What a user can choose about verification."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypedDict

from ..errors import InputError
from .feeds.files import FeedSource
from .judges.compare import Tolerance


class Options(TypedDict, total=False):
    inputs: Sequence[FeedSource]  # feeds to try before the generated ones
    only_inputs: bool  # generate none
    rtol: float | None
    atol: float | None
    custom_ops: Sequence[str | os.PathLike[str]]  # shared libraries for ONNX Runtime
    timeout: float | None  # seconds for one run
    ignore_padding: bool  # do not compare outputs at left-padded tokens


@dataclass(frozen=True)
class Settings:
    inputs: Sequence[FeedSource] = ()
    only_inputs: bool = False
    rtol: float | None = None
    atol: float | None = None
    custom_ops: Sequence[str | os.PathLike[str]] = ()
    timeout: float | None = None
    ignore_padding: bool = False

    def __post_init__(self) -> None:
        for name in ("inputs", "custom_ops"):
            given = getattr(self, name)
            object.__setattr__(
                self, name, [given] if isinstance(given, Mapping | str | os.PathLike) else list(given or ())
            )
        for name in ("rtol", "atol", "timeout"):
            if (value := getattr(self, name)) is not None and not (math.isfinite(value) and value >= 0):
                raise InputError(f"{name} must be a finite number that is not negative, not {value}.")
        if self.only_inputs and not self.inputs:
            raise InputError("--only-inputs needs at least one --inputs feed.")
        for library in self.custom_ops:
            if not os.path.isfile(library):
                raise InputError(f"The custom-op library {library} does not exist.")

    @property
    def tolerance(self) -> Tolerance:
        return Tolerance(self.rtol, self.atol)
