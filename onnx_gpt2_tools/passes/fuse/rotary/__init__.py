"""Rotary position embeddings: each pair of a head's channels is turned by an angle that depends on the token.

Exporters spell that in many ways, so no pattern of nodes is matched. `channels` works out a formula for each channel,
`turns` recognises a rotation in the formulas, and `matching` finds the tensors that it is made of.
"""

from __future__ import annotations

from functools import partial

from ....rewriting.driver import Rewrite, apply_and_log
from ....rewriting.site import Replacement, Site
from ....rewriting.workspace import Workspace
from ..sharing import require_unshared
from ..target import require_op
from .building import build
from .channels import ChannelFormulas
from .matching import find_rotation, mixes_channels


class FuseRotary(Rewrite):
    """Replace a rotation of halves or of neighbours, in all or part of each head, by the op (opset 23).

    The channels may be cut and joined in any way. Layers that rotate alike share one table of cosines and one of sines.
    A rotation is left if the two channels of a pair are not known to share an angle, as when full-width cosines are
    fed. ONNX Runtime 1.23 does not load a partial rotation without num_heads, so they are stated if they are fixed.

        x * cos + Concat(-x[32:], x[:32]) * sin  ->  RotaryEmbedding(x, cos[:32], sin[:32])
    """

    def rewrite(self, space: Workspace) -> None:
        candidates = [node for node in space.nodes("Add", "Sub") if mixes_channels(node)]
        if not candidates:
            return
        fuse = partial(_fuse, ChannelFormulas(space.trusting.shapes))
        for node in candidates:
            if node.graph is not None:  # the second of two sums goes with the first
                apply_and_log(fuse, space.trusting, node)


def _fuse(channels: ChannelFormulas, site: Site) -> Replacement:
    rotation = find_rotation(site, channels)
    if rotation is None:
        return None
    result = rotation.result.value
    require_unshared("RotaryEmbedding", rotation.data.value, result)
    require_op(site, "RotaryEmbedding", site.shapes[result].dtype)
    site.change = "RotaryEmbedding fused"
    site.move_to(result)
    return build(site, rotation)
