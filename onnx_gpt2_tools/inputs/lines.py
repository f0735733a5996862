"""A text file as feeds: one text a line."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx

from ..errors import InputError, RefusedError
from ..promise import Values
from ..protos.functions import flattened
from ..signature.convention import Convention
from ..signature.lookups import lookups
from ..signature.names import suggests_token_types
from ..signature.roles import Input, language_model_inputs
from ..storage.snapshot import Snapshot
from . import tokenizer as tokenizers

_MAX_TOKENS = 512  # what most encoders take; a longer text tells no more about rounding
_SMALLEST_POSITION_TABLE = 16  # token types have fewer rows
_RESERVED_POSITIONS = 2  # RoBERTa's table begins at its third row


def lines_of(path: Path) -> Iterator[tuple[int, str]]:
    """Those that are not blank, each with its number."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(file, 1):
                if text := line.strip():
                    yield number, text
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from error


class TextFeeds:
    def __init__(self, model: Snapshot, tokenizer: object) -> None:
        inputs = language_model_inputs(model.proto)
        self._token_types = [port for port in inputs if suggests_token_types(port.name)]
        others = [port for port in inputs if port not in self._token_types]
        try:
            self._convention = Convention(others, [info.name for info in model.proto.graph.output], "it")
        except RefusedError as error:
            raise InputError(
                f"A text file cannot feed this model, since {error} Take its feeds from your own program, with "
                "`onnx-gpt2 record`."
            ) from None
        files = _tokenizer_files(model, tokenizer)
        self._tokenizer = tokenizers.Tokenizer(files, self._convention.tokens.limit or np.iinfo(np.int32).max)
        self._longest = self._convention.length or _longest_text(model.proto, self._convention.tokens)

    def feed(self, text: str) -> Values:
        tokens = self._tokenizer.encode_framed(text, self._longest)
        feed = self._convention.feed(np.array([tokens]))
        ids = feed[self._convention.tokens.name]
        return feed | {port.name: np.zeros_like(ids) for port in self._token_types}


def _tokenizer_files(model: Snapshot, tokenizer: object) -> tokenizers.Files:
    if tokenizer is not None:
        return tokenizers.named(tokenizer)
    place = model.origin.address or model.origin.path
    if place and (files := tokenizers.beside(place)):
        return files
    raise InputError("No tokenizer lies beside the model. Name its own with --tokenizer FOLDER_OR_ID.")


def _longest_text(model: onnx.ModelProto, tokens: Input) -> int:
    """Any table but the tokens' may be that of positions."""
    tables = [table.rows for table in lookups(flattened(model)) if tokens.name not in table.sources]
    limits = [rows - _RESERVED_POSITIONS for rows in tables if rows >= _SMALLEST_POSITION_TABLE]
    return min([_MAX_TOKENS, *limits])
