"""The `cleanup` preset."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from ...promise import Promise
from ...rewriting.base import Log, Pass, Preset
from ...rewriting.driver import Rewrite, rounds
from .chains import merge_reshapes, merge_transposes
from .constants import FoldConstants
from .dead_code import RemoveDeadCode
from .duplicates import MergeInitializers, MergeNodes
from .extract_initializers import ExtractInitializers
from .gemm import gemm_to_matmul
from .ifs import inline_ifs
from .int8_pairs import repeat_int8_pairs
from .no_ops import remove_no_ops
from .sequences import sequences_to_split
from .shape_arithmetic import FoldShapes

# Each member clears the way for those after it, so that most graphs settle in two rounds.
MEMBERS: list[Rewrite] = [
    RemoveDeadCode(),
    ExtractInitializers(),
    sequences_to_split,
    FoldShapes(),
    MergeInitializers(),
    remove_no_ops,
    gemm_to_matmul,
    merge_reshapes,
    merge_transposes,
    MergeNodes(),
    FoldConstants(),
    repeat_int8_pairs,
    inline_ifs,
]


@dataclass(frozen=True)
class Cleanup(Preset):
    """Simplify the graph until nothing changes. The opset, the interface and the dynamic dims stay as they are.

    Its members are the passes from remove-dead-code to inline-ifs. `skip` leaves some out:
    cleanup:skip=gemm-to-matmul+merge-initializers
    """

    skip: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        self.check_skipped(self.skip, MEMBERS)

    def steps(self, model: ir.Model, log: Log) -> Iterator[tuple[Pass, Promise | None]]:
        members = [member for member in MEMBERS if member.name not in self.skip]
        if not (yield from rounds(members, model, log)):
            log.note("stopped at the limit of rounds; run it again to go on")
        if model.functions:
            log.note("local functions are left as they are; put inline-functions first to work inside them")
