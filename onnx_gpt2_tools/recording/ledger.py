"""What the processes of one recording share: where it goes, which folder is whose, and how much room is left."""

from __future__ import annotations

import itertools
import json
import os
from pathlib import Path
from typing import Any


class Ledger:
    """A temporary folder. Each process only appends to its log, or writes a file of its own, so none needs a lock."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._log = folder / "log.jsonl"

    def begin(self, target: Path, max_bytes: int) -> None:
        self._append(target=str(target), max_bytes=max_bytes)

    @property
    def target(self) -> Path:
        return Path(self._entries("target")[0]["target"])

    @property
    def max_bytes(self) -> int:
        return self._entries("max_bytes")[0]["max_bytes"]

    def claim_folder(self, stem: str, model_id: str, source: str) -> Path:
        """STEM, or STEM-2 and so on where another model has that name, in this recording or in an earlier one."""
        target = self.target
        for number in itertools.count(1):
            name = stem if number == 1 else f"{stem}-{number}"
            if not _is_free_for(target / name, model_id):
                continue
            self._append(folder=name, model_id=model_id, source=source)
            first_claim = next(entry for entry in self._entries("folder") if entry["folder"] == name)
            if first_claim["model_id"] == model_id:
                break
        return target / name

    def folders(self) -> dict[Path, str]:
        """Each with the model that it is for."""
        sources: dict[str, str] = {}
        for entry in self._entries("folder"):
            sources.setdefault(entry["folder"], entry["source"])
        return {self.target / name: source for name, source in sources.items()}

    def declare_size(self, process: str, size: int) -> int:
        """Say how many bytes one process keeps. Returns those of all."""
        draft = self.folder / f"{process}.draft"
        draft.write_text(str(size))
        draft.replace(self.folder / f"{process}.size")
        return sum(int(path.read_text()) for path in self.folder.glob("*.size"))

    def report(self, problem: str) -> None:
        self._append(problem=problem)

    def problems(self) -> list[str]:
        return list(dict.fromkeys(entry["problem"] for entry in self._entries("problem")))

    def _append(self, **entry: object) -> None:
        with self._log.open("ab", buffering=0) as log:
            log.write(json.dumps(entry).encode() + b"\n")

    def _entries(self, key: str) -> list[dict[str, Any]]:
        whole_lines = self._log.read_text().split("\n")[:-1]  # another process may be in the middle of the last
        return [entry for entry in map(json.loads, whole_lines) if key in entry]


def _is_free_for(folder: Path, model_id: str) -> bool:
    """A feed's file name begins with its model's id."""
    if not os.path.lexists(folder):
        return True
    return folder.is_dir() and all(path.name.startswith(model_id) for path in folder.glob("*.npz"))
