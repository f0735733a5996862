"""The feeds on which a model is studied before its padding is skipped, and what each tensor depends on.

A probe is a mask whose rows are padded in different ways. Only the tensors that follow from the mask and from sizes
are ever computed on one, which takes no run of the layers. They decide which tokens a node looks at.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from ....graph.values import is_random
from ....signature.roles import Input
from ....signature.sizes import Plan
from ..flow.operands import made_from
from ..flow.trace import Trace
from ..flow.tracer import Tracer
from .text import masked_text

_PROBE_ROWS = 11  # one for each row of `_padded_rows`
# No size is in both, so that a dim that equals the batch or the length in one trace does not do so by chance.
_SIZES = Plan(_PROBE_ROWS, (7, 3), past=2)
_OTHER_SIZES = Plan(2, (5, 4), past=1)


class Probes:
    """`fed`, `from_mask` and `of_text` are the tensors made from any other input, from the mask, and from its text."""

    def __init__(self, tracer: Tracer) -> None:
        text = masked_text(tracer.inputs)
        graph = tracer.model.graph

        def values(ports: Iterable[Input]) -> list[ir.Value]:
            return [tracer.values[port.name] for port in ports]

        self.trace = Trace(tracer, text.feed(_SIZES))
        padded_feed = text.feed(_OTHER_SIZES)
        padded_feed[text.mask.name][:, -1] = 0  # so that a dim which counts real tokens is not taken for the length
        self.other_trace = Trace(tracer, padded_feed)
        self.has_cache = text.has_cache
        self.mask = tracer.values[text.mask.name]
        self.tokens = tracer.values[(text.ids or text.mask).name]  # its first two dims are the batch and the length
        self.masks = _probe_masks(*self.trace.dims(self.mask))

        others = values(port for port in tracer.inputs if port is not text.mask)
        random = [value for node in graph if is_random(node) for value in node.outputs]
        self.fed = made_from([*others, *random], graph)  # what no probe can tell the contents of
        self.from_mask = made_from([self.mask], graph)
        self.of_text = made_from(values(text.inputs), graph) - made_from(values(text.later_inputs), graph)
        self._contents: list[dict[ir.Value, np.ndarray]] = [{} for _ in self.masks]

    def batch_and_length(self, trace: Trace) -> tuple[int, int]:
        batch, length = trace.dims(self.tokens)[:2]
        return batch, length

    def contents(self, values: Iterable[ir.Value], probe: int) -> dict[ir.Value, np.ndarray]:
        """What these tensors, none of which is fed, hold on the probe of this number. It takes one run at the most."""
        known = self._contents[probe]
        missing = [value for value in dict.fromkeys(values) if value not in known]
        mask = self.masks[probe].astype(self.trace.content(self.mask).dtype)
        masked = [value for value in missing if value in self.from_mask and value is not self.mask]
        alike = [value for value in missing if value not in self.from_mask]
        known[self.mask] = mask
        known |= zip(alike, self.trace.contents(alike))
        if masked:
            known |= zip(masked, self.trace.contents_if(masked, {self.mask: mask}))
        return known


def _probe_masks(batch: int, length: int) -> list[np.ndarray]:
    """One mask with all the rows, or several if the model takes only a smaller batch."""
    rows = _padded_rows(length)
    return [rows.take(range(start, start + batch), axis=0, mode="wrap") for start in range(0, len(rows), batch)]


def _padded_rows(length: int) -> np.ndarray:
    """True at the real tokens."""
    position = np.arange(length)
    last = length - 1
    on_the_right = [position <= end for end in (0, length // 2, last - 1)]
    on_the_left = [position >= start for start in (1, length // 2, last)]
    with_holes = [position % 2 == 0, position % 2 == 1, np.isin(position, (0, last))]
    all_and_none = [position >= 0, position < 0]
    return np.array([*on_the_right, *on_the_left, *with_holes, *all_and_none])
