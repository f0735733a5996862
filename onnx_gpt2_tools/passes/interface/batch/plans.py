"""What `dynamic-batch` plans for one node that the rows go through. `rewriting.py` carries it out."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

from ..flow.places import Place


class RowRoute(Enum):
    """How the rows get through a node without meeting each other."""

    LANE = auto()  # it works on each row by itself
    RESHAPE = auto()  # it keeps all entries in their order
    STACK = auto()  # it joins, repeats or parts whole batches along the batch's own axis
    INDEX = auto()  # its indices point to their own rows
    SUBGRAPH = auto()  # they go through its subgraphs, whose nodes have plans of their own


@dataclass
class RowPlan:
    route: RowRoute
    inputs: dict[int, Place]  # by index, where each must have the batch
    outputs: list[Place]  # empty for a node with subgraphs, whose outputs need not all have the batch
    broadcasts: bool = False  # an input that is the same for all rows needs no copy for each
    is_certain: bool = False  # the outputs' axis is surely the batch, and not just some dim of 1
