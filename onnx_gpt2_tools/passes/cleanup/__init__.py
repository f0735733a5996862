"""The `cleanup` preset."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from ...graph.values import all_nodes, describe
from ...promise import Promise
from ...rewriting.base import Log, Pass, Preset
from ...rewriting.driver import Rewrite, rounds
from ..interface.listed_weights import note_listed_weights
from .broadcasts import remove_broadcasts, remove_zero_states
from .casts import merge_casts
from .chains import merge_concats, merge_reductions, merge_reshapes
from .constants import FoldConstants
from .dead_code import RemoveDeadCode
from .duplicates import MergeInitializers, MergeNodes
from .extract_initializers import ExtractInitializers
from .gemm import gemm_to_matmul
from .ifs import inline_ifs
from .int8_pairs import repeat_int8_pairs
from .no_ops import remove_no_ops
from .pads import merge_pads
from .sequences import sequences_to_split
from .shape_arithmetic import FoldShapes
from .slices import merge_slices
from .transposes import merge_transposes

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
    merge_slices,
    merge_concats,
    merge_casts,
    merge_reductions,
    remove_broadcasts,
    remove_zero_states,
    MergeNodes(),
    FoldConstants(),
    merge_pads,
    repeat_int8_pairs,
    inline_ifs,
]


@dataclass(frozen=True)
class Cleanup(Preset):
    """Simplify the graph until nothing changes. The opset, the interface and the dynamic dims stay as they are.

    Its members are the passes from remove-dead-code to inline-ifs. `skip` leaves some out:
    cleanup:skip=gemm-to-matmul+merge-initializers

    It runs for at most 50 rounds. Subgraphs and local functions are cleaned too. In a function it uses the types and
    dims on which all of its calls agree, and leaves a node whose attributes the caller sets. A function that imports
    another opset than the model only loses its dead code. Declared shapes of inner tensors are never trusted, and an
    inner tensor may be empty.
    """

    skip: tuple[str, ...] = ()
    can_chain = True

    def __post_init__(self) -> None:
        self.check_skipped(self.skip, MEMBERS)

    def steps(self, model: ir.Model, log: Log) -> Iterator[tuple[Pass, Promise | None]]:
        members = [member for member in MEMBERS if member.name not in self.skip]
        if not (yield from rounds(members, model, log)):
            log.note("stopped at the limit of rounds; run it again to go on")
        _forget_refusals_of_gone_nodes(model, log)
        note_listed_weights(model, log)


def _forget_refusals_of_gone_nodes(model: ir.Model, log: Log) -> None:
    """A node that one rule declined may have been taken by another, or by the same one in a later round."""
    left = set(map(describe, all_nodes(model))) if log.refusals else set()
    for reason, nodes in list(log.refusals.items()):
        log.refusals[reason] = {node: None for node in nodes if node in left}
        if not log.refusals[reason]:
            del log.refusals[reason]
