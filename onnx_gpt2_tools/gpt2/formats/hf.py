"""Hugging Face's folder: config.json, and safetensors or PyTorch weights, sharded or not."""

from __future__ import annotations

import json
import re
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from ...errors import InputError, RefusedError
from ...inputs import tokenizer
from ...storage import atomic, repositories
from ...storage.manifests import brief, read_object, sibling
from ...storage.reading import open_file
from ...text import listing
from ...weights import safetensors
from ..model import GPT2, HEAD, TOKENS, Weights, assemble, check_declared, count_in, description, options_in

CONFIG, WEIGHTS, PICKLED = "config.json", "model.safetensors", "pytorch_model.bin"
GENERATION = "generation_config.json"
_SIZES = {
    "vocab_size": "vocabulary",
    "n_positions": "context",
    "n_embd": "width",
    "n_layer": "layers",
    "n_inner": "inner",
}
_ALIASES = {
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
}
_SAME_ACTIVATION = {
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast", "gelu_accurate"), "gelu_new"),
    "gelu_python": "gelu",
    "swish": "silu",
}
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)*(transformer\.)?")  # DataParallel's, torch.compile's, the head's
_MASK_BUFFER = re.compile(r"h\.\d+\.attn\.(masked_)?bias")


def download(repo: str) -> Path:
    folder = repositories.download(repo, [CONFIG, GENERATION, *tokenizer.NAMES])
    _settings(folder, repo)  # another architecture is refused before its weights are fetched
    for name in (WEIGHTS, PICKLED):
        stem, suffix = name.split(".")
        folder = repositories.download(repo, [name, f"{name}.index.json", f"{stem}-*-of-*.{suffix}"])
        if weights_file(folder):
            break
    return folder


def _settings(folder: Path, where: object) -> dict[str, Any]:
    if not (folder / CONFIG).exists():
        raise InputError(f"{where} has no {CONFIG}, and no weight gives the number of heads.")
    settings = {_ALIASES.get(key, key): value for key, value in read_object(folder / CONFIG).items()}
    if (kind := settings.get("model_type", "gpt2")) != "gpt2":
        raise RefusedError(f"{where} is not GPT-2: its {CONFIG} gives the model type {brief(kind)}.")
    if settings.get("is_causal") is False:
        raise RefusedError(f"{where} is not GPT-2: its {CONFIG} lets tokens see the future (is_causal is false).")
    if "AutoModel" in str(settings.get("auto_map")):
        raise RefusedError(f"{where} brings code of its own (auto_map in {CONFIG}), so it may not compute GPT-2.")
    return settings


def weights_file(folder: Path) -> Path | None:
    names = (WEIGHTS, f"{WEIGHTS}.index.json", PICKLED, f"{PICKLED}.index.json")
    return next((folder / name for name in names if (folder / name).exists()), None)


def read(path: Path) -> GPT2:
    """From a folder, or from one weights file in it."""
    folder = path if path.is_dir() else path.parent
    settings = _settings(folder, folder)
    file = weights_file(folder) if path.is_dir() or path.name == CONFIG else path
    if file is None:
        others = listing(sorted(other.name for other in folder.glob("*.safetensors")))
        hint = f" To use {others}, name it as the source." if others else ""
        raise InputError(f"{folder} has a {CONFIG}, but neither {WEIGHTS} nor {PICKLED}, whole or in shards.{hint}")
    weights = _parameters(file)
    if settings.get("tie_word_embeddings", True):
        if HEAD in weights and TOKENS not in weights:  # of two tied tensors, safetensors keeps either
            weights[TOKENS] = weights.pop(HEAD)
    elif HEAD not in weights:
        raise InputError(f"{folder / CONFIG} says that the head is untied, but {file} lacks {HEAD}.")
    options = options_in(settings)
    if isinstance(activation := options.get("activation"), str):
        options["activation"] = _SAME_ACTIVATION.get(activation, activation)
    model = assemble(weights, file, count_in(settings, "n_head", folder / CONFIG), **options)
    check_declared(model.config, settings, _SIZES, folder / CONFIG)
    generation = read_object(folder / GENERATION) if (folder / GENERATION).exists() else {}
    return replace(model, hf_config=settings, hf_generation=generation, paths=model.paths | {file.resolve()})


def _parameters(file: Path) -> Weights:
    """Under their names in the bare model, and without the causal masks that old checkpoints store."""
    weights: Weights = {}
    for stored_name, tensor in _stored(file).items():
        name = _WRAPPERS.sub("", stored_name)
        if name in weights:
            raise InputError(f"{file} holds {brief(name)} under two names.")
        if not _MASK_BUFFER.fullmatch(name):
            weights[name] = tensor
    return weights


def _stored(file: Path) -> Mapping[str, ir.TensorProtocol]:
    load: Callable[[Path], Mapping[str, ir.TensorProtocol]]
    load = safetensors.read if ".safetensors" in file.suffixes else _unpickled
    if file.suffix != ".json":
        return load(file)
    homes = read_object(file).get("weight_map")
    if not isinstance(homes, dict) or not all(isinstance(shard, str) for shard in homes.values()):
        raise InputError(f"{file} is damaged: it has no weight_map from names to files.")
    tensors: Weights = {}
    for shard in dict.fromkeys(homes.values()):
        sibling(file, shard)
        held = load(file.parent / shard)
        if strays := [brief(name) for name in held if homes.get(name) != shard]:
            raise InputError(f"{file} does not match {shard}, which holds {listing(strays)}.")
        tensors |= held
    if missing := [f"{brief(name)} in {shard}" for name, shard in homes.items() if name not in tensors]:
        raise InputError(f"{file} promises tensors that are not there: {listing(missing)}.")
    return tensors


def _unpickled(file: Path) -> Weights:
    """Only torch's weights-only loader is trusted with a pickle: it builds tensors and runs nothing else."""
    open_file(file)
    try:
        import torch
    except ImportError as error:
        raise InputError(
            f"{file} is a PyTorch pickle, which only torch reads safely. Install torch, or use safetensors."
        ) from error
    if torch.__version__ < "2.6":  # torch compares its version as a version
        raise InputError(f"{file} needs torch 2.6 or later: an older weights-only loader can be made to run code.")
    try:
        state = torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except Exception as error:  # pickle, zip and torch errors share no base class
        cause = re.search(r"Unsupported \w+:? [^.]*(\.\w+)*", str(error))
        detail = cause[0] if cause else str(error).partition("\n")[0][:200]
        raise InputError(f"{file} is damaged or holds more than tensors, and was not loaded: {detail}") from error
    if not isinstance(state, dict) or not all(isinstance(value, torch.Tensor) for value in state.values()):
        found = listing(map(brief, state)) if isinstance(state, dict) else f"a {type(state).__name__}"
        raise InputError(f"{file} is not a plain state dict: it holds {found}.")

    def as_tensor(value: Any) -> ir.Tensor:
        if value.dtype == torch.bfloat16:
            return ir.Tensor(value.view(torch.int16).numpy().view(ir.DataType.BFLOAT16.numpy()))
        return ir.Tensor(value.numpy())

    try:
        return {str(name): as_tensor(value.detach()) for name, value in state.items()}
    except (TypeError, RuntimeError) as error:
        raise RefusedError(f"{file} holds a quantised or sparse tensor: {error}") from error


def write(model: GPT2, folder: Path) -> None:
    config = model.config
    tied = model.head == TOKENS and model.hf_config.get("tie_word_embeddings", True)
    tensors = {f"transformer.{name}": tensor for name, tensor in model.weights.items() if name != HEAD}
    with atomic.durable(folder / WEIGHTS) as file:
        for _ in safetensors.write(file, tensors | ({} if tied else {HEAD: model.weights[model.head]})):
            pass
    usual = 50256 if config.vocabulary in tokenizer.GPT2_VOCABULARY else None
    end = tokenizer.end_of_text(model.tokenizer) if model.tokenizer else usual
    settings = {
        "bos_token_id": end,
        "eos_token_id": end,
        **model.hf_config,
        **{key: getattr(config, name) for key, name in _SIZES.items()},
        **{key: value for key, value in description(config).items() if key != "version"},
        "architectures": ["GPT2LMHeadModel"],
        "model_type": "gpt2",
        "tie_word_embeddings": bool(tied),
    }
    for name, content in ((CONFIG, settings), (GENERATION, model.hf_generation)):
        if content:
            atomic.write_durably(folder / name, json.dumps(content, indent=2, sort_keys=True).encode() + b"\n")
