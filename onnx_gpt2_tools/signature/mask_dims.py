"""The dims that an attention mask should declare."""

from __future__ import annotations

from .roles import Dims, Input, Role, token_input, with_role


def mended_dims(mask: Input, inputs: list[Input]) -> dict[str, Dims] | None:
    """What the mask and the tokens should declare, or None if there are no tokens."""
    others = [input_ for input_ in inputs if input_ is not mask and len(input_.dims or []) >= 2]
    tokens = token_input(others) or next(iter(with_role(others, Role.OTHER)), None)
    if tokens is None:
        return None
    token_dims, dims = list(tokens.dims or []), list(mask.dims or [])
    dims[0] = token_dims[0] = token_dims[0] or "batch"
    if cache := next(iter(with_role(others, Role.CACHE)), None):
        past, length = (cache.dims or [])[cache.past_axis], token_dims[1]
        if isinstance(past, int) and isinstance(length, int):
            dims[-1] = past + length
        elif isinstance(dims[-1], int) or dims[-1] in (None, length, past):  # a name of its own is not wrong
            dims[-1] = f"{'past' if past is None else past} + {length or 'sequence'}"
    return {tokens.name: token_dims, mask.name: dims}
