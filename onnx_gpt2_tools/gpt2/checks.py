"""What `convert` does to its result before it lets it stand. Each check returns what it showed, or raises."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

from ..errors import MismatchError
from ..runtime.process import RunFailure
from ..runtime.session import Runtime
from ..signature.convention import Convention
from ..storage import reading
from ..storage.bits import same_bits
from ..text import listing
from .agreement import require_agreement, sample_tokens
from .formats import tflite_reading, tflite_writing
from .model import GPT2, Config
from .reference import NumPyGPT2, softmax
from .runners import in_litert

_TOKENS = 12
_SAMPLED_TOKENS = 512
_SAMPLED_LENGTH = 64
_SAMPLED_ROWS = 32


def _failed(fault: str) -> MismatchError:
    return MismatchError(f"The result is not the model that was read: {fault}. Nothing was written.")


def _behaviour(config: Config) -> tuple[object, ...]:
    """Settings that make no difference, such as a scale by layer with one layer, compare equal."""
    plain = replace(config, epsilon=float(np.float32(config.epsilon)), scale_by_width=True, scale_by_layer=False)
    return plain, [config.scale(layer) for layer in range(config.layers)]


def same_model(model: GPT2, result: GPT2, widened: bool) -> str:
    if _behaviour(model.config) != _behaviour(result.config):
        raise _failed(f"{result.config!r} is not {model.config!r}")
    if unmatched := sorted(model.weights.keys() ^ result.weights.keys()):
        raise _failed(f"only one has {listing(unmatched)}")
    dtype = np.float32 if widened else None
    if changed := [n for n, t in model.weights.items() if not same_bits(t.numpy(), result.weights[n].numpy(), dtype)]:
        raise _failed(f"the bits of {listing(changed)} differ")
    return f"Read back: all {len(model.weights)} tensors map one to one, with equal bits."


def onnx_logits(model: GPT2, path: Path) -> str:
    """A batch of two, one padded on the left, and then one more token through the cache."""
    snapshot = reading.load(path)
    convention = Convention.of_onnx(snapshot.proto, path)
    tokens = sample_tokens(model.config, 2, min(_TOKENS, model.config.context))
    total = tokens.shape[1]
    padding = total // 4
    mask = np.arange(total) >= np.array([[0], [padding]])
    positions = np.maximum(mask.cumsum(axis=1) - 1, 0)
    parts = []
    cache = None
    try:
        onnx.checker.check_model(snapshot.proto, full_check=True)
        with Runtime() as runtime:
            for start, end in ((0, total - 1), (total - 1, total)) if convention.caches else ((0, total),):
                feed = convention.feed(tokens[:, start:end], cache)
                feed |= {"attention_mask": mask[:, :end].astype(np.int64), "position_ids": positions[:, start:end]}
                outputs = runtime.run(snapshot, feed)
                parts.append(outputs["logits"])
                cache = convention.cache(outputs, end)
    except (RunFailure, onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as failure:
        raise _failed(f"its graph does not run: {failure}") from failure
    reference = NumPyGPT2(model)
    wanted = np.concatenate([reference.logits(row[real][None])[0] for row, real in zip(tokens, mask)])
    error = require_agreement(np.concatenate(parts, axis=1)[mask], wanted, "The written graph's output")
    used = "padding and the cache" if convention.caches else "padding"
    return f"In ONNX Runtime, with {used}: logits match NumPy's to {error:.1e} of the largest."


def tflite_logits(model: GPT2, path: Path, length: int) -> str:
    tokens = sample_tokens(model.config, 1, length)
    wanted = NumPyGPT2(model).logits(tokens)
    run, convention = in_litert(path)
    error = require_agreement(run(convention.feed(tokens))["logits"], wanted, "LiteRT's output")
    return f"In LiteRT: logits match NumPy's to {error:.1e} of the largest."


def int8_weights(model: GPT2, path: Path) -> str:
    arrays, scales, _ = tflite_reading.contents(path)
    if unmatched := sorted(model.weights.keys() ^ arrays.keys()):
        raise _failed(f"only one has {listing(unmatched)}")
    for name, array in arrays.items():
        original = tflite_writing.stored(model, name)
        if name in scales:
            rows = (slice(start, start + 1024) for start in range(0, len(array), 1024))
            # Half a step, and float32's rounding of a quotient of up to 127.
            kept = all(np.abs(original[part] / scales[name][part, None] - array[part]).max() <= 0.5001 for part in rows)
        else:
            kept = same_bits(original, array)
        if not kept:
            raise _failed(f"{name} differs by more than rounding")
    return f"Read back: all {len(arrays)} tensors map one to one, {len(scales)} of them rounded to the nearest int8."


def int8_agreement(model: GPT2, path: Path, length: int) -> tuple[float, str]:
    """On text that the float model samples itself: typical of the model, and it needs no tokenizer."""
    count = min(length, _SAMPLED_LENGTH)
    tokens, hidden = _sampled(model, min(-(-_SAMPLED_TOKENS // count), _SAMPLED_ROWS), count)
    run, convention = in_litert(path)
    same = []
    divergences = []
    for row, states in zip(tokens, hidden):
        wanted = NumPyGPT2(model).head(states)
        got = run(convention.feed(row[None]))["logits"][0, :count]
        if not np.isfinite(got).all():
            raise _failed("LiteRT's output is not finite")
        same.append(got.argmax(-1) == wanted.argmax(-1))
        exact = softmax(wanted.astype(np.float64))
        rounded = softmax(got.astype(np.float64))
        divergences.append((exact * np.log((exact + 1e-300) / (rounded + 1e-300))).sum(-1))
    share = float(np.mean(same))
    return share, (
        f"In LiteRT: agreement with float is {share:.1%} on the likeliest next token, over {tokens.size} sampled "
        f"tokens; the mean KL divergence is {np.mean(divergences):.2g}."
    )


def _sampled(model: GPT2, rows: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Tokens [rows, count], and the float model's hidden states for them."""
    reference = NumPyGPT2(model, keep=True)
    random = np.random.default_rng(0)
    columns = [sample_tokens(model.config, rows, 1)]
    states = []
    past = None
    for _ in range(count):
        hidden, past = reference.hidden(columns[-1], past)
        logits = reference.head(hidden)
        states.append(hidden)
        columns.append((logits + random.gumbel(size=logits.shape)).argmax(-1))
    return np.concatenate(columns[:-1], axis=1), np.concatenate(states, axis=1)
