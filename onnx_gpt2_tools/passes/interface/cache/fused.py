"""The fused attention ops that can take a cache by themselves.

Each reads queries, keys and values as its first three inputs, and gives the new cache as its second and third output.
"""

from __future__ import annotations

from typing import NamedTuple

QUERIES, KEYS, VALUES = range(3)


class FusedOp(NamedTuple):
    past_keys: int  # the index of that input, which the past values follow
    masks: tuple[int, ...]  # the indices of those inputs; the last one has an axis for the queries
    causal_attribute: str  # it hides later tokens
    heads_attribute: str  # it counts the keys' heads


FUSED_OPS = {
    "Attention": FusedOp(4, (3,), "is_causal", "kv_num_heads"),
    "com.microsoft.MultiHeadAttention": FusedOp(6, (4, 5), "unidirectional", "num_heads"),
}
