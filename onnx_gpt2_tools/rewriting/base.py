"""What a pass is."""

from __future__ import annotations

import dataclasses
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import onnx_ir as ir

from ..errors import InputError
from ..graph.values import describe
from ..promise import Promise, SameOutputs
from ..text import listing, suggestion

TIME_LIMIT = "onnx_gpt2_tools.timeout"  # in a model's `meta`: the user's limit for one run, in seconds
GAUGE = "onnx_gpt2_tools.gauge"  # likewise, for a pass that `measures`: what it measures with


def kebab_case(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|_", "-", name.strip("_")).lower()


class Wanted(NamedTuple):
    """An op that could be made in this opset."""

    op_type: str
    opset: int


@dataclass
class Log:
    """What a pass says about its work. It goes into the report, and plays no part in the verdict."""

    changes: Counter[str] = field(default_factory=Counter)
    refusals: dict[str, dict[str, None]] = field(default_factory=dict)  # reason -> the nodes, in order
    notes: list[str] = field(default_factory=list)
    wanted: dict[str, Wanted] = field(default_factory=dict)  # by reason, the refusals that another opset would end
    unreachable: dict[int, str] = field(default_factory=dict)  # by opset, why the model cannot be taken there

    def changed(self, what: str, count: int = 1) -> None:
        if count:
            self.changes[what] += count

    def declined(self, node: ir.Node, reason: str) -> None:
        self.refusals.setdefault(reason, {})[describe(node)] = None

    def out_of_reach(self, opset: int, reason: str) -> None:
        self.unreachable[opset] = f"Opset {opset} would allow more fusions, but {reason}"
        self.note(self.unreachable[opset])

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)


class Pass(ABC):
    """A transform. Write it as a frozen dataclass: its fields are its options, and its docstring is its help."""

    name: str  # by default, the class name in kebab-case
    # It keeps the interface and the order and logs each change, so several such passes can edit one graph in turn.
    can_chain: ClassVar[bool] = False
    measures: ClassVar[bool] = False  # it runs the model on real data, through the gauge in the model's `meta`
    pins_sizes: ClassVar[bool] = False  # it fixes input sizes, which may be the only ones that the model runs at
    mends_types: ClassVar[bool] = False  # its input may have float types for which ONNX Runtime lacks kernels

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):
            cls.name = kebab_case(cls.__name__)

    @abstractmethod
    def apply(self, model: ir.Model, log: Log) -> Promise | None:
        """Edit `model`, a sorted private copy. Raise RefusedError if the job cannot be done right."""

    def __str__(self) -> str:
        """The pass as `--passes` spells it."""
        words = [self.name]
        for option in options(self):
            value = getattr(self, option.name)
            if isinstance(value, dict):
                words += [f"{key}={entry}" for key, entry in value.items()]
            elif value != option.default:
                text = "+".join(map(str, value)) if isinstance(value, tuple | list) else value
                words.append(f"{option.name.replace('_', '-')}={text}")
        return ":".join(words)


class Preset(Pass):
    """Passes that are verified as a unit. After a failure, they are run again one by one to find the one at fault."""

    @abstractmethod
    def steps(self, model: ir.Model, log: Log) -> Iterator[tuple[Pass, Promise | None]]:
        """Apply the members, yielding after each, with its promise."""

    def apply(self, model: ir.Model, log: Log) -> Promise | None:
        every_step = list(self.steps(model, log))
        return joint_promise(every_step)

    def check_skipped(self, skipped: Iterable[str], members: Iterable[Pass]) -> None:
        names = [member.name for member in members]
        if unknown := next((name for name in skipped if name not in names), None):
            raise InputError(
                f"{self.name} has no member {unknown!r}.{suggestion(unknown, names)} It has {listing(names, 20)}."
            )


def joint_promise(steps: Iterable[tuple[Pass, Promise | None]]) -> Promise | None:
    """What members promise together, up to and including the first that changes the interface or the outputs.

    The steps after that one are left to be taken, so that each such promise can be checked by itself.
    """
    joint = None
    for _, promise in steps:
        if not isinstance(promise, SameOutputs | None):
            return promise
        joint = promise if joint in (None, SameOutputs()) else joint
    return joint


def options(kind: type[Pass] | Pass) -> tuple[dataclasses.Field[Any], ...]:
    return dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
