"""Tells what a SOURCE is from what it holds."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from pathlib import Path

from ...adapters.sources import ModelSource, open_model
from ...errors import InputError
from ...inputs import tokenizer
from ...storage import repositories
from ...storage.hub import is_hub_path, parse
from ...storage.manifests import read_object
from ...storage.reading import open_file
from ...storage.snapshot import Snapshot
from ...text import listing
from ..model import GPT2, declared_stops
from . import hf, openai, tfjs
from .registry import FORMATS, HF, ONNX, OPENAI, TFJS, Format


@dataclass(frozen=True)
class Source:
    format: Format
    place: Path | str | Snapshot  # a str is the hf:// address of an ONNX file

    @property
    def home(self) -> Path | str | None:
        """Where it lies. For a model in memory, where the one that it was made from does, if anywhere."""
        if isinstance(self.place, Snapshot):
            return self.place.origin.address or self.place.origin.path
        return self.place

    def weights(self) -> GPT2:
        return self.format.read(self.place)

    def tokenizer(self) -> tokenizer.Files:
        """The tokenizer beside it."""
        return tokenizer.beside(self.home) if self.home else {}

    def declared_stops(self) -> list[int]:
        """The end-of-text ids in the Hugging Face settings that an exporter left beside the file."""
        names = (hf.GENERATION, hf.CONFIG)
        folders = repositories.folders_beside(self.home, names) if self.home else []
        paths = [folder / name for name in names for folder in folders]
        return declared_stops(*(read_object(path) for path in paths if path.is_file()))

    def read(self) -> GPT2:
        model, files = self.weights(), self.tokenizer()
        # A single file may share its folder with another model's tokenizer.
        is_folder = isinstance(self.place, Path) and self.place.is_dir()
        stray = files and not is_folder and tokenizer.size(files) > model.config.vocabulary
        return model if stray else replace(model, tokenizer=files)


def read(source: ModelSource) -> GPT2:
    """GPT-2's config, weights and tokenizer, from any format that `convert` reads."""
    return recognise(source).read()


def recognise(source: ModelSource) -> Source:
    if not isinstance(source, str | os.PathLike):
        return Source(ONNX, open_model(source))
    text = os.fspath(source)
    if is_hub_path(text) and "/" in text.removeprefix("hf://").strip("/") and parse(text).path_in_repo:
        return Source(ONNX, text)
    if not text:
        raise InputError("The source's name is empty.")
    path = Path(text)
    if path.is_dir():
        return _in_folder(path)
    if not path.exists() and Path(f"{text}.index").exists():
        return Source(OPENAI, Path(f"{text}.index"))
    if path.exists() or not isinstance(source, str):
        return Source(_format_of(path), path)
    return Source(HF, hf.download(repositories.repository(text.rstrip("/") if is_hub_path(text) else text)))


def _format_of(path: Path) -> Format:
    head = open_file(path).data[:16]
    if not head:
        raise InputError(f"{path} is empty.")
    for matches in (
        lambda format_: path.name in format_.file_names,
        lambda format_: head[4:8] == format_.identifier,
        lambda format_: path.suffix.lower() == format_.suffix,
        lambda format_: format_.resembles(head, path),
    ):
        if found := next(filter(matches, FORMATS.values()), None):
            return found
    if path.suffix == ".json":
        return TFJS  # whose reader says what is wrong with it
    raise InputError(f"{path} is in none of the formats {listing(FORMATS, 9)}: it begins with {head[:12]!r}.")


def _in_folder(folder: Path) -> Source:
    names = sorted(path.name for path in folder.iterdir())
    if hf.weights_file(folder):
        return Source(HF, folder)
    if openai.HPARAMS in names or any(name.endswith(".index") for name in names):
        return Source(OPENAI, folder)
    suffixes = tuple(format_.suffix for format_ in FORMATS.values() if format_.suffix and not format_.folder)
    files = [name for name in names if name == tfjs.MODEL or name.endswith(suffixes)]
    if len(files) == 1:
        return Source(_format_of(folder / files[0]), folder / files[0])
    if files:
        raise InputError(f"{folder} holds several models: {listing(files)}. Name one.")
    if hf.CONFIG in names:
        return Source(HF, folder)  # whose reader says what is missing
    raise InputError(f"{folder} holds no model that can be read. It holds {listing(names, 8) or 'nothing'}.")
