"""Makes sure that each value which the first model hands to the second, or shares with it, is one that this takes.

The second model may fix a dim that the first leaves free, and may rely on it. As a model of its own it rejects any
other size, and the joined one must too. So the first model's input is fixed where the dim comes from one, and otherwise
the size is checked at run time.
"""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir

from ...errors import InputError
from ...graph.dim_names import dim_name, dim_names, is_formula, rename_dims
from ...graph.editor import Editor
from ...graph.shapes import Shapes
from ...graph.values import all_values, describe_type
from ...promise import InTurn
from ...rewriting.base import Log
from ...text import unused_name
from ..interface.static_shapes import StaticShapes
from . import Part


class Joint(NamedTuple):
    source: ir.Value  # an input or an output of the first model
    input: ir.Value  # of the second


def joints(first: Part, second: Part, wiring: InTurn) -> list[Joint]:
    """The shared inputs come first."""
    graph = first.model.graph
    sources = {wiring.first.outputs[str(value.name)]: value for value in graph.outputs}
    sources |= {wiring.first.inputs[str(value.name)]: value for value in graph.inputs}
    inputs = {value: wiring.second.inputs[str(value.name)] for value in second.model.graph.inputs}
    found = [Joint(sources[name], value) for value, name in inputs.items() if name in sources]
    return sorted(found, key=lambda joint: not joint.source.is_graph_input())


def fit(first: Part, second: Part, wiring: InTurn, log: Log) -> None:
    """Raises InputError if they cannot fit."""
    found = joints(first, second, wiring)
    shapes = Shapes(first.model)
    pins: dict[str, int] = {}
    for joint in found:
        _complete_declaration(joint, shapes)
        if problem := _mismatch(joint, shapes):
            raise _misfit(first, second, joint, problem)
        unproven = {}
        for axis, size in _sizes_to_meet(joint, shapes).items():
            places, is_proven = _origin(joint.source, axis, first.model.graph, shapes)
            if any(pins.setdefault(place, size) != size for place in places):
                raise _misfit(first, second, joint, f"axis {axis} cannot be {size}, since it must be another size too")
            if not is_proven:
                unproven[axis] = size
        if unproven:
            _check_at_run_time(second.model, joint.input, unproven)
            log.note(f"{second.label} takes only {describe_type(joint.input)}, so a run that gives it another fails.")
    if pins:
        pinning = StaticShapes(pins)
        pinning.apply(first.model, Log())
        log.note(f"{second.label} takes only one size, so these input dims are fixed too: {pinning}.")
    _align_dim_names(first.model, second.model, found)


def _complete_declaration(joint: Joint, shapes: Shapes) -> None:
    source = joint.source
    if source.type is None and (dtype := shapes[source].dtype):
        source.type = ir.TensorType(dtype)
    if source.shape is None and source.is_graph_input():
        source.shape = joint.input.shape
    elif source.shape is None and (dims := shapes.dims(source)) is not None:
        source.shape = ir.Shape([dim if isinstance(dim, int) else None for dim in dims])


def _known_size(value: ir.Value, axis: int, shapes: Shapes) -> int | None:
    """The graph is analysed only if the declaration does not tell."""
    if value.shape is None:
        return None
    size: object = value.shape[axis]
    if not isinstance(size, int) and len(dims := shapes.dims(value) or ()) == len(value.shape):
        size = dims[axis]
    return size if isinstance(size, int) else None


def _fixed_sizes(value: ir.Value) -> dict[int, int]:
    return {axis: dim for axis, dim in enumerate(value.shape or ()) if isinstance(dim, int)}


def _mismatch(joint: Joint, shapes: Shapes) -> str | None:
    source, input_ = joint
    if source.type is not None and input_.type is not None and source.type != input_.type:
        return "the types differ"
    if source.shape is None or input_.shape is None:
        return None
    if len(source.shape) != len(input_.shape):
        return "the ranks differ"
    for axis, size in _fixed_sizes(input_).items():
        if (given := _known_size(source, axis, shapes)) not in (None, size):
            return f"axis {axis} is {given} in one and {size} in the other"
    return None


def _misfit(first: Part, second: Part, joint: Joint, problem: str) -> InputError:
    source, input_ = joint
    theirs = f"input {input_.name!r} of {second.label}, {describe_type(input_)}"
    if source.is_graph_output():
        ours = f"Output {source.name!r} of {first.label}, {describe_type(source)}"
        return InputError(f"{ours}, cannot feed {theirs}: {problem}.")
    return InputError(
        f"Input {source.name!r} of {first.label}, {describe_type(source)}, cannot also be {theirs}: {problem}. "
        f"To keep them apart, first give one another name with the pass rename:{source.name}=NEW."
    )


def _sizes_to_meet(joint: Joint, shapes: Shapes) -> dict[int, int]:
    """By axis: those that the second model fixes, and the first does not."""
    if not isinstance(joint.input.type, ir.TensorType):
        return {}
    fixed = _fixed_sizes(joint.input)
    return {axis: size for axis, size in fixed.items() if _known_size(joint.source, axis, shapes) is None}


def _origin(source: ir.Value, axis: int, graph: ir.Graph, shapes: Shapes) -> tuple[list[str], bool]:
    """The input dims that this dim is, as INPUT.AXIS, and whether that is proven.

    A name alone counts only for the batch, since exporters name a smaller height as they do the input's.
    """
    if source.shape is None:
        return [], False
    free = {
        (value, index): dim_name(dim)
        for value in graph.inputs
        for index, dim in enumerate(value.shape or ())
        if not isinstance(dim, int)
    }

    def analysed(value: ir.Value, index: int) -> object:
        dims = shapes.dims(value) or ()
        return dims[index] if index < len(dims) else object()

    proven = [place for place in free if analysed(*place) == analysed(source, axis)]
    names = {free[place] for place in proven} - {None}
    if not proven and axis == 0:
        names = {dim_name(source.shape[0])} - {None}
    places = [place for place, name in free.items() if place in proven or name in names]
    return [f"{value.name}.{index}" for value, index in places], bool(proven)


def _check_at_run_time(model: ir.Model, input_: ir.Value, sizes: dict[int, int]) -> None:
    """By a Reshape that copies every other dim."""
    assert input_.shape is not None
    if uses := input_.uses():
        target = [sizes.get(axis, 0) for axis in range(len(input_.shape))]
        checked = Editor(model).before(model.graph[0]).Reshape(input_, target)
        for node, index in uses:
            node.replace_input_with(index, checked)


def _align_dim_names(first: ir.Model, second: ir.Model, found: list[Joint]) -> None:
    """The second model's interface calls a dim what the first calls it, and no other dim shares a name by chance.

    Inner values get none of the first model's names. A runtime plans its memory by them, and they may be wrong.
    """
    values = all_values(second)
    theirs = dim_names(values)
    ours = set(dim_names(all_values(first)))
    taken = ours.union(theirs)
    apart = {name: unused_name(name, taken) for name in theirs if name in ours and not is_formula(name)}
    same: dict[str, str] = {}
    for source, input_ in found:
        for our_dim, their_dim in zip(source.shape or (), input_.shape or ()):
            if (our_name := dim_name(our_dim)) and (their_name := dim_name(their_dim)):
                same.setdefault(their_name, our_name)
    ends = {*second.graph.inputs, *second.graph.outputs}
    rename_dims(ends, apart | same)
    rename_dims((value for value in values if value not in ends), apart)
