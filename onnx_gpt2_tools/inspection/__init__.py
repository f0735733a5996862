"""What a model is, what is wrong with it, and what it could gain. It need not load in a runtime."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any

from ..adapters.sources import ModelSource, label, open_model
from ..runtime.target import parse_targets
from ..storage.reading import load_damaged
from .description import describe

FORMAT_VERSION = 1


def inspect_model(
    source: ModelSource,
    targets: str | Sequence[str] = (),
    *,
    described: Callable[[dict[str, Any]], None] = lambda description: None,
) -> dict[str, Any]:
    """What `onnx-gpt2 inspect --json` prints. `described` gets the part that needs no trials, once it is known."""
    named_targets = parse_targets(targets)
    is_file = isinstance(source, str | os.PathLike)
    snapshot, damage = load_damaged(source) if is_file else (open_model(source), [])
    description = {"format_version": FORMAT_VERSION, "model": label(source), **describe(snapshot)}
    described(description)

    from .prescription import prescribe  # it takes longer to import than the description to make

    return description | prescribe(snapshot, damage, str(source) if is_file else "MODEL", named_targets)
