"""From a SOURCE to something that turns text into logits."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

from ..adapters.sources import ModelSource
from ..errors import InputError
from ..inputs import tokenizer as tokenizers
from ..storage.reading import PathLike
from ..text import listing
from .compiled import Compiled, CompiledForGreedy
from .engines import Engine, FileEngine, Limits, NumPyEngine
from .formats import sources
from .model import GPT2

Notify = Callable[[str], None]
Start = Callable[[bool], Engine]  # given whether only the likeliest token matters
ENGINES = ("auto", "numpy")
_MIN_COVERAGE = 0.9  # vocabularies are padded, but not by this much


@dataclass(frozen=True)
class LanguageModel:
    """Pass one to `generate` or `hellaswag` in place of a source, to load the model only once."""

    engine: Start
    limits: Limits
    tokenizer: tokenizers.Tokenizer
    stop_tokens: frozenset[int]


def load(
    source: ModelSource | GPT2 | LanguageModel,
    tokenizer: PathLike | None = None,
    engine: str = "auto",
    notify: Notify | None = None,
) -> LanguageModel:
    """An ONNX or TFLite file runs as it is, and other weights in ONNX Runtime, unless `engine` is "numpy"."""
    if isinstance(source, LanguageModel):
        return source
    if engine not in ENGINES:
        raise InputError(f"There is no engine {engine!r}. Choose from {listing(ENGINES)}.")
    if isinstance(source, GPT2):
        files = source.tokenizer if tokenizer is None else tokenizers.named(tokenizer)
        start, limits, declared = _from_weights(source, engine)
    else:
        found = sources.recognise(source)
        files = found.tokenizer() if tokenizer is None else tokenizers.named(tokenizer)
        start, limits, declared = _from_source(found, engine)
    text = _tokenizer(files, limits, "The model" if not isinstance(source, str | os.PathLike) else source, notify)
    stops = frozenset(stop for stop in (text.end_of_text, *declared) if stop is not None and stop < limits.vocabulary)
    return LanguageModel(start, limits, text, stops)


def _from_weights(model: GPT2, engine: str) -> tuple[Start, Limits, list[int]]:
    """How to start the engine, its limits, and the declared end-of-text ids."""
    limits = Limits(model.config.vocabulary, model.config.context)
    if engine == "numpy":
        in_numpy = NumPyEngine(model)
        return lambda _: in_numpy, limits, model.stop_tokens
    # Each compiled form holds a copy of the weights, so only the last one asked for is kept.
    start = lru_cache(1)(lambda greedy: CompiledForGreedy(model) if greedy else Compiled(model))
    return start, limits, model.stop_tokens


def _from_file(file: FileEngine) -> tuple[Start, Limits]:
    return (lambda _greedy: file), file.limits


def _from_source(found: sources.Source, engine: str) -> tuple[Start, Limits, list[int]]:
    if found.format.open is None:
        return _from_weights(found.weights(), engine)
    if engine == "auto":
        start, limits = _from_file(found.format.open(found.place))
    else:
        start, limits, _ = _from_weights(found.weights(), engine)
    return start, limits, found.declared_stops()


def _tokenizer(files: tokenizers.Files, limits: Limits, where: object, notify: Notify | None) -> tokenizers.Tokenizer:
    """The one that these files make. With no files, GPT-2's own if that fits."""
    vocabulary = limits.vocabulary
    if not files:
        if vocabulary not in tokenizers.GPT2_VOCABULARY[: None if limits.may_be_gpt2 else 1]:
            raise InputError(
                f"{where} has no tokenizer beside it, "
                f"and its {vocabulary:,} tokens are not GPT-2's 50,257. Name its own with --tokenizer FOLDER_OR_ID."
            )
        if notify:
            notify(f"No tokenizer lies beside the model, so that of {tokenizers.GPT2_ON_HUB} is used.")
        files = tokenizers.named(f"hf://{tokenizers.GPT2_ON_HUB}")
    tokenizer = tokenizers.Tokenizer(files, vocabulary)
    if notify and (count := tokenizers.size(files)) < _MIN_COVERAGE * vocabulary:
        notify(f"The tokenizer knows only {count:,} of the model's {vocabulary:,} tokens; the others have no text.")
    return tokenizer
