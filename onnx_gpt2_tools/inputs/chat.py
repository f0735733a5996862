"""A tokenizer's chat template, which turns a conversation into the text that its model was trained on."""

from __future__ import annotations

import json
import math
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import InputError
from ..storage.manifests import optional
from ..text import listing
from .tokenizer import CHAT_TEMPLATE, SETTINGS, Files, Tokenizer, settings_of

Messages = Sequence[Mapping[str, Any]]  # each with a "role" and its "content"
TIME_LIMIT = 10.0  # seconds; real templates take milliseconds, after the start of a process on a busy machine
_MAX_MESSAGE = 300  # characters of a template's error
_ANSWER = "Z9q"  # no template holds it


class Chat(NamedTuple):
    tokens: list[int]  # up to where the model's answer begins
    end_of_turn: int | None  # the special token that the template puts after an answer


def has_template(files: Files) -> bool:
    return CHAT_TEMPLATE in files or bool(settings_of(files).get("chat_template"))


def as_chat(prompt: str | Messages, tokenizer: Tokenizer) -> Chat:
    """A text is one message of the user's."""
    messages = _checked([{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt)
    answered = [*messages, {"role": "assistant", "content": _ANSWER}]
    constants = {**_special_tokens(tokenizer.files), "tools": None, "documents": None}
    jobs = [
        constants | {"messages": messages, "add_generation_prompt": True},
        constants | {"messages": answered, "add_generation_prompt": False},
    ]
    asking, whole_turn = _rendered(_template(tokenizer.files), jobs)
    if "error" in asking:
        raise InputError(f"The tokenizer's chat template fails: {asking['error'][:_MAX_MESSAGE]}")
    if not asking["text"].strip():
        raise InputError("The tokenizer's chat template gives no text.")
    return Chat(tokenizer.encode(asking["text"]), _end_of_turn(whole_turn.get("text", ""), tokenizer))


def _checked(messages: Messages) -> list[dict[str, Any]]:
    is_list = isinstance(messages, list | tuple) and messages
    if not (is_list and all(isinstance(each, Mapping) and "role" in each for each in messages)):
        raise InputError('A prompt is a text, or a list of messages such as {"role": "user", "content": "Hello"}.')
    return [dict(message) for message in messages]


def _template(files: Files) -> str:
    """The file of its own comes first. The settings may hold several, by name."""
    if CHAT_TEMPLATE in files:
        try:
            return files[CHAT_TEMPLATE].decode().replace("\r\n", "\n")
        except UnicodeDecodeError as error:
            raise InputError(f"The tokenizer's {CHAT_TEMPLATE} is not UTF-8: {error}.") from error
    template = settings_of(files).get("chat_template")
    if not template:
        raise InputError(
            f"--chat needs a chat template, and the tokenizer has none, in {SETTINGS} or as {CHAT_TEMPLATE}. "
            "Name one that has with --tokenizer, or leave --chat out."
        )
    if isinstance(template, list):
        named = {str(entry.get("name")): entry.get("template") for entry in template if isinstance(entry, dict)}
        if "default" not in named:
            raise InputError(f"None of the tokenizer's chat templates is the default: {listing(named)}.")
        template = named["default"]
    if not isinstance(template, str):
        raise InputError(f"The chat template in the tokenizer's {SETTINGS} is not text.")
    return template


def _special_tokens(files: Files) -> dict[str, str]:
    """`bos_token` and the like, which templates name."""
    named = {name: token for name, token in settings_of(files).items() if name.endswith("_token")}
    texts = {name: token.get("content") if isinstance(token, dict) else token for name, token in named.items()}
    return {name: text for name, text in texts.items() if isinstance(text, str)}


def _rendered(template: str, jobs: list[dict[str, Any]]) -> list[dict[str, str]]:
    """For each job, its "text" or its "error"."""
    optional("jinja2", "text")
    try:
        request = json.dumps({"template": template, "jobs": jobs, "seconds": math.ceil(2 * TIME_LIMIT)})
    except (TypeError, ValueError) as error:
        raise InputError(f"The messages must hold only what JSON can: {error}.") from error
    command = [sys.executable, "-P", str(Path(__file__).with_name("chat_sandbox.py"))]
    try:
        done = subprocess.run(command, input=request.encode(), capture_output=True, timeout=TIME_LIMIT, check=True)
    except subprocess.TimeoutExpired:
        raise InputError(f"The tokenizer's chat template did not end within {TIME_LIMIT:g} s.") from None
    except subprocess.CalledProcessError as error:
        raise InputError(f"The tokenizer's chat template crashed its process (status {error.returncode}).") from None
    return json.loads(done.stdout)


def _end_of_turn(whole_turn: str, tokenizer: Tokenizer) -> int | None:
    """Many models end a turn with another token than their end of text."""
    _, found, after = whole_turn.rpartition(_ANSWER)
    tokens = tokenizer.encode(after.lstrip()) if found else []
    return tokens[0] if tokens and tokens[0] in tokenizer.added else None
