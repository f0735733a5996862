"""The names that values declare for their free dims. A name may be a formula of others, as "past + sequence" is."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

import onnx_ir as ir

_OPERATOR = re.compile(r"[-+*/(]")
_TERM = re.compile(r"(?<![\w.])[^\W\d][\w.]*(?![\w.(])")  # neither a number nor a function, such as Max(


def dim_name(dim: object) -> str | None:
    """None for a size, and for the question mark that some exporters write in the place of a name."""
    name = dim.value if isinstance(dim, ir.SymbolicDim) else None
    return None if name in (None, "", "?") else str(name)


def is_formula(name: str) -> bool:
    return _OPERATOR.search(name) is not None


def dim_names(values: Iterable[ir.Value]) -> list[str]:
    """Each once, with the terms of formulas."""
    names = dict.fromkeys(name for value in values for dim in value.shape or () if (name := dim_name(dim)))
    terms = [term for name in names if is_formula(name) for term in _TERM.findall(name)]
    return list(names | dict.fromkeys(terms))


def rename_dims(values: Iterable[ir.Value], names: Mapping[str, str]) -> None:
    """All at once, so that two names can swap."""

    def renamed(name: str) -> str:
        if name in names or not is_formula(name):
            return names.get(name, name)
        return _TERM.sub(lambda term: names.get(term[0], term[0]), name)

    for value in dict.fromkeys(values):
        for axis, dim in enumerate(list(value.shape or ())):
            if (name := dim_name(dim)) and renamed(name) != name:
                assert value.shape is not None
                value.shape = value.shape.copy(frozen=False)
                value.shape[axis] = renamed(name)
