"""The `optimize` preset."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from dataclasses import dataclass

import onnx_ir as ir

from ..adapters import bridge
from ..errors import RefusedError
from ..graph.values import all_nodes, is_op, opset, walk
from ..promise import Promise
from ..rewriting.base import Log, Pass, Preset
from .dropout import Dropout
from .fuse import Fuse
from .inline_functions import InlineFunctions
from .interface.repair_shapes import RepairShapes
from .opset import Opset, first_gap

Step = tuple[Pass, Promise | None]
_LAYER_NORM_OPSET = 17
_SIGNS_OF_A_FUSION = ("Softmax", "ReduceMean", "Erf", "Tanh", "BatchNormalization")


@dataclass(frozen=True)
class Optimize(Preset):
    """The best exact result: repair the model, clean it and fuse it, in the lowest opset that has those fusions.

    The interface and training-mode dropout stay as they are. `opset` is the newest that the result may have, for an
    older runtime: optimize:opset=17. `skip` is that of `fuse`.
    """

    opset: int | None = None
    skip: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        Opset(self.opset), Fuse(self.skip)  # they check the options

    def steps(self, model: ir.Model, log: Log) -> Iterator[Step]:
        for repair in self._repairs(model):
            yield repair, repair.apply(model, log)
        yield from Fuse(self.skip).steps(model, log)
        if (yield from self._change_opset(model, log)):
            yield from Fuse(self.skip).steps(model, log)

    def _repairs(self, model: ir.Model) -> Iterator[Pass]:
        """Each is chosen after those before it have been applied."""
        yield RepairShapes()
        yield Dropout()
        inner = (node for function in model.functions.values() for node in walk(function.graph))
        if any(is_op(node, *_SIGNS_OF_A_FUSION) for node in inner):
            yield InlineFunctions()
        if opset(model) < _LAYER_NORM_OPSET and any(is_op(node, "LayerNormalization") for node in all_nodes(model)):
            yield Opset(_LAYER_NORM_OPSET)
        if self.opset and opset(model) > self.opset:
            yield Opset(self.opset)

    def _change_opset(self, model: ir.Model, log: Log) -> Generator[Step, None, bool]:
        """Go to the best of the opsets that the fusions asked for. False if none can be reached."""
        for target in sorted(log.wanted_opsets, reverse=True):
            if self.opset and target > self.opset:
                continue
            if gap := first_gap(model, target):
                log.note(f"Opset {target} would allow more fusions, but ONNX Runtime does not run {gap[0]} in it.")
                continue
            before, changes = bridge.from_ir(model), log.changes.copy()
            try:
                Opset(target).apply(model, log)
            except RefusedError as error:
                bridge.take_over(model, bridge.to_ir(before))
                log.changes = changes
                log.note(f"Opset {target} would allow more fusions, but cannot be reached: {error}")
                continue
            log.refusals.clear()  # the next round gives those that still hold
            yield Opset(target), None
            return True
        return False
