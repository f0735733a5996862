"""From a SOURCE to something that turns text into logits."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from ..errors import InputError, RefusedError
from ..graph.roles import flattened
from ..runtime.process import RunFailure
from ..runtime.session import Runtime
from ..storage import reading
from ..storage.reading import PathLike
from ..storage.snapshot import Snapshot
from ..text import listing
from ..verification.randomness import inventory
from . import tokenizer as tokenizers
from .compiled import Compiled, CompiledForGreedy
from .convention import Convention
from .engines import AsItIs, Engine, InNumPy, Limits
from .formats import sources
from .formats.onnx_roles import trace
from .model import GPT2
from .runners import Arrays, in_litert, in_onnx_runtime

Notify = Callable[[str], None]
ENGINES = ("auto", "numpy")


@dataclass(frozen=True)
class LanguageModel:
    """Pass one to `generate` or `hellaswag` in place of a source, to load the model only once."""

    engine: Callable[[bool], Engine]  # given whether only the likeliest token matters
    limits: Limits
    tokenizer: tokenizers.Tokenizer
    stop_tokens: frozenset[int]


def load(
    source: PathLike | LanguageModel,
    tokenizer: PathLike | None = None,
    engine: str = "auto",
    notify: Notify | None = None,
) -> LanguageModel:
    """An ONNX or TFLite file runs as it is, and other weights in ONNX Runtime, unless `engine` is "numpy"."""
    if isinstance(source, LanguageModel):
        return source
    if engine not in ENGINES:
        raise InputError(f"There is no engine {engine!r}. Choose from {listing(ENGINES)}.")
    found = sources.recognise(source)
    files = found.tokenizer() if tokenizer is None else tokenizers.named(tokenizer)
    declared = None
    if engine == "auto" and found.format in ("onnx", "tflite"):
        file = _onnx_file(found.place) if found.format == "onnx" else _tflite_file(Path(found.place))
        limits, start = file.limits, _always(file)
    else:
        model = found.weights()
        declared = model.hf_generation.get("eos_token_id", model.hf_config.get("eos_token_id"))
        limits = Limits(model.config.vocabulary, model.config.context)
        start = _always(InNumPy(model)) if engine == "numpy" else _compiler(model)
    vocabulary = limits.vocabulary
    if not files:
        if vocabulary not in tokenizers.GPT2_VOCABULARY:
            raise InputError(
                f"{source} has no tokenizer beside it, and its {vocabulary:,} tokens are not GPT-2's 50,257. "
                "Name its own with --tokenizer FOLDER_OR_ID."
            )
        if notify:
            notify(f"No tokenizer lies beside the model, so that of {tokenizers.GPT2_ON_HUB} is used.")
        files = tokenizers.named(f"hf://{tokenizers.GPT2_ON_HUB}")
    text = tokenizers.Tokenizer(files, vocabulary)
    stops = [text.end_of_text, *(declared if isinstance(declared, list) else [declared])]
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
    dropouts = [each for each in inventory(snapshot) if "Dropout" in each and not each.endswith("ratio 0)")]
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
            return name
    found = listing(f"{name!r} {[*np.shape(outputs[name])]}" for name in convention.results) or "nothing but its cache"
    raise RefusedError(
        f"{source} has no language-model head: it gives {found}, and no logits. GPT-2's head is its token "
        f"embeddings, so `onnx-gpt2 convert {source} --to onnx -o OUT.onnx` adds it."
    )
