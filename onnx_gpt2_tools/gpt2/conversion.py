"""`convert`: read GPT-2 in one format, write it in another, and check the result before it takes its place."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import onnx_ir as ir

from ..adapters.sources import ModelSource, label
from ..errors import InputError, MismatchError, RefusedError
from ..inputs import tokenizer as tokenizers
from ..storage import atomic
from ..storage.reading import PathLike
from ..text import listing, suggestion
from . import checks, placing
from .formats import onnx_writing, sources
from .formats.registry import FORMATS, Format, FormatOptions
from .model import GPT2, Config


@dataclass
class Conversion:
    config: Config
    path: Path
    checks: list[str] = field(default_factory=list)  # what was shown of the result
    notes: list[str] = field(default_factory=list)
    int8_agreement: float | None = None  # how often int8 and float find the same token likeliest


def convert(
    source: ModelSource | GPT2,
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
    given = {"--opset": opset is not None, "--no-cache": not cache, "--length": length is not None, "--int8": int8}
    format_ = _chosen_format(to, given)
    if opset is not None:
        onnx_writing.check(opset)
    if not format_.folder and str(output).endswith(("/", os.sep)):
        raise InputError(f"Cannot write {output}: --to {to} writes a file, so name one.")
    options = FormatOptions(cache, opset or onnx_writing.OPSET, length or 0, int8)
    target = Path(output).resolve() if format_.folder else Path(output)
    placing.check_target(target, format_.folder, [])
    model, inputs = _read(source, tokenizer, notify)
    placing.check_target(target, format_.folder, inputs)
    format_.check(model, options)
    result = Conversion(model.config, Path(output), notes=[*model.notes, *_losses(model, format_)])
    notify(f"Writing {output}")
    with atomic.staged(target) as folder:
        folder.mkdir()
        draft = folder if format_.folder else folder / target.name
        format_.write(model, draft, options)
        _write_tokenizer(model, format_, folder, result.notes)
        notify("Checking the result")
        _check_result(model, format_, draft, options, result)
        if format_.folder:
            placing.place_folder(draft, target)
        else:
            placing.place_file(draft, target, inputs)
    return result


def _chosen_format(to: str, given: dict[str, bool]) -> Format:
    """The format of this name, if the flags that were given are its own."""
    if to not in FORMATS:
        raise InputError(f"There is no format {to!r}.{suggestion(to, FORMATS)} Choose from {listing(FORMATS, 9)}.")
    for name, other in FORMATS.items():
        if name != to and any(given[flag] for flag in other.flags):
            raise InputError(f"{' and '.join(other.flags)} go with --to {name}.")
    if "--length" in FORMATS[to].flags and not given["--length"]:
        raise InputError("A TFLite model reads a fixed number of tokens. Choose it with --length, such as --length 64.")
    return FORMATS[to]


def _read(
    source: ModelSource | GPT2, tokenizer: PathLike | None, notify: Callable[[str], None]
) -> tuple[GPT2, set[Path]]:
    """The model, and the files that it came from."""
    if isinstance(source, GPT2):
        model = source
        inputs = set(source.paths)
    else:
        notify(f"Reading {label(source)}")
        found = sources.recognise(source)
        model = found.read() if tokenizer is None else found.weights()
        files = placing.source_files(found.format.folder, Path(found.home)) if found.home else []
        inputs = {*files, *model.paths}
        notify(f"Found GPT-2 in {found.format.name} form: {model.config}")
    if tokenizer is not None:
        model = replace(model, tokenizer=tokenizers.named(tokenizer))
        tokenizers.check_fit(model.tokenizer, model.config.vocabulary)
    return model, inputs


def _losses(model: GPT2, format_: Format) -> Iterator[str]:
    """Notes on what the format does not keep. A loss that would change the weights' values is refused."""
    if format_.lossless:
        return
    others = {tensor.dtype for tensor in model.weights.values()} - {ir.DataType.FLOAT}
    if ir.DataType.DOUBLE in others:
        raise RefusedError(
            f"The weights are float64, and {format_.name} is written as float32, which would round them."
        )
    if model.tokenizer:
        usual = tokenizers.end_of_text(model.tokenizer)
        if own := [stop for stop in model.stop_tokens if stop != usual and stop < model.config.vocabulary]:
            yield f"{format_.name} has no place for eos_token_id {listing(own)}, which is not the tokenizer's."
    if others:
        yield f"The {listing(sorted(dtype.name.lower() for dtype in others))} weights became float32, exactly."


def _write_tokenizer(model: GPT2, format_: Format, folder: Path, notes: list[str]) -> None:
    if format_.folder and model.tokenizer:
        for name, content in format_.folder.tokenizer(model, notes).items():
            atomic.write_durably(folder / name, content)
    elif format_.folder:
        notes.append(
            f"The source has no tokenizer, so none was written. GPT-2's is --tokenizer {tokenizers.GPT2_ON_HUB}."
        )
    elif model.tokenizer:
        notes.append("A single file has no place for the tokenizer. Keep it beside the file, or use --tokenizer.")


def _check_result(model: GPT2, format_: Format, draft: Path, options: FormatOptions, result: Conversion) -> None:
    if options.int8:
        result.checks.append(checks.int8_weights(model, draft))
        result.int8_agreement, finding = checks.int8_agreement(model, draft, options.length)
        result.checks.append(finding)
        return
    run = [format_.check_logits(model, draft, options)] if format_.check_logits else []
    try:
        written = format_.read(draft)
    except (InputError, RefusedError) as error:
        raise MismatchError(f"The result cannot be read back, so nothing was written: {error}") from error
    result.checks += [checks.same_model(model, written, widened=not format_.lossless), *run]
