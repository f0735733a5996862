"""Files on the Hugging Face Hub, named `hf://OWNER/REPO/PATH`."""

from __future__ import annotations

import posixpath
from pathlib import Path

from ..errors import InputError

_SCHEME = "hf://"


def is_hub_path(source: object) -> bool:
    return isinstance(source, str) and source.startswith(_SCHEME)


def fetch(address: str, sibling: str | None = None) -> Path:
    """The cached copy of the file at `address`, or of a file beside it."""
    parts = address.removeprefix(_SCHEME).split("/", 2)
    if len(parts) < 3 or not all(parts):
        raise InputError(f"{address} is not of the form hf://OWNER/REPO/PATH.onnx.")
    repo, name = "/".join(parts[:2]), parts[2]
    if sibling is not None:
        name = posixpath.join(posixpath.dirname(name), sibling)
    if name.startswith("/") or ".." in name.split("/"):
        raise InputError(f"{address} points outside its own folder: {name!r}. It was not read.")
    try:
        from huggingface_hub import hf_hub_download
    except ImportError as error:
        raise InputError("hf:// addresses need the `hub` extra: pip install huggingface_hub") from error
    try:
        return Path(hf_hub_download(repo, name))
    except Exception as error:  # the hub's client and its HTTP library share no base class
        raise InputError(f"Cannot download {name} from {repo}: {' '.join(str(error).split())}") from error
