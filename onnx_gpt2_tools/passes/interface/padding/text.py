"""Which input of a model is its attention mask, and which hold the text that this mask is about.

A model may have a second text, as the decoder of a translation does. The mask says nothing of that one's padding, even
where both have the same length.
"""

from __future__ import annotations

from dataclasses import dataclass

from ....errors import RefusedError
from ....promise import Values
from ....signature.feeds import make_feed
from ....signature.names import suggests_decoder, suggests_encoder, suggests_token_types
from ....signature.roles import Input, Role, find_mask, token_input, with_role
from ....signature.sizes import Plan, planned_shapes


@dataclass(frozen=True)
class MaskedText:
    ports: list[Input]  # all the model's inputs
    mask: Input  # [batch, tokens]
    ids: Input | None  # the text's tokens or embeddings, if they can be told
    inputs: list[Input]  # those that may hold the text
    later_inputs: list[Input]  # those of a second text, which attends to this one

    @property
    def has_cache(self) -> bool:
        """Then the mask covers past tokens too."""
        return self.ids is not None and bool(with_role(self.ports, Role.CACHE))

    def feed(self, plan: Plan) -> Values:
        """torch.export may give the length another name in each input, so what goes with the ids is sized by them."""
        shapes = planned_shapes(self.ports, plan)
        if self.ids is not None and not self.has_cache:
            for port in self.ports:
                goes_with_ids = port is self.mask or port.role is Role.POSITIONS or suggests_token_types(port.name)
                if goes_with_ids and len(port.sizes) == 2 and port not in self.later_inputs:
                    shapes[port.name] = (shapes[port.name][0], port.sizes[1] or shapes[self.ids.name][1])
        return make_feed(self.ports, shapes)


def masked_text(ports: list[Input], mask: Input | None = None) -> MaskedText:
    mask = mask or _find_mask(ports)
    others = [port for port in ports if port is not mask]
    if suggests_encoder(mask.name):
        states = [port for port in others if suggests_encoder(port.name)]
        return MaskedText(ports, mask, None, states, [port for port in others if port not in states])
    later = [port for port in others if suggests_decoder(port.name) and not suggests_decoder(mask.name)]
    own = [port for port in others if port not in later]
    ids = token_input(own)
    return MaskedText(ports, mask, ids, [ids] if ids else own, later)


def _find_mask(ports: list[Input]) -> Input:
    """Under an exporter's default name, it is the input that is shaped like the tokens."""
    mask = find_mask(ports) or next(iter(with_role(ports, Role.MASK)), None)
    if mask is None:
        raise RefusedError("it has no attention mask among its inputs, so nothing tells which tokens are padding.")
    if len(mask.sizes) != 2:
        raise RefusedError(f"its input {mask.name!r} is no mask of [batch, tokens].")
    return mask
