"""A model whose outputs are fed back as its state. Its errors add up from feed to feed, so it is run as a stream.

A frame is one of the user's feeds, in the order of their recording, and holds the state that the user's program had
then. In a server several callers take turns, each with a stream of its own. Here their frames are put one caller after
another, and a model is given the state that it made itself, in place of the recorded one.
"""

from __future__ import annotations

import math
from functools import cached_property
from itertools import pairwise

import numpy as np

from ...inputs.sampling import MAX_CALLERS
from ...promise import Values
from ...signature.names import are_named_alike, suggests_state
from ...signature.states import possible_states
from ..cases import Run
from ..program import Program

States = dict[str, str]  # each input that is a state, with the output that it is fed from

_WATCHED_FRAMES = 32  # in which each of the most callers has several turns
_RESHAPED_SHARE = 0.25  # of the frames: a state takes another shape less often, but a decoder's cache at each step
_ROUNDING = 0.01  # of a step's move: the user's session rounds otherwise than ours, but by far less than that


def find_states(program: Program, frames: list[Values]) -> States:
    """By what the frames show, or else by the names. Raises RunFailure."""
    pairs = [(fed, made) for fed, made in possible_states(program.source.proto) if _keeps_its_shape(fed, frames)]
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
    """Most of the time, and is never empty."""
    shapes = [np.shape(frame.get(name, ())) for frame in frames]
    changes = [shape for shape, following in pairwise(shapes) if shape != following]
    return len(changes) < _RESHAPED_SHARE * len(frames) and all(math.prod(shape) for shape in shapes)


def _past_the_warm_up(frames: list[Values], names: set[str]) -> list[Values]:
    """From just before the last of these inputs first changes."""
    start = max(_first_change(frames, name) for name in names)
    return frames[max(0, start - MAX_CALLERS) :]


def _first_change(frames: list[Values], name: str) -> int:
    """0 if it never changes."""
    for place, frame in enumerate(frames):
        if not np.array_equal(frame[name], frames[0][name]):
            return place
    return 0


def _is_seen_fed_back(fed: str, made: str, frames: list[Values], answers: list[Values]) -> bool:
    for place, frame in enumerate(frames):
        for earlier in range(max(0, place - MAX_CALLERS), place):
            if _follows(frame[fed], frames[earlier][fed], answers[earlier][made]):
                return True
    return False


def _follows(state: np.ndarray, earlier_state: np.ndarray, made: np.ndarray) -> bool:
    """Whether `state` is what the model `made` when it was given `earlier_state`."""
    if not state.shape == earlier_state.shape == made.shape:
        return False
    move = np.abs(state - earlier_state).max()
    return bool(np.abs(state - made).max() < _ROUNDING * move)


def run_as_stream(program: Program, frames: list[Values], states: States) -> list[Run]:
    """The frames caller by caller, each with the state that the one before it left. Raises RunFailure.

    It takes a run to tell whose turn a frame is. While there is one caller at a time, the stream's own runs tell.
    """
    stream = _Stream(program, states)
    callers = _Callers(program, states)
    for frame in frames:
        callers.add(frame, stream.last_answer)
        if not callers.took_turns:
            stream.add(frame)
    stream.rearrange(callers.frames)
    return stream.runs


class _Stream:
    """Runs frames one after another, and carries the state between them."""

    def __init__(self, program: Program, states: States) -> None:
        self.runs: list[Run] = []
        self._frames: list[Values] = []
        self._program = program
        self._states = states

    @property
    def last_answer(self) -> Values:
        return self.runs[-1].expected if self.runs else {}

    def add(self, frame: Values) -> None:
        carried = self._states if self._goes_on_with(frame) else {}
        feed = frame | {fed: self.last_answer[made] for fed, made in carried.items()}
        self.runs.append(Run(feed, self._program.run(feed), carried))
        self._frames.append(frame)

    def rearrange(self, frames: list[Values]) -> None:
        """Become the stream of these frames. Those at its start that are in their place are not run again."""
        kept = 0
        while kept < len(self._frames) and self._frames[kept] is frames[kept]:
            kept += 1
        del self._frames[kept:]
        del self.runs[kept:]
        for frame in frames[kept:]:
            self.add(frame)

    def _goes_on_with(self, frame: Values) -> bool:
        """A new stream begins where the user's own state goes back to zeros, or takes another shape."""
        if not self._frames:
            return False
        before = self._frames[-1]
        if any(before[fed].shape != frame[fed].shape for fed in self._states):
            return False
        was_zero = not any(before[fed].any() for fed in self._states)
        is_zero = not any(frame[fed].any() for fed in self._states)
        return was_zero or not is_zero


class _Turn:
    """The last frame of a caller, who may come back with the state that it left."""

    def __init__(self, program: Program, caller: list[Values]) -> None:
        self.caller = caller
        self.frame = caller[-1]
        self._program = program

    @cached_property
    def answer(self) -> Values:
        """To the frame as it was recorded."""
        return self._program.run(self.frame)


class _Callers:
    """Puts each frame behind the one whose state it was given. One of the states is enough to tell."""

    def __init__(self, program: Program, states: States) -> None:
        self.took_turns = False  # so the frames are no longer in their recorded order
        self._program = program
        self._fed, self._made = next(iter(states.items()))
        self._callers: list[list[Values]] = []
        self._waiting: list[_Turn] = []  # the latest first

    @property
    def frames(self) -> list[Values]:
        return [frame for caller in self._callers for frame in caller]

    def add(self, frame: Values, last_answer: Values) -> None:
        """Until callers take turns, `last_answer` is the stream's answer to the frame before."""
        turn = self._turn_before(frame, last_answer)
        if turn is None:
            caller = [frame]
            self._callers.append(caller)
        else:
            self._waiting.remove(turn)
            caller = turn.caller
            caller.append(frame)
        if caller is not self._callers[-1]:
            self.took_turns = True
        self._waiting = [_Turn(self._program, caller), *self._waiting[: MAX_CALLERS - 1]]

    def _turn_before(self, frame: Values, last_answer: Values) -> _Turn | None:
        state = frame[self._fed]
        if self._waiting and not self.took_turns:
            latest = self._waiting[0]
            if _follows(state, latest.frame[self._fed], last_answer[self._made]):
                return latest
        for turn in self._waiting:
            earlier_state = turn.frame[self._fed]
            has_moved = not np.array_equal(state, earlier_state)  # or else it does not follow, and no run is needed
            if has_moved and _follows(state, earlier_state, turn.answer[self._made]):
                return turn
        return None
