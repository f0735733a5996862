"""A model whose outputs are fed back as its state. Its errors add up from frame to frame, so it is run as a stream."""

from __future__ import annotations

import re
from itertools import pairwise

import numpy as np

from ...promise import Values
from ...protos.states import are_named_alike, possible_states, stem
from ..cases import Run
from ..program import Program

_WATCHED_FRAMES = 16
_STATE_STEM = re.compile("[hc]|hidden?|cell|.*(state|cache|memory).*")


def find_states(program: Program, frames: list[Values]) -> dict[str, str]:
    """Each input that is a state, with the output that it is fed from. Raises RunFailure."""
    watched = frames[:_WATCHED_FRAMES]
    pairs = [pair for pair in possible_states(program.source.proto) if _keeps_its_shape(pair[0], watched)]
    if len(watched) < 2 or not pairs:
        return {}
    answers = [program.run(frame) for frame in watched]
    states = {fed: made for fed, made in pairs if _is_seen_fed_back(fed, made, watched, answers)}
    # The feeds may not be consecutive, or may hold only zeros in a state's place. Numbered states pair off in order.
    main_input = program.source.proto.graph.input[0].name
    for fed, made in pairs:
        is_free = fed != main_input and fed not in states and made not in states.values()
        is_named_so = _STATE_STEM.fullmatch(stem(str(fed))) and are_named_alike(str(fed), str(made))
        if is_free and is_named_so and answers[0][made].shape == frames[0][fed].shape:
            states[fed] = made
    return states


def _keeps_its_shape(name: str, frames: list[Values]) -> bool:
    """A decoder's cache does not."""
    return len({np.shape(frame.get(name, ())) for frame in frames}) == 1 and np.size(frames[0].get(name, ())) > 0


def _is_seen_fed_back(fed: str, made: str, frames: list[Values], answers: list[Values]) -> bool:
    for (frame, following), answer in zip(pairwise(frames), answers):
        state = following[fed]
        if state.shape == answer[made].shape:
            # The user's session rounds otherwise than ours, but by far less than a step moves the state.
            error = np.abs(state - answer[made]).max()
            if error < 0.01 * np.abs(state - frame[fed]).max():
                return True
    return False


def stream(program: Program, frames: list[Values], states: dict[str, str]) -> list[Run]:
    """The frames in their order, each with the state that the one before it left. Raises RunFailure."""
    runs: list[Run] = []
    for before, frame in zip([None, *frames], frames):
        carried = states if before and _goes_on(before, frame, states) else {}
        feed = frame | {fed: runs[-1].expected[made] for fed, made in carried.items()}
        runs.append(Run(feed, program.run(feed), carried))
    return runs


def _goes_on(before: Values, frame: Values, states: dict[str, str]) -> bool:
    """A new stream begins where the user's own state goes back to zeros, or takes another shape."""
    if any(before[fed].shape != frame[fed].shape for fed in states):
        return False
    was_zero = not any(before[fed].any() for fed in states)
    is_zero = not any(frame[fed].any() for fed in states)
    return was_zero or not is_zero
