"""`generate`: text in, text out."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..adapters.sources import ModelSource
from ..errors import InputError, RefusedError
from ..inputs.chat import Messages, as_chat, has_template
from ..storage.reading import PathLike
from .engines import Limits
from .loading import LanguageModel, load
from .model import GPT2
from .reference import softmax

DEFAULT_TOKENS = 40
_TRY_CHAT = "The model said nothing. Its tokenizer has a chat template, so it may expect that form: add --chat."
_UNFINISHED = "\ufffd"  # what the first bytes of a character decode to


@dataclass(frozen=True)
class Generation:
    text: str  # the continuation, without the prompt
    token_ids: list[int]  # likewise, and without the end of text
    tokens_per_second: float  # reading the prompt counts; loading the model does not
    stop_reason: str  # "length" or "end_of_text", which the end of a chat's turn is too
    hint: str | None = None  # why there may be no text


@dataclass(frozen=True)
class Sampling:
    """Greedy, unless a temperature above 0, `top_k` or `top_p` is given."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        if self.temperature is not None and not 0 <= self.temperature < math.inf:
            raise InputError(f"The temperature must be 0 or more, not {self.temperature}.")
        if self.top_k is not None and self.top_k < 1:
            raise InputError(f"top-k must be 1 or more, not {self.top_k}.")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise InputError(f"top-p must be above 0 and at most 1, not {self.top_p}.")
        if self.seed is not None and self.seed < 0:
            raise InputError(f"The seed must be 0 or more, not {self.seed}.")

    @property
    def greedy(self) -> bool:
        return self.temperature == 0 or (self.temperature, self.top_k, self.top_p) == (None, None, None)

    def choose(self, logits: np.ndarray, random: np.random.Generator) -> int:
        if not np.isfinite(logits.max()):
            raise RefusedError("The model's logits are not finite. Its weights may hold NaN.")
        if self.greedy:
            return int(logits.argmax())
        candidates = np.argsort(-logits)[: self.top_k]
        with np.errstate(over="ignore"):
            chances = softmax((logits[candidates] - logits.max()).astype(np.float64) / (self.temperature or 1))
        if self.top_p is not None:  # the fewest tokens that reach top_p together
            chances = chances[: np.searchsorted(chances.cumsum(), self.top_p) + 1]
        return int(candidates[random.choice(len(chances), p=chances / chances.sum())])


def generate(
    source: ModelSource | GPT2 | LanguageModel,
    prompt: str | Messages,
    tokens: int | None = None,
    *,
    chat: bool = False,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    tokenizer: PathLike | None = None,
    engine: str = "auto",
    stream: Callable[[str], None] | None = None,
) -> Generation:
    """Continue `prompt` by up to `tokens`: by default 40, or as many as fit. `stream` gets the text as it comes.

    With `chat`, or a list of messages for a prompt, the model answers through its tokenizer's chat template.
    """
    sampling = Sampling(temperature, top_k, top_p, seed)
    if tokens is not None and tokens < 0:
        raise InputError(f"The number of tokens must be 0 or more, not {tokens}.")
    model = load(source, tokenizer, engine)
    stop_tokens = set(model.stop_tokens)
    if chat or not isinstance(prompt, str):
        chat = True
        history, end_of_turn = as_chat(prompt, model.tokenizer)
        if end_of_turn is not None:
            stop_tokens.add(end_of_turn)
    else:
        history = _plain_prompt(model, prompt)
    start = len(history)
    random = np.random.default_rng(seed)
    count = _count_that_fits(model.limits, start, tokens)
    skipped = len(model.tokenizer.decode(history))
    cache = None
    text = ""
    shown = 0
    reason = "length"
    runner = model.engine(sampling.greedy)
    began = time.perf_counter()
    for _ in range(count):
        logits, cache = runner.next_logits(history, cache)
        if (token := sampling.choose(logits, random)) in stop_tokens:
            reason = "end_of_text"
            break
        history.append(token)
        text = model.tokenizer.decode(history)[skipped:]
        if stream and (whole := len(text.rstrip(_UNFINISHED))) > shown:
            stream(text[shown:whole])
            shown = whole
    seconds = time.perf_counter() - began
    if stream and text[shown:]:
        stream(text[shown:])
    new = history[start:]
    said_nothing = count > 0 and not text.strip()
    hint = _TRY_CHAT if said_nothing and not chat and has_template(model.tokenizer.files) else None
    return Generation(text, new, len(new) / seconds if new else 0.0, reason, hint)


def _plain_prompt(model: LanguageModel, prompt: str) -> list[int]:
    history = model.tokenizer.encode(prompt)
    opening = model.tokenizer.start()
    history = history if history[: len(opening)] == opening else opening + history
    # As in training, a text with nothing before it follows the end of the last one.
    history = history or sorted(model.stop_tokens)[:1]
    if not history:
        raise InputError("The prompt is empty, and the tokenizer has no end-of-text token to start from.")
    return history


def _count_that_fits(limits: Limits, prompt: int, asked: int | None) -> int:
    if limits.context is None:
        return DEFAULT_TOKENS if asked is None else asked
    room = limits.context - prompt + 1  # the last token is written, but never read
    remedy = limits.remedy(prompt + (DEFAULT_TOKENS if asked is None else asked))
    if room < 1:
        raise InputError(
            f"The prompt has {prompt} tokens, and the model reads at most {limits.context}. Shorten it.{remedy}"
        )
    if asked is not None and asked > room:
        raise InputError(
            f"The prompt's {prompt} tokens and {asked} more do not fit: the model reads at most {limits.context}. "
            f"Use -n {room} or less.{remedy}"
        )
    return min(DEFAULT_TOKENS, room) if asked is None else asked
