"""Tokenizer files: finding them, moving them between layouts, and loading them."""

from __future__ import annotations

import codecs
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..storage import repositories
from ..storage.manifests import brief, optional, parse_object
from ..storage.reading import open_file

Files = Mapping[str, bytes]

WHOLE, VOCABULARY, MERGES, ADDED = "tokenizer.json", "vocab.json", "merges.txt", "added_tokens.json"
SETTINGS = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
CHAT_TEMPLATE = "chat_template.jinja"
OPENAI_NAMES = {VOCABULARY: "encoder.json", MERGES: "vocab.bpe"}
NAMES = (WHOLE, VOCABULARY, MERGES, ADDED, SETTINGS, SPECIAL_TOKENS, CHAT_TEMPLATE)
END_OF_TEXT = "<|endoftext|>"
GPT2_ON_HUB = "openai-community/gpt2"
GPT2_VOCABULARY = range(50257, 50305)  # trainers pad it to a multiple of 64


def in_folder(folder: Path) -> Files:
    """The tokenizer's files, under Hugging Face's names; none, unless they make a whole tokenizer."""
    files = {}
    for name in NAMES:
        if path := next(filter(Path.exists, (folder / name, folder / OPENAI_NAMES.get(name, name))), None):
            files[name] = open_file(path).data[:].removeprefix(codecs.BOM_UTF8)
    return files if WHOLE in files or {VOCABULARY, MERGES} <= files.keys() else {}


def beside(place: Path | str) -> Files:
    """Those that come with a model at a path or an hf:// address, if any do."""
    return next(filter(None, map(in_folder, repositories.folders_beside(place, NAMES))), {})


def named(source: object) -> Files:
    """The tokenizer in a folder, beside a file, or in a repository on the hub."""
    path = Path(str(source))
    if path.is_file() and path.name not in (*NAMES, *OPENAI_NAMES.values()) and path.suffix == ".json":
        return {WHOLE: path.read_bytes()}
    if not path.exists():
        path = repositories.download(repositories.repository(str(source)), NAMES)
    if not (files := in_folder(path if path.is_dir() else path.parent)):
        raise InputError(
            f"{source} holds no tokenizer: {WHOLE}, {VOCABULARY} and {MERGES}, or encoder.json and vocab.bpe."
        )
    return files


def _parts(files: Files) -> tuple[dict[str, int], dict[str, int]]:
    """The tokens that the tokenizer was trained with, and those added later."""
    try:
        if WHOLE in files:
            whole = _json(files, WHOLE)
            base = whole["model"]["vocab"]
            base = base if isinstance(base, dict) else {entry[0]: index for index, entry in enumerate(base)}
            added = {token["content"]: token["id"] for token in whole.get("added_tokens") or ()}
        else:
            base = parse_object(files[VOCABULARY], "The tokenizer's vocabulary")
            listed = _json(files, SETTINGS).get("added_tokens_decoder") or {}
            added = {token["content"]: int(number) for number, token in listed.items()} | _json(files, ADDED)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"The tokenizer's {WHOLE if WHOLE in files else SETTINGS} is damaged: {error!r}.") from error
    for token, number in (base | added).items():
        if type(number) is not int or number < 0:
            raise InputError(f"The tokenizer is damaged: it gives the id of {brief(token)} as {brief(number)}.")
    return base, added


def size(files: Files) -> int:
    """Added tokens are not counted: a padding token is often added without the model growing."""
    return 1 + max(_parts(files)[0].values(), default=-1)


def check_fit(files: Files, vocabulary: int) -> None:
    if (count := size(files)) > vocabulary:
        raise InputError(
            f"The tokenizer has {count:,} tokens, but the model only {vocabulary:,}. Name its own with --tokenizer."
        )


def _json(files: Files, name: str) -> dict[str, Any]:
    return parse_object(files.get(name, b"{}"), f"The tokenizer's {name}")


def settings_of(files: Files) -> dict[str, Any]:
    """Older tokenizers name their special tokens in a file of their own."""
    return _json(files, SPECIAL_TOKENS) | {key: value for key, value in _json(files, SETTINGS).items() if value}


def end_of_text(files: Files) -> int | None:
    base, added = _parts(files)
    token = settings_of(files).get("eos_token") or END_OF_TEXT
    return (base | added).get(str(token.get("content") if isinstance(token, dict) else token))


def _merges(text: bytes) -> list[list[str]]:
    lines = text.decode(errors="replace").splitlines()
    pairs = [line.split() for number, line in enumerate(lines) if number or not line.startswith("#version")]
    if bad := [pair for pair in pairs if len(pair) not in (0, 2)]:
        raise InputError(f"The tokenizer's merges are damaged: {brief(' '.join(bad[0]))} is not a pair.")
    return [pair for pair in pairs if pair]


def added_past(files: Files, vocabulary: int) -> list[str]:
    """Tokens that were added without the model growing."""
    return [token for token, number in _parts(files)[1].items() if number >= vocabulary]


def for_openai(files: Files, vocabulary: int) -> Files:
    """encoder.json and vocab.bpe; none, unless the tokenizer is a byte-level BPE as GPT-2's is."""
    if _json(files, SETTINGS).get("add_prefix_space"):
        return {}
    if WHOLE in files:
        match _json(files, WHOLE):
            case {"model": {"merges": list(merges)}, "pre_tokenizer": {"type": "ByteLevel"} as split} as whole if not (
                whole.get("normalizer") or split.get("add_prefix_space")
            ):
                pairs = [merge if isinstance(merge, list) else [merge] for merge in merges]
            case _:
                return {}
    else:
        pairs = _merges(files[MERGES])
    base, added = _parts(files)
    added = {token: number for token, number in added.items() if number < vocabulary}
    encoder = files.get(VOCABULARY)
    if encoder is None or parse_object(encoder, "The tokenizer's vocabulary") != base | added:
        encoder = json.dumps(base | added).encode()
    # OpenAI's code skips the first line and the last, whatever they hold.
    lines = ["#version: 0.2", *(" ".join(map(str, pair)) for pair in pairs), ""]
    return {OPENAI_NAMES[VOCABULARY]: encoder, OPENAI_NAMES[MERGES]: "\n".join(lines).encode()}


class Tokenizer:
    def __init__(self, files: Files, vocabulary: int) -> None:
        check_fit(files, vocabulary)
        self.end_of_text, self._vocabulary = end_of_text(files), vocabulary
        library = optional("tokenizers", "text")
        whole = _json(files, WHOLE) if WHOLE in files else _byte_level(files)
        self.files = files
        self.added = {token["id"] for token in whole.get("added_tokens") or ()}  # they are matched whole
        try:
            loaded = library.Tokenizer.from_str(json.dumps(whole | {"truncation": None, "padding": None}))
            self._inner = loaded.compile() if hasattr(loaded, "compile") else loaded  # a step that came with 1.0
        except Exception as error:  # the library raises nothing more exact
            raise InputError(f"The tokenizer cannot be loaded: {error}") from error

    def encode(self, text: str) -> list[int]:
        try:
            tokens = self._inner.encode(text, add_special_tokens=False).ids
        except Exception as error:
            raise InputError(f"The text {brief(text)} cannot be tokenised. Is it valid UTF-8? ({error})") from error
        if max(tokens, default=0) >= self._vocabulary:
            token = self.decode([max(tokens)])
            raise InputError(f"The token {token!r} has the id {max(tokens)}, past the model's vocabulary.")
        return tokens

    def encode_framed(self, text: str, limit: int) -> list[int]:
        """With the special tokens that the model expects around a text, which is cut so that all fit the limit."""
        plain = self.encode(text)
        framed = self._inner.encode(text, add_special_tokens=True).ids
        if len(framed) <= limit:
            return framed
        end = framed[len(self.start()) + len(plain) :]
        return framed[: limit - len(end)] + end

    def start(self) -> list[int]:
        """What it puts before every text, as Llama's and Gemma's do. The model was trained to find that there."""
        plain, framed = (self._inner.encode("a", add_special_tokens=adds).ids for adds in (False, True))
        before = framed[: framed.index(plain[0])] if plain and plain[0] in framed else []
        return [token for token in before if token < self._vocabulary]

    def decode(self, tokens: list[int]) -> str:
        return self._inner.decode(tokens, skip_special_tokens=False)


def _byte_level(files: Files) -> dict[str, Any]:
    """The tokenizer.json that a vocabulary and merges stand for."""
    base, added = _parts(files)
    vocabulary, pairs = base | added, _merges(files[MERGES])
    if unknown := [left + right for left, right in pairs if not {left, right, left + right} <= base.keys()]:
        raise InputError(f"The tokenizer is damaged: its merges make {brief(unknown[0])}, which its vocabulary lacks.")
    # No merge leads to a token that was added by hand, such as the end of text, so each is matched whole.
    merged = {left + right for left, right in pairs}
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": number, "content": token, "special": True, **plain}
            for token, number in vocabulary.items()
            if len(token) > 1 and token not in merged
        ],
        "pre_tokenizer": byte_level | {"add_prefix_space": bool(_json(files, SETTINGS).get("add_prefix_space"))},
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": pairs},
    }
