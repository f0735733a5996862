"""The `inspect` command."""

from __future__ import annotations

import json

import click

from ..text import byte_size, listing
from . import terminal


@click.command("inspect")
@click.argument("model")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def inspect_command(model: str, as_json: bool) -> None:
    """Describe MODEL, say what is wrong with it, and give the command that mends it."""
    from ..inspection import inspect_model

    found = inspect_model(model)
    if as_json:
        return click.echo(json.dumps(found, indent=2))
    architecture = dict(found["architecture"] or {"name": "not recognised"})
    sections = {
        "producer": [found["producer"] or "not stated"],
        "opsets": [
            ", ".join(
                [*(f"{domain} {version}" for domain, version in found["opsets"].items()), f"IR {found['ir_version']}"]
            )
        ],
        "architecture": [
            ", ".join([architecture.pop("name"), *(f"{key} {value:,}" for key, value in architecture.items())])
        ],
        "inputs": [f"{name}: {kind}" for name, kind in found["inputs"].items()],
        "outputs": [f"{name}: {kind}" for name, kind in found["outputs"].items()],
        "nodes": [f"{found['nodes']:,}: " + listing((f"{op} {count:,}" for op, count in found["ops"].items()), 40)],
        "weights": [f"{found['parameters']:,} parameters, {byte_size(found['weight_bytes'])}", *found["external_data"]],
        "largest": [
            f"{each['name']}: {each['dtype']}{each['shape']}, {byte_size(each['bytes'])}"
            for each in found["largest_weights"]
        ],
        "diagnosis": [finding["text"] for finding in found["findings"]] or ["Nothing to mend."],
    }
    for heading, lines in sections.items():
        for index, line in enumerate(lines):
            terminal.result(f"{'' if index else heading:<14}{' '.join(line.splitlines())}")
    if found["command"]:
        terminal.result(f"\nTo mend it:\n  {found['command']}")
