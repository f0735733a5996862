"""OpenAI's original release: a TensorFlow checkpoint with hparams.json."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath

from ...adapters.bridge import StoredTensor
from ...errors import InputError, RefusedError
from ...inputs import tokenizer
from ...storage import atomic
from ...storage.manifests import brief, read_object
from ...storage.reading import open_file
from ...text import listing
from ...weights.arrays import shape_of
from ..model import GPT2, Weights, assemble, check_declared, count_in
from . import checkpoint
from .names import OPENAI

HPARAMS, POINTER, PREFIX = "hparams.json", "checkpoint", "model.ckpt"
_SIZES = {"n_vocab": "vocabulary", "n_ctx": "context", "n_embd": "width", "n_head": "heads", "n_layer": "layers"}
# Settings of forks that change what the network computes, and that no weight's shape would give away.
_FOREIGN_SETTING = re.compile(r"activation|epsilon|scale|attention_type|rotary", re.IGNORECASE)


def tokenizer_files(model: GPT2, notes: list[str]) -> tokenizer.Files:
    if not (files := tokenizer.for_openai(model.tokenizer, model.config.vocabulary)):
        notes.append(
            "The tokenizer was not written: encoder.json and vocab.bpe hold only a byte-level BPE like GPT-2's."
        )
    elif unused := tokenizer.added_past(model.tokenizer, model.config.vocabulary):
        notes.append(f"encoder.json leaves out {listing(map(repr, unused))}, for which the model has no embedding.")
    return files


def write(model: GPT2, folder: Path) -> None:
    names = sorted((OPENAI.spell(name), name) for name in model.weights)
    arrays = ((spelled, model.array(name)) for spelled, name in names)
    checkpoint.write(folder / PREFIX, ((name, array[None] if name.endswith("/w") else array) for name, array in arrays))
    texts = {
        HPARAMS: json.dumps({key: getattr(model.config, name) for key, name in _SIZES.items()}, indent=2),
        POINTER: f'model_checkpoint_path: "{PREFIX}"\nall_model_checkpoint_paths: "{PREFIX}"',
    }
    for name, text in texts.items():
        atomic.write_durably(folder / name, f"{text}\n".encode())


def read(path: Path) -> GPT2:
    """From a folder, or from one checkpoint's index in it."""
    prefix = path.with_suffix("") if path.suffix == ".index" else _latest(path if path.is_dir() else path.parent)
    hparams = prefix.with_name(HPARAMS)
    settings = read_object(hparams)
    heads = count_in(settings, "n_head", hparams)
    if foreign := [brief(key) for key in settings if _FOREIGN_SETTING.search(key)]:
        raise RefusedError(f"{hparams} sets {listing(foreign)}, which OpenAI's GPT-2 does not have.")
    weights: Weights = {}
    for name, tensor in checkpoint.read(prefix, _without_optimiser).items():
        if name.endswith("/w") and (shape := shape_of(tensor))[:1] == (1,) and len(shape) == 3:
            tensor = StoredTensor(tensor.stored, tensor.dtype, shape[1:])
        weights[OPENAI.recognise(name)] = tensor
    model = assemble(weights, f"{prefix}.index", heads, OPENAI.spell)
    check_declared(model.config, settings, _SIZES, hparams)
    return model


def _without_optimiser(ranks: Mapping[str, int]) -> list[str]:
    """Counters are scalars, and a slot's name holds its weight's: model/wte/Adam_1, or Adam/model/wte/m."""
    weight = re.compile(r"model/(wte|wpe|(h\d+/\w+/c_\w+|h\d+/ln_\d|ln_f)/[wgb])[/_]")
    return [name for name, rank in ranks.items() if rank and not weight.search(name)]


def _latest(folder: Path) -> Path:
    """The checkpoint that the `checkpoint` file names. Its folder is ignored, since it is often another machine's."""
    if (folder / POINTER).is_file():
        text = open_file(folder / POINTER).data[:4096].decode("utf-8-sig", errors="replace")
        if match := re.search(r'^model_checkpoint_path:\s*"([^"\0]+)"', text, re.MULTILINE):
            return folder / PureWindowsPath(match[1]).name
    indexes = sorted(folder.glob("*.index"))
    if len(indexes) != 1:
        found = f"several: {listing(path.name for path in indexes)}. Name one" if indexes else "none"
        raise InputError(f"{folder} should hold one checkpoint's .index file, but holds {found}.")
    return indexes[0].with_suffix("")
