"""The `optimize` preset."""

from __future__ import annotations

from collections import Counter
from collections.abc import Generator, Iterator
from dataclasses import dataclass

import onnx_ir as ir

from ..adapters import bridge
from ..errors import RefusedError
from ..graph.values import all_nodes, is_op, opset, walk
from ..promise import Promise
from ..rewriting.base import Log, Pass, Preset, Wanted
from ..rewriting.targets import targets_of
from ..text import listing
from .cleanup import MEMBERS as CLEANUPS
from .dropout import Dropout
from .fuse import MEMBERS as FUSIONS
from .fuse import Fuse, FuseGroupedHeads
from .inline_functions import InlineFunctions
from .interface.repair_shapes import RepairShapes
from .opset import Opset, first_gap, newest_opset, settle_ir_version
from .unread import SkipUnread

Taken = tuple[Pass, Promise | None]  # a member that has been applied, and its promise
_LAYER_NORM_OPSET = 17
_ALLOWZERO_OPSET = 14  # below it, a Reshape is spelt in a way that hides how heads are repeated
_WIDELY_LOADED = 17  # the opset that brought LayerNormalization; many runtimes lack the fused ops of later ones
_SIGNS_OF_A_FUSION = ("Softmax", "ReduceMean", "Erf", "Tanh", "BatchNormalization")


@dataclass(frozen=True)
class Optimize(Preset):
    """The best exact result: repair the model, clean it and fuse it, in the lowest opset that has those fusions.

    The interface and training-mode dropout stay as they are. It works in four steps:

    - It repairs wrong declared shapes, TrainableDropout, and LayerNormalization below opset 17, and inlines local
      functions if they hold something that may fuse.
    - It runs `fuse`, which cleans too.
    - If a fusion lacks only another opset, it converts the model and fuses again. It passes over an opset in which the
      installed ONNX Runtime does not run one of the model's ops, and says so.
    - It runs `skip-unread`, which leaves out work whose result is not read, and cleans up after it.

    `opset` is the newest that the result may have: by default 17, or the model's own if that is newer; with --for, what
    the target has. optimize:opset=23 fuses attention too, and optimize:opset=13 lowers the opset and the IR version for
    an older runtime. `skip` is that of `fuse`, and also takes skip-unread.
    """

    opset: int | None = None
    skip: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        # They check the options.
        Opset(self.opset)
        self.check_skipped(self.skip, (*FUSIONS, *CLEANUPS, SkipUnread()))

    def steps(self, model: ir.Model, log: Log) -> Iterator[Taken]:
        # With targets, a fusion asks only for an opset in which they have run it.
        usual_ceiling = newest_opset() if targets_of(model) else _WIDELY_LOADED
        ceiling = self.opset or max(opset(model), usual_ceiling)
        for repair in self._repairs(model):
            yield repair, repair.apply(model, log)
        fuse = Fuse(tuple(name for name in self.skip if name != SkipUnread.name))
        yield from fuse.without_grouping().steps(model, log)
        if (yield from _change_opset(model, ceiling, log)):
            yield from fuse.without_grouping().steps(model, log)
        if SkipUnread.name not in self.skip:  # after the fusions, so that it cannot stand in their way
            yield from _skip_unread(model, fuse.without_grouping(), log)
        yield from fuse.grouping_steps(model, log)  # last, since it takes the tokens off an axis of their own
        if self.opset:
            settle_ir_version(model, self.opset, log)
            yield Opset(self.opset), None
        _offer_newer_opset(model, ceiling, log)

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
            if self.opset < _ALLOWZERO_OPSET and FuseGroupedHeads.name not in self.skip:
                yield FuseGroupedHeads()
            yield Opset(self.opset)


def _skip_unread(model: ir.Model, tidy: Fuse, log: Log) -> Iterator[Taken]:
    """Tidying up after a move may let a cut move further."""
    unread = SkipUnread()
    while unread.move_cuts(model, log):
        yield unread, None
        yield from tidy.steps(model, log)


def _wanted_ops(log: Log, above: int) -> Counter[Wanted]:
    """How many of each op were left unfused only for want of a newer opset than this."""
    counts = Counter[Wanted]()
    for reason, wanted in log.wanted.items():
        if wanted.opset > above and reason in log.refusals:
            counts[wanted] += len(log.refusals[reason])
    return counts


def _change_opset(model: ir.Model, ceiling: int, log: Log) -> Generator[Taken, None, bool]:
    """Go to the best of the opsets that the fusions asked for. False if none can be reached."""
    targets = {wanted.opset for wanted in log.wanted.values() if wanted.opset <= ceiling}
    for target in sorted(targets, reverse=True):
        if not _runs_in(model, target, log):
            continue
        before = bridge.from_ir(model)
        changes = log.changes.copy()
        try:
            Opset(target).apply(model, log)
        except RefusedError as error:
            bridge.take_over(model, bridge.to_ir(before))
            log.changes = changes
            log.out_of_reach(target, f"cannot be reached: {error}")
            continue
        log.refusals.clear()  # the next round gives those that still hold
        yield Opset(target), None
        return True
    return False


def _runs_in(model: ir.Model, target: int, log: Log) -> bool:
    if gap := first_gap(model, target):
        log.out_of_reach(target, f"ONNX Runtime does not run {gap[0]} in it.")
    return gap is None


def _offer_newer_opset(model: ir.Model, ceiling: int, log: Log) -> None:
    """One note, in place of a refusal for each fusion."""
    counts = _wanted_ops(log, above=ceiling)
    for reason, wanted in log.wanted.items():
        if wanted in counts:
            del log.refusals[reason]
    targets = sorted({wanted.opset for wanted in counts}, reverse=True)
    if target := next((target for target in targets if _runs_in(model, target, log)), None):
        gains = listing(f"{count} x {wanted.op_type}" for wanted, count in counts.items() if wanted.opset <= target)
        log.note(f"optimize:opset={target} would also fuse {gains}, but fewer runtimes load that opset.")
