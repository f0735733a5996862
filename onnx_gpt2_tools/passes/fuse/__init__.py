"""The `fuse` preset."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from ...promise import Promise
from ...rewriting.base import Log, Pass, Preset
from ...rewriting.driver import Rewrite, rounds
from .. import cleanup
from . import layers
from .attention import FuseAttention
from .gelu import fuse_gelu
from .groups import FuseGroupedHeads
from .norms import fuse_layer_norm, fuse_rms_norm
from .rotary import FuseRotary
from .transposes import FuseTransposes

# Norms, rotations and attention are matched before Transposes move, which then brings scales up to their layers.
MEMBERS: list[Rewrite] = [
    fuse_layer_norm,
    fuse_rms_norm,
    fuse_gelu,
    FuseRotary(),
    FuseAttention(),
    FuseTransposes(),
    *layers.MEMBERS,
    FuseGroupedHeads(),
]


@dataclass(frozen=True)
class Fuse(Preset):
    """Replace spelt-out norms, Gelu, rotary embeddings and attention by the standard ops, and fold layers together.

    It matches on the cleaned graph, so it runs `cleanup` before and after. `skip` leaves out fusions or members of
    `cleanup`: fuse:skip=fuse-attention

    Each fusion makes a standard op, for float32 and float16, and may change the rounding. Local functions are not
    fused. A pattern with a step that something else reads is left, or fused only up to that step, so nothing is
    computed twice. If the model's opset lacks the op, the installed ONNX Runtime has no kernel for it there, or the
    match is a near miss, the report says why.
    """

    skip: tuple[str, ...] = ()
    can_chain = True

    def __post_init__(self) -> None:
        self.check_skipped(self.skip, (*MEMBERS, *cleanup.MEMBERS))

    def steps(self, model: ir.Model, log: Log) -> Iterator[tuple[Pass, Promise | None]]:
        yield from self._cleanup.steps(model, log)
        yield from self._fuse_and_clean(MEMBERS, model, log)

    def without_grouping(self) -> Fuse:
        """For a caller that goes on to rewrite attention, and then takes the `grouping_steps`."""
        return Fuse((*self.skip, FuseGroupedHeads.name))

    def grouping_steps(self, model: ir.Model, log: Log) -> Iterator[tuple[Pass, Promise | None]]:
        return self._fuse_and_clean([FuseGroupedHeads()], model, log)

    @property
    def _cleanup(self) -> cleanup.Cleanup:
        return cleanup.Cleanup(tuple(member.name for member in cleanup.MEMBERS if member.name in self.skip))

    def _fuse_and_clean(
        self, members: list[Rewrite], model: ir.Model, log: Log
    ) -> Iterator[tuple[Pass, Promise | None]]:
        fusions = [member for member in members if member.name not in self.skip]
        is_unchanged = yield from rounds(fusions, model, log, limit=1)
        if not is_unchanged:
            yield from self._cleanup.steps(model, log)
