"""Makes random models repeatable, and compares their random ops.

A training-mode dropout is run with its ratio times zero, and its result is replaced by a stand-in:
`y = x + ratio * mode * f(seed) * (x + relu(x))`. Outputs then depend on where each dropout sits, and on its ratio, mode
and seed even when computed. Its mask is false where x is negative.

TrainableDropout, which no runtime loads any more, is read here from its old kernel's behaviour, independently of the
`dropout` pass: always training, with a ratio of 0.5 if none is given.
"""

from __future__ import annotations

import itertools
import math
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from .. import protos
from ..protos.functions import flattened
from ..protos.inference import declared_types, infer
from ..protos.random_ops import DROPOUTS, GENERATORS, Dropout, RandomOp, live_nodes, random_ops, standard_nodes
from ..storage.snapshot import Snapshot, once_per_snapshot
from ..text import listing

STAND_IN = "onnx_gpt2_tools.stand_in."  # how the names of the nodes and values that stand-ins add begin


def has_generators(snapshot: Snapshot) -> bool:
    return snapshot.census.has(GENERATORS)


@once_per_snapshot
def inventory(snapshot: Snapshot) -> Counter[RandomOp]:
    return random_ops(snapshot.proto) if snapshot.census.has(GENERATORS | DROPOUTS) else Counter()


def inventory_difference(before: Counter[RandomOp], after: Counter[RandomOp]) -> str | None:
    lost, gained = before - after, after - before
    _cancel_folded_dropouts(lost, gained)
    _cancel_folded_dropouts(gained, lost)
    parts = [f"{verb} {listing(ops.elements(), 3)}" for verb, ops in (("lost", lost), ("gained", gained)) if +ops]
    return f"the random ops changed: {'; '.join(parts)}" if parts else None


def _cancel_folded_dropouts(ours: Counter[RandomOp], theirs: Counter[RandomOp]) -> None:
    """Folding can turn a computed ratio or mode into a constant, or switch a dropout off. The stand-in judges that."""
    for op in list(ours.elements()):
        if isinstance(op, Dropout) and (op.ratio is None or op.switchable):
            twins = [other for other in +theirs if isinstance(other, Dropout) and other.seed == op.seed]
            theirs.subtract(twins[:1])
            if twins or op.switchable:
                ours[op] -= 1


def choose_seeds(snapshot: Snapshot, like: dict[str, int]) -> dict[str, int]:
    """A seed for each generator, by its output: that of the same name in `like`, or else the next one left over."""
    live = live_nodes(flattened(snapshot.proto).graph) if has_generators(snapshot) else ()
    names = [name for node in live if node.op_type in GENERATORS for name in node.output[:1]][::-1]
    spare = itertools.chain((seed for name, seed in like.items() if name not in names), itertools.count(len(like) + 1))
    return {name: like[name] if name in like else next(spare) for name in names}


def repeatable(snapshot: Snapshot, seeds: dict[str, int] | None = None, dropout_off: bool = False) -> Snapshot:
    """The model as the verifier runs it."""
    if not snapshot.census.has(GENERATORS | DROPOUTS):
        return snapshot
    model = replace(snapshot, proto=flattened(snapshot.proto)).copy().proto
    for node in standard_nodes(model, GENERATORS) if has_generators(snapshot) else ():
        if "seed" not in protos.attributes(node):
            node.attribute.append(helper.make_attribute("seed", 1009.0 * (seeds or {}).get("".join(node.output), 1)))
    if snapshot.census.has(DROPOUTS):
        writer = _StandIns(model, dropout_off)
        for depth, graph in reversed(list(enumerate(protos.nested(model.graph)))):
            rewritten = [made for node in graph.node for made in writer.rewrite(node, is_outermost=not depth)]
            graph.ClearField("node")
            graph.node.extend(rewritten)
    return replace(snapshot, proto=model)


class _StandIns:
    def __init__(self, model: onnx.ModelProto, dropout_off: bool) -> None:
        self._off = dropout_off
        self._opset = protos.opset(model)
        self._types = {
            name: type_.tensor_type.elem_type
            for graph in protos.graphs(infer(model))
            for name, type_ in declared_types(graph).items()
        }
        fed = {info.name for info in protos.feedable_inputs(model)}
        held = [(tensor.name, tensor) for tensor in model.graph.initializer]
        held += [(node.output[0], tensor) for node in model.graph.node if (tensor := protos.constant_of(node))]
        self._scalars = {name: tensor for name, tensor in held if math.prod(tensor.dims) == 1 and name not in fed}
        self._names: Iterator[str] = iter(())
        self._made: list[onnx.NodeProto] = []

    def _op(self, op_type: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        self._made.append(helper.make_node(op_type, inputs, [output or next(self._names)], **attributes))
        return self._made[-1].output[0]

    def _number(self, value: float) -> str:
        return self._op("Constant", value=numpy_helper.from_array(np.array(value, np.float32)))

    def _float(self, name: str) -> str:
        return self._op("Cast", name, to=onnx.TensorProto.FLOAT)

    def rewrite(self, node: onnx.NodeProto, is_outermost: bool) -> list[onnx.NodeProto]:
        is_dropout = node.op_type in DROPOUTS and node.domain in protos.DEFAULT_DOMAINS and node.input and node.output
        can_train = node.op_type == "TrainableDropout" or protos.input_at(node, 2)
        if not is_dropout or (self._opset >= 12 and not can_train):
            return [node]
        self._made = []
        data, result, mask = node.input[0], node.output[0], "".join(node.output[1:2])
        self._names = (f"{STAND_IN}{result}.{mask}.{number}" for number in itertools.count())
        data_type = self._types.get(data) or onnx.TensorProto.FLOAT
        strength = self._strength(node, self._scalars if is_outermost else {}) if can_train and not self._off else ""
        if not strength:
            self._op("Identity", data, output=result)
        else:
            bent = self._op("Add", data, self._op("Relu", data))
            self._op("Add", data, self._op("Mul", bent, self._op("Cast", strength, to=data_type)), output=result)
        if mask:
            self._mask(mask, data, strength, onnx.TensorProto.BOOL if can_train or self._opset >= 10 else data_type)
        if protos.input_at(node, 2):
            self._idle_dropout(node)
        for made in self._made:
            made.name = node.name if made.output[0] == result else STAND_IN + made.output[0]
        return self._made

    def _mask(self, name: str, data: str, strength: str, element: int) -> None:
        """All true where nothing is dropped, though ONNX Runtime leaves it all false before opset 12."""
        signed = self._op("Mul", self._float(data), strength or self._number(0))
        self._op("Cast", self._op("Not", self._op("Less", signed, self._number(0))), output=name, to=element)

    def _idle_dropout(self, node: onnx.NodeProto) -> None:
        """The real node still runs, so that the runtime judges its form."""
        ratio = self._float(node.input[1]) if node.input[1] else self._number(0)
        self._op("Dropout", node.input[0], self._op("Mul", ratio, self._number(0)), node.input[2])

    def _strength(self, node: onnx.NodeProto, scalars: dict[str, onnx.TensorProto]) -> str:
        """ratio * mode * f(seed). If known, it is one constant, so that two forms of a dropout are identical."""
        ratio, mode = protos.input_at(node, 1), protos.input_at(node, 2) * (node.op_type == "Dropout")
        factor = (0.25 + zlib.crc32(repr(protos.attributes(node).get("seed")).encode()) / 2**34) * (1 if ratio else 0.5)
        given = [name for name in (ratio, mode) if name]
        factor *= math.prod(
            float(numpy_helper.to_array(scalars[name]).astype(np.float32).item()) for name in given if name in scalars
        )
        strength = self._number(factor)
        for name in (name for name in given if name not in scalars):
            strength = self._op("Mul", self._op("ReduceMax", self._float(name), keepdims=0), strength)
        return strength
