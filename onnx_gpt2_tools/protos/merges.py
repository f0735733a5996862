"""The record, in an initializer's metadata, of those that were merged into it, which `inject` needs."""

from __future__ import annotations

import json
from collections.abc import Mapping

KEY = "onnx_gpt2_tools.merged"
UNNAMED = ""  # stands for constants whose names were not worth keeping
Merged = dict[str, bool]  # each name, and whether that tensor was the transpose of this one


def read(metadata: Mapping[str, str]) -> Merged:
    """A record that cannot be read still says that something was merged."""
    try:
        record = json.loads(metadata.get(KEY, "{}"))
    except ValueError:
        record = None
    return record if isinstance(record, dict) else {UNNAMED: False}


def written(merged: Merged) -> dict[str, str]:
    return {KEY: json.dumps(merged, separators=(",", ":"))}
