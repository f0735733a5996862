"""Tells what each output of a model is, and so how to measure its loss.

A model does not say whether an output is labels, probabilities, scores, a cache or some other signal. That is read from
the first values that it gives, from its name, and from the ops that last computed it.
"""

from __future__ import annotations

from collections.abc import Collection
from functools import cached_property

import numpy as np

from ...signature.names import suggests_cache_output, suggests_features, suggests_logits
from ...signature.roles import Input, Role, token_input, with_role
from ...storage.snapshot import Snapshot
from ..judges.compare import is_float
from .last_ops import LINEAR_LAYERS, PRODUCTS, LastOps
from .measures import CarriedState, Choices, Labels, LinearScores, Measure, ScoreMaps, StreamedProbability
from .sigmoids import is_before_a_sigmoid
from .signals import Signal

_MAX_LOGIT_SPREAD = 30  # within a row; with more, they are quantities such as prices, and a softmax means nothing
_VOCABULARY_SHARE = 0.9  # a table and its head may be padded differently
_MIN_VOCABULARY = 4096  # where the model has no table to tell
_MAX_FEATURES = 1024  # of a frame or a patch; a longer axis counts frames
_MAX_VERDICTS = 8  # for one frame; more probabilities are a mask, of which one value matters little
_MAX_CHANNELS = 8192  # the widest hidden state; a longer axis holds the samples of a sound
_SUM_TOLERANCE = 2e-3  # of probabilities: as near to 1 as float16 gets


class Outputs:
    def __init__(self, model: Snapshot, inputs: list[Input], states: Collection[str] = ()) -> None:
        """`states` are the outputs that are fed back, if the model is run as a stream."""
        self.inputs = inputs
        self._model = model
        self._states = states

    @cached_property
    def _last_ops(self) -> LastOps:
        return LastOps(self._model.proto)

    def measure_for(self, name: str, values: np.ndarray) -> Measure:
        if not is_float(values.dtype):
            return Labels()
        if name in self._states or self._is_cache(name, values):
            return CarriedState()
        channel_axes = self._channel_axes(values.shape)
        if is_before_a_sigmoid(name):
            return Signal(channel_axes)

        is_image = values.ndim > 3
        if not is_image and values.shape[-1] > 1:
            if _are_probabilities(values):
                return Choices(are_probabilities=True)
            if self.scores_tokens(name, values) or _are_probabilities(np.exp(values)):
                return Choices(are_probabilities=False)
            if self._may_be_class_scores(name, values):
                return LinearScores(channel_axes)
        if is_image and self._may_be_score_maps(name, values):
            return ScoreMaps(channel_axes)

        holds_probabilities = not self._last_ops.of(name).isdisjoint({"Sigmoid", "Softmax"})
        if self._states and holds_probabilities and _is_a_verdict(values):
            return StreamedProbability()
        return Signal(channel_axes, holds_probabilities)

    def scores_tokens(self, name: str, values: np.ndarray) -> bool:
        """Whether it holds one score for each token of the vocabulary."""
        width = values.shape[-1]
        vocabulary = max((ids.limit or 0 for ids in with_role(self.inputs, Role.TOKENS)), default=0)
        looks_like_scores = suggests_logits(name) or not self._last_ops.of(name).isdisjoint(PRODUCTS)
        if not looks_like_scores:
            return width == vocabulary and not suggests_features(name)
        if vocabulary:
            return _VOCABULARY_SHARE * vocabulary <= width <= vocabulary / _VOCABULARY_SHARE
        return values.ndim == 3 and width >= _MIN_VOCABULARY

    def _is_cache(self, name: str, values: np.ndarray) -> bool:
        """Keys and values are [batch, heads, tokens, size], at least."""
        return values.ndim >= 4 and token_input(self.inputs) is not None and suggests_cache_output(name)

    def _may_be_class_scores(self, name: str, values: np.ndarray) -> bool:
        if suggests_logits(name):
            return True
        last_ops = self._last_ops.of(name)
        is_linear = bool(last_ops) and last_ops <= PRODUCTS
        return is_linear and values.std(axis=-1).mean() <= _MAX_LOGIT_SPREAD

    def _may_be_score_maps(self, name: str, values: np.ndarray) -> bool:
        """Not what a last activation or norm gives, nor pixels or other quantities."""
        looks_like_scores = self._last_ops.of(name) <= LINEAR_LAYERS or suggests_logits(name)
        return looks_like_scores and values.min() < 0 and values.std() <= _MAX_LOGIT_SPREAD

    def _channel_axes(self, shape: tuple[int, ...]) -> list[int]:
        """Those along which its channels may lie: the last and the second, unless it counts tokens or frames."""
        if len(shape) > 3:
            axes = [1, -1]
        elif len(shape) == 3 and token_input(self.inputs) is None:
            most_features = max(_MAX_FEATURES, min(shape[1:]))  # the shorter axis counts in any case
            axes = [axis for axis in (1, -1) if shape[axis] <= most_features]
        else:
            axes = [-1]
        return [axis for axis in axes if 1 < shape[axis] <= _MAX_CHANNELS]


def _are_probabilities(values: np.ndarray) -> bool:
    sums = values.sum(axis=-1, dtype=np.float64)
    return bool(values.min() >= 0 and np.allclose(sums, 1, atol=_SUM_TOLERANCE))


def _is_a_verdict(values: np.ndarray) -> bool:
    """Whether each row has just a few probabilities, as a voice detector gives for a frame."""
    return values.size <= _MAX_VERDICTS * len(values) and values.min() >= 0 and values.max() <= 1
