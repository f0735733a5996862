"""Makes random models repeatable, and compares their random ops.

A generator without a seed is given one, which is the same in both models. A dropout is replaced by a fixed stand-in.
"""

from __future__ import annotations

import itertools
from collections import Counter
from dataclasses import replace

from onnx import helper

from .. import protos
from ..ops import DROPOUTS, RANDOM_GENERATORS
from ..protos.functions import flattened
from ..protos.random_ops import DropoutSettings, RandomOp, live_nodes, random_ops, standard_nodes
from ..storage.snapshot import Snapshot, once_per_snapshot
from ..text import listing
from .stand_ins import replace_dropouts

_SEED_SPACING = 1009.0  # any step would do; with a large one, a model's own seed is unlikely to be met


def has_generators(snapshot: Snapshot) -> bool:
    return snapshot.census.has(RANDOM_GENERATORS)


@once_per_snapshot
def inventory(snapshot: Snapshot) -> Counter[RandomOp]:
    return random_ops(snapshot.proto) if snapshot.census.has(RANDOM_GENERATORS | DROPOUTS) else Counter()


def inventory_difference(before: Counter[RandomOp], after: Counter[RandomOp]) -> str | None:
    lost = before - after
    gained = after - before
    _cancel_folded_dropouts(lost, gained)
    _cancel_folded_dropouts(gained, lost)
    parts = []
    for verb, counts in (("lost", lost), ("gained", gained)):
        left = list(counts.elements())
        if left:
            parts.append(f"{verb} {listing(left, 3)}")
    return f"the random ops changed: {'; '.join(parts)}" if parts else None


def _cancel_folded_dropouts(ours: Counter[RandomOp], theirs: Counter[RandomOp]) -> None:
    """Folding can turn a computed ratio or mode into a constant, or switch a dropout off. The stand-in judges that."""
    for op in list(ours.elements()):
        if not isinstance(op, DropoutSettings):
            continue
        if op.ratio is not None and not op.switchable:  # nothing about it is computed
            continue
        twin = next(
            (other for other in theirs.elements() if isinstance(other, DropoutSettings) and other.seed == op.seed), None
        )
        if twin is not None:
            theirs[twin] -= 1
            ours[op] -= 1
        elif op.switchable:
            ours[op] -= 1


def choose_seeds(snapshot: Snapshot, like: dict[str, int]) -> dict[str, int]:
    """A seed for each generator, by its output: that of the same name in `like`, or else the next one left over."""
    if not has_generators(snapshot):
        return {}
    last_to_first = live_nodes(flattened(snapshot.proto).graph)
    names = [node.output[0] for node in last_to_first if node.op_type in RANDOM_GENERATORS and node.output]
    names.reverse()
    left_over = [seed for name, seed in like.items() if name not in names]
    spare = itertools.chain(left_over, itertools.count(len(like) + 1))
    return {name: like[name] if name in like else next(spare) for name in names}


def repeatable(snapshot: Snapshot, seeds: dict[str, int] | None = None, dropout_off: bool = False) -> Snapshot:
    """The model as the verifier runs it."""
    if not snapshot.census.has(RANDOM_GENERATORS | DROPOUTS):
        return snapshot
    model = replace(snapshot, proto=flattened(snapshot.proto)).copy().proto
    if has_generators(snapshot):
        for node in standard_nodes(model, RANDOM_GENERATORS):
            if "seed" not in protos.attributes(node):
                seed = (seeds or {}).get("".join(node.output), 1)
                node.attribute.append(helper.make_attribute("seed", _SEED_SPACING * seed))
    if snapshot.census.has(DROPOUTS):
        replace_dropouts(model, dropout_off)
    return replace(snapshot, proto=model)
