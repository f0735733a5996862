"""Passes that change what a model takes, gives or declares."""

from ...rewriting.base import Pass
from .attention_mask import AttentionMask
from .batch import DynamicBatch
from .cache import AddCache
from .cut import Cut
from .inputs import Int32Inputs, Rename
from .last_token import LastToken
from .static_shapes import StaticShapes

PASSES: list[type[Pass]] = [AttentionMask, DynamicBatch, AddCache, StaticShapes, Cut, LastToken, Rename, Int32Inputs]
