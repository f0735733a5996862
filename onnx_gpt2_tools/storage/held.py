"""A model that a library call hands back, and that any other call takes."""

from __future__ import annotations

from functools import cached_property

import onnx

from . import writing
from .reading import PathLike
from .snapshot import Snapshot


class HeldModel:
    """Its untouched weights still lie in the input's files until it is saved or read."""

    _snapshot: Snapshot

    @cached_property
    def model(self) -> onnx.ModelProto:
        """A self-contained copy, with every weight in memory. Editing it does not change what `save` writes."""
        return self._snapshot.to_proto()

    def save(self, path: PathLike, external_data: bool | None = None) -> None:
        """Write atomically. By default, weights go to `PATH.data` if the input had external data, or past 2 GB."""
        writing.save(self._snapshot, path, external_data)


def snapshot_of(held: HeldModel) -> Snapshot:
    held._snapshot.check_files_unchanged()
    return held._snapshot
