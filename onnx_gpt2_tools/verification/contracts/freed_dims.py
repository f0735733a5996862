"""What the contracts share whose candidates take other sizes along a text, a picture or a sound.

The old model answers only at its traced size. So a feed is cropped or padded to that, and the outputs are compared
where the two are about the same places. Where that leaves nothing to compare, the candidate is only run.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import onnx

from ...promise import FreedDims, Overlap, Values
from ...report.record import OtherSizes
from ...runtime.process import RunFailure
from ...text import listing
from ..cases import Case, Run
from ..check import Check, Difference, where
from ..feeds.maker import Feed, FeedMaker, Group
from ..feeds.ordinary import TAME_STYLES, Style
from ..judges.compare import is_all_nan
from ..references import Reference
from ..stages import Stage
from ..stages.runs import compare_runs
from .other_sizes import OtherSizesContract

DimSizes = Mapping[str, int]  # by the name of a freed dim


class FreedDimsContract(OtherSizesContract, ABC):
    @property
    def freed(self) -> FreedDims:
        return self.promise.freed

    @abstractmethod
    def at_traced_size(self, feed: Values) -> Values:
        """The old model's feed for the same content. Raises RunFailure if there is none."""

    @property
    @abstractmethod
    def compared_outputs(self) -> Collection[str]:
        """Those for which the old model has answers at other sizes."""

    @abstractmethod
    def try_other_sizes(self, check: Check) -> list[Case]:
        """The cases that the candidate has passed. Raises Difference."""

    def interface_problem(self, declared: onnx.ModelProto, strict: bool) -> str | None:
        return super().interface_problem(declared, strict=False)

    @cached_property
    def maker(self) -> FeedMaker:
        return FeedMaker(self.candidate.source)

    def stages(self, usual: list[Stage]) -> list[Stage]:
        return [self._compare_runs if stage is compare_runs else stage for stage in super().stages(usual)]

    def cases(self) -> list[Case]:
        """Those at the traced size."""
        cases = list(self.baseline.cases)
        return cases if self.maker.is_light else cases[: len(self.given_cases) + 2]

    def _compare_runs(self, check: Check) -> None:
        """Later passes look to the first cases after the user's own, so those at other sizes come there."""
        at_traced_size = [check.compare(case) for case in check.cases]
        given = len(self.given_cases)
        check.accepted += [*at_traced_size[:given], *self.try_other_sizes(check), *at_traced_size[given:]]
        only_run = [name for name in self.freed.outputs if name not in self.compared_outputs]
        verdict: OtherSizes = "compared"
        if only_run:
            verdict = "partly compared" if self.compared_outputs else "only run"
            check.step.notes.append(f"at other sizes, only run and not compared: {listing(map(repr, only_run))}")
        check.coverage.other_sizes = verdict

    # Feeds

    def sizes_of(self, feed: Values) -> dict[str, int]:
        inputs = self.freed.inputs
        return {dim: feed[name].shape[axis] for name in inputs for axis, dim in inputs[name].items()}

    def shape_at(self, name: str, shape: tuple[int, ...], sizes: DimSizes) -> tuple[int, ...]:
        """That of an input, with these sizes for its freed dims."""
        dims = self.freed.inputs.get(name, {})
        return tuple(sizes[dims[axis]] if axis in dims else size for axis, size in enumerate(shape))

    def resized(self, feed: Values, sizes: DimSizes) -> Values:
        """Cropped at the far edge, or repeated past it."""
        resized = dict(feed)
        for name, dims in self.freed.inputs.items():
            for axis, dim in dims.items():
                resized[name] = resized[name].take(np.arange(sizes[dim]), axis, mode="wrap")
        return resized

    @cached_property
    def example(self) -> Case:
        """One of the old model's, for its other dims. Where runs are cheap, that with the most rows."""
        cases = self.baseline.cases
        name = next(iter(self.freed.inputs))
        return max(cases, key=lambda case: case.feed[name].size) if self.maker.is_light else cases[0]

    def feeds_at(self, sizes: DimSizes, style: Style) -> Group:
        """Alternatives: new values, and then those of a feed that the old model has run on."""
        inputs = [port.name for port in self.maker.inputs]
        are_all_tensors = all(isinstance(self.example.feed.get(name), np.ndarray) for name in inputs)
        if are_all_tensors and not self.settings.only_inputs:
            shapes = {name: self.shape_at(name, self.example.feed[name].shape, sizes) for name in inputs}
            random = np.random.default_rng(list(sizes.values()))
            for each in (style, *TAME_STYLES) if self.maker.fits(shapes) else ():
                yield Feed(self.maker.make(shapes, each, random))
        yield Feed(self.resized(self.example.feed, sizes))

    # Answers

    def answer(self, feed: Values, reference: Reference) -> tuple[Run, ...]:
        """Entries for which the old model has no answer are the candidate's own, so that any will do there."""
        sizes = self.sizes_of(feed)
        if all(size == self.freed.dims[dim].traced for dim, size in sizes.items()):
            return (Run(feed, reference(feed)),)
        old = reference(self.at_traced_size(feed))
        return (Run(feed, self.carried_over({name: old[name] for name in self.compared_outputs}, feed)),)

    def carried_over(self, old: Values, feed: Values) -> Values:
        """The old model's outputs, in the places that they have at the size of this feed."""
        own: Values = {}
        expected = dict(old)
        for name, output in old.items():
            overlaps = self.overlaps(name, output, self.sizes_of(feed))
            if not overlaps:
                continue
            shape = tuple(overlaps[axis].size if axis in overlaps else dim for axis, dim in enumerate(output.shape))
            has_gaps = any(len(overlap.new) < overlap.size for overlap in overlaps.values())
            if has_gaps and not own:
                with suppress(RunFailure):  # which the comparison then reports
                    own = self.candidate.run(feed)
            expected[name] = own[name].copy() if np.shape(own.get(name, ())) == shape else np.zeros(shape, output.dtype)
            new_places = _places(shape, {axis: overlap.new for axis, overlap in overlaps.items()})
            old_places = _places(output.shape, {axis: overlap.old for axis, overlap in overlaps.items()})
            expected[name][new_places] = output[old_places]
        return expected

    def overlaps(self, name: str, old: Any, sizes: DimSizes) -> dict[int, Overlap]:
        """By axis, for an output of the old model."""
        return {axis: overlap(sizes, old.shape[axis]) for axis, overlap in self.freed.outputs[name].items()}

    # Runs

    def compared(self, check: Check, groups: Iterator[Group]) -> list[Case]:
        """Each group's first feed that has an answer. Later passes are held to all that the candidate gives for it."""
        cases = [check.compare(case) for case in self.finder.first_of_each(groups)]
        if len(self.compared_outputs) == len(self.freed.outputs):
            return cases
        return [self._with_own_answers(case) for case in cases]

    def only_run(self, feed: Values) -> Case:
        """Raises Difference unless the candidate gives numbers, in the dims that were promised."""
        case = Case(self.finder.next_name("feed only run"), (Run(feed, {}),), feed)
        self.finder.record(case)
        return self._with_own_answers(case)

    def _with_own_answers(self, case: Case) -> Case:
        try:
            outputs = self.candidate.run(case.feed)
        except RunFailure as failure:
            raise Difference(f"it fails on {where(case)}, a size that it should take: {failure}", case) from None
        sizes = self.sizes_of(case.feed)
        example = self.example
        # The example's outputs tell the dims only if the two feeds have the same batch.
        is_like_example = all(
            case.feed[name].shape == self.shape_at(name, example.feed[name].shape, sizes) for name in self.freed.inputs
        )
        for name, old in example.expected.items():
            output = outputs[name]
            if is_all_nan(output) and not is_all_nan(old):
                raise Difference(f"output {name!r} is all NaN on {where(case)}", case)
            overlaps = self.overlaps(name, old, sizes) if is_like_example else {}
            if any(output.shape[axis] != overlap.size for axis, overlap in overlaps.items()):
                raise Difference(f"output {name!r} has the wrong dims, {list(output.shape)}, on {where(case)}", case)
        return replace(case, runs=(Run(case.feed, outputs | case.expected),))


def _places(shape: tuple[int, ...], indices: Mapping[int, np.ndarray]) -> tuple[np.ndarray, ...]:
    """An index that takes these entries of some axes, and all of the others."""
    return np.ix_(*(indices.get(axis, np.arange(dim)) for axis, dim in enumerate(shape)))
