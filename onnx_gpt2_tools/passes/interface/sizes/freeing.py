"""Frees dims of a model's inputs: traces the model, follows the dims, edits the graph and says what it now takes."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Mapping, Sequence
from functools import partial

import onnx_ir as ir

from ....errors import InputError, RefusedError
from ....promise import FreedDim, FreedDims, Overlap
from ....rewriting.base import Log
from ....signature.feeds import make_feed
from ....signature.sizes import shapes_along
from ....text import listing
from ..flow.building import declare_dim
from ..flow.preparing import prepare
from ..flow.trace import Trace
from ..flow.tracer import Tracer, does_not_run
from .branches import Branching, branching_dims, check_no_branch_is_lost
from .extents import Extent, smallest_size, smallest_step
from .findings import Axis, Findings, NodeEdit, Policy, Subject
from .following import Follower
from .makeups import Free, Makeup, overlap, product, traced_size
from .sizer import Sizer
from .tables import Recipe, recipe_for

_LEAST_OPSET = 9  # for Expand and ConstantOfShape
InputAxes = dict[str, dict[int, str]]  # by input: the axes to free, each with the name of its dim

# What is tried for the dims that are free already. A batch of 3 is seldom another dim's size, and is cheap to run.
_OTHER_SIZES = (3, 1, 64, 224)


def prepared(model: ir.Model, log: Log) -> Branching:
    """Simplify the model, and give what `Freeing` must know of the branches that this has dropped."""
    branching = branching_dims(model)
    prepare(model, log, _LEAST_OPSET)
    return branching


def check_dim_names(pass_name: str, names: Sequence[str]) -> None:
    for name in names:
        if not re.fullmatch(r"[A-Za-z_]\w*", name):
            raise InputError(f"{pass_name}: {name!r} is not a name for a dim. static-shapes sets a size.")
    if len(set(names)) < len(names):
        raise InputError(f"{pass_name}: two dims cannot have one name.")


def check_it_runs_at(tracer: Tracer, axes: Mapping[str, Collection[int]], sizes: Sequence[int], pass_name: str) -> None:
    """For inputs that declare the dims free already, which the graph behind them may belie."""
    ports = tracer.inputs
    for size in sizes:
        batch = {port.name: port.batch_axis for port in ports if port.batch_axis not in axes.get(port.name, ())}
        if failure := tracer.failure_on(make_feed(ports, shapes_along(ports, batch, 1, size))):
            raise RefusedError(
                f"its inputs declare any size, but at {size} it fails: {failure}\n"
                f"If it was traced at one size, pin that with static-shapes before {pass_name}."
            )


def traced_subject(tracer: Tracer, policy: Policy) -> Subject:
    ports = tracer.inputs
    has_one_feed = all(None not in port.sizes for port in ports)
    failures = []
    for size in _OTHER_SIZES:
        feed = make_feed(ports, shapes_along(ports, {}, 0, size))
        failure = None if has_one_feed else tracer.failure_on(feed)
        if failure is None:
            return Subject(Trace(tracer, feed), policy)
        failures.append(failure)
    raise does_not_run(failures[0])


class Freeing:
    """`plan` refuses or succeeds without an edit, so that other axes can be tried after it."""

    def __init__(self, subject: Subject, axes: InputAxes, branching: Branching) -> None:
        check_no_branch_is_lost(branching, axes)
        self._subject = subject
        self._graph = subject.model.graph
        self._sources: dict[str, Axis] = {}  # where each freed dim is measured
        self._traced: dict[str, int] = {}
        self.follower = Follower(subject, self._freed(axes))

    def _freed(self, axes: InputAxes) -> dict[Axis, Makeup]:
        declared = {dim for port in self._subject.trace.tracer.inputs for dim in port.dims or ()}
        freed: dict[Axis, Makeup] = {}
        for name, dims in axes.items():
            value = self._subject.trace.tracer.values[name]
            for axis, dim in dims.items():
                size = self._subject.trace.dims(value)[axis]
                if dim in declared:
                    raise InputError(f"Another dim of the inputs is named {dim!r} already. Choose another name.")
                if self._traced.setdefault(dim, size) != size:
                    raise InputError(f"The {dim} cannot be both {self._traced[dim]:,} and, in {name!r}, {size:,}.")
                if size <= 1:
                    raise RefusedError(
                        f"the {dim} of {name!r} is {size}, which cannot be told from a dim that is broadcast. "
                        "Export it at a larger size."
                    )
                self._sources.setdefault(dim, (value, axis))
                freed[value, axis] = (Free(Extent(dim, size), steady=size),)
        return freed

    def plan(self) -> Findings:
        found = self.follower.follow()
        self._check_constant_outputs(found)
        recipes: dict[object, Recipe] = {}  # each layer may read the same table
        for reader, slots in self.follower.tables.items():
            for index in dict.fromkeys(index for index, _ in slots):
                table = reader.inputs[index]
                assert table is not None
                free = {axis: makeup for (other, axis), makeup in slots.items() if other == index}
                key = (table, *sorted(free.items()))
                if key not in recipes:
                    recipes[key] = recipe_for(reader, table, free, found)
                found.edits.append(NodeEdit(reader, "constant remade", partial(_replace_input, index, recipes[key])))
        return found

    def _check_constant_outputs(self, found: Findings) -> None:
        """A detector may hand out its grid. That meets no free axis, so nothing shows whether it should follow one."""
        free_sizes = {traced_size(makeup) for makeup in found.makeups.values()} - {1}
        for value in self._graph.outputs:
            is_constant = value in self._subject.static and not found.free_axes(value)
            if is_constant and not free_sizes.isdisjoint(self._subject.trace.dims(value)):
                raise RefusedError(f"its output {value.name!r} is a constant, which may have an entry for each place.")

    def carry_out(self, found: Findings, log: Log) -> FreedDims:
        freed = self._promise(found)
        sizer = Sizer(self._subject.model, self._sources)
        # Those of the tables come last, since a rule's edit reads the node's old inputs.
        for edit in found.edits:
            sizer.node = edit.node
            edit.carry_out(sizer)
            log.changed(edit.change)
        for name in sorted(found.guarded):
            sizer.guard(name, freed.dims[name])
        for (value, axis), makeup in found.makeups.items():
            declare_dim(value, axis, _dim_name(makeup))
        log.changed("input freed", len(freed.inputs))
        sizer.finish()
        for note in found.notes:
            log.note(note)
        for name, dim in freed.dims.items():
            if needs := _needs(dim):
                log.note(f"the {name} must be {needs}")
        return freed

    def _promise(self, found: Findings) -> FreedDims:
        inputs = {}
        for value in self._graph.inputs:
            if free := found.free_axes(value):
                inputs[str(value.name)] = {axis: str(_dim_name(makeup)) for axis, makeup in free.items()}
        outputs = {}
        for value in self._graph.outputs:
            free = found.free_axes(value)
            outputs[str(value.name)] = {axis: partial(self._overlap, makeup) for axis, makeup in free.items()}
        not_local = found.mixed | found.measured.values
        local = frozenset(str(value.name) for value in self._graph.outputs if value not in not_local)
        return FreedDims({name: self._freed_dim(name, found) for name in self._traced}, inputs, outputs, local)

    def _freed_dim(self, name: str, found: Findings) -> FreedDim:
        traced = self._traced[name]
        equal = {(ours.extent, theirs.extent) for ours, theirs in found.met if ours.extent.dim == name}
        extents = {extent for extent in (*found.extents, *found.filled) if extent.dim == name}
        period = math.lcm(*(extent.period for extent in extents.union(*equal)))
        step = smallest_step(equal, traced, period)
        return FreedDim(traced, step, period, smallest_size(extents, traced, step))

    def _overlap(self, makeup: Makeup, sizes: Mapping[str, int], old_size: int) -> Overlap:
        """An `old_size` that is not the traced one is down to a free batch, which is among the makeup's numbers."""
        factors = list(makeup)
        for place, factor in enumerate(factors):
            if isinstance(factor, int):
                factors[place] = factor * old_size // traced_size(makeup)
                break
        return overlap(product(factors), sizes, only_steady=not self._subject.policy.cuts_tables)


def _replace_input(index: int, recipe: Recipe, sizer: Sizer) -> None:
    sizer.set_input(sizer.node, index, recipe(sizer))


def _dim_name(makeup: Makeup) -> str | None:
    """None unless the axis is exactly a freed dim."""
    match makeup:
        case (Free(extent),) if not extent.scalings:
            return extent.dim
    return None


def _needs(dim: FreedDim) -> str:
    needs = []
    remainder = dim.traced % dim.step
    if dim.step > 1:
        needs.append(f"a multiple of {dim.step:,}" + (f" plus {remainder:,}" if remainder else ""))
    if dim.least > (remainder or dim.step):
        needs.append(f"at least {dim.least:,}")
    return ", and ".join(needs)


def described(axes: InputAxes) -> str:
    return listing(f"axis {' and '.join(map(str, dims))} of {name!r}" for name, dims in axes.items())
