"""`int8` and `int4`, with real data: their options, and the schemes that follow from those."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

import onnx_ir as ir

from ... import ops
from ...adapters import bridge
from ...closeness import DEFAULT_BUDGET
from ...errors import RefusedError
from ...graph.values import all_nodes, full_op_type, is_op, opset, producer, upstream
from ...rewriting.base import Log
from ...rewriting.targets import targets_of
from ...signature.roles import Role, describe_inputs, with_role
from ..opset import convert
from .base import Lowering, MakeScheme
from .eligible import worth_shrinking
from .forms import Nibbles, Static
from .gauge import Gauge
from .integer_scheme import IntegerScheme, are_many
from .kernels.scheme import kernel_scheme
from .ladders import Menu, Mode
from .race import Race
from .samples import Samples
from .scheme import Scheme
from .trials import Trials
from .weights import find_weights

_OLDEST_OPSET = 11  # the first that has every op that the forms use, such as Round
_NEAR = 12  # values between a Softmax and its product: casts, a dropout, a mask and their operands


@dataclass(frozen=True)
class Int8(Lowering):
    """Store weights in 8 bits. Layers that would break the budget, by default 0.005, stay higher and are named.

    With no real data to measure on, it only stores the weights in 8 bits. It then gives 16 to the smallest weights, up
    to 3% of all, since narrow first layers are the most sensitive; to a filter bank; and to a layer on the raw input
    whose bias cancels a large offset. With an offset of over 32 times its results' spread, that layer stays as it is.

    With data, `mode` picks the form. portable=true uses standard ops only, and so integer products in decoders too.

    - mode=weights rounds the weights alone, for MatMulNBits in blocks of 64 or 32. It is fastest for a decoder with a
      cache.
    - mode=dynamic also rounds each layer's input as it runs, which is fastest on many rows at once. In a product, each
      row has its own scale, so a result depends neither on padding nor on the other rows. An LSTM becomes ONNX
      Runtime's DynamicQuantizeLSTM, which has one scale for the whole batch.
    - mode=static runs convolutions on bytes, between QuantizeLinear and DequantizeLinear, in opset 13 or later. Values
      stay bytes through Add, Mul, Concat, pools, nearest Resize, reshapes and common activations. Each tensor has one
      range, fixed from the data with headroom, so far louder data is clipped.

    Without a mode, it times the forms that fit the budget beside the input, on one thread, and takes the first to pass:

    - convolutions and LSTMs in integers (all, all but the light convolutions, or only the LSTMs), at 1.15 times the
      speed;
    - only products in integers, at 0.95 times the speed, and always for a transformer;
    - all arithmetic in float.

    A model of over 1 GiB is not timed. Weights that meet bytes have 7 bits, so that no sum saturates on x86 without
    VNNI. ConvTranspose, Einsum, GRU, RNN, weights behind a Split, and convolutions in subgraphs or in float16 have no
    integer kernel: their weights become floats as the model loads. A table is stored in blocks and read with Gather. A
    layer's first step up takes its loudest inputs in float, and its last is float16 storage. An opset below 11 is
    raised to 11.
    """

    mode: Mode = "auto"
    portable: bool = False
    default_budget = DEFAULT_BUDGET

    def why_it_needs_data(self) -> str | None:
        if self.mode in ("dynamic", "static"):
            return "rounded activations bring a loss"
        return super().why_it_needs_data()

    def scheme(self, model: ir.Model, gauge: Gauge, log: Log, in_float: bool = False) -> Scheme:
        """`in_float` leaves all arithmetic as it is."""
        _require_opset(model, _OLDEST_OPSET, log)
        menu = _menu(model, self.mode, self.portable, opset(model), log)
        if in_float:
            menu = replace(menu, mode="weights", portable=True)
        ladders = [menu.int8_ladder(weight) for weight in worth_shrinking(model, log)]
        return IntegerScheme(model, ladders, gauge)

    def start(self, model: ir.Model, gauge: Gauge, budget: float) -> Race:
        source = bridge.from_ir(model)
        is_free = self.mode == "auto" and not _is_transformer(model)

        def trials_of(make_scheme: MakeScheme) -> Trials:
            copy = bridge.to_ir(source)
            copy.meta.update(model.meta)
            return self.trials(copy, gauge, budget, make_scheme)

        usual = partial(trials_of, self.scheme)
        with_kernels = partial(trials_of, self._kernel_scheme)
        if self.mode == "static" or (self.mode == "dynamic" and not self.portable and _has(model, "LSTM")):
            return Race(source, gauge, with_kernels)
        if not is_free:
            return Race(source, gauge, usual)
        in_float = partial(trials_of, partial(self.scheme, in_float=True))
        return Race(source, gauge, usual, with_kernels if _has(model, "Conv", "LSTM") else None, in_float)

    def _kernel_scheme(self, model: ir.Model, gauge: Gauge, log: Log) -> Scheme:
        _require_opset(model, _OLDEST_OPSET, log)
        menu = _menu(model, self.mode, self.portable, max(opset(model), Static.OPSET), log)
        scheme = kernel_scheme(model, menu, gauge, log)
        if scheme is not None:
            return scheme
        if self.mode == "dynamic":
            return self.scheme(model, gauge, log)
        reasons = "".join(f"; {note}" for note in log.notes)
        raise RefusedError(f"no convolution or LSTM of it can have an integer kernel{reasons}.")


@dataclass(frozen=True)
class Int4(Lowering):
    """Store weights in 4 bits, rounded so that their errors cancel on the model's own activations. It needs real data.

    Layers that would break the budget, by default 0.05, get int8's forms or stay as they are, and are named.
    portable=true uses standard ops only, which need opset 21.

    MatMul and Gemm become MatMulNBits, and other layers read DequantizeLinear, both in blocks of 32. That needs opset
    21: the model is raised to it if over a quarter of its weights would use it, and otherwise those get 8 bits. With
    portable=true, a tied table stays in 8 bits. If the result ends larger than int8's starts, the pass also searches
    from there, and keeps the smaller.
    """

    portable: bool = False
    default_budget = 0.05
    effort = 2

    def why_it_needs_data(self) -> str:
        return "four bits can bring a large loss"

    def scheme(self, model: ir.Model, gauge: Gauge, log: Log) -> Scheme:
        _require_opset(model, self._opset_needed(model), log)
        menu = _menu(model, "auto", self.portable, opset(model), log)
        ladders = [menu.int4_ladder(weight) for weight in worth_shrinking(model, log)]
        return IntegerScheme(model, ladders, gauge)

    def _opset_needed(self, model: ir.Model) -> int:
        menu = _menu(model, "auto", self.portable, max(opset(model), Nibbles.OPSET), Log())
        weights = worth_shrinking(model, Log())
        in_nibbles = [weight for weight in weights if menu.wants_nibbles(weight)]
        return Nibbles.OPSET if are_many(in_nibbles, weights) else _OLDEST_OPSET


def _require_opset(model: ir.Model, version: int, log: Log) -> None:
    if opset(model) < version:
        convert(model, version, log)


def _menu(model: ir.Model, mode: Mode, portable: bool, in_opset: int, log: Log) -> Menu:
    inputs = describe_inputs(bridge.from_ir(model).proto)
    has_cache = bool(with_role(inputs, Role.CACHE))
    targets = targets_of(model)
    samples = Samples(targets, in_opset, log, has_cache) if targets else None
    return Menu(mode, portable, has_cache, in_opset, samples)


def _has(model: ir.Model, *op_types: str) -> bool:
    return any(is_op(node, *op_types) for node in all_nodes(model))


def _is_transformer(model: ir.Model) -> bool:
    """Whether it has attention, and few of its weights are those of convolutions or LSTMs."""
    weights = find_weights(model)
    others = [weight for weight in weights if is_op(weight.layer, "Conv", "LSTM")]
    return any(map(_is_attention, all_nodes(model))) and not are_many(others, weights)


def _is_attention(node: ir.Node) -> bool:
    """A fused one, or a product that a Softmax weights."""
    if not is_op(node, "MatMul", "Einsum") or node.inputs[0] is None:
        return full_op_type(node) in ops.ATTENTIONS
    sources = upstream(node.inputs[0], ops.ELEMENTWISE | ops.RESHAPES, _NEAR)
    return any(producer(value, "Softmax") for value in sources)
