"""The `spell-out` pass: spellings by name, for a toolchain that cannot be run here."""

from __future__ import annotations

from dataclasses import dataclass, replace

import onnx
import onnx_ir as ir

from ...errors import InputError, RefusedError
from ...graph.values import all_nodes, describe, is_op, walk
from ...rewriting.base import Log, Pass
from ...rewriting.driver import MAX_ROUNDS
from ...rewriting.inlining import inline_functions
from ...rewriting.site import Replacement, Site
from ...text import listing, suggestion
from .catalogue import FORMS, RULES, spellings_of
from .spelling import Spelling, respell


@dataclass(frozen=True)
class SpellOut(Pass):
    """Write these ops with others, exactly and in the same opset: spell-out:ops=Einsum+IsNaN

    No node of them is left, or the pass refuses, with the node and the reason. An op that the model lacks is no error.
    Any op that ONNX defines by others becomes that definition, and any that an older opset does without becomes what
    opsetN writes for it. These have spellings of their own:

        Einsum                 Transpose, MatMul, ReduceSum; needs known ranks, and a fixed length for a diagonal
        IsNaN, PRelu           Not and Equal; Where and Mul
        And, BitShift          Or and Not; Mul or Div
        CumSum, CumProd, Scan  one step after another, for a fixed length of up to 256
        Resize                 Gather, Mul, ReduceSum; needs opset 13, fixed lengths, and float32 unless nearest
        LpPool                 AveragePool of powers, without ceil_mode
        Col2Im, GatherND       Gather or GatherElements, for a fixed image; without batch_dims
        ReverseSequence        Gather or GatherElements, as for Squeeze
        Flatten                Reshape; needs opset 14 if both of its dims are free
        Shape, Size            a constant, for fixed dims
        Dropout                Identity, unless it is in training mode
        GridSample             GatherElements, Mul, Add; for a fixed float32 image or volume; not cubic or reflection
        LogSoftmax, Softplus   ReduceMax, Sub and ReduceLogSumExp; a sum that cannot overflow
        LpNormalization, Det   ReduceSum and Div; sums of products, for up to 3 rows
        OneHot, Compress       Equal and Where, for a constant depth; Gather, for a constant condition
        MaxUnpool              ScatterElements
        TfIdfVectorizer        Equal and ReduceSum; needs opset 11, and up to 4,096 grams of integers
        BitCast                Cast, between integers

    `ops` also takes these forms. The op stays, and afterwards:

        allowzero              no Reshape has it; refused if a dim can be 0 although no input is empty
        reverse-recurrences    each RNN, GRU and LSTM runs forwards; a bidirectional one becomes two
        implied-states         each of those is given its first state, as zeros if it had none
        flat-bias              an added constant such as [1, 1, n] is [n]
        int64                  arithmetic and comparisons are in int32; only for constants, sizes and masks
        short-integers         they are computed in int32, between Casts
        float16-arithmetic     it is done in float32, between Casts
        far-ends               a Slice's constant end lies inside its axis, or is the largest integer
        negative-pads          a Slice crops, and Pad only adds
        unnamed-axes           each Squeeze names its axes
        vector-products        MatMul multiplies matrices
        empty-reductions       a reduction of a tensor that is always empty is a constant

    int64 takes a free dim, or a product of some, to be at most 2^24. A spelt-out Resize gives a NaN or an infinity only
    to the entries that weigh it, where ONNX Runtime also gives NaN to a neighbour of weight 0. Only --for writes out
    Binarizer, Scaler and ArrayFeatureExtractor of ai.onnx.ml.

        IsNaN(x)  ->  Not(Equal(x, x))
    """

    ops: tuple[str, ...]

    def __post_init__(self) -> None:
        known = [*FORMS, *sorted({schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain})]
        for name in self.ops:
            if name not in known:
                raise InputError(
                    f"spell-out: {name!r} is no standard op.{suggestion(name, known)} "
                    f"Besides ops, it takes {listing(FORMS, len(FORMS))}."
                )

    def apply(self, model: ir.Model, log: Log) -> None:
        left = self._spell_out(model, log)
        in_functions = {describe(node) for function in model.functions.values() for node in walk(function.graph)}
        if not in_functions.isdisjoint(left):
            log.note("The functions were inlined, since a spelling needs what only their calls tell.")
            inline_functions(model, log)
            left = self._spell_out(model, log)
        if left:
            lines = [f"  {node}: {reason}" for node, reason in left.items()]
            raise RefusedError("\n".join(["These nodes have no exact spelling:", *lines]))

    def _spell_out(self, model: ir.Model, log: Log) -> dict[str, str]:
        """The nodes that are left, each with the reason. It repeats, since one spelling may write another's op."""
        spellings = [spelling for name in self.ops for spelling in _spellings_for(name)]
        for _ in range(MAX_ROUNDS):
            reasons: dict[str, str] = {}
            changed = 0
            for spelling in spellings:
                attempt = Log(changes=log.changes, notes=log.notes)
                changed += respell(model, spelling, attempt)
                declined = {node: reason for reason, nodes in attempt.refusals.items() for node in nodes}
                reasons |= declined
            if not changed:
                break
        nodes = [describe(node) for node in all_nodes(model) if is_op(node, *self.ops)]
        return dict.fromkeys(nodes, "no way to write it with other ops is known") | reasons


def _spellings_for(name: str) -> list[Spelling]:
    if name in FORMS:
        return [rule for rule in RULES if rule.form == name]
    return [_removing(name, spelling) for spelling in spellings_of(name) if not spelling.form]


def _removing(op_type: str, spelling: Spelling) -> Spelling:
    """The spelling, but only where its result does not hold the op again."""

    def rule(site: Site) -> Replacement:
        replacement = spelling.rule(site)
        stays = any(is_op(node, op_type) for node in walk(site.added))
        return None if stays else replacement

    return replace(spelling, rule=rule)
