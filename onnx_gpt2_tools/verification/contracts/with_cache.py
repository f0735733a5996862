"""The candidate is fed a text in pieces, and its own cache. The old model answers for the whole text."""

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
from ...signature.roles import Role, language_model_inputs, with_role
from .. import interface
from ..cases import Case, Run
from .base import Runner
from .other_sizes import OtherSizesContract, differ_plainly

_HEAVY_TEXTS = 2


class _Text(dict[str, np.ndarray]):
    """A whole text, of which one piece is asked about."""

    piece = 0


class WithCacheContract(OtherSizesContract, promise=WithCache):
    promise: WithCache

    def interface_problem(self, declared: onnx.ModelProto, strict: bool) -> str | None:
        """But for the cache, it is as it was."""
        sides = [onnx.ModelProto(ir_version=model.ir_version) for model in (self.baseline.model.proto, declared)]
        cache = {*self.promise.caches, *self.promise.caches.values()}
        for side, model in zip(sides, (self.baseline.model.proto, declared)):
            side.graph.input.extend(info for info in protos.required_inputs(model) if info.name not in cache)
            side.graph.output.extend(info for info in model.graph.output if info.name not in cache)
        if missing := cache - {info.name for info in (*declared.graph.input, *declared.graph.output)}:
            return f"it lacks the promised {min(missing)!r}"
        return interface.difference(sides[0], sides[1], with_dims=False)

    @property
    def ignores_padding(self) -> bool:
        """In the old model, a NaN of a padded token spreads to earlier ones too."""
        return True

    def answer(self, feed: Values, run: Runner) -> tuple[Run, ...]:
        text = self._counted(feed)
        return self._runs(text, run(text), run)[getattr(feed, "piece", 0) :]

    def _runs(self, text: Values, whole: Values, run: Runner) -> tuple[Run, ...]:
        runs = []
        for start, end in pairwise(_cuts(length := self._length(text))):
            expected = {
                name: _part(_part(whole[name], new, start, end), all_, 0, end)
                for name, (new, all_) in self.promise.outputs.items()
            }
            # Any other output is about the last token so far.
            if others := whole.keys() - expected.keys() - {*self.promise.caches.values()}:
                so_far = whole if end == length else {} if self._is_fixed else run(self._piece(text, 0, end))
                expected |= {name: so_far[name] for name in others & so_far.keys()}
            feed = self._piece(text, start, end)
            runs.append(
                Run(feed, expected, self.promise.caches) if start else Run(feed | self._empty_cache(text), expected)
            )
        return tuple(runs)

    def _length(self, text: Values) -> int:
        name, axis = next(iter(self.promise.inputs.items()))
        return text[name].shape[axis]

    @cached_property
    def _axes(self) -> dict[str, int]:
        """Of every input that is as long as the text."""
        return {**self.promise.inputs, **({self.promise.mask: -1} if self.promise.mask else {})}

    @cached_property
    def _is_fixed(self) -> bool:
        return any(port.sizes[self._axes[port.name]] for port in self.maker.inputs if port.name in self._axes)

    def _piece(self, text: Values, start: int, end: int) -> Values:
        feed = {**text, **{name: _part(text[name], axis, start, end) for name, axis in self.promise.inputs.items()}}
        return feed | ({mask: _part(text[mask], -1, 0, end)} if (mask := self.promise.mask) else {})

    def _empty_cache(self, text: Values) -> Values:
        name, axis = next(iter(self.promise.inputs.items()))
        batch = text[name].shape[1 - axis] if text[name].ndim > 1 else 1
        empty = {}
        for info in (info for info in self.candidate.source.proto.graph.input if info.name in self.promise.caches):
            _, heads, _, size = (dim.dim_value for dim in info.type.tensor_type.shape.dim)
            empty[info.name] = np.zeros(
                (batch, heads, 0, size), onnx.helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type)
            )
        return empty

    def _counted(self, feed: Values) -> Values:
        """The feed, with positions that count up, from 0 in each packed text, if the promise needs that."""
        changes = {}
        for name in self._counted_positions:
            moved = np.moveaxis(feed[name], self.promise.inputs[name], -1)
            counted = np.broadcast_to(np.arange(moved.shape[-1], dtype=moved.dtype), moved.shape)
            if not (np.all(moved[..., 0] == 0) and np.all((np.diff(moved) == 1) | (moved[..., 1:] == 0))):
                changes[name] = np.moveaxis(counted, -1, self.promise.inputs[name]).copy()
        return {**feed, **changes} if changes else feed

    @cached_property
    def _counted_positions(self) -> list[str]:
        ports = language_model_inputs(self.baseline.model.proto) if self.promise.counted_positions else []
        return [port.name for port in with_role(ports, Role.POSITIONS) if port.name in self.promise.inputs]

    def cases(self) -> list[Case]:
        """One for each piece, so that every stage, and every later pass, sees filled caches too."""
        usable = [case for case in self.baseline.cases if self._is_one_text(case.feed) and not self._is_stopped(case)]
        if not any(self._length(case.feed) > 1 for case in usable):
            raise RefusedError(
                "it cannot be verified without a text of several tokens. Give one with --inputs FEED.npz."
            )
        if not self.maker.is_light:
            own = self.baseline.cases[: len(self.settings.inputs)]
            longest = sorted(usable, key=lambda case: self._length(case.feed))[-_HEAVY_TEXTS:]
            usable = [case for case in usable if case in own or case in longest]
        return [piece for case in usable for piece in self._pieces(case)]

    def _is_one_text(self, feed: Values) -> bool:
        lengths = {feed[name].shape[axis] for name, axis in self._axes.items()}
        return len(lengths) == 1 and all(feed[name].size for name in self._axes)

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

    def _pieces(self, case: Case) -> Iterator[Case]:
        text, run = self._counted(case.feed), self.reference.run
        try:
            runs = self._runs(text, case.expected if text is case.feed else run(text), run)
        except RunFailure:
            return
        cache: Values = {}
        for number, piece in enumerate(runs):
            feed, asked = piece.feed | {name: cache[source] for name, source in piece.carried.items()}, _Text(text)
            asked.piece, cache, expected = number, {}, piece.expected
            with suppress(RunFailure):  # the case then fails in its turn, and says why
                outputs = self.candidate.run(feed)
                cache = {name: outputs[name] for name in self.promise.caches.values()}
                expected = self._but_at_padding(piece, outputs) | cache
            yield Case(f"{case.name}, piece {number + 1}", (Run(feed, expected),), asked, case.about)
            if not cache:
                return

    def _but_at_padding(self, piece: Run, outputs: Values) -> Values:
        """A padded token may be hidden from every key, and the old model then spreads its weight over later ones too.

        What the candidate gives there stands. The first one after a real token has a key, in any window.
        """
        if not self.promise.mask:
            return piece.expected
        hidden, expected = np.atleast_2d(piece.feed[self.promise.mask] == 0), dict(piece.expected)
        is_free = (hidden & np.pad(hidden, [(0, 0), (1, 0)], constant_values=True)[:, :-1])[
            :, -self._length(piece.feed) :
        ]
        for name, (axis, _) in self.promise.outputs.items():
            if is_free.any() and (shape := expected[name].shape) == np.shape(outputs.get(name, ())):
                batch_axis = next(
                    (other for other, dim in enumerate(shape) if other != axis and dim == len(hidden)), None
                )
                where = is_free.any(0) if batch_axis is None else is_free if batch_axis < axis else is_free.T
                others = [other for other in range(len(shape)) if other not in (axis, batch_axis)]
                expected[name] = np.where(np.expand_dims(where, others), outputs[name], expected[name])
        return expected

    def on_difference(self, problem: str, case: Case) -> None:
        """It is no fault of the pass if the old model answers otherwise for a piece when the text goes on otherwise."""
        if not isinstance(case.asked, _Text):
            return
        other = _Text(case.asked)
        other.piece, (name, axis) = case.asked.piece, next(iter(self.promise.inputs.items()))
        length, end = self._length(other), _cuts(self._length(other))[other.piece + 1]
        other[name] = other[name].take([*range(end), *[0] * (length - end)], axis)
        if self.promise.mask:  # left padding does see later tokens
            other[self.promise.mask] = np.ones_like(other[self.promise.mask])
        same = _Text(other | {name: case.asked[name]})
        same.piece = other.piece
        with suppress(RunFailure):
            if differ_plainly(*(self.answer(text, self.reference.run)[0].expected for text in (same, other))):
                raise RefusedError(f"it is not causal, since later tokens change what earlier ones give: {problem}")


def _cuts(length: int) -> list[int]:
    """Single tokens and longer pieces, on an empty cache and on a filled one."""
    inner = (length // 2, length // 2 + 1) if length % 4 != 3 else (1, length - 1)
    return sorted({0, *(cut for cut in inner if cut < length), length})


def _part(array: np.ndarray, axis: int | None, start: int, end: int) -> np.ndarray:
    return array if axis is None else array.take(range(start, end), axis)
