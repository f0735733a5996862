"""The candidate is fed a text in pieces, and its own cache. The reference answers for the whole text.

A text is a feed of the old model, which has no cache. A piece is some of its tokens in a row. The candidate should give
for each piece the matching part of what the old model gives for the whole.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import pairwise

import numpy as np
import onnx

from ... import protos
from ...errors import RefusedError
from ...promise import Values, WithCache
from ...runtime.process import RunFailure
from ...signature.feeds import counted_positions, empty_cache
from ...signature.roles import Input, Role, language_model_inputs, with_role
from .. import interface
from ..cases import Case, Run
from ..references import Reference
from .other_sizes import OtherSizesContract, differ_plainly

_TEXTS_IF_HEAVY = 2  # beside the user's own, since each takes several runs


class _TextAtPiece(dict[str, np.ndarray]):
    """A whole text, of which one piece is asked about."""

    def __init__(self, text: Values, piece: int) -> None:
        super().__init__(text)
        self.piece = piece


class WithCacheContract(OtherSizesContract, promise=WithCache):
    promise: WithCache

    def interface_problem(self, declared: onnx.ModelProto, strict: bool) -> str | None:
        """But for the cache, it is as it was."""
        cache = {*self.promise.caches, *self.promise.caches.values()}
        if missing := cache - {info.name for info in (*declared.graph.input, *declared.graph.output)}:
            return f"it lacks the promised {min(missing)!r}"
        before = _interface_without(self.baseline.model.proto, cache)
        return interface.difference(before, _interface_without(declared, cache), with_dims=False)

    @property
    def ignores_padding(self) -> bool:
        """In the old model, a NaN of a padded token spreads to earlier ones too."""
        return True

    # Texts and their pieces

    @cached_property
    def _tokens(self) -> tuple[str, int]:
        """The input that carries the text, and its axis of tokens."""
        return next(iter(self.promise.inputs.items()))

    @cached_property
    def _token_axes(self) -> dict[str, int]:
        """Of every input that is as long as the text."""
        axes = dict(self.promise.inputs)
        if self.promise.mask:
            axes[self.promise.mask] = -1
        return axes

    @cached_property
    def _has_fixed_length(self) -> bool:
        """Whether the old model takes texts of one length only."""
        axes = self._token_axes
        return any(port.sizes[axes[port.name]] for port in self.maker.inputs if port.name in axes)

    def _length(self, text: Values) -> int:
        name, axis = self._tokens
        return text[name].shape[axis]

    def _is_one_text(self, feed: Values) -> bool:
        lengths = {feed[name].shape[axis] for name, axis in self._token_axes.items()}
        return len(lengths) == 1 and all(feed[name].size for name in self._token_axes)

    def _piece(self, text: Values, start: int, end: int) -> Values:
        feed = dict(text)
        for name, axis in self.promise.inputs.items():
            feed[name] = _between(text[name], axis, start, end)
        if self.promise.mask:  # it covers the past too
            feed[self.promise.mask] = _between(text[self.promise.mask], -1, 0, end)
        return feed

    def _empty_cache(self, text: Values) -> Values:
        name, axis = self._tokens
        rows = text[name].shape[1 - axis] if text[name].ndim > 1 else 1
        return {port.name: empty_cache(port, rows) for port in self._cache_inputs}

    @cached_property
    def _cache_inputs(self) -> list[Input]:
        infos = [info for info in self.candidate.source.proto.graph.input if info.name in self.promise.caches]
        return [Input(info.name, info.type, Role.CACHE, limit=None) for info in infos]

    def _counted(self, feed: Values) -> Values:
        """The feed, with positions that count up if the promise needs that. The same object if they do already."""
        changes = {}
        for name in self._counted_positions:
            axis = self.promise.inputs[name]
            positions = np.moveaxis(feed[name], axis, -1)
            if not _count_up(positions):
                counted = counted_positions(positions.shape).astype(positions.dtype)
                changes[name] = np.moveaxis(counted, -1, axis).copy()
        return {**feed, **changes} if changes else feed

    @cached_property
    def _counted_positions(self) -> list[str]:
        if not self.promise.counted_positions:
            return []
        positions = with_role(language_model_inputs(self.baseline.model.proto), Role.POSITIONS)
        return [port.name for port in positions if port.name in self.promise.inputs]

    # What each piece should give

    def answer(self, feed: Values, reference: Reference) -> tuple[Run, ...]:
        first = feed.piece if isinstance(feed, _TextAtPiece) else 0
        text = self._counted(feed)
        return self._runs(text, reference(text), reference)[first:]

    def _runs(self, text: Values, whole: Values, reference: Reference) -> tuple[Run, ...]:
        """One for each piece. `whole` holds the outputs for the whole text."""
        runs = []
        for start, end in pairwise(_cuts(self._length(text))):
            expected = {}
            for name, (axis_of_new, axis_of_all) in self.promise.outputs.items():
                of_piece = _between(whole[name], axis_of_new, start, end)
                expected[name] = of_piece if axis_of_all is None else _between(of_piece, axis_of_all, 0, end)
            expected |= self._of_last_token(text, end, whole, reference)
            feed = self._piece(text, start, end)
            if start == 0:
                runs.append(Run(feed | self._empty_cache(text), expected))
            else:
                runs.append(Run(feed, expected, carried=self.promise.caches))
        return tuple(runs)

    def _of_last_token(self, text: Values, end: int, whole: Values, reference: Reference) -> Values:
        """The outputs that have no axis of tokens. They are about the last one, so the text must stop at `end`."""
        names = whole.keys() - self.promise.outputs.keys() - set(self.promise.caches.values())
        if end == self._length(text):
            so_far = whole
        elif names and not self._has_fixed_length:
            so_far = reference(self._piece(text, 0, end))
        else:
            return {}
        return {name: value for name, value in so_far.items() if name in names}

    # The cases

    def cases(self) -> list[Case]:
        """One for each piece, so that every stage, and every later pass, sees filled caches too."""
        usable = [case for case in self.baseline.cases if self._is_one_text(case.feed) and not self._is_stopped(case)]
        if not any(self._length(case.feed) > 1 for case in usable):
            raise RefusedError(
                "it cannot be verified without a text of several tokens. Give one with --inputs FEED.npz."
            )
        if not self.maker.is_light:
            longest = sorted(usable, key=lambda case: self._length(case.feed))[-_TEXTS_IF_HEAVY:]
            usable = [case for case in usable if case in self.given_cases or case in longest]
        return [piece for case in usable for piece in self._cases_of_pieces(case)]

    def _is_stopped(self, case: Case) -> bool:
        """Whether a later piece of this text runs into the promised guard, so that there is no answer to compare."""
        if self.promise.guard is None:
            return False
        text = self._counted(case.feed)
        cache = self._empty_cache(text)
        for start, end in pairwise(_cuts(self._length(text))):
            try:
                outputs = self.candidate.run(self._piece(text, start, end) | cache)
            except RunFailure as failure:
                return start > 0 and self.promise.guard in str(failure)
            cache = {name: outputs[source] for name, source in self.promise.caches.items()}
        return False

    def _cases_of_pieces(self, case: Case) -> Iterator[Case]:
        """The candidate is run here, since each piece is fed the cache that it gave for the one before."""
        text = self._counted(case.feed)
        try:
            whole = case.expected if text is case.feed else self.reference(text)
            runs = self._runs(text, whole, self.reference)
        except RunFailure:
            return
        present: Values = {}
        for number, run in enumerate(runs):
            feed = run.feed_after(present)
            try:
                outputs = self.candidate.run(feed)
            except RunFailure:  # the case then fails in its turn, and says why
                present = {}
                expected = run.expected
            else:
                present = {name: outputs[name] for name in self.promise.caches.values()}
                expected = self._but_at_padding(run, outputs) | present
            yield Case(
                f"{case.name}, piece {number + 1}", (Run(feed, expected),), _TextAtPiece(text, number), case.about
            )
            if not present:
                return

    def _but_at_padding(self, run: Run, outputs: Values) -> Values:
        """A padded token may be hidden from every key, and the old model then spreads its weight over later ones too.

        What the candidate gives there stands. The first one after a real token has a key, in any window.
        """
        if not self.promise.mask:
            return run.expected
        is_padded = np.atleast_2d(run.feed[self.promise.mask] == 0)
        follows_no_real_token = np.pad(is_padded, [(0, 0), (1, 0)], constant_values=True)[:, :-1]
        is_excused = (is_padded & follows_no_real_token)[:, -self._length(run.feed) :]
        if not is_excused.any():
            return run.expected
        expected = dict(run.expected)
        for name, (axis, _) in self.promise.outputs.items():
            shape = expected[name].shape
            if shape == np.shape(outputs.get(name, ())):
                expected[name] = np.where(_lined_up(is_excused, shape, axis), outputs[name], expected[name])
        return expected

    def on_difference(self, problem: str, case: Case) -> None:
        """It is no fault of the pass if the old model answers otherwise for a piece when the text goes on otherwise."""
        if isinstance(case.asked, _TextAtPiece):
            with suppress(RunFailure):
                if self._sees_later_tokens(case.asked):
                    raise RefusedError(f"it is not causal, since later tokens change what earlier ones give: {problem}")

    def _sees_later_tokens(self, asked: _TextAtPiece) -> bool:
        text = dict(asked)
        if self.promise.mask:  # left padding does see later tokens
            text[self.promise.mask] = np.ones_like(text[self.promise.mask])
        name, axis = self._tokens
        length = self._length(text)
        end = _cuts(length)[asked.piece + 1]
        first_token_again = [0] * (length - end)
        other_text = text | {name: text[name].take([*range(end), *first_token_again], axis)}
        usual, *_ = self.answer(_TextAtPiece(text, asked.piece), self.reference)
        other, *_ = self.answer(_TextAtPiece(other_text, asked.piece), self.reference)
        return differ_plainly(usual.expected, other.expected)


def _interface_without(model: onnx.ModelProto, names: set[str]) -> onnx.ModelProto:
    """A model with no nodes, that declares the other inputs and outputs."""
    result = onnx.ModelProto(ir_version=model.ir_version)
    result.graph.input.extend(info for info in protos.required_inputs(model) if info.name not in names)
    result.graph.output.extend(info for info in model.graph.output if info.name not in names)
    return result


def _cuts(length: int) -> list[int]:
    """Where a text's pieces begin and end.

    Most are cut around their middle token. One length in four is cut around all but its first and last, so that single
    tokens and longer pieces each meet both an empty cache and a filled one.
    """
    inner = (1, length - 1) if length % 4 == 3 else (length // 2, length // 2 + 1)
    return sorted({0, length, *(cut for cut in inner if cut < length)})


def _between(array: np.ndarray, axis: int, start: int, end: int) -> np.ndarray:
    return array.take(range(start, end), axis)


def _count_up(positions: np.ndarray) -> bool:
    """From 0 along the last axis, and from 0 again wherever another text is packed into the row."""
    goes_on = np.diff(positions) == 1
    restarts = positions[..., 1:] == 0
    return bool(np.all(positions[..., 0] == 0) and np.all(goes_on | restarts))


def _lined_up(marks: np.ndarray, shape: tuple[int, ...], token_axis: int) -> np.ndarray:
    """`marks` [rows, tokens], made to broadcast to an output, whose rows lie on the first other axis that fits."""
    row_axes = [axis for axis, size in enumerate(shape) if axis != token_axis and size == len(marks)]
    row_axis = row_axes[0] if row_axes else None
    if row_axis is None:
        marks = np.asarray(marks.any(axis=0))
    elif row_axis > token_axis:
        marks = marks.T
    other_axes = [axis for axis in range(len(shape)) if axis not in (token_axis, row_axis)]
    return np.expand_dims(marks, other_axes)
