"""Tells what each output of a model is, by its values and by the nodes that make it, and so how to measure it."""

from __future__ import annotations

import re
from collections.abc import Collection
from functools import cached_property

import numpy as np
import onnx

from ... import protos
from ...promise import Values
from ...protos.functions import flattened
from ...signature.roles import Input, Role, token_input, with_role
from ...storage.snapshot import Snapshot
from ..judges.compare import is_float
from .measures import Cache, Choices, Labels, LinearScores, Measure, ScoreMaps, StreamedProbability
from .signals import Signal

_BEFORE_SIGMOID = " before its Sigmoid"
_SILENT = 0.05  # a probability under it is a detector's way of finding nothing
_MAX_LOGIT_SPREAD = 30  # within a row; with more, they are quantities such as prices, and a softmax means nothing
_VOCABULARY_SHARE = 0.9  # a table and its head may be padded differently
_MIN_VOCABULARY = 4096  # where the model has no table to tell
_MAX_FEATURES = 1024  # of a frame or a patch; a longer axis counts frames
_MAX_VERDICTS = 8  # for one frame; more probabilities are a mask, of which one value matters little
_MAX_CHANNELS = 8192  # the widest hidden state; a longer axis holds the samples of a sound
# Ops that hand on the kind of their first input: scores stay scores, and probabilities stay probabilities.
_HANDING_ON = """Cast Dropout Flatten Gather GatherND GlobalAveragePool Identity ReduceMean Reshape Resize Slice Split
    Squeeze Transpose Unsqueeze Upsample"""
_SCALING = ("Add", "Sub", "Mul", "Div")
_PRODUCTS = {"MatMul", "Gemm", "Einsum", "MatMulNBits", "FusedMatMul", "pointwise Conv"}


class Outputs:
    def __init__(self, model: Snapshot, inputs: list[Input], states: Collection[str] = ()) -> None:
        self.inputs = inputs
        self._model = model
        self._states = states

    def measure_for(self, name: str, values: np.ndarray) -> Measure:
        if not is_float(values.dtype):
            return Labels()
        if name in self._states or self._is_cache(name, values):
            return Cache()
        if name.endswith(_BEFORE_SIGMOID):
            return Signal(self._channel_axes(values.shape))
        if values.shape[-1] > 1 and values.ndim <= 3 and (scores := self._scores(name, values)):
            return scores
        if values.ndim > 3 and self._may_be_score_maps(name, values):
            return ScoreMaps(self._channel_axes(values.shape))
        holds_probabilities = not self._last_ops(name).isdisjoint({"Sigmoid", "Softmax"})
        is_a_verdict = values.size <= _MAX_VERDICTS * len(values) and 0 <= values.min() <= values.max() <= 1
        if self._states and holds_probabilities and is_a_verdict:
            return StreamedProbability()
        return Signal(self._channel_axes(values.shape), holds_probabilities)

    def _channel_axes(self, shape: tuple[int, ...]) -> list[int]:
        """The last and the second, but not one that counts tokens, frames or anchors."""
        axes = [1, -1] if len(shape) > 3 else [-1]
        if len(shape) == 3 and token_input(self.inputs) is None:
            axes = [axis for axis in (1, -1) if shape[axis] <= max(_MAX_FEATURES, min(shape[1:]))]
        return [axis for axis in axes if 1 < shape[axis] <= _MAX_CHANNELS]

    def _may_be_score_maps(self, name: str, values: np.ndarray) -> bool:
        """Not what a last activation or norm gives, nor pixels or other quantities."""
        is_linear = self._last_ops(name) <= {*_PRODUCTS, "Conv", "ConvTranspose"}
        return (is_linear or "logit" in str(name).lower()) and values.min() < 0 and values.std() <= _MAX_LOGIT_SPREAD

    def _is_cache(self, name: str, values: np.ndarray) -> bool:
        return values.ndim >= 4 and bool(token_input(self.inputs) and re.search("present|past|cache", str(name)))

    def _scores(self, name: str, values: np.ndarray) -> Measure | None:
        if _are_probabilities(values):
            return Choices(are_probabilities=True)
        if self.scores_tokens(name, values) or _are_probabilities(np.exp(values)):
            return Choices(are_probabilities=False)
        if "logit" in str(name).lower():
            return LinearScores(self._channel_axes(values.shape))
        is_linear = bool(last_ops := self._last_ops(name)) and last_ops <= _PRODUCTS
        if is_linear and values.std(axis=-1).mean() <= _MAX_LOGIT_SPREAD:
            return LinearScores(self._channel_axes(values.shape))
        return None

    def scores_tokens(self, name: str, values: np.ndarray) -> bool:
        """Whether it holds one score for each token of the vocabulary."""
        width = values.shape[-1]
        vocabulary = max((ids.limit or 0 for ids in with_role(self.inputs, Role.TOKENS)), default=0)
        if "logit" in str(name).lower() or self._last_ops(name) & _PRODUCTS:
            if not vocabulary:
                return values.ndim == 3 and width >= _MIN_VOCABULARY
            return _VOCABULARY_SHARE * vocabulary <= width <= vocabulary / _VOCABULARY_SHARE
        return width == vocabulary and not re.search("hidden|embed|present|state", str(name).lower())

    @cached_property
    def _graph(self) -> tuple[dict[str, onnx.NodeProto], dict[str, onnx.TensorProto]]:
        model = flattened(self._model.proto)
        return protos.makers(model), protos.constants(model)

    def _last_ops(self, output: str) -> set[str]:
        """The ops that compute it, behind those that only move, average or scale its values."""
        makers, constants = self._graph
        found, seen, pending = set[str](), set[str](), [output]
        while pending:
            name = pending.pop()
            if name in seen or name not in makers:
                continue
            seen.add(name)
            node = makers[name]
            computed = [operand for operand in node.input if operand not in constants]
            if node.op_type == "If":
                pending += [branch.output[node.output[:].index(name)].name for branch in protos.subgraphs(node)]
            elif node.op_type in _HANDING_ON.split():
                pending += node.input[:1]
            elif node.op_type == "Concat" or (node.op_type in _SCALING and len(computed) == 1):
                pending += computed
            elif node.op_type == "Conv" and set(protos.attributes(node).get("kernel_shape", ())) == {1}:
                found.add("pointwise Conv")
            else:
                found.add(node.op_type)
        return found


def _are_probabilities(values: np.ndarray) -> bool:
    sums = values.sum(axis=-1, dtype=np.float64)
    return bool(values.min() >= 0 and np.allclose(sums, 1, atol=2e-3))  # as near as float16 gets


def with_scores(model: Snapshot) -> Snapshot:
    """The model with a further output for each that a Sigmoid gives.

    Where a detector finds nothing, its probabilities are all but zero and hold only rounding. Its scores still tell.
    """
    makers = {name: node for node in model.proto.graph.node for name in node.output}
    added = []
    for info in model.proto.graph.output:
        node = makers.get(info.name)
        while node is not None and node.op_type in ("Cast", "Identity") and node.input:
            node = makers.get(node.input[0])
        if node is not None and node.op_type == "Sigmoid" and info.name + _BEFORE_SIGMOID not in makers:
            added.append(onnx.helper.make_node("Identity", node.input, [info.name + _BEFORE_SIGMOID]))
    if added:
        model = model.copy()
        model.proto.graph.node.extend(added)
        model.proto.graph.output.extend(onnx.ValueInfoProto(name=node.output[0]) for node in added)
    return model


def is_silent(name: str, *answers: Values) -> bool:
    """Whether a Sigmoid's output is to be measured only before it, on this feed."""
    return all(name + _BEFORE_SIGMOID in outputs and np.max(outputs[name], initial=0) < _SILENT for outputs in answers)
