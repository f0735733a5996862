"""What the plan says of one node."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

from ..flow.places import Place


class Kind(Enum):
    LANE = auto()  # the node works on each row by itself
    RESHAPE = auto()
    STACK = auto()  # it joins, repeats or parts whole batches along the batch's own axis
    INDEX = auto()  # its indices point to their own rows
    HOLDER = auto()  # the rows go through its subgraphs, whose nodes have steps of their own


@dataclass
class Step:
    kind: Kind
    inputs: dict[int, Place]  # where each must have the batch
    outputs: list[Place]  # none for a holder, whose outputs need not all have it
    broadcasts: bool = False
    is_plain: bool = False  # the outputs' axis is surely the batch, and not just some dim of 1
