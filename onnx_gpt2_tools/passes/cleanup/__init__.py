"""The `cleanup` preset."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from ...promise import Promise
from ...rewriting.base import Log, Pass, Preset
from ..rewrite import Rewrite, check_skipped, run_once, weights_as_constants
from .chains import MergeReshapes, MergeTransposes
from .constants import FoldConstants
from .dead_code import RemoveDeadCode
from .duplicates import MergeInitializers, MergeNodes
from .extract_initializers import ExtractInitializers
from .gemm import GemmToMatmul
from .ifs import InlineIfs
from .no_ops import RemoveNoOps
from .sequences import SequencesToSplit
from .shape_arithmetic import FoldShapes

# Each member clears the way for those after it, so that most graphs settle in two rounds.
MEMBERS: list[type[Rewrite]] = [
    RemoveDeadCode,
    ExtractInitializers,
    SequencesToSplit,
    FoldShapes,
    MergeInitializers,
    RemoveNoOps,
    GemmToMatmul,
    MergeReshapes,
    MergeTransposes,
    MergeNodes,
    FoldConstants,
    InlineIfs,
]


@dataclass(frozen=True)
class Cleanup(Preset):
    """Simplify the graph until nothing changes. The opset, the interface and the dynamic dims stay as they are.

    Its members are the passes from remove-dead-code to inline-ifs. `skip` leaves some out:
    cleanup:skip=gemm-to-matmul+merge-initializers
    """

    skip: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        check_skipped(self.name, self.skip, [kind.name for kind in MEMBERS])

    def steps(self, model: ir.Model, log: Log) -> Iterator[tuple[Pass, Promise | None]]:
        members = [kind() for kind in MEMBERS if kind.name not in self.skip]
        with weights_as_constants(model, log):
            settled = None
            while settled != log.changes.total():
                settled = log.changes.total()
                yield from run_once(members, model, log)
        if model.functions:
            log.note("local functions are left as they are; put inline-functions first to work inside them")
