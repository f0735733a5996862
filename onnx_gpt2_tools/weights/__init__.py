"""Weights out of any ONNX model, and back in."""

from .transfer import Injection, extract, inject

__all__ = ["Injection", "extract", "inject"]
