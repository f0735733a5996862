"""The `dynamic-length` pass."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from .... import ops
from ....errors import RefusedError
from ....graph.values import is_op, scalar
from ....promise import AnyLength
from ....rewriting.base import Log, Pass
from ....signature.names import suggests_decoder, suggests_encoder, suggests_token_types
from ....signature.roles import Input, Role, find_mask, token_input, with_role
from ..flow.named_axes import named_axes
from ..flow.tracer import require_tracer
from .findings import Policy
from .freeing import Freeing, InputAxes, check_dim_names, check_it_runs_at, described, prepared, traced_subject

_TRIED_LENGTHS = (5, 8)  # if the inputs declare any length. No model is traced at both


@dataclass(frozen=True)
class DynamicLength(Pass):
    """Make a text model that was traced at one length take shorter texts, and longer ones as far as its tables go.

    Reshapes, positions, token types, masks and rotary tables follow the length. Past the end of a table, the run fails.
    A weight for each place, as in a dense layer over the tokens, is refused.

    By default the length is axis 1 of the token ids, and of each input that must be as long. `inputs` names them
    instead, each as NAME or NAME.AXIS. `dim` is the length's name. A stored causal mask may be the start of a sliding
    window's, so it counts as a table, unless you say with `extend-masks=true` that it goes on as it began.

        input_ids[1, 128]; Reshape(x, [1, 128, 12, 64])  ->  input_ids[1, sequence]; Reshape(x, [1, 0, 12, 64])
    """

    inputs: tuple[str, ...] = ()
    dim: str = "sequence"
    extend_masks: bool = False

    def __post_init__(self) -> None:
        check_dim_names(self.name, [self.dim])

    def apply(self, model: ir.Model, log: Log) -> AnyLength | None:
        branching = prepared(model, log)
        with require_tracer(model) as tracer:
            ports = {port.name: port for port in tracer.inputs}
            axes = self._axes(tracer.inputs)
            fixed = {name: dims for name, dims in axes.items() if ports[name].sizes[min(dims)] is not None}
            if not fixed:
                check_it_runs_at(tracer, axes, _TRIED_LENGTHS, self.name)
                log.note("it takes any length already")
                return None
            if len(fixed) < len(axes):
                raise RefusedError("only some of its inputs fix the length. Pin the others with static-shapes first.")
            policy = Policy(cuts_tables=True, extends_masks=self.extend_masks)
            freeing = Freeing(traced_subject(tracer, policy), axes, branching)
            try:
                found = freeing.plan()
            except RefusedError as refusal:
                hint = "" if self.inputs else f" If that is wrong, say where it is with {self.name}:inputs=NAME.AXIS."
                raise RefusedError(f"{refusal}\nThe length was taken to be {described(axes)}.{hint}") from None
            sought = {name: _sought_id(tracer.values[name]) for name in axes if ports[name].role is Role.TOKENS}
            padding = {name: number for name, number in sought.items() if number is not None}
            freed = freeing.carry_out(found, log)

        limit = min(found.limits, default=None)
        if limit:
            log.note(f"it takes up to {limit.size:,} tokens, which is all that the table at {limit.node} holds")
        mask = _mask([ports[name] for name in freed.inputs])
        return AnyLength(freed, mask, padding, limit and limit.size, next(iter(found.sees_padding), None))

    def _axes(self, ports: list[Input]) -> InputAxes:
        """Further inputs join these if the graph needs them to be as long."""
        if self.inputs:
            return {name: {axis: self.dim} for name, axis in named_axes(self.name, self.inputs, ports, _usual_axis)}
        ids_without_batch = (port for port in with_role(ports, Role.TOKENS) if port.sizes)
        tokens = token_input(ports) or next(ids_without_batch, None)
        if tokens is None:
            raise RefusedError(
                "no input holds token ids. Use dynamic-size for a picture or a sound, "
                f"or say where the length is with {self.name}:inputs=NAME.AXIS."
            )
        axis = _usual_axis(tokens)
        if len(tokens.sizes) == 2 and tokens.sizes[1] == 1 and tokens.sizes[0] not in (None, 1):
            axis = 0  # the tokens come first
        companions = [port for port in ports if _goes_with(port, tokens)]
        return {port.name: {axis: self.dim} for port in (tokens, *companions)}


def _usual_axis(port: Input) -> int:
    return 1 if len(port.sizes) > 1 else 0


def _goes_with(port: Input, tokens: Input) -> bool:
    """Whether an input has an entry for each of these tokens. Another text may only happen to be as long."""
    is_about_tokens = port.role in (Role.MASK, Role.POSITIONS) or suggests_token_types(port.name)
    is_of_same_text = all(
        suggests(port.name) == suggests(tokens.name) for suggests in (suggests_decoder, suggests_encoder)
    )
    return is_about_tokens and is_of_same_text and port.sizes == tokens.sizes


def _mask(freed: list[Input]) -> str | None:
    masks = [port for port in with_role(freed, Role.MASK) if len(port.sizes) <= 2]
    mask = find_mask(masks) or next(iter(masks), None)
    return None if mask is None else mask.name


def _sought_id(ids: ir.Value) -> int | None:
    """An id that the graph looks for, as RoBERTa does for its padding, to number the other tokens."""
    pending = [ids]
    while pending:
        for reader in pending.pop().consumers():
            if is_op(reader, *ops.CASTS, *ops.RESHAPES):
                pending += reader.outputs
            elif is_op(reader, "Equal"):
                numbers = [number for number in map(scalar, reader.inputs) if number is not None]
                if numbers and numbers[0] >= 0:
                    return int(numbers[0])
    return None
