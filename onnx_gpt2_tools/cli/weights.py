"""Commands for the weights of any model."""

from __future__ import annotations

import click

from . import completion, terminal
from .bars import progress_bar


@click.command()
@click.argument("model", shell_complete=completion.files)
@click.option("-o", "--output", required=True, metavar="WEIGHTS", help="A .jsonl, .npz or .safetensors file.")
@click.option(
    "--only", multiple=True, metavar="PATTERN", help="Just the names that match, such as '*.bias'. Repeatable."
)
def extract(model: str, output: str, only: tuple[str, ...]) -> None:
    """Write a model's initializers to a weights file, exactly."""
    from .. import weights

    with progress_bar("Extracting") as update:
        names = weights.extract(model, output, only, update)
    terminal.result(f"Wrote {len(names)} tensor{'s' * (len(names) != 1)} to {output}")


@click.command()
@click.argument("model", shell_complete=completion.files)
@click.argument("file", metavar="WEIGHTS")
@click.option("-o", "--output", required=True, metavar="OUT", help="The model to write.")
def inject(model: str, file: str, output: str) -> None:
    """Put the tensors of a weights file into a model, by name.

    WEIGHTS is a .jsonl, .npz or .safetensors file. If any tensor does not fit, nothing is written.
    """
    from .. import weights

    injection = weights.inject(model, file, output)
    for verb, names in (("Replaced", injection.replaced), ("Left", injection.left)):
        terminal.result("\n  ".join([f"{verb} {len(names)}{':' if names else '.'}", *names]))
    terminal.result(f"Wrote {output}")
