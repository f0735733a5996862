"""HellaSwag's rows, and the three rules that turn a row into tokens."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..storage.manifests import brief, checked_object, parse_json, parse_object
from ..storage.reading import open_file

Encode = Callable[[str], list[int]]
_DISCO_TOKENS = 128
_ARRAY = re.compile(rb"(\xef\xbb\xbf)?\s*\[")


@dataclass(frozen=True)
class Row:
    path: Path
    line: int
    fields: dict[str, Any]
    unit: str = "line"  # what `line` counts: in a JSON array, items

    def fault(self, what: str) -> InputError:
        return InputError(f"{self.path}, {self.unit} {self.line}: {what}.")

    def text(self, key: str) -> str:
        if not isinstance(value := self.fields.get(key), str):
            raise self.fault(f"{key!r} should be text, but is {brief(value) if key in self.fields else 'missing'}")
        return value

    @property
    def endings(self) -> list[str]:
        endings = self.fields.get("endings")
        if not isinstance(endings, list) or len(endings) != 4 or not all(isinstance(e, str) and e for e in endings):
            raise self.fault(f"'endings' should be a list of four texts, but is {brief(endings)}")
        return endings

    @property
    def label(self) -> int:
        """Hugging Face's copy has it as a string."""
        label = self.fields.get("label")
        if label in (None, ""):
            raise self.fault("it has no label. The test split has none, so use the validation split")
        if isinstance(label, bool) or label not in (0, 1, 2, 3, "0", "1", "2", "3"):
            raise self.fault(f"'label' should be from 0 to 3, but is {brief(label)}")
        return int(label)


def _rows(path: Path) -> Iterator[Row]:
    data = open_file(path).data
    if data[:4] == b"PAR1":
        raise InputError(f"{path} is Parquet. Save it as JSON Lines, for instance with the data set's to_json().")
    if _ARRAY.match(data):
        for number, item in enumerate(parse_json(memoryview(data), path), 1):
            yield Row(path, number, checked_object(item, f"{path}, item {number}"), "item")
        return
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if line.strip():
                yield Row(path, number, parse_object(line, f"{path}, line {number}"))


def read_rows(path: Path, limit: int | None = None) -> list[Row]:
    rows = list(islice(_rows(path), limit))
    for row in rows:
        _ = row.endings, row.label  # a bad row fails now, and not hours into the run
    if not rows:
        raise InputError(f"{path} holds no rows.")
    return rows


@dataclass(frozen=True)
class Question:
    context: list[int]
    endings: list[list[int]]
    lengths: list[int]  # what each ending's score is divided by


def _clean(text: str) -> str:
    return re.sub(r"\[.*?\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")


def _lm_eval(row: Row, encode: Encode) -> Question:
    text = _clean(f"{row.text('activity_label')}: {row.text('ctx_a')} {row.text('ctx_b').capitalize()}")
    context = encode(text.rstrip())  # a space at the end goes with the ending
    endings = [_clean(ending) for ending in row.endings]
    return Question(context, [encode(f"{text} {ending}")[len(context) :] for ending in endings], [*map(len, endings)])


def _llm_c(row: Row, encode: Encode) -> Question:
    endings = [encode(f" {ending}") for ending in row.endings]
    return Question(encode(row.text("ctx")), endings, [*map(len, endings)])


def _disco(row: Row, encode: Encode) -> Question:
    context = encode(row.text("ctx"))[:_DISCO_TOKENS]
    endings = [encode(f"{row.text('ctx')} {ending}")[len(context) : _DISCO_TOKENS] for ending in row.endings]
    return Question(context, endings, [*map(len, endings)])


RULES = {"lm-eval": _lm_eval, "llm.c": _llm_c, "disco": _disco}
