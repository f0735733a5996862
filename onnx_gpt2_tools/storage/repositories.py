"""Whole repositories on the Hugging Face Hub."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..errors import InputError
from .hub import is_hub_path, parse
from .manifests import optional

_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_FILE_SUFFIXES = (".onnx", ".tflite", ".json", ".safetensors", ".bin", ".index", ".msgpack")


def repository(source: str) -> str:
    """The hub id, or the address with a revision, that `source` stands for. A mistyped path is not looked up."""
    name = source.removeprefix("hf://")
    if name != source and not _ID.fullmatch(name) and not parse(source).path_in_repo:
        return source
    may_be_id = _ID.fullmatch(name) and (name != source or not name.endswith(_FILE_SUFFIXES))
    if not may_be_id:
        raise InputError(f"{source} does not exist.")
    if name == source and "/" in name and Path(name).parent.is_dir():
        raise InputError(f"{source} does not exist. If it is a hub id, write hf://{name}.")
    return name


def download(repo: str, patterns: Iterable[str]) -> Path:
    """The cached folder of `repo`, an id or an hf:// address, holding whichever of these files it has."""
    client = optional("huggingface_hub", "hub")

    class DelayedBar(optional("huggingface_hub.utils", "hub").tqdm):  # type: ignore[misc]
        """A bar only on a terminal, and not for files that are already in the cache."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(
                *arguments, **options | {"delay": 2, "leave": False, "disable": options.get("disable") or None}
            )

    uri = parse(repo) if is_hub_path(repo) else None
    name, options = (uri.id, {"repo_type": uri.type, "revision": uri.revision}) if uri else (repo, {})
    try:
        return Path(client.snapshot_download(name, allow_patterns=list(patterns), tqdm_class=DelayedBar, **options))
    except Exception as error:  # the hub's client and its HTTP library share no base class
        cause = " ".join(str(error).split())
        raise InputError(f"{repo} is not a file or folder here, and cannot be had from the hub: {cause}") from error


def folders_beside(place: Path | str, names: Iterable[str]) -> list[Path]:
    """Where files of these names may lie for a model at a path or an hf:// address, the nearest first.

    Optimum's repositories keep them above the folder `onnx`.
    """
    if isinstance(place, str):
        inner = Path(parse(place).path_in_repo).parent
        patterns = [(folder / name).as_posix() for folder in (inner, inner.parent) for name in names]
        folder = download(place, patterns) / inner
    else:
        place = Path(os.path.abspath(place))  # not resolved, since the hub's cache links to blobs
        folder = place if place.is_dir() else place.parent
    return [folder, folder.parent] if folder.name == "onnx" else [folder]
