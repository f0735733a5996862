"""The `inspect` command."""

from __future__ import annotations

import json
from typing import Any

import click

from ..text import byte_size, listing
from . import completion, terminal
from .findings import targets_option


@click.command("inspect")
@click.argument("model", shell_complete=completion.files)
@targets_option("Say whether it is right in this runtime")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def inspect_command(model: str, targets: tuple[str, ...], as_json: bool) -> None:
    """Describe MODEL, say what is wrong with it, and give the command that mends it."""
    from ..inspection import inspect_model

    if as_json:
        return click.echo(json.dumps(inspect_model(model, targets), indent=2))
    found = inspect_model(model, targets, described=lambda description: _show(_description(description)))
    _show(_findings(found))
    for offer in found["offers"]:
        terminal.result(f"\n{offer['text']}\n  {offer['command']}")
    if found["command"]:
        terminal.result(f"\nTo mend it:\n  {found['command']}")


def _show(sections: dict[str, list[str]]) -> None:
    for heading, lines in sections.items():
        for index, line in enumerate(lines):
            terminal.result(f"{'' if index else heading:<14}{' '.join(line.splitlines())}")


def _description(found: dict[str, Any]) -> dict[str, list[str]]:
    architecture = dict(found["architecture"] or {"name": "not recognised"})
    name = architecture.pop("name")
    opsets = [f"{domain} {version}" for domain, version in found["opsets"].items()]
    return {
        "producer": [found["producer"] or "not stated"],
        "opsets": [", ".join([*opsets, f"IR {found['ir_version']}"])],
        "architecture": [", ".join([name, *(f"{key} {value:,}" for key, value in architecture.items())])],
        "inputs": [f"{name}: {kind}" for name, kind in found["inputs"].items()],
        "outputs": [f"{name}: {kind}" for name, kind in found["outputs"].items()],
        "nodes": [f"{found['nodes']:,}: " + listing((f"{op} {count:,}" for op, count in found["ops"].items()), 40)],
        "weights": [f"{found['parameters']:,} parameters, {byte_size(found['weight_bytes'])}", *found["external_data"]],
        "largest": [
            f"{weight['name']}: {weight['dtype']}{weight['shape']}, {byte_size(weight['bytes'])}"
            for weight in found["largest_weights"]
        ],
    }


def _findings(found: dict[str, Any]) -> dict[str, list[str]]:
    return {
        "targets": [tried["text"] for tried in found["targets"] if tried["is_right"] is not False],
        "diagnosis": [finding["text"] for finding in found["findings"]] or ["Nothing to mend."],
    }
