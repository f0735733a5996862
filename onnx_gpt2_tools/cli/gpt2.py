"""Commands for weights and for GPT-2."""

import click

COMMANDS: list[click.Command] = []
