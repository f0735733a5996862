"""The `fuse` preset."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from ...promise import Promise
from ...rewriting.base import Log, Pass, Preset
from .. import cleanup
from ..rewrite import Rewrite, check_skipped, run_once
from .attention import FuseAttention
from .gelu import FuseGelu
from .layer_norm import FuseLayerNorm

MEMBERS: list[type[Rewrite]] = [FuseLayerNorm, FuseGelu, FuseAttention]


@dataclass(frozen=True)
class Fuse(Preset):
    """Replace spelt-out LayerNormalization, Gelu and Attention by the standard ops, where the model's opset has them.

    It matches on the cleaned graph, so it runs `cleanup` before and after. `skip` leaves out fusions or members of
    `cleanup`: fuse:skip=fuse-attention
    """

    skip: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        check_skipped(self.name, self.skip, [kind.name for kind in (*MEMBERS, *cleanup.MEMBERS)])

    def steps(self, model: ir.Model, log: Log) -> Iterator[tuple[Pass, Promise | None]]:
        tidy = cleanup.Cleanup(tuple(kind.name for kind in cleanup.MEMBERS if kind.name in self.skip))
        yield from tidy.steps(model, log)
        before = log.changes.total()
        yield from run_once([kind() for kind in MEMBERS if kind.name not in self.skip], model, log)
        if log.changes.total() != before:
            yield from tidy.steps(model, log)
