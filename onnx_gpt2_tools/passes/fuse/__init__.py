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
from .norms import fuse_layer_norm, fuse_rms_norm
from .rotary import FuseRotary

MEMBERS: list[Rewrite] = [fuse_layer_norm, fuse_rms_norm, fuse_gelu, FuseRotary(), FuseAttention(), *layers.MEMBERS]


@dataclass(frozen=True)
class Fuse(Preset):
    """Replace spelt-out norms, Gelu, rotary embeddings and attention by the standard ops, and fold layers together.

    It matches on the cleaned graph, so it runs `cleanup` before and after. `skip` leaves out fusions or members of
    `cleanup`: fuse:skip=fuse-attention
    """

    skip: tuple[str, ...] = ()
    can_chain = True

    def __post_init__(self) -> None:
        self.check_skipped(self.skip, (*MEMBERS, *cleanup.MEMBERS))

    def steps(self, model: ir.Model, log: Log) -> Iterator[tuple[Pass, Promise | None]]:
        tidy = cleanup.Cleanup(tuple(member.name for member in cleanup.MEMBERS if member.name in self.skip))
        yield from tidy.steps(model, log)
        fusions = [member for member in MEMBERS if member.name not in self.skip]
        is_unchanged = yield from rounds(fusions, model, log, limit=1)
        if not is_unchanged:
            yield from tidy.steps(model, log)
