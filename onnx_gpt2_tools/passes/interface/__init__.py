"""Passes that change what a model takes, gives or declares."""

from ...rewriting.base import Pass
from .attention_mask import AttentionMask
from .cut import Cut
from .static_shapes import StaticShapes

PASSES: list[type[Pass]] = [AttentionMask, StaticShapes, Cut]
