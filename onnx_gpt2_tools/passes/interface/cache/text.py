"""Which inputs of a decoder hold its text, and on which axis.

Declared dims do not always tell whether the batch or the tokens come first. Each possibility is a reading.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from ....errors import RefusedError
from ....signature.names import suggests_encoder, suggests_mask
from ....signature.roles import Input, Role, find_mask, token_input, with_role

# A symbol stands for the size of a free dim. Besides these two, there is one for each other free dim of the inputs.
BATCH = "batch"
LENGTH = "length"


@dataclass(frozen=True)
class TextInputs:
    """One reading of a decoder's inputs."""

    tokens: Input  # ids or embeddings
    axes: dict[str, int]  # the inputs that hold one entry for each token, with that axis; `tokens` is first
    positions: list[str]  # those among them that count the tokens
    mask: Input | None  # [batch, tokens]; it is not among `axes`, since it is to cover past tokens too

    @property
    def token_axis(self) -> int:
        return self.axes[self.tokens.name]

    @property
    def batch_axis(self) -> int | None:
        return None if len(self.tokens.sizes) == 1 else 1 - self.token_axis

    @property
    def fixed_batch(self) -> int | None:
        return 1 if self.batch_axis is None else self.tokens.sizes[self.batch_axis]

    @property
    def fixed_length(self) -> int | None:
        """The only length of text that the model takes, if it was exported for one."""
        length_of_mask = self.mask.sizes[-1] if self.mask else None
        return self.tokens.sizes[self.token_axis] or length_of_mask or None

    def symbol(self, port: Input, axis: int) -> Hashable:
        """What stands for this free dim. Dims that must be fed the same size get the same symbol."""
        own_token_axis = self.axes.get(port.name)
        is_length_of_mask = port is self.mask and axis == len(port.sizes) - 1
        if axis == own_token_axis or is_length_of_mask:
            return LENGTH
        name = _declared_dim(port, axis)
        if name and self.batch_axis is not None and name == _declared_dim(self.tokens, self.batch_axis):
            return BATCH
        usual_batch_axis = 1 if own_token_axis == 0 else 0
        if axis == usual_batch_axis:
            return BATCH
        return (name,) if name else (port.name, axis)  # tuples, which cannot be taken for BATCH or LENGTH


def readings(ports: list[Input]) -> Iterator[TextInputs]:
    """With the batch first, as is usual; then with the tokens first."""
    if caches := with_role(ports, Role.CACHE):
        raise RefusedError(f"it has a cache already, in its input {caches[0].name!r}.")
    tokens = _find_tokens(ports)
    mask = _find_mask([port for port in ports if port is not tokens and not suggests_encoder(port.name)])
    others = [port for port in ports if port not in (tokens, mask)]
    has_batch = len(tokens.sizes) > 1
    for token_axis in (1, 0) if has_batch else (0,):
        axes = {tokens.name: token_axis}
        for port in others:
            axis = _axis_like_tokens(port, tokens, token_axis)
            if axis is not None:
                axes[port.name] = axis
        positions = [port.name for port in with_role(ports, Role.POSITIONS) if port.name in axes]
        yield TextInputs(tokens, axes, positions, mask)


def _find_tokens(ports: list[Input]) -> Input:
    ids_without_batch = (port for port in with_role(ports, Role.TOKENS) if port.sizes)
    embeddings = (port for port in ports if len(port.sizes) == 3)
    tokens = token_input(ports) or next(ids_without_batch, None) or next(embeddings, None)
    if tokens is None:
        raise RefusedError("it is not a causal decoder: no input holds token ids or a sequence of embeddings.")
    return tokens


def _find_mask(ports: list[Input]) -> Input | None:
    """Under an exporter's default name, it is the integer input that is shaped like the tokens."""
    unnamed = (
        port for port in with_role(ports, Role.MASK) if port.dtype.kind in "iub" and not suggests_mask(port.name)
    )
    mask = find_mask(ports) or next(unnamed, None)
    if mask and len(mask.sizes) > 2:
        raise RefusedError(
            f"whether it is causal is up to its input {mask.name!r}, which is no mask of [batch, tokens]."
        )
    return mask


def _axis_like_tokens(port: Input, tokens: Input, token_axis: int) -> int | None:
    """The axis on which a further input has one entry for each token, if it has one."""
    dims = port.dims or []
    length = _declared_dim(tokens, token_axis)
    if isinstance(length, str) and length in dims:
        return dims.index(length)
    may_be_embeddings = isinstance(length, int) and len(dims) > 2
    if port.role not in (Role.TOKENS, Role.POSITIONS) and not may_be_embeddings:
        return None
    axis = token_axis
    if port.role is Role.POSITIONS and token_axis > 0:  # they may lack the batch, or have further axes in front
        axis = len(dims) - 1
    same_axis_of_tokens = min(axis, len(tokens.sizes) - 1)
    is_as_long = axis < len(dims) and port.sizes[axis] == tokens.sizes[same_axis_of_tokens]
    return axis if is_as_long else None


def _declared_dim(port: Input, axis: int) -> int | str | None:
    assert port.dims is not None
    return port.dims[axis]
