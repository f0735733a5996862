"""Reads whatever `--inputs` takes, and keeps a bounded sample of each source."""

from __future__ import annotations

import os
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import islice
from operator import getitem
from pathlib import Path
from typing import Any, NamedTuple

import onnx

from .. import protos
from ..errors import InputError
from ..promise import Values
from ..signature.roles import Input, describe_inputs
from ..signature.states import possible_states
from ..storage.manifests import brief
from ..storage.snapshot import Snapshot
from ..text import listing
from .batches import in_fixed_batches
from .fitting import accepts, by_name, fit_feed, is_array, sequence_of, spare_names, with_own_names
from .lines import TextFeeds, lines_of
from .npz import feed_bytes, read_npz
from .sampling import MAX_FEEDS, EvenSample, spread
from .script import feeds_of

Inputs = Any  # a feed, a path, an iterable of feeds, or a list of these
MAX_DRAWN = 20_000  # from an iterable, which may have no end


class GivenFeed(NamedTuple):
    label: str
    values: Values


@dataclass
class UserData:
    feeds: list[GivenFeed] = field(default_factory=list)
    frames: list[Values] = field(default_factory=list)  # the same, but of a stream all that were kept, in their order
    notes: list[str] = field(default_factory=list)


class _Offer(NamedTuple):
    """A feed that is only read if the sample wants it."""

    label: str
    read: Callable[[], Any]


def read_inputs(
    inputs: Inputs,
    model: Snapshot,
    tokenizer: object = None,
    interface: onnx.ModelProto | None = None,
    most: int = MAX_FEEDS,
    aliases: Mapping[str, str] | None = None,
) -> UserData:
    """Feeds that fit `model`, or else `interface`: all that are listed one by one, and `most` of a source of many.

    `aliases` gives the input that each of some other names stands for.
    """
    reader = _Reader(model, tokenizer, interface, most, aliases or {})
    is_list = isinstance(inputs, list | tuple) and not _is_one_tuple(inputs, model.proto)
    for source in inputs if is_list else [inputs]:
        if source is not None:
            reader.add(source)
    return reader.finish()


class _Reader:
    def __init__(
        self,
        model: Snapshot,
        tokenizer: object,
        interface: onnx.ModelProto | None,
        most: int,
        aliases: Mapping[str, str],
    ) -> None:
        self._aliases = aliases
        self._model = model
        self._tokenizer = tokenizer
        self._interface = interface
        self._most = most
        self._data = UserData()
        self._spare: dict[str, None] = {}
        self._has_text = False

    def add(self, source: Any) -> None:
        if isinstance(source, str | os.PathLike):
            self._add_path(Path(source))
        elif _is_list_of_feeds(source):
            for item in source:
                self.add(item)
        elif _is_one_feed(source):
            self._add_one(f"given feed {len(self._data.feeds) + 1}", source)
        else:
            self._add_sample("the given inputs", self._drawn(source, "given feed"))

    def finish(self) -> UserData:
        if self._tokenizer is not None and not self._has_text:
            raise InputError("--tokenizer is for a text file in --inputs, and there is none.")
        if self._spare:
            names = listing(map(repr, self._spare))
            self._data.notes.append(f"left {names} out of the feeds, since the model has no such input")
        return self._data

    def _add_path(self, path: Path) -> None:
        if not os.path.exists(path):
            raise InputError(f"--inputs {brief(str(path))} does not exist.")
        suffix = path.suffix.lower()
        if path.is_dir():
            files = _feed_files(path, self._model.origin.path)
            self._add_sample(str(path), (_Offer(str(file), partial(self._read_npz, file)) for file in files))
        elif suffix == ".npz" or zipfile.is_zipfile(path):
            self._add_one(str(path), path)
        elif suffix == ".py":
            self._add_script(path)
        elif suffix in (".txt", ""):
            self._add_text(path)
        else:
            raise InputError(
                f"--inputs {path} is none of: a .npz feed, a folder of them, a .txt file with one text a line, "
                "or a .py file that defines feeds()."
            )

    def _add_script(self, path: Path) -> None:
        with feeds_of(path) as feeds:
            is_one = isinstance(feeds, Mapping) or is_array(feeds) or _is_one_tuple(feeds, self._model.proto)
            self._add_sample(str(path), self._drawn([feeds] if is_one else feeds or (), f"{path}, feed"))

    def _add_text(self, path: Path) -> None:
        self._has_text = True
        feed = self._text_feeds.feed
        offers = (_Offer(f"{path}, line {number}", partial(feed, line)) for number, line in lines_of(path))
        self._add_sample(str(path), offers)

    @cached_property
    def _text_feeds(self) -> TextFeeds:
        return TextFeeds(self._model, self._tokenizer)

    def _drawn(self, items: Any, label: str) -> Iterator[_Offer]:
        if isinstance(items, Sized) and not isinstance(items, Iterable):  # a dataset: only what is kept is loaded
            yield from (_Offer(f"{label} {index + 1}", partial(getitem, items, index)) for index in range(len(items)))
            return
        number = 0
        for number, item in enumerate(islice(items, MAX_DRAWN), 1):
            yield _Offer(f"{label} {number}", lambda item=item: item)  # type: ignore[misc]
        if number == MAX_DRAWN:
            self._data.notes.append(f"drew only the first {MAX_DRAWN:,} feeds")

    def _add_one(self, label: str, item: Any) -> None:
        self._keep([self._fitted(label, item)])

    def _add_sample(self, source: str, offers: Iterable[_Offer]) -> None:
        sample = EvenSample[GivenFeed]()
        count = 0
        for count, offer in enumerate(offers, 1):
            if sample.wants(count - 1):
                feed = self._fitted(offer.label, offer.read())
                size = feed_bytes(feed.values)
                if count == 1 and possible_states(self._model.proto):
                    sample.keep_stretches(size)
                sample.add(count - 1, feed, size)
        if not count:
            raise InputError(f"There are no feeds in {source}.")
        kept = sample.items
        if len(kept) < count:
            self._data.notes.append(f"took an even sample of {len(kept):,} of the {count:,} feeds in {source}")
        self._keep(kept)

    def _keep(self, feeds: list[GivenFeed]) -> None:
        batches = self._in_batches(feeds)
        self._data.feeds += spread(batches, self._most)
        self._data.frames += [feed.values for feed in batches]

    def _in_batches(self, feeds: list[GivenFeed]) -> list[GivenFeed]:
        if self._interface or all(accepts(self._model.proto, feed.values) for feed in feeds):
            return feeds
        batches: list[GivenFeed] = []
        for label, values in feeds:
            parts = in_fixed_batches(values, self._ports)
            labels = [f"{label}, part {number + 1}" for number in range(len(parts))] if len(parts) > 1 else [label]
            batches += map(GivenFeed, labels, parts)
        return batches

    @cached_property
    def _ports(self) -> list[Input]:
        return describe_inputs(self._model.proto)

    def _read_npz(self, path: Path) -> Values:
        names = {info.name for info in (self._interface or self._model.proto).graph.input}
        return read_npz(path, lambda key: key in names or sequence_of(key) in names)

    def _fitted(self, label: str, item: Any) -> GivenFeed:
        if isinstance(item, str | os.PathLike):
            item = self._read_npz(Path(item))
        given = by_name(item, self._model.proto, label)
        given = with_own_names(given, self._aliases, self._model.proto)
        feed = fit_feed(given, self._interface or self._model.proto, label)
        self._spare |= dict.fromkeys(spare_names(given, feed))
        return GivenFeed(label, feed)


def _is_list_of_feeds(source: object) -> bool:
    is_list = isinstance(source, list | tuple)
    return is_list and all(isinstance(item, Mapping | str | os.PathLike) for item in source)  # type: ignore[attr-defined]


def _is_one_tuple(source: object, model: onnx.ModelProto) -> bool:
    """A model's inputs in their order, or an input and its labels. Not several arrays for its only input."""
    if not (isinstance(source, tuple | list) and source and all(map(is_array, source))):
        return False
    if len(protos.required_inputs(model)) > 1:
        return True
    has_one_row_count = len({tuple(array.shape[:1]) for array in source}) == 1  # as a loader's batch, which is a list
    return len({len(array.shape) for array in source}) > 1 and (isinstance(source, tuple) or has_one_row_count)


def _is_one_feed(source: object) -> bool:
    """Anything that is no source of many is taken for one, and told why if it is not."""
    if isinstance(source, Mapping | list | tuple) or is_array(source):
        return True
    return not (isinstance(source, Iterable) or hasattr(source, "__getitem__"))  # a dataset may have only the latter


def _feed_files(folder: Path, model: Path | None) -> list[Path]:
    """In a recording, those of this model."""
    visible = [path for path in folder.iterdir() if not path.name.startswith(".")]
    if files := [path for path in visible if path.suffix.lower() == ".npz"]:
        return sorted(files, key=_counting_order)
    folders = sorted(path.name for path in visible if path.is_dir())
    # `record` gives a second model of one name the folder NAME-2, and then only the user knows which is which.
    if model and model.stem in folders and f"{model.stem}-2" not in folders:
        return _feed_files(folder / model.stem, None)
    hint = f" Name one of its folders: {listing(folders)}." if folders else ""
    raise InputError(f"There are no .npz feeds in {folder}.{hint}")


def _counting_order(path: Path) -> str:
    """Frame 2 comes before frame 10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(24), path.name)
