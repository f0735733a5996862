"""The record of a run, as JSON or as a page."""

from __future__ import annotations

import json
import math
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..storage import atomic
from .page import render
from .record import Record

FORMAT_VERSION = 1
SUFFIXES = (".json", ".html")


class Report(Record):
    def to_dict(self) -> dict[str, Any]:
        """JSON has no infinity, so an error without a size (a NaN, another shape) is the string "inf"."""

        def fields(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
            return {
                key: "inf" if isinstance(value, float) and not math.isfinite(value) else value for key, value in pairs
            }

        return {"format_version": FORMAT_VERSION, **asdict(self, dict_factory=fields), "reservation": self.reservation}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write JSON, or a self-contained page if the name ends in .html."""
        target = Path(path)
        check_report_path(target)
        text = render(self) if target.suffix.lower() == ".html" else json.dumps(self.to_dict(), indent=2) + "\n"
        with atomic.writing(target) as file:
            file.write(text.encode(errors="backslashreplace"))


def check_report_path(target: Path) -> None:
    if target.suffix.lower() not in SUFFIXES:
        raise InputError(f"Cannot write the report {target}: its name must end in {' or '.join(SUFFIXES)}.")
    atomic.check_writable(target)
