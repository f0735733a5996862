"""Spellings of NonMaxSuppression, which drops each box that overlaps a better one by more than a threshold."""

from __future__ import annotations

import numpy as np

from ...rewriting.site import Replacement, Site
from .spelling import spelling

_IOU_THRESHOLD = 3  # among its inputs


@spelling("an overlap threshold raised by its last bit", "NonMaxSuppression")
def strict_threshold(site: Site) -> Replacement:
    """For a runtime that also drops a box at the threshold itself. An overlap's own rounding is no smaller."""
    given = site.fixed(_IOU_THRESHOLD, "iou_threshold")
    if not given:
        return None
    site.require(0 < given[0] < 1, "its threshold is at the end of its range")
    inputs = site.inputs
    inputs[_IOU_THRESHOLD] = np.nextafter(np.array(given, np.float32), np.float32(1))
    return site.copy(inputs)
