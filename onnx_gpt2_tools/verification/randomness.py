"""Makes random models repeatable, and lists their random ops.

A training-mode dropout is run with its ratio times zero, so that it drops nothing, followed by a stand-in:
`y = x + ratio * mode * f(seed) * (x + relu(x))`. Outputs then depend on where each dropout sits, and on its ratio, mode
and seed even when computed. TrainableDropout, which no runtime loads any more, is read here from its old
kernel's behaviour, independently of the `dropout` pass: always training, with a ratio of 0.5 if none is given.
"""

from __future__ import annotations

import itertools
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ..graph.inference import declared_types, infer
from ..graph.roles import flattened
from ..storage import protos
from ..storage.snapshot import Snapshot, once_per_snapshot
from ..text import listing

GENERATORS = {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Multinomial", "Bernoulli"}
_DROPOUTS = {"Dropout", "TrainableDropout"}
# Ops that read only the shape or type of their later inputs, and how many inputs they read the values of.
_VALUE_INPUTS = {"Shape": 0, "Size": 0, "RandomNormalLike": 0, "RandomUniformLike": 0, "EyeLike": 0, "CastLike": 1}
_SWITCHED = "switchable"
_DEFAULTS = {"mean": 0.0, "scale": 1.0, "low": 0.0, "high": 1.0, "sample_size": 1}


def _nodes(model: onnx.ModelProto, op_types: set[str]) -> Iterator[onnx.NodeProto]:
    return (node for node in protos.nodes(model) if node.op_type in op_types and node.domain in protos.DEFAULT_DOMAINS)


def has_generators(model: onnx.ModelProto) -> bool:
    return any(True for _ in _nodes(model, GENERATORS))


def _attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {each.name: each.i or each.f for each in node.attribute}


def _input(node: onnx.NodeProto, index: int) -> str:
    return node.input[index] if index < len(node.input) else ""


@once_per_snapshot
def inventory(snapshot: Snapshot) -> Counter[str]:
    """The random ops that an output depends on, each described by all that decides what it draws."""
    if not any(True for _ in _nodes(snapshot.proto, GENERATORS | _DROPOUTS)):
        return Counter()
    model = flattened(snapshot.proto)
    constants = protos.constants(model)
    for info in protos.feedable_inputs(model):
        constants.pop(info.name, None)
    makers = protos.makers(model)

    def known(name: str, absent: float) -> float | None:
        while name in makers and makers[name].op_type in ("Identity", "Reshape", "Squeeze"):
            name = makers[name].input[0]
        if name in constants and np.prod(constants[name].dims) == 1:
            return float(snapshot.array(constants[name]).item())
        return None if name else absent

    found: Counter[str] = Counter()
    for node in _live(model.graph):
        attributes = _attributes(node)
        seed = f"seed {attributes['seed']}" if "seed" in attributes else "no seed"
        if node.op_type in GENERATORS:
            settings = [
                f"{key} {attributes[key]:g}" for key, usual in _DEFAULTS.items() if attributes.get(key, usual) != usual
            ]
            found[f"{node.op_type}({', '.join([*settings, seed])})"] += 1
        elif node.op_type in _DROPOUTS:
            mode = known(_input(node, 2), 0.0) if node.op_type == "Dropout" else 1
            ratio = known(_input(node, 1), 0.5)
            kind = _SWITCHED if mode is None else "training"
            if mode != 0:
                found[f"{kind} Dropout({seed}, ratio {'computed' if ratio is None else f'{ratio:.6g}'})"] += 1
    return found


def _live(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    needed = {info.name for info in graph.output}
    for node in reversed(graph.node):
        if not needed.isdisjoint(node.output):
            needed.update(protos.reads(node)[: _VALUE_INPUTS.get(node.op_type)])
            yield node
            for inner in protos.subgraphs(node):
                yield from _live(inner)


def inventory_difference(before: Counter[str], after: Counter[str]) -> str | None:
    lost, gained = before - after, after - before
    # Folding can turn a computed ratio or mode into a constant, or switch a dropout off. The stand-in judges that.
    for one, other in ((lost, gained), (gained, lost)):
        for vague in [each for each in one.elements() if each.endswith("computed)") or each.startswith(_SWITCHED)]:
            seed = vague[vague.index("Dropout(") : vague.index(",") + 1]
            match = next((each for each in +other if seed in each), None)
            other.subtract([match] if match else [])
            one.subtract([vague] if match or vague.startswith(_SWITCHED) else [])
    parts = [f"{verb} {listing(ops.elements(), 3)}" for verb, ops in (("lost", lost), ("gained", gained)) if +ops]
    return f"the random ops changed: {'; '.join(parts)}" if parts else None


def choose_seeds(snapshot: Snapshot, like: dict[str, int]) -> dict[str, int]:
    """A seed for each generator, by its output: that of the same name in `like`, or else the next one left over."""
    live = _live(flattened(snapshot.proto).graph) if has_generators(snapshot.proto) else ()
    names = [name for node in live if node.op_type in GENERATORS for name in node.output[:1]][::-1]
    spare = itertools.chain((seed for name, seed in like.items() if name not in names), itertools.count(len(like) + 1))
    return {name: like[name] if name in like else next(spare) for name in names}


def repeatable(snapshot: Snapshot, seeds: dict[str, int] | None = None, dropout_off: bool = False) -> Snapshot:
    """The model as the verifier runs it."""
    if not any(True for _ in _nodes(snapshot.proto, GENERATORS | _DROPOUTS)):
        return snapshot
    model = replace(snapshot, proto=flattened(snapshot.proto)).copy().proto
    for node in _nodes(model, GENERATORS):
        if "seed" not in _attributes(node):
            node.attribute.append(helper.make_attribute("seed", 1009.0 * (seeds or {}).get("".join(node.output), 1)))
    if any(True for _ in _nodes(model, _DROPOUTS)):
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
            node.op_type not in _DROPOUTS
            or node.domain not in protos.DEFAULT_DOMAINS
            or not (node.input and node.output)
        ):
            return [node]
        self._made = []
        data, ratio, mode = (_input(node, index) for index in range(3))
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
        by_seed = 0.25 + zlib.crc32(repr(_attributes(node).get("seed")).encode()) / 2**34
        strength = self._op("Mul", self._op("ReduceMax", ratio, keepdims=0), self._number(by_seed))
        bent = self._op("Add", data, self._op("Relu", data))
        mark = self._op("Mul", bent, self._op("Cast", strength, to=data_type))
        self._op("Add", data, mark, output=result)
        return self._made
