"""What each promise obliges a pass to. A file here that defines a Contract for a Promise is found by itself."""

from __future__ import annotations

import importlib
import pkgutil

from ...promise import Promise
from .base import CONTRACTS, Contract


def contract_for(promise: Promise) -> type[Contract]:
    """That of the promise's own class, or else of its nearest base."""
    if type(promise) not in CONTRACTS:  # the others are imported only when they are needed
        for module in pkgutil.iter_modules(__path__):
            importlib.import_module(f"{__name__}.{module.name}")
    return next(CONTRACTS[kind] for kind in type(promise).__mro__ if kind in CONTRACTS)
