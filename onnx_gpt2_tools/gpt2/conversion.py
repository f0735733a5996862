"""`convert`: read GPT-2 in one format, write it in another, and check the result before it takes its place."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import onnx_ir as ir

from ..errors import InputError, MismatchError, RefusedError
from ..storage import atomic
from ..storage.reading import PathLike
from ..text import listing, suggestion
from . import checks, placing
from . import tokenizer as tokenizers
from .formats import disco, hf, onnx_writing, openai, sources, tfjs, tflite_writing
from .model import GPT2, Config

FORMATS = ("onnx", "hf", "openai", "tfjs", "disco", "tflite")


@dataclass
class Conversion:
    config: Config
    path: Path
    checks: list[str] = field(default_factory=list)  # what was shown of the result
    notes: list[str] = field(default_factory=list)
    int8_agreement: float | None = None  # how often int8 and float find the same token likeliest


def convert(
    source: PathLike | GPT2,
    to: str,
    output: PathLike,
    *,
    tokenizer: PathLike | None = None,
    cache: bool = True,
    opset: int | None = None,
    length: int | None = None,
    int8: bool = False,
    notify: Callable[[str], None] = lambda _: None,
) -> Conversion:
    """`cache` and `opset` are for ONNX, `length` and `int8` for TFLite. `notify` hears of each stage."""
    _check_options(to, cache, opset, length, int8)
    if to not in placing.FOLDERS and str(output).endswith(("/", os.sep)):
        raise InputError(f"Cannot write {output}: --to {to} writes a file, so name one.")
    opset, length = opset or onnx_writing.OPSET, length or 0
    target = Path(output).resolve() if to in placing.FOLDERS else Path(output)
    placing.check_target(target, to, [])
    model, inputs = _read(source, tokenizer, notify)
    placing.check_target(target, to, inputs)
    result = Conversion(model.config, Path(output), notes=list(model.notes))
    _check_expressible(model, to, length, int8, result.notes)
    notify(f"Writing {output}")
    with atomic.staged(target) as folder:
        folder.mkdir()
        draft = folder if to in placing.FOLDERS else folder / target.name
        match to:
            case "onnx":
                onnx_writing.write(model, draft, cache, opset)
            case "tflite":
                tflite_writing.write(model, draft, length, int8)
            case _:
                {"hf": hf, "openai": openai, "tfjs": tfjs, "disco": disco}[to].write(model, draft)
        _write_tokenizer(model, to, folder, result.notes)
        notify("Checking the result")
        _check_result(model, to, draft, length, int8, result)
        if to in placing.FOLDERS:
            placing.place_folder(draft, target)
        else:
            placing.place_file(draft, target, inputs)
    return result


def _check_options(to: str, cache: bool, opset: int | None, length: int | None, int8: bool) -> None:
    if to not in FORMATS:
        raise InputError(f"There is no format {to!r}.{suggestion(to, FORMATS)} Choose from {listing(FORMATS, 9)}.")
    if to != "onnx" and (not cache or opset is not None):
        raise InputError("--opset and --no-cache go with --to onnx.")
    if to != "tflite" and (int8 or length is not None):
        raise InputError("--length and --int8 go with --to tflite.")
    if to == "tflite" and length is None:
        raise InputError("A TFLite model reads a fixed number of tokens. Choose it with --length, such as --length 64.")
    if opset is not None:
        onnx_writing.check(opset)


def _read(source: PathLike | GPT2, tokenizer: PathLike | None, notify: Callable[[str], None]) -> tuple[GPT2, set[Path]]:
    """The model, and the files that it came from."""
    if isinstance(source, GPT2):
        model, inputs = source, set(source.paths)
    else:
        notify(f"Reading {source}")
        found = sources.recognise(source)
        model = found.read() if tokenizer is None else found.weights()
        inputs = {*placing.source_files(found.format, Path(found.place)), *model.paths}
        notify(f"Found GPT-2 in {found.format} form: {model.config}")
    if tokenizer is not None:
        model = replace(model, tokenizer=tokenizers.named(tokenizer))
        tokenizers.check_fit(model.tokenizer, model.config.vocabulary)
    return model, inputs


def _check_expressible(model: GPT2, to: str, length: int, int8: bool, notes: list[str]) -> None:
    if to in ("openai", "disco"):
        (openai if to == "openai" else disco).check(model)
    elif to == "tflite":
        tflite_writing.check(model, length, int8)
    others = {tensor.dtype for tensor in model.weights.values()} - {ir.DataType.FLOAT}
    if to != "hf" and ir.DataType.DOUBLE in others:
        raise RefusedError(f"The weights are float64, and {to} is written as float32, which would round them.")
    usual_stop = tokenizers.end_of_text(model.tokenizer) if model.tokenizer else None
    own_stops = [each for each in model.stop_tokens if each != usual_stop and each < model.config.vocabulary]
    if to != "hf" and model.tokenizer and own_stops:
        notes.append(f"{to} has no place for eos_token_id {listing(own_stops)}, which is not the tokenizer's.")
    if to != "hf" and others:
        notes.append(f"The {listing(sorted(each.name.lower() for each in others))} weights became float32, exactly.")


def _write_tokenizer(model: GPT2, to: str, folder: Path, notes: list[str]) -> None:
    if to not in placing.FOLDERS:
        if model.tokenizer:
            notes.append("A single file has no place for the tokenizer. Keep it beside the file, or use --tokenizer.")
        return
    files = tokenizers.for_openai(model.tokenizer, model.config.vocabulary) if to == "openai" else model.tokenizer
    if not model.tokenizer:
        notes.append(
            f"The source has no tokenizer, so none was written. GPT-2's is --tokenizer {tokenizers.GPT2_ON_HUB}."
        )
    elif not files:
        notes.append(
            "The tokenizer was not written: encoder.json and vocab.bpe hold only a byte-level BPE like GPT-2's."
        )
    elif to == "openai" and (unused := tokenizers.added_past(model.tokenizer, model.config.vocabulary)):
        notes.append(f"encoder.json leaves out {listing(map(repr, unused))}, for which the model has no embedding.")
    for name, content in files.items():
        with atomic.durable(folder / name) as file:
            file.write(content)


def _check_result(model: GPT2, to: str, draft: Path, length: int, int8: bool, result: Conversion) -> None:
    if int8:
        result.checks.append(checks.int8_weights(model, draft))
        result.int8_agreement, finding = checks.int8_agreement(model, draft, length)
        result.checks.append(finding)
        return
    run = [checks.onnx_logits(model, draft)] if to == "onnx" else []
    run += [checks.tflite_logits(model, draft, length)] if to == "tflite" else []
    try:
        written = sources.Source(to, draft).weights()
    except (InputError, RefusedError) as error:
        raise MismatchError(f"The result cannot be read back, so nothing was written: {error}") from error
    result.checks += [checks.same_model(model, written, widened=to != "hf"), *run]
