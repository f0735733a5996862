"""Finds a model's attention mask, and the dims that it should declare."""

from __future__ import annotations

from .roles import Dims, Input, Role, token_input

USUAL_NAMES = ("attention_mask", "input_mask", "attn_mask", "mask", "padding_mask", "att_mask")


def find_mask(inputs: list[Input]) -> Input | None:
    by_name = {str(each.name).lower().removesuffix(":0"): each for each in inputs}
    others = [each for name, each in by_name.items() if "mask" in name and each.role is Role.MASK]
    return next((by_name[name] for name in USUAL_NAMES if name in by_name), others[0] if len(others) == 1 else None)


def mended_dims(mask: Input, inputs: list[Input]) -> dict[str, Dims] | None:
    """What the mask and the tokens should declare, or None if there are no tokens."""
    others = [each for each in inputs if each is not mask and len(each.dims or []) >= 2]
    tokens = token_input(others) or next((each for each in others if each.role is Role.OTHER), None)
    if tokens is None:
        return None
    token_dims, dims = list(tokens.dims or []), list(mask.dims or [])
    dims[0] = token_dims[0] = token_dims[0] or "batch"
    if cache := next((each for each in others if each.role is Role.CACHE), None):
        past, length = (cache.dims or [])[cache.past_axis], token_dims[1]
        if isinstance(past, int) and isinstance(length, int):
            dims[-1] = past + length
        elif isinstance(dims[-1], int) or dims[-1] in (None, length, past):  # a name of its own is not wrong
            dims[-1] = f"{'past' if past is None else past} + {length or 'sequence'}"
    return {tokens.name: token_dims, mask.name: dims}
