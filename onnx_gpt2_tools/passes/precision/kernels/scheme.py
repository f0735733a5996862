"""The scheme in which convolutions and LSTMs may run in integer kernels. Other weights have their usual ladders.

The model is prepared first: what scales a convolution's result is folded into it, its channels are balanced, and real
feeds fix the ranges. The search then chooses among stretches, a few layers each that go into integers together. What
it keeps low is the work that is left in float, far more than the bytes.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

import onnx_ir as ir

from ....graph.values import all_nodes, opset
from ....ops.masking import ABSORBING
from ....rewriting.base import Log
from ....rewriting.driver import rounds
from ....rewriting.workspace import Workspace
from ...cleanup.constants import FoldConstants
from ...cleanup.extract_initializers import ExtractInitializers
from ...cleanup.no_ops import remove_no_ops
from ...fuse.layers import fuse_hard_swish, fuse_scales
from ...opset import convert
from ..eligible import lowerable, worth_shrinking
from ..forms import Form, Recurrent, Static
from ..forms.base import KERNEL_BITS
from ..gauge import Gauge
from ..integer_scheme import IntegerScheme
from ..ladders import Menu
from ..scheme import Rung
from ..search import Plan
from ..shrinking import Saving
from ..weights import Weight
from .balancing import balance_channels
from .region import operands, results
from .stretches import stretches
from .survey import Survey
from .writing import write_region

_PREPARATIONS = [ExtractInitializers(), remove_no_ops, FoldConstants(), fuse_hard_swish, fuse_scales]

# What a float kernel's slowness is worth, in bytes for each time that a value of the weight is multiplied in a run.
_SLOWNESS = 1.0
_LSTM_USES = 32  # as many steps as a short sentence has
_DENSE = 64  # multiplications for each value read or written: fewer may not pay for rounding those values


def kernel_scheme(model: ir.Model, menu: Menu, gauge: Gauge, log: Log) -> KernelScheme | None:
    """None if no layer has a kernel that is on offer."""
    for _ in rounds(_PREPARATIONS, model, Log()):
        pass
    has_static = bool(_convolutions(model)) and menu.offers_static()
    if has_static and gauge.is_one_feed:
        log.note("one feed cannot both fix the ranges of convolutions and show that they hold. Give more with --inputs")
        has_static = False
    if has_static and opset(model) < Static.OPSET:
        convert(model, Static.OPSET, log)
    survey = _balanced_survey(model, gauge) if has_static else None
    lstms = _lstms(model)
    if lstms and not menu.offers_recurrent():
        lstms = []
    if survey is None and not lstms:
        return None
    return KernelScheme(model, replace(menu, opset=opset(model)), gauge, log, survey, lstms)


def _roundable(model: ir.Model) -> list[Weight]:
    """However small: one layer in float would part two in integers."""
    return [weight for weight in lowerable(model, Log()) if weight.peak < ABSORBING]


def _convolutions(model: ir.Model) -> list[Weight]:
    suited = [weight for weight in _roundable(model) if Static.suits(weight, model)]
    return [weight for weight in suited if all(results(use.node) for use in weight.uses)]  # an unread one has no range


def _lstms(model: ir.Model) -> list[list[Weight]]:
    """The two weights of each."""
    by_layer = defaultdict(list)
    for weight in filter(Recurrent.suits, _roundable(model)):
        by_layer[weight.layer].append(weight)
    return [pair for pair in by_layer.values() if len(pair) == 2]


def _balanced_survey(model: ir.Model, gauge: Gauge) -> Survey:
    weights = _convolutions(model)
    survey = Survey(model, weights, gauge)
    survey.look(with_patches=False)
    balance_channels(model, weights, survey)
    survey.look(with_patches=True)
    return survey


class KernelScheme(IntegerScheme):
    is_erratic = True
    patience = 4  # a stretch that is blamed wrongly costs time in every run of the result

    def __init__(
        self, model: ir.Model, menu: Menu, gauge: Gauge, log: Log, survey: Survey | None, lstms: list[list[Weight]]
    ) -> None:
        convolutions = _convolutions(model) if survey else []
        self._ranges = survey.ranges() if survey else {}
        self._sizes = survey.sizes if survey else {}
        forms: list[Static | Recurrent] = [self._static(weight) for weight in convolutions]
        forms += [Recurrent(weight, KERNEL_BITS) for pair in lstms for weight in pair]
        ladders = {weight.number: menu.int8_ladder(weight) for weight in worth_shrinking(model, log)}
        ladders |= {form.weight.number: menu.kernel_ladder(form) for form in forms}
        super().__init__(model, list(ladders.values()), gauge)
        # On the trial feeds: in 7 bits, a fit has too little to gain to flatter a trial. But never on the judge's.
        self._fits_to_samples = not gauge.is_one_feed
        self._samples |= survey.patches if survey else {}

        self._slowness = {form.weight.number: _SLOWNESS * self._uses(form) for form in forms}
        self._places = {node: place for place, node in enumerate(all_nodes(model))}
        self._convolution_stretches = self._indices(stretches(convolutions))
        self._lstm_stretches = self._indices(lstms)
        self.start = self._plan_with(self._stretches)  # no weight goes below its rung in it

    def _static(self, weight: Weight) -> Static:
        inputs = tuple(self._ranges[operands(use.node)[0].name] for use in weight.uses)
        return Static(weight, KERNEL_BITS, inputs, self._ranges[results(weight.layer)[0].name])

    def _indices(self, groups: list[list[Weight]]) -> list[list[int]]:
        """Without the groups that no feed reaches."""
        index_of = {weight.number: index for index, weight in enumerate(self.weights)}
        reached = (group for group in groups if all(weight.number in index_of for weight in group))
        return [[index_of[weight.number] for weight in group] for group in reached]

    @property
    def _stretches(self) -> list[list[int]]:
        return [*self._convolution_stretches, *self._lstm_stretches]

    # Work

    def _uses(self, form: Form) -> float:
        """How often each value of its weight is multiplied in a run."""
        if isinstance(form, Recurrent):
            return _LSTM_USES
        weight = form.weight
        return sum(self._sizes[results(use.node)[0].name] for use in weight.uses) / weight.shape[0]

    def _is_dense(self, stretch: list[int]) -> bool:
        forms = [self._ladders[index][0] for index in stretch]
        layers = [use.node for form in forms for use in form.weight.uses]
        moved = sum(self._sizes[value.name] for layer in layers for value in (*operands(layer), *results(layer)))
        return sum(form.weight.size * self._uses(form) for form in forms) >= _DENSE * moved

    # For the choice by speed

    def candidates(self) -> list[Plan]:
        """The starts that may be the fastest: with every kernel, without the light convolutions, and without any."""
        dense = list(filter(self._is_dense, self._convolution_stretches))
        choices = [self._stretches, [*dense, *self._lstm_stretches], self._lstm_stretches]
        plans = dict.fromkeys(tuple(self._plan_with(choice)) for choice in choices if choice)
        return list(map(list, plans))

    def without_kernels(self, plan: Plan) -> Plan:
        """The same, but with every convolution and LSTM as it was."""
        members = {index for stretch in self._stretches for index in stretch}
        return [len(self._ladders[index]) if index in members else rung for index, rung in enumerate(plan)]

    def has_kernels(self, plan: Plan) -> bool:
        return any(plan[stretch[0]] == 0 for stretch in self._stretches)

    def _plan_with(self, in_integers: list[list[int]]) -> Plan:
        in_float = {index for stretch in self._stretches if stretch not in in_integers for index in stretch}
        return [1 if index in in_float else 0 for index in range(len(self.weights))]

    # As a scheme

    def rungs(self, index: int) -> list[Rung]:
        lowest, *others = super().rungs(index)
        slowness = self._slowness.get(self.weights[index].number, 0)
        return [lowest, *(rung._replace(cost=rung.cost + slowness) for rung in others)]

    def exact_cost(self, index: int) -> float:
        return super().exact_cost(index) + self._slowness.get(self.weights[index].number, 0)

    def groups(self) -> list[list[int]]:
        members = {index for stretch in self._stretches for index in stretch}
        return [*self._stretches, *([index] for index in range(len(self.weights)) if index not in members)]

    def starts(self) -> list[Plan]:
        return [self.start]

    def savings(self, plan: Plan) -> list[list[Saving]]:
        """Each weight that is wider than 8 bits, to its most precise form in 8. Those of kernels have 7.

        The layers behind the last kernel are a lot of their own. A change to any other makes every later kernel round
        afresh, so that its trial is partly luck.
        """
        last_kernel = max((self._place(stretch[-1]) for stretch in self._stretches if plan[stretch[0]] == 0), default=0)
        before: list[Saving] = []
        behind: list[Saving] = []
        for index, ladder in enumerate(self._ladders):
            in_8_bits = [rung for rung, form in enumerate(ladder) if form.bits == 8]
            if in_8_bits and plan[index] > in_8_bits[-1]:
                lot = behind if self._place(index) > last_kernel else before
                lot.append(Saving(self.weights[index].size, index, in_8_bits[-1]))
        return [before, behind]

    def _place(self, index: int) -> int:
        """Of a weight's layer, in the order in which the nodes run."""
        return self._places[self.weights[index].layer]

    def _finish(self, space: Workspace, installed: list[Form]) -> None:
        convolutions = {use.node for form in installed if isinstance(form, Static) for use in form.weight.uses}
        write_region(space, convolutions, self._ranges)
