"""Follows the tokens from the inputs to the outputs, and finds the only places where they may meet: attention.

A tensor that is made from the tokens' contents has an axis that will hold just the new ones. Attention scores have a
second one, of all tokens so far. Whatever is made from sizes, positions or the mask stays as for the whole text.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import onnx_ir as ir

from ....errors import RefusedError
from ....graph.values import RESHAPES, constant, describe, full_op_type, input_at, is_op, is_used, subgraphs
from ..flow import indexing
from ..flow.lanes import SCALED_AS_A_WHOLE, Lane, Traced, lanes
from ..flow.places import Place, Sizes, operands, places_after_reshape
from .fused import FUSED
from .text import LENGTH, Measures

_PRODUCTS = ("MatMul", "Einsum", "com.microsoft.FusedMatMul")
_OVER_KEYS = ("Softmax", "ReduceSum", "ReduceMax")


@dataclass(frozen=True)
class Marks:
    new: Place | None = None
    whole: Place | None = None

    def places(self) -> dict[str, Place]:
        return {role: place for role, place in vars(self).items() if place}

    def spanned(self, dims: Sizes) -> Marks:
        """Without the axes along which a tensor of these dims is broadcast."""
        places = self.places().items()
        return Marks(**{role: place for role, place in places if place.axis >= 0 and dims[place.axis] > 1})


@dataclass(frozen=True)
class Step:
    inputs: dict[int, Marks]  # of those that have an axis for the tokens, or are broadcast along one
    output: Marks
    is_indexed: bool = False  # its indices point to their own tokens


@dataclass(frozen=True)
class Operand:
    """Keys or values, as a product reads them."""

    node: ir.Node
    index: int
    features: int  # the axis of a head's entries


@dataclass
class Tokens:
    measures: Measures
    keys_on_left: bool = False
    marks: dict[ir.Value, Marks] = field(default_factory=dict)
    steps: dict[ir.Node, Step] = field(default_factory=dict)
    attentions: list[ir.Node | tuple[Operand, Operand]] = field(default_factory=list)
    must_be_causal: dict[ir.Value, ir.Node] = field(default_factory=dict)  # weights, and the node that spreads them
    picking_last: list[ir.Node] = field(default_factory=list)
    varying: set[ir.Value] = field(default_factory=set)  # what depends on an input, if only on its size

    def follow(self) -> None:
        self.trace, self._length = self.measures.trace, self.measures.length
        text, tracer = self.measures.text, self.trace.tracer
        self._keys: dict[ir.Value, Operand] = {}  # of scores
        self._of_last_token: set[ir.Value] = set()
        self._fed = {tracer.values[port.name] for port in tracer.inputs}  # what depends on an input's contents
        self.varying |= self._fed
        for name, axis in text.axes.items():
            if name not in text.positions:
                self.marks[tracer.values[name]] = Marks(Place(axis))
        for node in tracer.model.graph:
            self._visit(node)
        if unpaired := {*self._keys.values()} - {pair[0] for pair in self.attentions if isinstance(pair, tuple)}:
            raise _mixes(unpaired.pop().node)

    def _visit(self, node: ir.Node) -> None:
        given = operands(node)
        self.varying.update(node.outputs if not self.varying.isdisjoint([*node.inputs, *given.values()]) else ())
        self._fed.update(node.outputs if not self._fed.isdisjoint(given.values()) else ())
        marked = {index: self.marks[value] for index, value in given.items() if value in self.marks}
        if not self._of_last_token.isdisjoint(given.values()):
            if marked:
                raise RefusedError(
                    f"it is not causal: {describe(node)} hands what the last token gave to earlier ones."
                )
            self._of_last_token.update(node.outputs)
        elif marked and self._picks_last(at := Traced(node, self.trace), marked):
            self.picking_last.append(node)
            self._of_last_token.update(node.outputs)
        elif marked:
            self.steps[node] = step = self._plan(at, marked)
            results = node.outputs[: 1 if full_op_type(node) in FUSED else None]
            self.marks |= dict.fromkeys(results, step.output)
            keys = {self._keys[value] for value in given.values() if value in self._keys}
            if len(keys) > 1:
                raise RefusedError(
                    f"{describe(node)} joins scores from two sets of keys, and a cache holds one for each layer."
                )
            if keys and step.output.whole:
                self._keys |= dict.fromkeys(results, keys.pop())

    def _picks_last(self, at: Traced, marked: dict[int, Marks]) -> bool:
        node, place = at.node, marked.get(0, Marks()).new
        if (
            not is_op(node, "Gather", "GatherND", "Slice")
            or marked.keys() != {0}
            or marked[0].whole
            or not (place and place.is_alone)
        ):
            return False
        if not self._fed.isdisjoint(node.inputs[1:]):
            return False
        traces = [self.trace, *filter(None, [self.measures.varied.get(LENGTH)])]
        return all(_takes_only_the_last(Traced(node, trace), place.axis) for trace in traces)

    def _plan(self, at: Traced, marked: dict[int, Marks]) -> Step:
        node = at.node
        if full_op_type(node) in FUSED:
            return self._fused(at, marked)
        if is_op(node, *RESHAPES) and marked.keys() == {0}:
            step = Step({}, self._reshaped(at, marked[0]))
        elif (found := token_lanes(at)) is None:
            raise _cannot_follow(node)
        elif full_op_type(node) in _PRODUCTS and marked.keys() == {0, 1} and not _lane(found, marked, "new"):
            step = (self._weighted_sum if marked[0].whole or marked[1].whole else self._scores)(at, found, marked)
        else:
            step = self._along(at, found, marked) or self._indexed(at, marked)
        if node.op_type == "Slice" and self._crops(at, step.output):
            raise RefusedError(f"{describe(node)} cuts a long text short, which a cache that only grows cannot do.")
        return self._with_grown_axis(at, step)

    def _reshaped(self, at: Traced, marks: Marks) -> Marks:
        after = {}
        for role, place in marks.places().items():
            if not (found := places_after_reshape(place, self._length, at.dims(), at.result)):
                raise _mixes(at.node)
            after[role] = found[0]
        return Marks(**after)

    def _along(self, at: Traced, found: list[Lane], marked: dict[int, Marks]) -> Step | None:
        inputs: dict[int, Marks] = {}
        output = Marks()
        for role in ("new", "whole"):
            if not (places := [place for marks in marked.values() if (place := getattr(marks, role))]):
                continue
            if role == "whole" and is_op(at.node, *_OVER_KEYS) and not _lane(found, marked, role):
                return Step(inputs, self._over_keys(at, marked[0], output))
            if (lane := _lane(found, marked, role)) is None or len({place.on(0) for place in places}) > 1:
                return None
            output = replace(output, **{role: places[0].on(lane.outputs[0])})
            for index, axis in lane.inputs.items():
                inputs[index] = replace(inputs.get(index, Marks()), **{role: places[0].on(axis)})
        return Step(inputs, output)

    def _over_keys(self, at: Traced, scores: Marks, output: Marks) -> Marks:
        node = at.node
        if node.op_type != "ReduceMax":  # which only steadies a softmax that is spelt out
            weights = node.outputs[0] if node.op_type == "Softmax" else node.inputs[0]
            self.must_be_causal[weights or node.outputs[0]] = node
        return scores if node.op_type == "Softmax" else output

    def _indexed(self, at: Traced, marked: dict[int, Marks]) -> Step:
        places = {index: marks.new for index, marks in marked.items() if marks.new and not marks.whole}
        if (
            input_at(at.node, 1) in self._fed
            or len(places) < len(marked)
            or not (planned := indexing.own_rows(at, places, self._length))
        ):
            raise _mixes(at.node)
        return Step({index: Marks(place) for index, place in planned[0].items()}, Marks(planned[1]), is_indexed=True)

    def _scores(self, at: Traced, found: list[Lane], marked: dict[int, Marks]) -> Step:
        """The product of queries and keys."""
        asking, cached = (1, 0) if self.keys_on_left else (0, 1)
        queries, keys = (_carried(found, index, marked[index].new) for index in (asking, cached))
        in_lanes = {lane.inputs.get(cached) for lane in found}
        features = [axis for axis in range(at.rank(cached)) if axis not in in_lanes]
        if not (queries and keys and keys.is_alone and len(features) == 1):
            raise _mixes(at.node)
        self._keys[at.node.outputs[0]] = Operand(at.node, cached, features[0])
        return Step({}, Marks(queries, keys))

    def _weighted_sum(self, at: Traced, found: list[Lane], marked: dict[int, Marks]) -> Step:
        """The product of weights and values, which sums over all tokens."""
        asking, cached = (0, 1) if marked[0].whole else (1, 0)
        weights, values = operands(at.node)[asking], marked[cached]
        queries = _carried(found, asking, marked[asking].new)
        sums = not (
            _carried(found, asking, marked[asking].whole) or _carried(found, cached, values.new) or values.whole
        )
        features = [lane.inputs[cached] for lane in found if lane.inputs.keys() == {cached} and lane.outputs[0] >= 0]
        if not (
            queries and sums and weights in self._keys and values.new and values.new.is_alone and len(features) == 1
        ):
            raise _mixes(at.node)
        self.attentions.append((self._keys[weights], Operand(at.node, cached, features[0])))
        self.must_be_causal[weights] = at.node
        return Step({}, Marks(queries))

    def _fused(self, at: Traced, marked: dict[int, Marks]) -> Step:
        node, form = at.node, FUSED[full_op_type(at.node)]
        queries = Marks(Place(at.rank() - 2))
        if any(marks != Marks(Place(at.rank(index) - 2)) or index > 2 for index, marks in marked.items()):
            raise _mixes(node)
        is_cross = marked.keys() == {0} and not at.attribute(form.causal)
        if not is_cross and marked.keys() != {0, 1, 2}:
            raise _mixes(node)
        if any(node.inputs[form.past :]):
            raise RefusedError(f"{describe(node)} has a cache already.")
        if any(value.uses() or (is_used(value) and index > 1) for index, value in enumerate(node.outputs[1:])):
            raise RefusedError(f"{describe(node)} gives more than its result, which a cache would change.")
        inputs = {}
        for index in (index for index in form.masks if input_at(node, index)):
            rank, has_queries = at.rank(index), index == form.masks[-1] or at.rank(index) > 2
            inputs[index] = Marks(Place(rank - 2) if has_queries else None, None if is_cross else Place(rank - 1))
        self.attentions += [] if is_cross else [node]
        return Step(inputs, queries)

    def _crops(self, at: Traced, marks: Marks) -> bool:
        """Whether a Slice that keeps all the traced tokens has bounds that a longer text would reach."""
        axes = {place.axis for place in marks.places().values()}
        for name, index in (("starts", 1), ("ends", 2)) if not self.measures.text.fixed_length else ():
            bounds = at.attribute(name) or constant(input_at(at.node, index))
            pairs = zip(at.sliced_axes(), () if bounds is None else bounds)
            if any(axis in axes and 0 < abs(int(bound)) < 2**31 - 1 for axis, bound in pairs):
                return True
        return False

    def _with_grown_axis(self, at: Traced, step: Step) -> Step:
        """A second axis that is as long as the text, as of scores against positions, is one of all tokens."""
        known = {place.axis for place in step.output.places().values()}
        grown = [
            axis
            for axis in range(len(at.result))
            if axis not in known and self.measures.grows(at.node.outputs[0], axis)
        ]
        if not grown:
            return step
        if step.output.whole or len(grown) > 1 or at.result[grown[0]] != self._length:
            raise _mixes(at.node)
        return replace(step, output=replace(step.output, whole=Place(grown[0])))


def token_lanes(at: Traced) -> list[Lane] | None:
    """A triangle has lanes too, if its diagonal is moved along."""
    return at.straight(range(at.rank())) if is_op(at.node, "Trilu") else lanes(at.node, at.trace)


def _lane(found: list[Lane], marked: dict[int, Marks], role: str) -> Lane | None:
    axes = {index: place.axis for index, marks in marked.items() if (place := getattr(marks, role))}
    return next((lane for lane in found if axes.items() <= lane.inputs.items()), None)


def _carried(found: list[Lane], index: int, place: Place | None) -> Place | None:
    """Where a place in one input ends up in the output."""
    return next((place.on(lane.outputs[0]) for lane in found if place and lane.inputs.get(index) == place.axis), None)


def _takes_only_the_last(at: Traced, axis: int) -> bool:
    last = [at.dims()[axis] - 1], [-1]
    if at.node.op_type != "Slice":
        return at.attribute("batch_dims", at.axis()) == axis and at.numbers("indices", 1) in last
    starts = dict(zip(at.sliced_axes(), at.numbers("starts", 1)))
    return [starts.get(axis)] in last and at.result[axis] == 1


def _mixes(node: ir.Node) -> RefusedError:
    return RefusedError(
        f"{describe(node)} mixes tokens outside attention, and a key/value cache does not hold what it needs."
    )


def _cannot_follow(node: ir.Node) -> RefusedError:
    if node.op_type in SCALED_AS_A_WHOLE:
        return RefusedError(
            f"it is not quite causal: {describe(node)} takes one scale from all tokens, so no cache can give the same "
            "outputs. Start from the float model, with add-cache,int8."
        )
    if subgraphs(node):
        return RefusedError(
            f"the tokens go into a subgraph of {describe(node)}, where they cannot be followed for a cache."
        )
    return RefusedError(f"it is not known whether {describe(node)} keeps the tokens apart, as a cache needs.")
