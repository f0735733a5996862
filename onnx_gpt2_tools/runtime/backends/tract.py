"""tract."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any


class Backend:
    title = "tract"
    install = "In the project's folder, run: pip install '.[tract]'"

    def __init__(self) -> None:
        os.environ["RUST_BACKTRACE"] = "0"  # it would be part of each error's message
        import tract

        self._tract = tract
        self.version = tract.version()

    def load(self, model: Any) -> Callable[[dict[str, Any]], dict[str, Any]]:
        loaded = self._tract.onnx().load(model.path)
        inputs = [loaded.input_name(index) for index in range(loaded.input_count())]  # it takes them by position
        runnable = loaded.into_model().into_runnable()

        def run(feed: dict[str, Any]) -> dict[str, Any]:
            if lost := feed.keys() - inputs:
                raise ValueError(f"tract takes {min(lost)!r} for a constant, since it has a default")
            results = runnable.run([feed[name] for name in inputs])
            return {name: result.to_numpy() for name, result in zip(model.outputs, results)}

        return run
