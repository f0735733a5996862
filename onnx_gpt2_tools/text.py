"""Wording shared by messages and reports."""

import difflib
import itertools
from collections.abc import Iterable


def printable(text: str) -> str:
    """Escape control characters, so that a name from a model cannot drive the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)


def listing(items: Iterable[object], limit: int = 5) -> str:
    words = [str(item) for item in items]
    return ", ".join(words[:limit]) + (f" and {len(words) - limit} more" if len(words) > limit else "")


def suggestion(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def unused_name(name: str, taken: set[str]) -> str:
    """`name`, with a number after it if it is taken. It is taken from then on."""
    numbered = (f"{name}_{number}" for number in itertools.count(1))
    unused = next(each for each in itertools.chain([name], numbered) if each not in taken)
    taken.add(unused)
    return unused


def byte_size(count: float) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} bytes"
