"""Passes that lower precision, within a budget."""

from ...rewriting.base import Pass
from .float16 import Float16
from .integers import Int4, Int8

PASSES: list[type[Pass]] = [Float16, Int8, Int4]
