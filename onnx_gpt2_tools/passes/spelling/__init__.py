"""Exact ways to write a model otherwise, for a runtime that refuses it or gets it wrong. None knows any runtime.

A *spelling* rewrites one node, and a *declaration* changes what the model says about itself. `--for` tries them until
its target runs the model rightly, and `spell-out` applies spellings by name.
"""

from .catalogue import spellings_of
from .declarations import DECLARATIONS, Declaration
from .number_types import without_float16
from .picking import crop_by_slice
from .spell_out import SpellOut
from .spelling import Spelling, everywhere, respell

__all__ = [
    "DECLARATIONS",
    "Declaration",
    "SpellOut",
    "Spelling",
    "crop_by_slice",
    "everywhere",
    "respell",
    "spellings_of",
    "without_float16",
]
