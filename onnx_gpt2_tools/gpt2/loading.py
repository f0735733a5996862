"""From a SOURCE to something that turns text into logits."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from ..errors import InputError, RefusedError
from ..protos.random_ops import Dropout, random_ops
from ..protos.roles import flattened
from ..runtime.process import RunFailure
from ..runtime.session import Runtime
from ..storage import reading
from ..storage.reading import PathLike
from ..storage.snapshot import Snapshot
from ..text import listing
from ..weights.files import read_object
from . import tokenizer as tokenizers
from .compiled import Compiled, CompiledForGreedy
from .convention import Convention
from .engines import AsItIs, Engine, InNumPy, Limits
from .formats import hf, sources
from .formats.onnx_roles import trace
from .model import GPT2, declared_stops
from .runners import Arrays, in_litert, in_onnx_runtime

Notify = Callable[[str], None]
ENGINES = ("auto", "numpy")
_MIN_COVERAGE = 0.9  # vocabularies are padded, but not by this much


@dataclass(frozen=True)
class LanguageModel:
    """Pass one to `generate` or `hellaswag` in place of a source, to load the model only once."""

    engine: Callable[[bool], Engine]  # given whether only the likeliest token matters
    limits: Limits
    tokenizer: tokenizers.Tokenizer
    stop_tokens: frozenset[int]


def load(
    source: PathLike | GPT2 | LanguageModel,
    tokenizer: PathLike | None = None,
    engine: str = "auto",
    notify: Notify | None = None,
) -> LanguageModel:
    """An ONNX or TFLite file runs as it is, and other weights in ONNX Runtime, unless `engine` is "numpy"."""
    if isinstance(source, LanguageModel):
        return source
    if engine not in ENGINES:
        raise InputError(f"There is no engine {engine!r}. Choose from {listing(ENGINES)}.")
    found = source if isinstance(source, GPT2) else sources.recognise(source)
    if tokenizer is not None:
        files = tokenizers.named(tokenizer)
    else:
        files = found.tokenizer if isinstance(found, GPT2) else found.tokenizer()
    if engine == "auto" and not isinstance(found, GPT2) and found.format in ("onnx", "tflite"):
        file = _onnx_file(found.place) if found.format == "onnx" else _tflite_file(Path(found.place))
        limits, start, declared = file.limits, _always(file), []
    else:
        model = found if isinstance(found, GPT2) else found.weights()
        limits, declared = Limits(model.config.vocabulary, model.config.context), model.stop_tokens
        start = _always(InNumPy(model)) if engine == "numpy" else _compiler(model)
    if not isinstance(found, GPT2) and isinstance(found.place, Path) and found.format in ("onnx", "tflite"):
        beside = (found.place.with_name(name) for name in (hf.GENERATION, hf.CONFIG))
        declared = declared_stops(*(read_object(path) for path in beside if path.is_file()))
    vocabulary = limits.vocabulary
    if not files:
        if vocabulary not in tokenizers.GPT2_VOCABULARY:
            raise InputError(
                f"{'The model' if found is source else source} has no tokenizer beside it, "
                f"and its {vocabulary:,} tokens are not GPT-2's 50,257. Name its own with --tokenizer FOLDER_OR_ID."
            )
        if notify:
            notify(f"No tokenizer lies beside the model, so that of {tokenizers.GPT2_ON_HUB} is used.")
        files = tokenizers.named(f"hf://{tokenizers.GPT2_ON_HUB}")
    text = tokenizers.Tokenizer(files, vocabulary)
    if notify and (count := tokenizers.size(files)) < _MIN_COVERAGE * vocabulary:
        notify(f"The tokenizer knows only {count:,} of the model's {vocabulary:,} tokens; the others have no text.")
    stops = [text.end_of_text, *declared]
    known = frozenset(each for each in stops if type(each) is int and each < vocabulary)
    return LanguageModel(start, limits, text, known)


def _always(engine: Engine) -> Callable[[bool], Engine]:
    return lambda _: engine


def _compiler(model: GPT2) -> Callable[[bool], Engine]:
    """Each form holds a copy of the weights, so only the last one asked for is kept."""
    return lru_cache(1)(lambda greedy: CompiledForGreedy(model) if greedy else Compiled(model))


def _onnx_file(source: PathLike) -> AsItIs:
    snapshot = reading.load(source)
    convention = Convention.of_onnx(snapshot.proto, source)
    dropouts = [op for op in random_ops(snapshot.proto) if isinstance(op, Dropout) and op.ratio != 0]
    if dropouts and not convention.has_training_switch:
        raise RefusedError(
            f"{source} is still in training mode: its dropout would make every run differ. Remove it with "
            f"`onnx-gpt2 transform {source} --passes dropout,strip-dropout -o OUT.onnx`."
        )
    try:
        with Runtime() as runtime:  # in another process, in case the model hangs or crashes
            outputs = runtime.run(snapshot, convention.feed(np.zeros((1, 1), np.int64)))
    except RunFailure as failure:
        raise RefusedError(f"ONNX Runtime cannot run {source}: {failure}") from None
    roles = trace(Snapshot(flattened(snapshot.proto), snapshot.files), convention.tokens.name)
    output = _logits_output(convention, outputs, roles.tokens, source)
    positions = None if roles.positions is None else len(roles.positions)
    context = min(filter(None, (positions, convention.capacity)), default=None)
    limits = Limits(outputs[output].shape[-1], context, fixed=context != positions)
    return AsItIs(in_onnx_runtime(snapshot, source), convention, output, limits, source)


def _tflite_file(path: Path) -> AsItIs:
    run, convention = in_litert(path)
    outputs = run(convention.feed(np.zeros((1, 1), np.int64)))
    output = _logits_output(convention, outputs, None, path)
    return AsItIs(run, convention, output, Limits(outputs[output].shape[-1], convention.capacity, fixed=True), path)


def _logits_output(convention: Convention, outputs: Arrays, embeddings: np.ndarray | None, source: object) -> str:
    """The output that has a score for each token of the vocabulary."""
    for name in convention.results:
        value = outputs[name]
        if not isinstance(value, np.ndarray) or value.dtype.kind != "f" or value.ndim < 2 or "hidden" in name:
            continue
        if embeddings is None or value.shape[-1] == len(embeddings):
            if value.min() >= 0 and np.allclose(value.sum(axis=-1, dtype=np.float64), 1, atol=1e-2):
                raise RefusedError(
                    f"{source} gives probabilities in {name!r}, and logits are needed. "
                    "Remove its last Softmax with `transform --passes cut:outputs=NAME`."
                )
            return name
    found = listing(f"{name!r} {[*np.shape(outputs[name])]}" for name in convention.results) or "nothing but its cache"
    raise RefusedError(
        f"{source} has no language-model head: it gives {found}, and no logits. If it is a GPT-2, its head is its "
        f"token embeddings, so `onnx-gpt2 convert {source} --to onnx -o OUT.onnx` adds it."
    )
