"""All that is particular to GPT-2: its weights in each format, generation and scoring."""

from .conversion import Conversion, convert
from .formats.sources import read
from .generation import Generation, generate
from .loading import LanguageModel, load
from .model import GPT2, Config
from .scoring import Score, hellaswag

__all__ = [
    "GPT2",
    "Config",
    "Conversion",
    "Generation",
    "LanguageModel",
    "Score",
    "convert",
    "generate",
    "hellaswag",
    "load",
    "read",
]
