"""Puts a checked result in its place, all at once, and over nothing but an earlier result of the same kind."""

from __future__ import annotations

import re
import shutil
from collections.abc import Collection
from pathlib import Path

from ..errors import InputError
from ..storage import atomic, reading
from ..text import listing
from .formats.registry import TOKENIZER_FILES, Folder
from .formats.tfjs_weights import SHARD_NAMES


def source_files(layout: Folder | None, place: Path) -> set[Path]:
    """A source, and the settings and tokenizer that go with it."""
    if not place.exists():  # it is on the hub
        return set()
    pattern = layout.files if layout else TOKENIZER_FILES
    folder = place if place.is_dir() else place.parent
    return {place.resolve(), *(path for path in folder.iterdir() if re.fullmatch(pattern, path.name))}


def check_target(target: Path, layout: Folder | None, inputs: Collection[Path]) -> None:
    """Fail now, not after the work is done."""
    homes = [path.parent for path in inputs if layout and path.is_file()]
    if any(atomic.same_file(target, path) for path in (*inputs, *homes)):
        raise InputError(f"Cannot write {target}: it is part of the input, which is never changed.")
    if layout is None or not target.exists():
        return atomic.check_writable(target)
    if not target.is_dir():
        raise InputError(f"Cannot write the folder {target}: a file of that name exists.")
    if target.samefile(Path.cwd()):
        raise InputError(f"Cannot write {target}: the current folder cannot be replaced. Name a folder inside it.")
    held = {path.name: path for path in target.iterdir()}
    ours = {name for name, path in held.items() if re.fullmatch(layout.files, name) and path.is_file()}
    _refuse_loss(target, held.keys() - (ours if layout.marks <= ours else set()))


def _refuse_loss(target: Path, names: Collection[str]) -> None:
    if names:
        raise InputError(
            f"Cannot write {target}: it holds {listing(sorted(names))}, which would be lost. Name another."
        )


def place_folder(draft: Path, target: Path) -> None:
    if not target.exists():
        draft.rename(target)
        return
    old, new = ({path.name for path in folder.iterdir()} for folder in (target, draft))
    _refuse_loss(target, [name for name in old - new if not re.fullmatch(SHARD_NAMES, name)])
    shutil.copymode(target, draft)
    with atomic.staged(target) as aside:
        try:
            target.rename(aside)
            draft.rename(target)
        finally:
            if not target.exists():
                aside.rename(target)


def place_file(draft: Path, target: Path, inputs: Collection[Path]) -> None:
    """An ONNX model past 2 GB brings a data file along."""
    data = target.with_name(f"{target.name}.data")
    if (data_draft := draft.with_name(data.name)).exists():
        if data.exists() and (data.resolve() not in reading.data_paths(target) or data.resolve() in inputs):
            raise InputError(f"Cannot write {data}: it may hold another model's weights. Remove it, or name another.")
        target.unlink(missing_ok=True)  # so that no moment pairs the old model with new weights
        atomic.commit(data_draft, data)
    atomic.commit(draft, target)
