"""RNN, GRU and LSTM in their plainest form: running forwards, from a state that is given.

Their inputs are X, W, R, B, sequence_lens, initial_h, and for LSTM also initial_c and P. Their outputs are Y, with the
state at each step, and the last states. All but X and sequence_lens have an axis with an entry for each direction.
"""

from __future__ import annotations

import onnx_ir as ir

from ...ops.layers import INITIAL_STATE_INPUTS
from ...rewriting.site import Replacement, Site
from .axes import flipped
from .spelling import spelling

_WEIGHTS = (1, 2, 3, 7)
_LENGTHS = 4
_INITIAL_STATES = (5, 6)
_STEP_AXIS = 0  # of X and Y
_Y_DIRECTION_AXIS = 1  # the weights and the states have theirs first


@spelling("a reverse recurrence as a forward one", "RNN", "GRU", "LSTM", form="reverse-recurrences")
def forward_only(site: Site) -> Replacement:
    """GRU<direction="reverse">(x)  ->  flip(GRU(flip(x)))"""
    direction = site.attribute("direction")
    if direction == "forward":
        return None
    site.require(not site.attribute("layout"), "it has the batch first; opset13 would put the steps first")
    # RNN's default names two, whatever the direction.
    activations = site.attribute("activations") if "activations" in site.node.attributes else []
    if direction == "reverse":
        return _backwards(site, site.inputs, activations or None)

    has_parameters = site.attribute("activation_alpha") or site.attribute("activation_beta")
    site.require(not has_parameters, "its activations have parameters, which both directions take from one list")
    half = len(activations) // 2
    ahead = site.copy(_inputs_of(site, 0), direction=None, activations=activations[:half] or None)
    back = _backwards(site, _inputs_of(site, 1), activations=activations[half:] or None)
    y = site.op.Concat(ahead[0], back[0], axis=_Y_DIRECTION_AXIS)
    states = [site.op.Concat(*pair, axis=0) for pair in zip(ahead[1:], back[1:])]
    return [y, *states]


@spelling("a recurrence with its first state given", "RNN", "GRU", "LSTM", form="implied-states")
def with_initial_states(site: Site) -> Replacement:
    """GRU(x, w, r)  ->  GRU(x, w, r, initial_h=zeros)"""
    states = INITIAL_STATE_INPUTS[site.node.op_type]
    missing = [index for index in states if site.input(index) is None]
    if not missing:
        return None
    site.require(not site.attribute("layout"), "it has the batch first; opset13 would put the steps first")
    x, _, r = site.first_inputs(3)
    shape = site.op.Concat(site.size(r, 0), site.size(x, 1), site.size(r, 2), axis=0)  # directions, batch, width
    zeros = site.op.Expand(site.like(0), shape)
    inputs = site.first_inputs(max(len(site.inputs), states[-1] + 1))
    for index in missing:
        inputs[index] = zeros
    return site.copy(inputs)


def _inputs_of(site: Site, direction: int) -> list[ir.Value | None]:
    inputs = site.inputs
    for index in (*_WEIGHTS, *_INITIAL_STATES):
        if site.input(index) is not None:
            inputs[index] = site.op.Slice(inputs[index], [direction], [direction + 1], [0])
    return inputs


def _backwards(site: Site, inputs: list[ir.Value | None], activations: list[str] | None) -> list[ir.Value]:
    y, *states = site.copy([_reversed(site, site.x), *inputs[1:]], direction=None, activations=activations)
    if site.input(_LENGTHS) is None:
        return [_reversed(site, y), *states]
    steps = _reversed(site, site.op.Squeeze(y, axes=[_Y_DIRECTION_AXIS]))
    return [site.op.Unsqueeze(steps, axes=[_Y_DIRECTION_AXIS]), *states]


def _reversed(site: Site, steps: ir.Value) -> ir.Value:
    """Where the rows have lengths of their own, their padding stays at the end."""
    lengths = site.input(_LENGTHS)
    if lengths is None:
        return flipped(site, steps, _STEP_AXIS)
    return site.op.ReverseSequence(steps, site.cast(lengths, ir.DataType.INT64), time_axis=_STEP_AXIS, batch_axis=1)
