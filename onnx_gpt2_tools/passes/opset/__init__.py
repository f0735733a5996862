"""The `opsetN` pass. Its rules load on first use, so that listing the passes stays quick."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from ...errors import InputError
from ...graph.values import all_nodes, opset
from ...rewriting.base import Log, Pass
from .container import settle_ir_version
from .runtime import gap, newest_opset

__all__ = ["Opset", "convert", "first_gap", "newest_opset", "settle_ir_version"]


@dataclass(frozen=True)
class Opset(Pass):
    """Convert to another opset, up or down, keeping the meaning: `opset17`, `opset-latest`.

    Upgrades start from opset 7. Downgrades go as far as 11, and expand newer operators. The IR version becomes that
    of the target. What has no exact form there is refused, with the lowest opset that can be reached.

        opset 10                        opset13
        Clip<min=0>(x)             ->   Clip(x, 0)
        Softmax<axis=1>(x: 3-D)    ->   Reshape(Softmax(Flatten(x)), Shape(x))

        opset 20                        opset13
        Gelu(x)                    ->   0.5 * x * (1 + Erf(x / sqrt(2)))
    """

    version: int | None = None
    can_chain = True

    def __post_init__(self) -> None:
        if self.version is not None and (type(self.version) is not int or self.version < 1):
            raise InputError(f"There is no opset {self.version!r}. Name one by its number, such as opset17.")

    def __str__(self) -> str:
        return "opset-latest" if self.version is None else f"opset{self.version}"

    def apply(self, model: ir.Model, log: Log) -> None:
        target = self.version or _latest_for(model, log)
        is_upgrade = opset(model) < target
        convert(model, target, log)
        settle_ir_version(model, target, log, keeps_functions=is_upgrade)


def _latest_for(model: ir.Model, log: Log) -> int:
    newest = newest_opset()
    if (found := first_gap(model, newest)) is None:
        return newest
    op_type, at = found
    log.note(f"Stopped at opset {at - 1}: the installed ONNX Runtime does not run {op_type} in a newer one.")
    return at - 1


def first_gap(model: ir.Model, target: int) -> tuple[str, int] | None:
    """The first of the model's operators that the runtime stops running on the way up to `target`, and where."""
    op_types = sorted({node.op_type for node in all_nodes(model) if not node.domain})
    gaps = [(op_type, at) for op_type in op_types if (at := gap(op_type, opset(model), target))]
    return min(gaps, key=lambda found: found[1], default=None)


def convert(model: ir.Model, target: int, log: Log) -> None:
    """Convert a sorted model in place. After a RefusedError it is half converted, and of no use."""
    from .converter import Converter

    Converter(model, target, log).run()
