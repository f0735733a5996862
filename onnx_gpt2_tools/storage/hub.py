"""Files on the Hugging Face Hub, named `hf://OWNER/REPO[@REVISION]/PATH`, and in its cache."""

from __future__ import annotations

import posixpath
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import InputError

if TYPE_CHECKING:
    from huggingface_hub import HfUri

_SCHEME = "hf://"


def is_hub_path(source: object) -> bool:
    return isinstance(source, str) and source.startswith(_SCHEME)


def parse(address: str) -> HfUri:
    try:
        from huggingface_hub import parse_hf_uri
    except ImportError as error:
        raise InputError("hf:// addresses need the `hub` extra: pip install -U huggingface_hub") from error
    try:
        return parse_hf_uri(address)
    except ValueError as error:
        raise InputError(f"{address} is not of the form hf://OWNER/REPO[@REVISION]/PATH: {error}") from error


def fetch(address: str, sibling: str | None = None) -> Path:
    """The cached copy of the file at `address`, or of a file beside it."""
    uri = parse(address)
    if not (name := uri.path_in_repo):
        raise InputError(f"{address} is not of the form hf://OWNER/REPO[@REVISION]/PATH: it names no file.")
    if sibling is not None:
        name = posixpath.join(posixpath.dirname(name), sibling)
    if name.startswith("/") or ".." in name.split("/"):
        raise InputError(f"{address} points outside its own folder: {name!r}. It was not read.")
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(uri.id, name, repo_type=uri.type, revision=uri.revision))
    except Exception as error:  # the hub's client and its HTTP library share no base class
        raise InputError(f"Cannot download {name} from {uri.id}: {' '.join(str(error).split())}") from error


def blob_folders(folder: Path) -> list[Path]:
    """Where links may lead from a real folder in `CACHE/KIND--OWNER--REPO/snapshots`. None from any other folder.

    A file's content is either among its repository's blobs, or among those that the whole cache shares.
    """
    for parent in folder.parents:
        if parent.name == "snapshots" and parent.parent.name.startswith(("models--", "datasets--", "spaces--")):
            return [parent.parent / "blobs", parent.parent.parent / "blobs"]
    return []
