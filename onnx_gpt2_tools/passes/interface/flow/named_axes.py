"""Reads a pass's option that names inputs, each as NAME or NAME.AXIS."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from ....errors import InputError
from ....signature.roles import Input
from ....text import listing, suggestion

_Default = TypeVar("_Default", bound=int | None)


def named_axes(
    pass_name: str, texts: Sequence[str], ports: list[Input], default: Callable[[Input], _Default]
) -> Iterator[tuple[str, int | _Default]]:
    """Each input's name, and its axis counted from the front. `default` gives the axis where none is named."""
    by_name = {port.name: port for port in ports}
    for text in texts:
        with_axis = None if text in by_name else re.fullmatch(r"(.+)\.(-?\d+)", text)  # a name may end in a number
        name = with_axis[1] if with_axis else text
        if name not in by_name:
            raise InputError(f"The model has no input {name!r}, only {listing(by_name)}.{suggestion(name, by_name)}")
        axis = int(with_axis[2]) if with_axis else default(by_name[name])
        if axis is None:
            yield name, axis
            continue
        rank = len(by_name[name].sizes)
        if not -rank <= axis < rank:
            raise InputError(f"{pass_name}: {name!r} has {rank} dims, and so no axis {axis}.")
        yield name, axis % rank
