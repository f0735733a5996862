"""The attention ops that can take a cache by themselves."""

from __future__ import annotations

from typing import NamedTuple


class Form(NamedTuple):
    """Each reads queries, keys and values first, and gives the new cache as its second and third output."""

    past: int  # the input for the past keys, which that for the values follows
    masks: tuple[int, ...]  # the last one has an axis for the queries
    causal: str  # the attribute that hides later tokens
    heads: str  # the attribute that counts the keys' heads


FUSED = {
    "Attention": Form(4, (3,), "is_causal", "kv_num_heads"),
    "com.microsoft.MultiHeadAttention": Form(6, (4, 5), "unidirectional", "num_heads"),
}
