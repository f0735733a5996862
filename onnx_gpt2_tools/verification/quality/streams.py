"""A model whose outputs are fed back as its state. Its errors add up from frame to frame, so it is run as a stream."""

from __future__ import annotations

import math
from itertools import pairwise

import numpy as np

from ...inputs.sampling import MAX_CALLERS
from ...promise import Values
from ...signature.names import are_named_alike, suggests_state
from ...signature.states import possible_states
from ..cases import Run
from ..program import Program

_WATCHED_FRAMES = 32


def find_states(program: Program, frames: list[Values]) -> dict[str, str]:
    """Each input that is a state, with the output that it is fed from. Raises RunFailure."""
    pairs = [pair for pair in possible_states(program.source.proto) if _keeps_its_shape(pair[0], frames)]
    if not pairs:
        return {}
    watched = _past_the_warm_up(frames, {fed for fed, _ in pairs})[:_WATCHED_FRAMES]
    answers = [program.run(frame) for frame in watched]
    states = {fed: made for fed, made in pairs if _is_seen_fed_back(fed, made, watched, answers)}
    # The feeds may not be consecutive, or may hold only zeros in a state's place. Numbered states pair off in order.
    main_input = program.source.proto.graph.input[0].name
    for fed, made in pairs:
        is_free = fed != main_input and fed not in states and made not in states.values()
        is_named_so = suggests_state(fed) and are_named_alike(fed, made)
        if is_free and is_named_so and answers[0][made].shape == watched[0][fed].shape:
            states[fed] = made
    return states


def _keeps_its_shape(name: str, frames: list[Values]) -> bool:
    """Most of the time. A decoder's cache grows at each step."""
    shapes = [np.shape(frame.get(name, ())) for frame in frames]
    changes = sum(shape != following for shape, following in pairwise(shapes))
    return 4 * changes < len(frames) and all(math.prod(shape) for shape in shapes)


def _past_the_warm_up(frames: list[Values], names: set[str]) -> list[Values]:
    """From just before the last of these inputs first changes."""
    first_changes = (
        next((place for place, frame in enumerate(frames) if not np.array_equal(frame[name], frames[0][name])), 0)
        for name in names
    )
    return frames[max(0, max(first_changes) - MAX_CALLERS) :]


def _is_seen_fed_back(fed: str, made: str, frames: list[Values], answers: list[Values]) -> bool:
    for place, frame in enumerate(frames):
        earlier = range(max(0, place - MAX_CALLERS), place)
        if any(_follows(frame[fed], frames[other][fed], answers[other][made]) for other in earlier):
            return True
    return False


def _follows(state: np.ndarray, earlier_state: np.ndarray, made: np.ndarray) -> bool:
    """The user's session rounds otherwise than ours, but by far less than a step moves the state."""
    if not state.shape == earlier_state.shape == made.shape:
        return False
    return bool(np.abs(state - made).max() < 0.01 * np.abs(state - earlier_state).max())


def stream(program: Program, frames: list[Values], states: dict[str, str]) -> list[Run]:
    """The frames caller by caller, each with the state that the one before it left. Raises RunFailure."""
    ordered = _caller_by_caller(program, frames, *next(iter(states.items())))
    runs: list[Run] = []
    for before, frame in zip([None, *ordered], ordered):
        carried = states if before and _goes_on(before, frame, states) else {}
        feed = frame | {fed: runs[-1].expected[made] for fed, made in carried.items()}
        runs.append(Run(feed, program.run(feed), carried))
    return runs


def _caller_by_caller(program: Program, frames: list[Values], fed: str, made: str) -> list[Values]:
    """A server's callers take turns. Each frame goes behind the one whose state it was given."""
    callers: list[list[Values]] = []
    waiting: list[tuple[list[Values], np.ndarray]] = []  # the callers of the last few frames, and the states they got
    for frame in frames:
        found = (at for at, (so_far, state) in enumerate(waiting) if _follows(frame[fed], so_far[-1][fed], state))
        if (place := next(found, None)) is None:
            caller = [frame]
            callers.append(caller)
        else:
            caller, _ = waiting.pop(place)
            caller.append(frame)
        waiting = [(caller, program.run(frame)[made]), *waiting[: MAX_CALLERS - 1]]
    return [frame for caller in callers for frame in caller]


def _goes_on(before: Values, frame: Values, states: dict[str, str]) -> bool:
    """A new stream begins where the user's own state goes back to zeros, or takes another shape."""
    if any(before[fed].shape != frame[fed].shape for fed in states):
        return False
    was_zero = not any(before[fed].any() for fed in states)
    is_zero = not any(frame[fed].any() for fed in states)
    return was_zero or not is_zero
