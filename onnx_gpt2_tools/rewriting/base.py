"""What a pass is."""

from __future__ import annotations

import dataclasses
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar

import onnx_ir as ir

from ..graph.values import describe
from ..promise import Promise


@dataclass
class Log:
    """What a pass says about its work. It goes into the report, and plays no part in the verdict."""

    changes: Counter[str] = field(default_factory=Counter)
    refusals: dict[str, dict[str, None]] = field(default_factory=dict)  # reason -> the nodes, in order
    notes: list[str] = field(default_factory=list)

    def changed(self, what: str, count: int = 1) -> None:
        if count:
            self.changes[what] += count

    def declined(self, node: ir.Node, reason: str) -> None:
        self.refusals.setdefault(reason, {})[describe(node)] = None

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)


class Pass(ABC):
    """A transform. Write it as a frozen dataclass: its fields are its options, and its docstring is its help."""

    name: ClassVar[str]  # by default, the class name in kebab-case

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):
            cls.name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "-", cls.__name__).lower()

    @abstractmethod
    def apply(self, model: ir.Model, log: Log) -> Promise | None:
        """Edit `model`, a sorted private copy. Raise RefusedError if the job cannot be done right."""

    def __str__(self) -> str:
        """The pass as `--passes` spells it."""
        words = [self.name]
        for option in options(type(self)):
            value = getattr(self, option.name)
            if isinstance(value, dict):
                words += [f"{key}={each}" for key, each in value.items()]
            elif value != option.default:
                text = "+".join(value) if isinstance(value, tuple | list) else value
                words.append(f"{option.name.replace('_', '-')}={text}")
        return ":".join(words)


class Preset(Pass):
    """Passes that are verified as a unit. After a failure, they are run again one by one to find the one at fault."""

    @abstractmethod
    def steps(self, model: ir.Model, log: Log) -> Iterator[tuple[Pass, Promise | None]]:
        """Apply the members, yielding each one that made a change, with its promise."""

    def apply(self, model: ir.Model, log: Log) -> Promise | None:
        promises = [promise for _, promise in self.steps(model, log) if promise is not None]
        return promises[-1] if promises else None


def options(kind: type[Pass]) -> tuple[dataclasses.Field[Any], ...]:
    return dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
