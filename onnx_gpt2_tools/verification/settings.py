"""What a user can choose about verification."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypedDict

from ..errors import InputError
from ..inputs.sources import GivenFeed, Inputs, UserData, read_inputs
from ..runtime.target import Target, parse_targets
from ..storage.snapshot import Snapshot
from .judges.compare import Tolerance


class Options(TypedDict, total=False):
    inputs: Inputs  # the user's own data, tried before generated feeds
    tokenizer: str | os.PathLike[str] | None  # for a text file among them
    only_inputs: bool  # generate none
    rtol: float | None
    atol: float | None
    custom_ops: Sequence[str | os.PathLike[str]]  # shared libraries for ONNX Runtime
    timeout: float | None  # seconds for one run
    ignore_padding: bool  # do not compare outputs at left-padded tokens
    targets: str | Sequence[str]  # other runtimes in which the result must be right, as `--for` names them


@dataclass(frozen=True)
class Settings:
    data: UserData = field(default_factory=UserData)
    only_inputs: bool = False
    rtol: float | None = None
    atol: float | None = None
    custom_ops: Sequence[str | os.PathLike[str]] = ()
    timeout: float | None = None
    ignore_padding: bool = False
    targets: tuple[Target, ...] = ()

    @classmethod
    def read(
        cls,
        model: Snapshot,
        inputs: Inputs = (),
        tokenizer: object = None,
        targets: Any = (),
        aliases: Mapping[str, str] | None = None,
        **options: Any,
    ) -> Settings:
        """From `Options`. The data is read last, since that may take a while."""
        settings = cls(targets=parse_targets(targets or ()), **options)
        settings = replace(settings, data=read_inputs(inputs, model, tokenizer, aliases=aliases))
        if settings.only_inputs and not settings.inputs:
            raise InputError("--only-inputs needs at least one --inputs feed.")
        return settings

    def __post_init__(self) -> None:
        is_one = isinstance(self.custom_ops, str | os.PathLike)
        object.__setattr__(self, "custom_ops", [self.custom_ops] if is_one else list(self.custom_ops or ()))
        for name in ("rtol", "atol", "timeout"):
            if (value := getattr(self, name)) is not None and not (math.isfinite(value) and value >= 0):
                raise InputError(f"{name} must be a finite number that is not negative, not {value}.")
        for library in self.custom_ops:
            if not os.path.isfile(library):
                raise InputError(f"The custom-op library {library} does not exist.")

    @property
    def inputs(self) -> list[GivenFeed]:
        return self.data.feeds

    @property
    def tolerance(self) -> Tolerance:
        return Tolerance(self.rtol, self.atol)
