"""OpenCV's dnn module."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


class Backend:
    title = "OpenCV"
    install = "In the project's folder, run: pip install '.[opencv]'"

    def __init__(self) -> None:
        import cv2

        self._cv2: Any = cv2
        self.version = cv2.__version__

    def load(self, model: Any) -> Callable[[dict[str, Any]], dict[str, Any]]:
        if model.threads:
            self._cv2.setNumThreads(model.threads)
        net = self._cv2.dnn.readNetFromONNX(model.path)

        def run(feed: dict[str, Any]) -> dict[str, Any]:
            for name, value in feed.items():
                net.setInput(self._matrix(value), name)
            return dict(zip(model.outputs, net.forward(model.outputs)))

        return run

    def _matrix(self, array: Any) -> Any:
        """OpenCV would take the last of three dims for a picture's channels."""
        return self._cv2.Mat(array, wrap_channels=False) if array.ndim > 2 else array
