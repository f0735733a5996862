"""Runs the two sides of one region on its real inputs and on hard ones."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ...promise import Values
from ...runtime.builds import is_older_than
from ...runtime.process import Aborted, RunFailure
from ...runtime.session import LoadFailure, Runtime
from ...signature.roles import Role
from ..circuit import Node
from ..feeds.attributes import is_tree
from ..feeds.hard import FLOATS, Slot, hard_feeds
from ..feeds.pullback import GATES
from ..judges import Observation, View, judge, only_where_not_finite, within_rounding, without_overflow
from ..judges.compare import MASKING_FLOORS, Deviation, Tolerance, Yardstick, arrays_in, is_float
from ..judges.rounding import MOVES, Nudged, precision
from ..program import Program
from .bounds import Range
from .parts import Inputs, feed_of, part_program
from .regions import Region, Side
from .slots import region_slots

_SUMS = "Add BatchNormalization Conv ConvTranspose Dropout Gemm MatMul Neg Sub Sum"
_MOVING = MOVES | {"SplitToSequence", "SequenceAt", "SequenceConstruct"}
_LINEAR = _MOVING | set(_SUMS.split())
_HIDING = GATES | {"Relu", "Sigmoid", "Tanh", "Where"}
_HIDING |= {"ArgMax", "Compress", "If", "Loop", "NonMaxSuppression", "NonZero"}
_ERR_NEAR_ZERO = ("Cos", "Erf", "Exp", "Log", "Sigmoid", "Softplus", "Tanh")  # by an amount that does not shrink
_FEW_KINDS, _LARGE_VALUES, _LARGE_WEIGHTS = 4, 1 << 18, 1 << 22
_TRIAL_SECONDS = 5.0  # a made-up value can keep a loop from ending


class Sample(NamedTuple):
    """One feed, as each model takes it."""

    old: Values
    new: Values


class Parting(NamedTuple):
    """Inputs on which the two sides part."""

    about: str
    sample: Sample
    real: Inputs
    inputs: Inputs
    deviation: Deviation

    @property
    def is_real(self) -> bool:
        return self.inputs is self.real


@dataclass(frozen=True)
class Conditions:
    runtime: Runtime
    tolerance: Tolerance
    fed: Mapping[str, Slot]  # the model's own inputs
    left_padding: bool
    is_light: bool  # a run of the whole model costs next to nothing
    stress: bool = True

    def without_stress(self) -> Conditions:
        return replace(self, stress=False)


@dataclass
class Trial:
    region: Region
    conditions: Conditions
    holders: list[tuple[Node, Node]]  # those whose bodies are compared apart
    is_grown: bool = False  # it reaches past a place where the sides are known to differ
    bounds: Mapping[int, Range] = field(default_factory=dict)
    partings: list[Parting] = field(default_factory=list)
    drift: float = 0.0  # the largest share of the tolerance that the sides have used

    def __post_init__(self) -> None:
        self._programs: list[Program] = []
        self._random = np.random.default_rng(0)
        self._runs, self._had_values, self._spread = 0, False, (math.inf, -math.inf)
        self._is_exact = True  # so far, the sides have given the same bits
        self._outcomes: dict[str, set[bool]] = {}
        self._opened = {node for pair in self.holders for node in pair}
        # The changed nodes that work on the inputs' contents, and not only on their shapes.
        self._on_values = [
            (side, node)
            for side in self.region.sides
            for node in side.changed
            if node.outputs[0] in side.circuit.varying
        ]
        self._lone_ifs = [
            (side, node)
            for side, node in self._changed("If")
            if node not in self._opened and node.inputs[0] in side.circuit.varying
        ]

    @property
    def parts_on_real_values(self) -> bool:
        return any(parting.is_real for parting in self.partings)

    def _changed(self, *ops: str) -> Iterator[tuple[Side, Node]]:
        return ((side, node) for side in self.region.sides for node in side.changed if node.op in ops)

    def run(self, samples: list[tuple[Sample, Inputs]]) -> None:
        """Each sample as it is; then hard values in the dims of the first, and of the largest."""
        self._programs = self._programs or [self._program(side, samples) for side in self.region.sides]
        for sample, real in samples:
            self._try("its real values", sample, real, real)
        if self.partings or not self.conditions.stress or not self._runs:
            return
        largest = max(samples, key=lambda pair: _size(pair[1]))
        first = next((pair for pair in samples if _size(pair[1])), largest)
        goes_on = self._try_hard(*first, len(FLOATS))
        if goes_on and largest is not first and _size(largest[1]) <= _LARGE_VALUES:
            self._try_hard(*largest, _FEW_KINDS)
        if goes_on and not self.partings:
            self._try_empty_row(*first)

    def _try_empty_row(self, sample: Sample, real: Inputs) -> None:
        """A batch is often filled up with rows of only padding."""
        masks = [
            number
            for name, number in self.region.old.inputs.items()
            if self.conditions.fed.get(name, Slot()).role is Role.MASK and np.size(real.get(number, ()))
        ]
        is_left_to_rounding = self.region.attends and self._is_half  # a masked score may or may not overflow
        if not masks or not self.conditions.left_padding or is_left_to_rounding:
            return
        inputs = real | {number: real[number].copy() for number in masks}
        for number in masks:
            inputs[number][0] = 0
        # Attention to no token at all has no right answer. Any number will do, but a NaN spreads.
        view = only_where_not_finite if self.region.attends else without_overflow
        self._try("a row of only padding", sample, real, inputs, view)

    def run_briefly(self, sample: Sample, real: Inputs) -> None:
        """A further sample, and the most telling of the hard values in its dims."""
        self._try("its real values", sample, real, real)
        if not self.partings and _size(real) <= _LARGE_VALUES:
            self._try_hard(sample, real, _FEW_KINDS)

    def _try_hard(self, sample: Sample, real: Inputs, kinds: int) -> bool:
        """False if no further values should be tried."""
        for about, inputs in self._hard(real, min(kinds, self._kinds(real))):
            if not self._try(about, sample, real, inputs) or len(self.partings) >= _FEW_KINDS:
                return False
        return True

    def _program(self, side: Side, samples: list[tuple[Sample, Inputs]]) -> Program:
        conditions = [node.inputs[0] for own, node in self._lone_ifs if own is side]
        # ONNX Runtime can drop a Cast that only a subgraph reads, unless it is an output.
        captured = [
            name
            for node in side.nodes
            for name in node.reads
            if name not in (*node.inputs, *side.inputs, *side.constants)
        ]
        outputs = [side.output, *conditions, *captured]
        return part_program(side, outputs, [real for _, real in samples], self.conditions.runtime)

    def _kinds(self, real: Inputs) -> int:
        """Where data is only moved, or summed, one or two kinds of values show all that any could."""
        is_dense = all(
            is_float(value.dtype) for number in self.region.old.read for value in arrays_in(real.get(number))
        )
        weights = sum(math.prod(self.region.old.circuit.constants[name].dims) for name in self.region.old.constants)
        if is_dense and not self.is_grown and all(_is_linear(*pair) for pair in self._on_values):
            return 1 if all(node.op in _MOVING for _, node in self._on_values) else 2
        return _FEW_KINDS if _size(real) > _LARGE_VALUES or weights > _LARGE_WEIGHTS else len(FLOATS)

    def _hard(self, real: Inputs, kinds: int) -> Iterator[tuple[str, Inputs]]:
        slots = region_slots(self.region, real, self.conditions.fed, self._random, self.loudest)
        for number, (low, high) in self.bounds.items():
            if number in slots:
                slots[number] = replace(
                    slots[number], low=max(low, slots[number].low), high=min(high, slots[number].high)
                )
        return hard_feeds(slots, real, self._random, kinds, self.loudest, self.conditions.left_padding)

    @cached_property
    def loudest(self) -> float:
        """A masking constant is meant to dwarf the scores, and half precision soon overflows."""
        scalars = (side.circuit.constant(name, 1) for side in self.region.sides for name in side.constants)
        masks = any(
            value is not None and is_float(value.dtype) and (abs(value) >= MASKING_FLOORS[-1]).any()
            for value in scalars
        )
        # That kernel takes a variance as E[x^2] - E[x]^2. The optimiser of those releases gives it to both sides.
        loses_digits = any(self._changed("LayerNormalization")) and is_older_than(1, 27)
        if (masks and self.region.attends) or loses_digits:
            return 3.0
        return 10.0 if self._is_half else math.inf

    @property
    def _is_half(self) -> bool:
        return "16" in self._yardstick.precision

    @cached_property
    def _yardstick(self) -> Yardstick:
        old = self.region.old
        return Yardstick(
            precision=precision(old.circuit, old.nodes), floor=2.0**-22 * any(self._changed(*_ERR_NEAR_ZERO))
        )

    @cached_property
    def _nudged(self) -> Nudged:
        return Nudged(self._programs[0])

    def _try(self, about: str, sample: Sample, real: Inputs, inputs: Inputs, view: View = without_overflow) -> bool:
        """False if no further values should be tried. Made-up values are judged through the `view`."""
        old_feed, new_feed = (feed_of(side, inputs) for side in self.region.sides)
        limit = math.inf if inputs is real else _TRIAL_SECONDS
        if self._is_exact and not self._needs_outputs():
            with suppress(RunFailure):
                self._is_exact = self._programs[0].gives_same_bits(old_feed, self._programs[1], new_feed, limit)
                if self._is_exact:
                    self._runs += 1
                    return True
        try:
            expected = self._programs[0].run(old_feed, limit=limit)
        except RunFailure as failure:  # such values are none of the region's business, unless they are real
            if inputs is real:
                self.partings.append(
                    Parting(
                        about, sample, real, inputs, Deviation(math.inf, detail=f"the old nodes fail alone: {failure}")
                    )
                )
            return not isinstance(failure, Aborted | LoadFailure)
        try:
            actual = self._programs[1].run(new_feed, limit=2 * limit)
            self._note(expected, actual, inputs)
            found = self._judge(
                old_feed,
                expected[self.region.old.output],
                actual[self.region.new.output],
                None if inputs is real else view,
            )
        except RunFailure as failure:
            found = Deviation(math.inf, detail=f"the new nodes fail: {failure}")
        self.drift = max(self.drift, min(1.0, found.severity))
        if not found.passes:
            self.partings.append(Parting(about, sample, real, inputs, found))
        return True

    def _needs_outputs(self) -> bool:
        return bool(self._lone_ifs) or (self._may_hide and not self._has_varied())

    def _has_varied(self) -> bool:
        low, high = self._spread
        return high - low > (1e-3 * max(1, abs(low)) if self.is_grown and math.isfinite(low) else 0)

    def _judge(self, feed: Values, expected: Any, actual: Any, view: View | None) -> Deviation:
        name = self.region.old.output
        seen = Observation(
            feed,
            name,
            expected,
            actual,
            self._yardstick,
            lambda: (run[name] for run in self._nudged.answers(lambda run: run(feed))),
        )
        seen = view(seen) if view else seen
        found = judge(seen, [within_rounding])
        if not found.passes and self.conditions.tolerance != Tolerance():
            return judge(replace(seen, yardstick=replace(self._yardstick, tolerance=self.conditions.tolerance)), [])
        return found

    def _note(self, expected: Values, actual: Values, inputs: Inputs) -> None:
        self._runs += 1
        outputs = {id(self.region.old): expected, id(self.region.new): actual}
        for side, node in self._lone_ifs:
            self._outcomes.setdefault(str(node), set()).add(bool(outputs[id(side)][node.inputs[0]].any()))
        self._had_values |= any(_size({number: inputs.get(number)}) for number in self.region.old.read)
        for array in arrays_in(expected[self.region.old.output]) if self._may_hide else ():
            numbers = (
                np.array([hash(word) for word in array.flat])
                if array.dtype.kind in "OU"
                else np.abs(array)
                if array.dtype.kind == "c"
                else array.astype(float)
            )
            numbers = numbers[np.isfinite(numbers) | np.isin(numbers, self._infinite_fills)]
            self._spread = (
                min(self._spread[0], numbers.min(initial=math.inf)),
                max(self._spread[1], numbers.max(initial=-math.inf)),
            )

    @cached_property
    def _infinite_fills(self) -> list[float]:
        """Where a mask holds one of these, its gate has opened. Any other infinity is only an overflow."""
        old = self.region.old
        scalars = (old.circuit.constant(name, 1) for name in old.constants)
        return [
            value.item() for value in scalars if value is not None and is_float(value.dtype) and np.isinf(value).any()
        ]

    @cached_property
    def _may_hide(self) -> bool:
        """Whether a difference could go unseen behind a gate that never opens."""
        return any((node.op in _HIDING or is_tree(node)) and node not in self._opened for _, node in self._on_values)

    def shortfall(self) -> str | None:
        """Why the runs so far are no evidence, though they showed no difference."""
        if name := next((name for name, outcomes in self._outcomes.items() if len(outcomes) < 2), None):
            return f"no values were found that take both branches of {name}"
        if self._may_hide and self._had_values and self.conditions.stress and not self._has_varied():
            state = "empty" if self._spread[0] > self._spread[1] else "constant"
            return f"{self.region.old.output!r} was {state} on all the values tried"
        return None


def _is_linear(side: Side, node: Node) -> bool:
    scales = node.op == "Mul" and not side.circuit.varying.issuperset(node.inputs)
    return node.op in _LINEAR or scales


def _size(inputs: Inputs) -> int:
    return sum(array.size for value in inputs.values() for array in arrays_in(value))
