"""Makes random models repeatable, and compares their random ops.

A training-mode dropout is run with its ratio times zero, so that it drops nothing, followed by a stand-in:
`y = x + ratio * mode * f(seed) * (x + relu(x))`. Outputs then depend on where each dropout sits, and on its ratio, mode
and seed even when computed. TrainableDropout, which no runtime loads any more, is read here from its old
kernel's behaviour, independently of the `dropout` pass: always training, with a ratio of 0.5 if none is given.
"""

from __future__ import annotations

import itertools
import zlib
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from .. import protos
from ..protos.inference import declared_types, infer
from ..protos.random_ops import DROPOUTS, GENERATORS, Dropout, RandomOp, live_nodes, random_ops, standard_nodes
from ..protos.roles import flattened
from ..storage.snapshot import Snapshot, once_per_snapshot
from ..text import listing


def has_generators(model: onnx.ModelProto) -> bool:
    return bool(standard_nodes(model, GENERATORS))


@once_per_snapshot
def inventory(snapshot: Snapshot) -> Counter[RandomOp]:
    return random_ops(snapshot.proto)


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
    live = live_nodes(flattened(snapshot.proto).graph) if has_generators(snapshot.proto) else ()
    names = [name for node in live if node.op_type in GENERATORS for name in node.output[:1]][::-1]
    spare = itertools.chain((seed for name, seed in like.items() if name not in names), itertools.count(len(like) + 1))
    return {name: like[name] if name in like else next(spare) for name in names}


def repeatable(snapshot: Snapshot, seeds: dict[str, int] | None = None, dropout_off: bool = False) -> Snapshot:
    """The model as the verifier runs it."""
    if not standard_nodes(snapshot.proto, GENERATORS | DROPOUTS):
        return snapshot
    model = replace(snapshot, proto=flattened(snapshot.proto)).copy().proto
    for node in standard_nodes(model, GENERATORS):
        if "seed" not in protos.attributes(node):
            node.attribute.append(helper.make_attribute("seed", 1009.0 * (seeds or {}).get("".join(node.output), 1)))
    if standard_nodes(model, DROPOUTS):
        writer = _StandIns(model, dropout_off)
        for graph in reversed(list(protos.nested(model.graph))):
            rewritten = [each for node in graph.node for each in writer.rewrite(node)]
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
        self._names = (f"onnx_gpt2_tools.stand_in.{number}" for number in itertools.count())
        self._made: list[onnx.NodeProto] = []

    def _op(self, op_type: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        self._made.append(helper.make_node(op_type, inputs, [output or next(self._names)], **attributes))
        return self._made[-1].output[0]

    def _number(self, value: float) -> str:
        return self._op("Constant", value=numpy_helper.from_array(np.array(value, np.float32)))

    def _float(self, name: str) -> str:
        return self._op("Cast", name, to=onnx.TensorProto.FLOAT)

    def rewrite(self, node: onnx.NodeProto) -> list[onnx.NodeProto]:
        if (
            node.op_type not in DROPOUTS
            or node.domain not in protos.DEFAULT_DOMAINS
            or not (node.input and node.output)
        ):
            return [node]
        self._made = []
        data, ratio, mode = (protos.input_at(node, index) for index in range(3))
        result, mask = [*node.output, ""][:2]
        legacy = node.op_type == "TrainableDropout"
        data_type = self._types.get(data) or onnx.TensorProto.FLOAT
        if legacy or self._opset < 12:
            # Nothing is dropped, so the mask is all true. ONNX Runtime leaves it all false before opset 12.
            if mask:
                everywhere = self._op("Not", self._op("Less", self._float(data), self._float(data)))
                self._op(
                    "Cast",
                    everywhere,
                    output=mask,
                    to=onnx.TensorProto.BOOL if legacy or self._opset >= 10 else data_type,
                )
            if not legacy:
                self._op("Identity", data, output=result)
                return self._made
        elif not mode:
            return [node]
        ratio = self._float(ratio) if ratio else self._number(0.5)
        if not legacy:  # the real node still runs, so that the runtime still judges its form
            inputs = [data, self._op("Mul", ratio, self._number(0)), mode]
            data = next(self._names)
            self._made.append(helper.make_node("Dropout", inputs, [data, mask], node.name))
            ratio = self._op("Mul", ratio, self._float(mode))
        if self._off:
            self._op("Identity", data, output=result)
            return self._made
        by_seed = 0.25 + zlib.crc32(repr(protos.attributes(node).get("seed")).encode()) / 2**34
        strength = self._op("Mul", self._op("ReduceMax", ratio, keepdims=0), self._number(by_seed))
        bent = self._op("Add", data, self._op("Relu", data))
        mark = self._op("Mul", bent, self._op("Cast", strength, to=data_type))
        self._op("Add", data, mark, output=result)
        return self._made
