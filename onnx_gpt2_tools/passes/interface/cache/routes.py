"""Finds how the tokens get through one node of a decoder, or refuses. They may meet each other only in attention.

The usual route is a lane: an axis along which the op works slice by slice. The others are a reshape, indices that point
to their own tokens, a fused attention op, and the three parts of attention that is spelt out:

    scores = queries @ keys       gains an axis for the whole text, from the keys
    weights = Softmax(scores)     works along that axis
    result = weights @ values     sums it away

A tensor's `Marks` say where it has the new tokens, and where, as scores do, it has the whole text.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import onnx_ir as ir

from .... import ops
from ....errors import RefusedError
from ....graph.values import constant, describe, full_op_type, input_at, is_op, is_used, subgraphs
from ..flow import indexing
from ..flow.lanes import Lane, lanes, straight
from ..flow.places import Place, places_after_reshape
from ..flow.resizing import is_an_end_of_any_axis
from ..flow.traced_node import TracedNode
from .fused import FUSED_OPS, KEYS, QUERIES, VALUES
from .marks import UNMARKED, CachedOperand, FoundAttention, Marks, SpeltAttention, TokenPlan, TokenSpan
from .measures import Measures

_ATTENDING_PRODUCTS = ("MatMul", "Einsum", "com.microsoft.FusedMatMul")  # those in which attention is looked for
_SOFTMAX_PARTS = ("Softmax", "ReduceSum", "ReduceMax")  # what may work along the whole text; the last two spell it out
MarkedInputs = dict[int, Marks]  # by index, a node's inputs that hold tokens


@dataclass
class Attending:
    """The attention that has been found so far."""

    found: list[FoundAttention] = field(default_factory=list)
    keys_of: dict[ir.Value, CachedOperand] = field(default_factory=dict)  # for scores, and what is made from them
    must_be_causal: dict[ir.Value, ir.Node] = field(default_factory=dict)  # weights, and the node that spreads them


@dataclass
class TokenRouter:
    measures: Measures
    keys_on_left: bool  # in a product of queries and keys, whose dims do not tell which is which
    attending: Attending  # this adds to it
    fed: set[ir.Value]  # what depends on the contents of an input

    def plan(self, traced: TracedNode, marked: MarkedInputs) -> TokenPlan:
        node = traced.node
        if full_op_type(node) in FUSED_OPS:
            return self._fused(traced, marked)
        if is_op(node, *ops.RESHAPES) and marked.keys() == {0}:
            plan = self._reshaped(traced, marked[0])
        else:
            plan = self._by_lanes(traced, marked)
        if node.op_type == "Slice" and self._cuts_a_long_text(traced, plan.output):
            raise RefusedError(f"{describe(node)} cuts a long text short, which a cache that only grows cannot do.")
        return self._with_grown_axis(traced, plan)

    def _reshaped(self, traced: TracedNode, before: Marks) -> TokenPlan:
        after = UNMARKED
        for span, place in before.places().items():
            options = places_after_reshape(place, self.measures.length, traced.dims(), traced.result_dims)
            if not options:
                raise mixes_tokens(traced.node)
            after = after.with_place(span, options[0])
        return TokenPlan({}, after)

    def _by_lanes(self, traced: TracedNode, marked: MarkedInputs) -> TokenPlan:
        found = token_lanes(traced)
        if found is None:
            raise _cannot_follow(traced.node)
        multiplies_tokens = full_op_type(traced.node) in _ATTENDING_PRODUCTS and marked.keys() == {0, 1}
        if not multiplies_tokens or _shared_lane(found, marked, TokenSpan.NEW):
            return self._along_lanes(traced, found, marked) or self._indexed(traced, marked)
        if marked[0].whole or marked[1].whole:
            return self._weighted_sum(traced, found, marked)
        return self._scores(traced, found, marked)

    def _along_lanes(self, traced: TracedNode, found: list[Lane], marked: MarkedInputs) -> TokenPlan | None:
        """The new tokens need one lane, and the whole text another. None if there is none through all its inputs."""
        inputs: MarkedInputs = {}
        output = UNMARKED
        for span in TokenSpan:
            places = list(_places(marked, span).values())
            if not places:
                continue
            lane = _shared_lane(found, marked, span)
            if lane is None and span is TokenSpan.WHOLE and is_op(traced.node, *_SOFTMAX_PARTS):
                return TokenPlan(inputs, self._along_whole_text(traced, marked[0], output))
            are_merged_alike = len({(place.outer, place.inner) for place in places}) == 1
            if lane is None or not are_merged_alike:
                return None
            output = output.with_place(span, places[0].on(lane.result_axis))
            for index, axis in lane.inputs.items():
                inputs[index] = inputs.get(index, UNMARKED).with_place(span, places[0].on(axis))
        return TokenPlan(inputs, output)

    def _indexed(self, traced: TracedNode, marked: MarkedInputs) -> TokenPlan:
        """Indices that depend on what is fed could point anywhere on another feed."""
        has_only_new_tokens = all(marks.new and not marks.whole for marks in marked.values())
        if input_at(traced.node, 1) in self.fed or not has_only_new_tokens:
            raise mixes_tokens(traced.node)
        own = indexing.own_rows(traced, _places(marked, TokenSpan.NEW), self.measures.length)
        if own is None:
            raise mixes_tokens(traced.node)
        inputs = {index: Marks(new=place) for index, place in own.inputs.items()}
        return TokenPlan(inputs, Marks(new=own.output), is_indexed=True)

    def _cuts_a_long_text(self, traced: TracedNode, marks: Marks) -> bool:
        """Whether a Slice that keeps all the traced tokens has constant bounds that a longer text would reach."""
        if self.measures.text.fixed_length:
            return False
        for name, index in (("starts", 1), ("ends", 2)):
            bounds = traced.attribute(name) or constant(input_at(traced.node, index))
            if bounds is None:
                continue
            for axis, bound in zip(traced.sliced_axes(), bounds):
                if axis in marks.axes() and not is_an_end_of_any_axis(int(bound)):
                    return True
        return False

    def _with_grown_axis(self, traced: TracedNode, plan: TokenPlan) -> TokenPlan:
        """A second axis that is as long as the text, as of scores against positions, holds the whole text."""
        result = traced.node.outputs[0]
        unmarked_axes = [axis for axis in range(traced.result_rank) if axis not in plan.output.axes()]
        grown = [axis for axis in unmarked_axes if self.measures.grows(result, axis)]
        if not grown:
            return plan
        if plan.output.whole or len(grown) > 1 or traced.result_dims[grown[0]] != self.measures.length:
            raise mixes_tokens(traced.node)
        return replace(plan, output=plan.output.with_place(TokenSpan.WHOLE, Place(grown[0])))

    # Attention

    def _scores(self, traced: TracedNode, found: list[Lane], marked: MarkedInputs) -> TokenPlan:
        keys = 0 if self.keys_on_left else 1
        queries = 1 - keys
        new = _place_in_result(found, queries, marked[queries].new)
        whole = _place_in_result(found, keys, marked[keys].new)
        if new is None:
            raise mixes_tokens(traced.node)
        self._note_keys(traced, found, keys, whole)
        return TokenPlan({}, Marks(new, whole))

    def _note_keys(self, traced: TracedNode, found: list[Lane], keys: int, in_scores: Place | None) -> None:
        axes_on_lanes = {lane.inputs.get(keys) for lane in found}
        summed_axes = [axis for axis in range(traced.rank(keys)) if axis not in axes_on_lanes]
        if in_scores is None or not in_scores.is_alone or len(summed_axes) != 1:
            raise mixes_tokens(traced.node)
        self.attending.keys_of[traced.node.outputs[0]] = CachedOperand(traced.node, keys, features=summed_axes[0])

    def _along_whole_text(self, traced: TracedNode, scores: Marks, reduced: Marks) -> Marks:
        """The marks of the result of a softmax, or of a part of one. `reduced` are those without the whole text."""
        node = traced.node
        if node.op_type == "Softmax":
            self.attending.must_be_causal[node.outputs[0]] = node
            return scores
        if node.op_type == "ReduceSum":  # a ReduceMax only steadies the softmax, and cancels out
            self.attending.must_be_causal[traced.input()] = node
        return reduced

    def _weighted_sum(self, traced: TracedNode, found: list[Lane], marked: MarkedInputs) -> TokenPlan:
        node = traced.node
        weights = 0 if marked[0].whole else 1
        values = 1 - weights
        new = _place_in_result(found, weights, marked[weights].new)
        keys = self.attending.keys_of.get(traced.input(weights))
        if new is None or keys is None:
            raise mixes_tokens(node)

        if _place_in_result(found, weights, marked[weights].whole):  # it should have been summed away
            raise mixes_tokens(node)
        self._note_values(node, found, values, marked[values], keys)
        self.attending.must_be_causal[traced.input(weights)] = node
        return TokenPlan({}, Marks(new))

    def _note_values(self, node: ir.Node, found: list[Lane], values: int, marks: Marks, keys: CachedOperand) -> None:
        if marks.new is None or not marks.new.is_alone or marks.whole or _place_in_result(found, values, marks.new):
            raise mixes_tokens(node)
        own_axes = [lane.inputs[values] for lane in found if lane.inputs.keys() == {values} and lane.result_axis >= 0]
        if len(own_axes) != 1:
            raise mixes_tokens(node)
        self.attending.found.append(SpeltAttention(keys, CachedOperand(node, values, features=own_axes[0])))

    def attend_from_last(self, traced: TracedNode, marked: MarkedInputs) -> None:
        """Where what the last token gave meets all tokens, which it may do only as the query of an attention.

        That token is the last of the piece too, and may see every other. So the node stays as it is for the whole text,
        and needs only its keys or values from a cache.
        """
        node = traced.node
        op_type = full_op_type(node)
        if self.measures.text.fixed_length and op_type in (*FUSED_OPS, *_ATTENDING_PRODUCTS):
            raise RefusedError(
                f"{describe(node)} attends only from the last of a fixed number of tokens, and a cache needs it to do "
                "so from any. Put add-cache before static-shapes."
            )
        if op_type in FUSED_OPS and marked.keys() == {KEYS, VALUES}:
            _check_fused_form(traced, marked)
            if traced.attribute(FUSED_OPS[op_type].causal_attribute):  # the query would stand at the piece's start
                raise mixes_tokens(node)
            self.attending.found.append(node)
        elif op_type in _ATTENDING_PRODUCTS and len(node.inputs) == 2:
            [(index, marks)] = marked.items()
            found = lanes(traced) or []
            if keys := self.attending.keys_of.get(traced.input(1 - index)):
                self._note_values(node, found, index, marks, keys)
            else:
                self._note_keys(
                    traced, found, index, None if marks.whole else _place_in_result(found, index, marks.new)
                )
        else:
            raise RefusedError(f"it is not causal: {describe(node)} hands what the last token gave to earlier ones.")

    def _fused(self, traced: TracedNode, marked: MarkedInputs) -> TokenPlan:
        """Cross-attention, to another text, needs no cache."""
        node = traced.node
        fused = FUSED_OPS[full_op_type(node)]
        is_cross = marked.keys() == {QUERIES} and not traced.attribute(fused.causal_attribute)
        if not is_cross and marked.keys() != {QUERIES, KEYS, VALUES}:
            raise mixes_tokens(node)
        _check_fused_form(traced, marked)

        masks = {}
        for index in filter(traced.has_input, fused.masks):
            rank = traced.rank(index)
            has_queries = index == fused.masks[-1] or rank > 2
            masks[index] = Marks(
                new=Place(rank - 2) if has_queries else None,
                whole=None if is_cross else Place(rank - 1),
            )
        if not is_cross:
            self.attending.found.append(node)
        return TokenPlan(masks, Marks(new=Place(traced.rank(QUERIES) - 2)))


def _check_fused_form(traced: TracedNode, marked: MarkedInputs) -> None:
    """These ops have the tokens on the last axis but one."""
    node = traced.node
    if any(marks != Marks(new=Place(traced.rank(index) - 2)) for index, marks in marked.items()):
        raise mixes_tokens(node)
    if any(node.inputs[FUSED_OPS[full_op_type(node)].past_keys :]):
        raise RefusedError(f"{describe(node)} has a cache already.")
    presents = node.outputs[1:3]  # these may be outputs of the model, as they are about to be anyway
    if any(value.uses() for value in presents) or any(is_used(value) for value in node.outputs[3:]):
        raise RefusedError(f"{describe(node)} gives more than its result, which a cache would change.")


def token_lanes(traced: TracedNode) -> list[Lane] | None:
    """Here a Trilu has lanes along its matrices too, since its diagonal will be moved by the length of the past."""
    if is_op(traced.node, "Trilu"):
        return straight(traced, range(traced.rank()))
    return lanes(traced)


def _places(marked: MarkedInputs, span: TokenSpan) -> dict[int, Place]:
    """By index, for the inputs that have this span."""
    return {index: marks.places()[span] for index, marks in marked.items() if marks.place(span)}


def _shared_lane(found: list[Lane], marked: MarkedInputs, span: TokenSpan) -> Lane | None:
    """The lane on which all inputs that have this span have it."""
    axes = {index: place.axis for index, place in _places(marked, span).items()}
    return next((lane for lane in found if axes.items() <= lane.inputs.items()), None)


def _place_in_result(found: list[Lane], index: int, place: Place | None) -> Place | None:
    """Where a place in one input ends up. None if it lies on no lane."""
    for lane in found:
        if place is not None and lane.inputs.get(index) == place.axis:
            return place.on(lane.result_axis)
    return None


def mixes_tokens(node: ir.Node) -> RefusedError:
    return RefusedError(
        f"{describe(node)} mixes tokens outside attention, and a key/value cache does not hold what it needs."
    )


def _cannot_follow(node: ir.Node) -> RefusedError:
    if full_op_type(node) in ops.SCALED_AS_A_WHOLE:
        return RefusedError(
            f"it is not quite causal: {describe(node)} takes one scale from all tokens, so no cache can give the same "
            "outputs. Start from the float model, with add-cache,int8."
        )
    if subgraphs(node):
        return RefusedError(
            f"the tokens go into a subgraph of {describe(node)}, where they cannot be followed for a cache."
        )
    return RefusedError(f"it is not known whether {describe(node)} keeps the tokens apart, as a cache needs.")
