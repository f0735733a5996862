"""Tells what a SOURCE is from what it holds."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...errors import InputError
from ...storage.hub import is_hub_path
from ...storage.reading import PathLike, open_file
from ...text import listing
from .. import hub, tokenizer
from ..model import GPT2
from . import disco, hf, onnx_reading, openai, tfjs, tflite_reading, tflite_writing

_READERS: dict[str, Callable[[Any], GPT2]] = {
    "hf": hf.read,
    "onnx": onnx_reading.read,
    "openai": openai.read,
    "tfjs": tfjs.read,
    "disco": disco.read,
    "tflite": tflite_reading.read,
}
_NAMED = {
    hf.CONFIG: "hf",
    f"{hf.WEIGHTS}.index.json": "hf",
    f"{hf.PICKLED}.index.json": "hf",
    openai.HPARAMS: "openai",
    openai.POINTER: "openai",
}
_SUFFIXES = {".index": "openai", ".safetensors": "hf", ".onnx": "onnx", ".tflite": "tflite"}
_PICKLE_OPENINGS = (b"PK\x03\x04", b"\x80\x02")


@dataclass(frozen=True)
class Source:
    format: str
    place: Path | str  # a str is the hf:// address of an ONNX file

    def weights(self) -> GPT2:
        return _READERS[self.format](self.place)

    def tokenizer(self) -> tokenizer.Files:
        """The tokenizer beside it. Optimum's repositories keep it one level above the folder `onnx`."""
        if isinstance(self.place, str):
            owner, repo, name = self.place.removeprefix("hf://").split("/", 2)
            inner = Path(name).parent
            patterns = [(folder / each).as_posix() for folder in (inner, inner.parent) for each in tokenizer.NAMES]
            folder = hub.download(f"{owner}/{repo}", patterns) / inner
        else:
            folder = self.place if self.place.is_dir() else self.place.parent
        return tokenizer.in_folder(folder) or (tokenizer.in_folder(folder.parent) if folder.name == "onnx" else {})

    def read(self) -> GPT2:
        model, files = self.weights(), self.tokenizer()
        # A single file may share its folder with another model's tokenizer.
        stray = files and not Path(self.place).is_dir() and tokenizer.size(files) > model.config.vocabulary
        return model if stray else replace(model, tokenizer=files)


def read(source: PathLike) -> GPT2:
    """GPT-2's config, weights and tokenizer, from any format that `convert` reads."""
    return recognise(source).read()


def recognise(source: PathLike) -> Source:
    text = os.fspath(source)
    if is_hub_path(text) and len(text.removeprefix("hf://").strip("/").split("/")) > 2:
        return Source("onnx", text)
    if not text:
        raise InputError("The source's name is empty.")
    path = Path(text)
    if path.is_dir():
        return _in_folder(path)
    if not path.exists() and Path(f"{text}.index").exists():
        return Source("openai", Path(f"{text}.index"))
    if path.exists() or not isinstance(source, str):
        return Source(_format_of(path), path)
    return Source("hf", hf.download(hub.repository(text.rstrip("/") if is_hub_path(text) else text)))


def _format_of(path: Path) -> str:
    head = open_file(path).data[:16]
    if not head:
        raise InputError(f"{path} is empty.")
    if named := _NAMED.get(path.name):
        return named
    if head[4:8] == tflite_writing.IDENTIFIER:
        return "tflite"
    if named := _SUFFIXES.get(path.suffix.lower()):
        return named
    if head.startswith(disco.OPENING):
        return "disco"
    if head.startswith(_PICKLE_OPENINGS) and path.suffix != ".npz":
        return "hf"
    if head.startswith(b"\x08"):
        return "onnx"
    if path.suffix == ".json" or head.startswith(b"{"):
        return "tfjs"
    raise InputError(f"{path} is in none of the formats {listing(_READERS, 9)}: it begins with {head[:12]!r}.")


def _in_folder(folder: Path) -> Source:
    names = sorted(path.name for path in folder.iterdir())
    if hf.weights_file(folder):
        return Source("hf", folder)
    if openai.HPARAMS in names or any(name.endswith(".index") for name in names):
        return Source("openai", folder)
    files = [name for name in names if name == tfjs.MODEL or name.endswith((".onnx", ".tflite"))]
    if len(files) == 1:
        return Source(_format_of(folder / files[0]), folder / files[0])
    if files:
        raise InputError(f"{folder} holds several models: {listing(files)}. Name one.")
    if hf.CONFIG in names:
        return Source("hf", folder)  # whose reader says what is missing
    raise InputError(f"{folder} holds no model that can be read. It holds {listing(names, 8) or 'nothing'}.")
