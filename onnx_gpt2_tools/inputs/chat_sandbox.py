"""Renders a chat template, which is a program that came with a model, for a parent that can stop this process.

jinja2's sandbox keeps a template from Python's objects, but not from taking any time or memory. Started as a script,
with JSON on both pipes, and imports nothing from the package.
"""

from __future__ import annotations

import json
import sys
from contextlib import suppress
from datetime import datetime
from typing import Any, ClassVar, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox

_MAX_MEMORY = 1 << 30
_MAX_ADDED_CHARACTERS = 1 << 20  # besides the messages: more than any model reads


class _GenerationTag(jinja2.ext.Extension):
    """Templates mark the assistant's words with it, for training. It changes no text."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """jinja2's own escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _render(source: str, variables: dict[str, Any]) -> str:
    """With the settings and the names that templates on the hub are written for."""
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals |= {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
    room = len(str(variables)) + _MAX_ADDED_CHARACTERS
    pieces = []
    for piece in environment.from_string(source).generate(variables):
        room -= len(piece)
        if room < 0:
            _refuse(f"it writes more than {_MAX_ADDED_CHARACTERS:,} characters")
        pieces.append(piece)
    return "".join(pieces)


def _attempt(source: str, variables: dict[str, Any]) -> dict[str, str]:
    try:
        return {"text": _render(source, variables)}
    except jinja2.TemplateSyntaxError as error:
        return {"error": f"line {error.lineno}: {error.message}"}
    except Exception as error:
        return {"error": str(error) or type(error).__name__}


def _limit_this_process(seconds: int) -> None:
    """The limit on time also ends it if the parent is killed. Windows has neither limit."""
    with suppress(ImportError, ValueError):
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
        resource.setrlimit(resource.RLIMIT_DATA, (_MAX_MEMORY, _MAX_MEMORY))


if __name__ == "__main__":
    request = json.load(sys.stdin)
    _limit_this_process(request["seconds"])
    json.dump([_attempt(request["template"], variables) for variables in request["jobs"]], sys.stdout)
