"""A model whose outputs are fed back as its state. Its errors add up from frame to frame, so it is run as a stream."""

from __future__ import annotations

import re
from itertools import pairwise

import numpy as np

from ...promise import Values
from ...protos.states import possible_states
from ..cases import Run
from ..program import Program

_WATCHED_FRAMES = 16
_STATE_NAME = re.compile(r"(\w*_)?(h|c|hidden|cell|states?|cache|memory)(_?\d+)?(_\w+)?")
_DIRECTION = re.compile(r"^(input|output|in|out|prev|next|new|old)[_.]|[_.](input|output|in|out|prev|next|new)$|[n0]$")


def find_states(program: Program, frames: list[Values]) -> dict[str, str]:
    """Each input that is a state, with the output that it is fed from. Raises RunFailure."""
    watched = frames[:_WATCHED_FRAMES]
    pairs = [pair for pair in possible_states(program.source.proto) if _keeps_its_shape(pair[0], watched)]
    if len(watched) < 2 or not pairs:
        return {}
    answers = [program.run(frame) for frame in watched]
    first_input = program.source.proto.graph.input[0].name
    states: dict[str, str] = {}
    for fed, made in pairs:
        if _is_seen_fed_back(fed, made, watched, answers):
            states[fed] = made
        elif fed != first_input and _are_named_alike(fed, made) and answers[0][made].shape == frames[0][fed].shape:
            states.setdefault(fed, made)  # the feeds are not consecutive, or hold only zeros in its place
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


def _are_named_alike(fed: str, made: str) -> bool:
    """As state and stateN are, or h0 and hn, or cache_in and cache_out."""
    fed, made = str(fed).lower(), str(made).lower()
    fed_stems = {fed, _DIRECTION.sub("", fed)}
    return bool(_STATE_NAME.fullmatch(fed)) and not fed_stems.isdisjoint({made, _DIRECTION.sub("", made)})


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
