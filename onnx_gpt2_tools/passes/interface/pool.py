"""One vector for each text, in place of one for each token."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
import onnx_ir as ir

from ...errors import InputError, RefusedError
from ...graph.editor import Builder
from ...graph.values import opset
from ...promise import NewInterface, PooledByMask, Values
from ...rewriting.base import Log, Pass
from ...signature.names import suggests_features, suggests_logits
from ...text import listing, suggestion
from ..opset import Opset
from .flow.building import Building
from .token_states import TokenStates, study_states

Mode = Literal["mean", "first", "last"]
_POOLED = "sentence_embedding"  # as in sentence-transformers' own exports
_USUAL_STATES = ("last_hidden_state", "token_embeddings")
_LEAST_NORM = 1e-12  # as in torch.nn.functional.normalize, so that a vector of zeros stays one
_LEAST_OPSET = 11  # for CumSum


@dataclass(frozen=True)
class Pool(Pass):
    """Give one vector for each text: the mean of its real tokens, or the first or the last of them.

    The mask tells which tokens are real, wherever the padding is. A row with none gives zeros. normalize=true scales
    each vector to length 1. `output` and `mask` name these if they cannot be told. With mask=none every token counts,
    and the output must be [batch, tokens, width]. Other outputs stay as they are.

        last_hidden_state[batch, sequence, 384]  ->  sentence_embedding[batch, 384]
    """

    mode: Mode = "mean"
    normalize: bool = False
    output: str | None = None
    mask: str | None = None

    def __post_init__(self) -> None:
        if self.mode not in get_args(Mode):
            raise InputError(f"pool: mode={self.mode} is not one of {listing(get_args(Mode))}.")

    def apply(self, model: ir.Model, log: Log) -> NewInterface:
        name = self._output_name(model.graph)
        if opset(model) < _LEAST_OPSET:
            Opset(_LEAST_OPSET).apply(model, log)
        states = study_states(model, name, self.mask)
        pooled = self._add_pooling(model, states)
        log.changed(f"{name} pooled to {pooled}")
        if states.zero_is_real:
            log.note(f"The model takes 0 in {states.mask!r} for a real token, so the pooling does too.")
        if states.has_cache:
            log.note("Only the tokens of one run are pooled, and not those in the cache.")

        def outputs(old: Values, feed: Values) -> Values:
            others = {other: value for other, value in old.items() if other != name}
            return others | {pooled: self._expected(states, old[name], feed)}

        if states.mask is None:
            return NewInterface(outputs=outputs)
        return PooledByMask(outputs=outputs, mask=states.mask)

    def _output_name(self, graph: ir.Graph) -> str:
        names = [str(value.name) for value in graph.outputs]
        if self.output is not None:
            if self.output not in names:
                hint = suggestion(self.output, names)
                raise InputError(f"pool: the model has no output {self.output!r}, only {listing(names)}.{hint}")
            return self.output
        fitting = [str(value.name) for value in graph.outputs if _may_be_states(value)]
        usual = [name for name in fitting if name in _USUAL_STATES]
        likeliest = usual or [name for name in fitting if suggests_features(name)] or fitting
        if not likeliest:
            raise RefusedError(
                f"none of its outputs ({listing(names)}) holds states of [batch, tokens, width]. "
                "To pool logits, name them with pool:output=NAME. For an inner tensor, put `cut` first."
            )
        if len(likeliest) > 1:
            raise RefusedError(f"{listing(likeliest)} could each be pooled. Name one, as in pool:output=NAME.")
        return likeliest[0]

    def _add_pooling(self, model: ir.Model, states: TokenStates) -> str:
        """Returns the name of the new output, which takes the old one's place."""
        graph = model.graph
        old = next(value for value in graph.outputs if value.name == states.name)
        mask = next((value for value in graph.inputs if value.name == states.mask), None)
        build = Building(model)
        name = build.editor.fresh_name(_POOLED)
        result = ir.Value(name=name, type=ir.TensorType(states.dtype), shape=ir.Shape([states.batch, states.width]))
        build.node = ir.node("Identity", [old], outputs=[result], name=build.editor.fresh_name("pool"))
        graph.append(build.node)
        graph.outputs[graph.outputs.index(old)] = result

        op = build.op
        tokens = op.Transpose(old, perm=[1, 0, 2]) if states.token_axis == 0 else old
        # A long sum would overflow float16.
        summed_in = states.dtype if states.dtype.bitwidth >= 32 else ir.DataType.FLOAT
        tokens = _cast(op, tokens, states.dtype, summed_in)
        vectors = self._vectors(op, tokens, _real_tokens(build, tokens, mask, states), summed_in)
        build.editor.replace(build.node, _cast(op, vectors, summed_in, states.dtype))
        build.finish()
        return name

    def _vectors(self, op: Builder, tokens: ir.Value, is_real: ir.Value, dtype: ir.DataType) -> ir.Value:
        def number(value: float) -> np.ndarray:
            return np.array(value, dtype.numpy())

        is_taken = is_real
        if self.mode != "mean":
            count_so_far = op.CumSum(op.Cast(is_real, to=int(ir.DataType.INT32)), 1, reverse=int(self.mode == "last"))
            is_taken = op.And(is_real, op.Equal(count_so_far, np.int32(1)))
        # Not a product with the mask, since a padded token may hold NaN.
        taken = op.Where(op.Unsqueeze(is_taken, axes=[2]), tokens, number(0))
        vectors = op.ReduceSum(taken, axes=[1], keepdims=0)
        if self.mode == "mean":
            count = op.ReduceSum(op.Cast(is_real, to=int(dtype)), axes=[1])
            vectors = op.Div(vectors, op.Max(count, number(1)))
        if self.normalize:
            norm = op.Sqrt(op.ReduceSum(op.Mul(vectors, vectors), axes=[1]))
            vectors = op.Div(vectors, op.Max(norm, number(_LEAST_NORM)))
        return vectors

    def _expected(self, states: TokenStates, old: np.ndarray, feed: Values) -> np.ndarray:
        """The same in NumPy, row by row, for the verifier."""
        rows = np.moveaxis(old, states.token_axis, 1)
        batch, length, width = rows.shape
        is_real = np.ones((batch, length), bool)
        if states.mask is not None:
            is_real = (feed[states.mask] == 0) if states.zero_is_real else (feed[states.mask] != 0)
        if states.has_cache:
            is_real = is_real[:, is_real.shape[1] - length :]
        if is_real.shape != (batch, length):
            raise ValueError(f"the mask is {list(is_real.shape)}, and the output {list(old.shape)}")
        taken = {"mean": slice(None), "first": slice(1), "last": slice(-1, None)}[self.mode]
        vectors = np.zeros((batch, width))
        with np.errstate(all="ignore"):
            for row in np.flatnonzero(is_real.any(axis=1)):
                vectors[row] = rows[row, is_real[row]][taken].astype(np.float64).mean(axis=0)
            if self.normalize:
                vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), _LEAST_NORM)
        return vectors.astype(old.dtype)


def _may_be_states(output: ir.Value) -> bool:
    is_float = isinstance(output.type, ir.TensorType) and output.type.dtype.is_floating_point()
    has_rank = output.shape is None or len(output.shape) == 3
    return is_float and has_rank and not suggests_logits(output.name)


def _real_tokens(build: Building, tokens: ir.Value, mask: ir.Value | None, states: TokenStates) -> ir.Value:
    """Bools of [batch, tokens]."""
    op = build.op
    if mask is None:
        return op.ConstantOfShape(op.Gather(op.Shape(tokens), [0, 1]), value=ir.tensor([True]))
    is_real = op.Cast(mask, to=int(ir.DataType.BOOL))
    if states.zero_is_real:
        is_real = op.Not(is_real)
    if states.has_cache:
        end = build.dim(mask, 1)
        is_real = op.Slice(is_real, op.Sub(end, build.dim(tokens, 1)), end, [1])
    return is_real


def _cast(op: Builder, value: ir.Value, old: ir.DataType, new: ir.DataType) -> ir.Value:
    return value if old == new else op.Cast(value, to=int(new))
