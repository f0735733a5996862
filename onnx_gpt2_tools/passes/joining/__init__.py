"""Makes one graph of two models, where the second reads outputs of the first.

`wiring.py` decides what feeds what, and under which names. `versions.py` brings both models to the same opsets, and
`fitting.py` makes sure that the values which meet are of one type. Then `merging.py` moves the second into the first.
"""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir


class Part(NamedTuple):
    label: str  # for messages
    model: ir.Model
