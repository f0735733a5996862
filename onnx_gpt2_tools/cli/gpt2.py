"""Commands for GPT-2."""

from __future__ import annotations

import dataclasses
import json
import re
import sys
from typing import TYPE_CHECKING, Any

import click

from ..text import printable
from . import completion, terminal
from .bars import progress_bar
from .weights import extract, inject

if TYPE_CHECKING:
    from ..gpt2 import Generation, Score
    from ..gpt2.loading import LanguageModel

# What can drive a terminal or reorder a line. Tabs, joiners and odd spaces are part of generated text.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")

_tokenizer = click.option("--tokenizer", metavar="FOLDER_OR_ID", help="By default, the one beside the model.")
_engine = click.option(
    "--engine",
    type=click.Choice(["auto", "numpy"]),
    default="auto",
    help="auto, the default, runs an ONNX or TFLite file as it is, and other weights in ONNX Runtime.",
)
_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")


@click.command()
@click.argument("source", shell_complete=completion.files)
@click.option("--to", required=True, type=click.Choice(["onnx", "hf", "openai", "tfjs", "disco", "tflite"]))
@click.option(
    "-o", "--output", required=True, metavar="OUT", help="A folder for hf, openai and tfjs; otherwise a file."
)
@_tokenizer
@click.option("--cache/--no-cache", default=True, help="onnx: with the key/value cache (the default), or without.")
@click.option("--opset", type=int, help="onnx: from 11 to 23, the default.")
@click.option("--length", type=int, help="tflite: the fixed number of tokens that it reads.")
@click.option("--int8", is_flag=True, help="tflite: int8 weights, at a quarter of the size.")
def convert(source: str, to: str, output: str, **options: Any) -> None:
    """Move GPT-2's weights to another format, and check the result.

    SOURCE is a hub id, a Hugging Face, OpenAI or TensorFlow.js folder, an ONNX, DISCO or TFLite file, or
    hf://OWNER/REPO/PATH.onnx.
    """
    from .. import gpt2

    conversion = gpt2.convert(source, to, output, notify=terminal.progress, **options)
    for line in (*conversion.checks, *conversion.notes, f"Wrote {output}"):
        terminal.result(line)


@click.command()
@click.argument("source", shell_complete=completion.files)
@click.argument("prompt")
@click.option("-n", "--tokens", type=int, help="The most new tokens. By default 40, or as many as fit.")
@click.option("--chat", is_flag=True, help="Answer PROMPT as a message, through the tokenizer's chat template.")
@click.option("--temperature", type=float, help="Sample, at this temperature.")
@click.option("--top-k", type=int, help="Sample from this many of the likeliest tokens.")
@click.option("--top-p", type=float, help="Sample from the likeliest tokens that together have this chance.")
@click.option("--seed", type=int, help="Make sampling repeatable.")
@_tokenizer
@_engine
@_json
def generate(source: str, prompt: str, tokenizer: str | None, engine: str, as_json: bool, **options: Any) -> None:
    """Continue a text, greedily unless told to sample.

    SOURCE is any causal language model in ONNX, with or without a cache, or a GPT-2 that `convert` reads.
    """
    from .. import gpt2

    model = gpt2.load(source, tokenizer, engine, terminal.progress)
    if as_json:
        fields = dataclasses.asdict(gpt2.generate(model, prompt, **options))
        hint = fields.pop("hint")
        click.echo(json.dumps(fields))
    else:
        hint = _stream(model, prompt, options).hint
    if hint:
        terminal.progress(hint)


def _stream(model: LanguageModel, prompt: str, options: dict[str, Any]) -> Generation:
    from .. import gpt2

    continues_on_screen = sys.stdout.isatty() and not options["chat"]  # a pipe gets the new text alone
    lead = [prompt] if continues_on_screen else []

    def show(text: str) -> None:
        text = lead.pop() + text if lead else text
        click.echo(_CONTROLS.sub(lambda match: printable(match[0]), text), nl=False)

    result = gpt2.generate(model, prompt, stream=show, **options)
    show("\n")
    ending = ", to the end of the text" if result.stop_reason == "end_of_text" else ""
    terminal.progress(f"{len(result.token_ids)} tokens{ending}, at {result.tokens_per_second:.1f} a second")
    return result


@click.command()
@click.argument("source", shell_complete=completion.files)
@click.argument("other", required=False)
@click.option("--data", required=True, metavar="FILE", help="HellaSwag's rows, as JSON Lines or a JSON array.")
@click.option("--rule", type=click.Choice(["lm-eval", "llm.c", "disco"]), default="lm-eval", show_default=True)
@click.option("--limit", type=int, metavar="N", help="Score only the first N rows.")
@_tokenizer
@_engine
@_json
def hellaswag(
    source: str, other: str | None, tokenizer: str | None, engine: str, as_json: bool, **options: Any
) -> None:
    """Score GPT-2 on HellaSwag.

    SOURCE is anything that `convert` reads. With a second model, OTHER, the rows on which they disagree are listed.
    """
    from ..gpt2 import load, scoring

    names = [source] if other is None else [source, other]
    data_rows = scoring.checked_rows(**options)
    models = [load(name, tokenizer, engine, terminal.progress) for name in names]
    for model in models[1:]:
        scoring.questions_for(model, data_rows, options["rule"])  # fail now, and not after the first model's run
    scores = [_score(models.pop(0), **options) for _ in names]
    first, last = scores[0], scores[-1]
    rows: list[dict[str, Any]] = [
        {"row": row, "line": first.lines[row], "label": first.labels[row], "choices": [s.choices[row] for s in scores]}
        for row in first.disagreements(last)
    ]
    if as_json:
        click.echo(
            json.dumps(first.to_dict() | ({} if other is None else {"other": last.to_dict(), "disagreements": rows}))
        )
        return
    terminal.table(
        ["model", "rule", "rows", "acc", "acc_norm"],
        [
            [name, score.rule, len(score.labels), _percent(score, score.acc), _percent(score, score.acc_norm)]
            for name, score in zip(names, scores)
        ],
        right=["rows"],
    )
    if other is not None:
        terminal.result(f"\nThey disagree on {len(rows)} of {len(first.labels)} rows.")
    if rows:
        cells = [[row["line"], row["label"], *row["choices"]] for row in rows]
        terminal.table(["line", "label", "first", "second"], cells)


def _score(model: LanguageModel, **options: Any) -> Score:
    from .. import gpt2

    with progress_bar("HellaSwag") as update:

        def show(score: Score, total: int) -> None:
            done = len(score.labels)
            update(done, total, f"{done}/{total}  acc {score.acc:.2%}  acc_norm {score.acc_norm:.2%}")

        return gpt2.hellaswag(model, progress=show, **options)


def _percent(score: Score, accuracy: float) -> str:
    return f"{accuracy:.2%} ± {score.standard_error(accuracy):.2%}"


COMMANDS: list[click.Command] = [extract, inject, convert, generate, hellaswag]
