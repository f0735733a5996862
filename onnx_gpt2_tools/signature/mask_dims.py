"""The dims that an attention mask should declare: the tokens' batch, and a length that covers the cache too."""

from __future__ import annotations

from ..protos.types import Dims
from .roles import Input, Role, token_input, with_role


def mended_dims(mask: Input, inputs: list[Input]) -> dict[str, Dims] | None:
    """What the mask and the tokens should declare, or None if there are no tokens."""
    others = [port for port in inputs if port is not mask and len(port.dims or []) >= 2]
    tokens = token_input(others) or next(iter(with_role(others, Role.OTHER)), None)
    if tokens is None:
        return None
    token_dims = list(tokens.dims or [])
    mask_dims = list(mask.dims or [])
    token_dims[0] = token_dims[0] or "batch"
    mask_dims[0] = token_dims[0]
    caches = with_role(others, Role.CACHE)
    if caches:
        past = (caches[0].dims or [])[caches[0].past_axis]
        mask_dims[-1] = _total_length(mask_dims[-1], past, token_dims[1])
    return {tokens.name: token_dims, mask.name: mask_dims}


def _total_length(declared: int | str | None, past: int | str | None, length: int | str | None) -> int | str | None:
    if isinstance(past, int) and isinstance(length, int):
        return past + length
    if isinstance(declared, str) and declared not in (past, length):  # a name of its own is not wrong
        return declared
    past_term = "past" if past is None else past
    return f"{past_term} + {length or 'sequence'}"
