"""Feeds with two boxes that overlap by just the threshold of a NonMaxSuppression, which must keep both.

Random boxes never do, and boxes on a grid of pixels often.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from onnx import numpy_helper

from ... import protos
from ...promise import Values
from ..circuit import Circuit

ON_A_THRESHOLD = "boxes that overlap by just the threshold"
_IOU_THRESHOLD = 3  # among the op's inputs
_HEIGHTS = np.arange(1, 100, dtype=np.float32)  # of the outer box; for some, the overlap rounds to the threshold
_SCORE_STEP = 2.0**-10


def feeds_on_thresholds(circuit: Circuit, like: Values) -> Iterator[Values]:
    """One for each such node whose boxes and scores are inputs of the model."""
    constants = protos.constants(circuit.snapshot.proto)
    for node in circuit.nodes:
        if node.op != "NonMaxSuppression":
            continue
        boxes, scores = node.inputs[:2]
        threshold = constants.get(protos.input_at(node.proto, _IOU_THRESHOLD))
        if threshold is None or boxes not in like or scores not in like or like[boxes].shape[1] < 2:
            continue
        pair = _pair_of_boxes(np.float32(numpy_helper.to_array(threshold).item()))
        if pair:
            feed = like | {boxes: like[boxes].copy(), scores: like[scores].copy()}
            feed[boxes][:, :2] = pair
            feed[scores][:] = 1 - _SCORE_STEP * np.arange(like[scores].shape[-1])  # so that the two come first
            yield feed


def _pair_of_boxes(threshold: np.float32) -> list[list[float]]:
    """One lies inside the other, whether they are read as corners or as a centre and a size."""
    for outer in _HEIGHTS:
        inner = threshold * outer
        union = outer + inner - inner  # as a kernel rounds it
        if inner / union == threshold:
            return [[0, 0, 1, float(outer)], [0, 0, 1, float(inner)]]
    return []
