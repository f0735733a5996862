"""The models of one comparison, and which of their inputs stand for each other."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import onnx

from ... import protos
from ...errors import InputError
from ...runtime.target import INSTALLED, Target
from ...signature.roles import Input, Role, describe_inputs, token_input, with_role
from ...storage.snapshot import Snapshot
from ...verification.feeds.maker import FeedMaker


@dataclass(frozen=True, eq=False)
class Entrant:
    label: str
    snapshot: Snapshot
    target: Target = INSTALLED

    @cached_property
    def maker(self) -> FeedMaker:
        inputs = describe_inputs(self.snapshot.proto)
        # The verifier tries floats that are shaped like the tokens as a mask. A voice's style is one such.
        inputs = [replace(port, role=Role.OTHER) if _is_doubtful_mask(port) else port for port in inputs]
        return FeedMaker(self.snapshot, inputs)

    @property
    def inputs(self) -> list[Input]:
        return self.maker.inputs

    @cached_property
    def tokens(self) -> Input | None:
        return token_input(self.inputs)

    @cached_property
    def main(self) -> Input | None:
        """The input that carries the text, the image or the sound."""
        return self.tokens or next((port for port in self.inputs if len(port.sizes) > 1), next(iter(self.inputs), None))

    @cached_property
    def has_cache(self) -> bool:
        return bool(self.tokens and with_role(self.inputs, Role.CACHE))

    def counterpart(self, port: Input, owner: Entrant) -> Input | None:
        """Its input of the same name as another model's `port`, or else in the same place among those of that role."""
        if port is owner.main and self.main and self.main.name not in owner.names:
            return self.main
        if port.name in self.names:
            return next(own for own in self.inputs if own.name == port.name)
        ours = [own for own in with_role(self.inputs, port.role) if own.name not in owner.names]
        theirs = [other for other in with_role(owner.inputs, port.role) if other.name not in self.names]
        return ours[theirs.index(port)] if len(ours) == len(theirs) else None

    @cached_property
    def names(self) -> set[str]:
        return {port.name for port in self.inputs}

    def pinned_by(self, entrants: Sequence[Entrant]) -> list[Input]:
        """Its inputs, with each size that another model fixes, so that all do the same work."""
        ports = []
        for port in self.inputs:
            dims = port.dims
            for other in entrants:
                twin = other.counterpart(port, self)
                if dims and twin and twin.dims and len(twin.dims) == len(dims):
                    shared = len(dims) if other.has_cache == self.has_cache else 1  # else lengths mean other things
                    pins = [*twin.sizes[:shared], *[None] * (len(dims) - shared)]
                    dims = [dim if isinstance(dim, int) or pin is None else pin for dim, pin in zip(dims, pins)]
            element = port.type.tensor_type.elem_type
            pinned = port.type if dims == port.dims else onnx.helper.make_tensor_type_proto(element, dims)
            ports.append(replace(port, type=pinned))
        return ports

    def describe_main(self) -> str:
        return f"{self.main.name}: {protos.describe_type(self.main.type)}" if self.main else "no input"


def _is_doubtful_mask(port: Input) -> bool:
    return port.is_guessed_mask and port.dtype.kind == "f"


def incomparable(entrants: Sequence[Entrant]) -> InputError:
    takes = "; ".join(f"{entrant.label} takes {entrant.describe_main()}" for entrant in entrants)
    return InputError(f"No feed gives these models the same work ({takes}). Time them one at a time.")
