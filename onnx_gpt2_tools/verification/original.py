"""The model that the checks start from, and its answers to the user's feeds and the generated ones.

A heavy text model first answers only a few generated feeds. The others are *put off*, since a change that agrees bit
for bit can do without them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice

from ..errors import RefusedError
from ..report.record import TriedFeed
from ..runtime.session import LoadFailure, Runtime
from ..storage.snapshot import Snapshot
from .cases import Baseline, Case, CaseFinder, always_nan, check_informative
from .feeds.maker import CannotGenerate, FeedMaker
from .program import Program
from .settings import Settings
from .unknown_ops import WAY_ON, UnknownOps

_FIRST_FEEDS = 3  # two of unlike sizes and padding, and one in which every size is 1


class Original:
    def __init__(
        self,
        model: Snapshot,
        runtime: Runtime,
        settings: Settings,
        tried: list[TriedFeed],
        pinned: Callable[[], Snapshot | None],
    ) -> None:
        """`pinned` gives the model with the input sizes that the user asks for, in case it runs at no others."""
        self._model = model
        self._runtime = runtime
        self._settings = settings
        self._tried = tried
        self._pinned = pinned
        self._so_far: Baseline | None = None
        self._put_off: Iterator[Case] | None = None
        self.unknown: UnknownOps | None = None  # the ops that kept it from loading

    def so_far(self) -> Baseline:
        """Without the feeds that are still put off. Refuses a model that cannot be verified."""
        self._so_far = self._so_far or self._first_baseline()
        return self._so_far

    def in_full(self) -> Baseline:
        self.put_off_cases()
        return self.so_far()

    @property
    def has_put_off_feeds(self) -> bool:
        return self._put_off is not None

    def put_off_cases(self) -> tuple[Case, ...]:
        """Run the feeds that were put off. Returns their cases, so a second call returns none."""
        so_far = self.so_far()
        if self._put_off is None:
            return ()
        cases = tuple(self._put_off)
        self._put_off = None
        self._so_far = replace(so_far, cases=so_far.cases + cases)
        return cases

    def runnable(self, model: Snapshot) -> Snapshot:
        """This or a later model, without the unknown ops."""
        return self.unknown.without(model) if self.unknown else model

    def _first_baseline(self) -> Baseline:
        try:
            return self._baseline()
        except LoadFailure as failure:
            refusal = f"The input model cannot be verified, because ONNX Runtime does not load it: {failure}\n{WAY_ON}"
        self.unknown = UnknownOps.of(self._model, self._runtime.known_ops())
        try:
            if self.unknown.results and not self._settings.custom_ops:
                return self._baseline()
        except (LoadFailure, RefusedError):  # what surrounds the unknown ops does not run without them
            pass
        raise RefusedError(refusal)

    def _baseline(self) -> Baseline:
        program = Program(self.runnable(self._model), self._runtime)
        finder = CaseFinder.asking(program.run, self._tried, program.source)
        maker = FeedMaker(program.source)
        cases = list(finder.given(self._settings.inputs))
        if not self._settings.only_inputs:
            try:
                cases += self._first_of(finder.generating(maker, required=not cases), maker)
            except CannotGenerate:
                pinned = self._pinned()
                if pinned is None:
                    raise
                maker = FeedMaker(self.runnable(pinned))
                cases += finder.generated(maker, required=True, where=" at the sizes given")
        check_informative(cases)
        return Baseline(self._model, program, tuple(cases), maker)

    def _first_of(self, generated: Iterator[Case], maker: FeedMaker) -> list[Case]:
        """The rest are put off if runs are dear, and none has a purpose, as to reach a kernel or to take a branch."""
        first = list(islice(generated, _FIRST_FEEDS))
        are_enough = len(first) == _FIRST_FEEDS and not always_nan(first)
        if maker.is_light or maker.tokens is None or maker.switches or not are_enough:
            return first + list(generated)
        self._put_off = generated
        return first
