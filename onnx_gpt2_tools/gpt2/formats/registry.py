"""The table of formats. Whatever differs between them is looked up here."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...inputs import tokenizer
from .. import checks, runners
from ..engines import FileEngine
from ..model import GPT2
from . import disco, hf, onnx_reading, onnx_writing, openai, tfjs, tfjs_weights, tflite_reading, tflite_writing

TOKENIZER_FILES = "|".join(map(re.escape, tokenizer.NAMES))


@dataclass(frozen=True)
class FormatOptions:
    """Those of `convert` that belong to one format."""

    cache: bool
    opset: int
    length: int
    int8: bool


@dataclass(frozen=True)
class Folder:
    marks: set[str]  # the files that show an earlier result
    files: str  # a pattern for all that it may hold
    tokenizer: Callable[[GPT2, list[str]], tokenizer.Files] = lambda model, notes: model.tokenizer


@dataclass(frozen=True)
class Format:
    name: str
    read: Callable[[Any], GPT2]
    write: Callable[[GPT2, Path, FormatOptions], None]
    check: Callable[[GPT2, FormatOptions], None] = lambda model, options: None  # refuses what it cannot express
    check_logits: Callable[[GPT2, Path, FormatOptions], str] | None = None  # runs what was written
    open: Callable[[Any], FileEngine] | None = None  # for `generate` to run the file itself
    flags: tuple[str, ...] = ()
    folder: Folder | None = None  # None for a single file
    lossless: bool = False  # it keeps float types and Hugging Face's settings
    # What gives a file away, from the surest sign to the least sure:
    file_names: tuple[str, ...] = ()
    identifier: bytes | None = None  # bytes 4 to 8
    suffix: str | None = None
    resembles: Callable[[bytes, Path], bool] = lambda head, path: False


ONNX = Format(
    "onnx",
    read=onnx_reading.read,
    write=lambda model, path, options: onnx_writing.write(model, path, options.cache, options.opset),
    check_logits=lambda model, path, _: checks.onnx_logits(model, path),
    open=runners.open_onnx,
    flags=("--opset", "--no-cache"),
    suffix=".onnx",
    resembles=lambda head, _: head.startswith(b"\x08"),
)
HF = Format(
    "hf",
    read=hf.read,
    write=lambda model, path, _: hf.write(model, path),
    folder=Folder({hf.CONFIG, hf.WEIGHTS}, rf"(generation_)?config\.json|model\.safetensors|{TOKENIZER_FILES}"),
    lossless=True,
    file_names=(hf.CONFIG, f"{hf.WEIGHTS}.index.json", f"{hf.PICKLED}.index.json"),
    suffix=".safetensors",
    resembles=lambda head, path: head.startswith((b"PK\x03\x04", b"\x80\x02")) and path.suffix != ".npz",  # a pickle
)
OPENAI = Format(
    "openai",
    read=openai.read,
    write=lambda model, path, _: openai.write(model, path),
    check=lambda model, _: model.require_original_design("OpenAI's checkpoint"),
    folder=Folder(
        {openai.HPARAMS, f"{openai.PREFIX}.index"},
        r"hparams\.json|checkpoint|model\.ckpt\.(index|data-00000-of-00001)|encoder\.json|vocab\.bpe",
        openai.tokenizer_files,
    ),
    file_names=(openai.HPARAMS, openai.POINTER),
    suffix=".index",
)
TFJS = Format(
    "tfjs",
    read=tfjs.read,
    write=lambda model, path, _: tfjs.write(model, path),
    folder=Folder({tfjs.MODEL}, rf"model\.json|{tfjs_weights.SHARD_NAMES}|{TOKENIZER_FILES}"),
    resembles=lambda head, _: head.startswith(b"{"),
)
DISCO = Format(
    "disco",
    read=disco.read,
    write=lambda model, path, _: disco.write(model, path),
    check=lambda model, _: disco.check(model),
    resembles=lambda head, _: head.startswith(disco.OPENING),
)
TFLITE = Format(
    "tflite",
    read=tflite_reading.read,
    write=lambda model, path, options: tflite_writing.write(model, path, options.length, options.int8),
    check=lambda model, options: tflite_writing.check(model, options.length, options.int8),
    check_logits=lambda model, path, options: checks.tflite_logits(model, path, options.length),
    open=runners.open_tflite,
    flags=("--length", "--int8"),
    identifier=tflite_writing.IDENTIFIER,
    suffix=".tflite",
)
FORMATS = {format_.name: format_ for format_ in (ONNX, HF, OPENAI, TFJS, DISCO, TFLITE)}
