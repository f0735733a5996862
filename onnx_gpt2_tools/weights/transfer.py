"""`extract` and `inject`."""

from __future__ import annotations

import fnmatch
import os
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
import onnx
import onnx_ir as ir
from onnx import numpy_helper

from .. import protos
from ..adapters import pytorch
from ..adapters.sources import ModelSource, open_model
from ..adapters.tensors import StoredTensor
from ..errors import InputError, MismatchError, RefusedError
from ..storage import atomic, writing
from ..storage.datafile import Spill
from ..storage.held import HeldModel
from ..storage.reading import PathLike
from ..storage.snapshot import DATA_FIELDS, Snapshot, belongs_on_disk, point_at
from ..text import listing, suggestion
from . import jsonl_reading, jsonl_writing, npz, safetensors
from .arrays import cast_exactly, shape_of
from .merged import MergedWeights
from .placing import Placement, place

if TYPE_CHECKING:
    from ..verification.settings import Options

Progress = Callable[[int, int], None]  # work done, and work in all
Initializer = onnx.TensorProto | onnx.SparseTensorProto
Weights = Any  # a path, a dict of arrays or tensors, a state_dict or a torch.nn.Module
Reader = Callable[[Mapping[str, ir.TensorProtocol]], Iterable[tuple[str, ir.TensorProtocol]]]  # given what is expected

MAX_DENSE_VALUES = 2**31  # of a sparse initializer
_MAX_SUGGESTIONS = 20
_EXPORTERS_FOLD = "Exporters and passes rename, merge, fold and drop weights."
_GIVE_MODULE = "Give the module itself, with which likely places can be tried and the result checked."
_EXPORT_UNFOLDED = "An export with optimize=False keeps every weight under its name, until it is transformed."
_WRITERS: dict[str, ModuleType] = {".jsonl": jsonl_writing, ".npz": npz, ".safetensors": safetensors}


@dataclass(frozen=True)
class Injection(HeldModel):
    """The model with its new weights. Any call takes it as a model."""

    replaced: list[str]
    left: list[str]
    unplaced: list[str]  # a module's tensors that the model has no place for, and agrees with it without
    _snapshot: Snapshot = field(compare=False, repr=False)


def extract(
    model: ModelSource, output: PathLike, only: Sequence[str] = (), progress: Progress | None = None
) -> list[str]:
    """Write a model's initializers to a .jsonl, .npz or .safetensors file, and return their names.

    `only` holds names or shell patterns such as "*.bias".
    """
    target = Path(output)
    writer = _WRITERS[_suffix(target)]
    snapshot = open_model(model)
    writing.check_target(target, snapshot.origin)
    tensors = _tensors(snapshot, _select(_initializers(snapshot.proto), [only] if isinstance(only, str) else only))
    if unfit := [f"{name!r} ({why})" for name, tensor in tensors.items() if (why := writer.obstacle(name, tensor))]:
        able = [s for s, other in _WRITERS.items() if not any(other.obstacle(*item) for item in tensors.items())]
        remedy = f"Use {' or '.join(able)}." if able else "Leave tensors out with --only."
        raise RefusedError(f"A {target.suffix} file cannot hold {listing(unfit)}. {remedy}")
    done, total = 0, sum(tensor.size for tensor in tensors.values())
    with atomic.writing(target) as file:
        for count in writer.write(file, tensors):
            done += count
            if progress:
                progress(done, total)
        snapshot.check_files_unchanged()
    return list(tensors)


def inject(
    model: ModelSource, weights: Weights, output: PathLike | None = None, **options: Unpack[Options]
) -> Injection:
    """`model` with these tensors in place of those of the same names, written to `output` if that is given.

    `weights` is a .jsonl, .npz or .safetensors file, a dict, a `state_dict` or a PyTorch module. With a module, the
    result is compared with it as by `assert_equivalent`, which takes the `options`.
    """
    is_module = pytorch.is_module(weights)
    if options and not is_module:
        raise InputError(f"{listing(options)} can only go with a module, with which the result is then compared.")
    result = open_model(model).copy()
    origins = [result.origin]
    if isinstance(weights, str | os.PathLike):
        _suffix(Path(weights))
        origins.append(replace(result.origin, path=Path(weights)))
    if output is not None:
        writing.check_target(Path(output), *origins)

    if isinstance(weights, str | os.PathLike):
        injection = _injected(result, str(Path(weights)), partial(_read, Path(weights)))
    elif isinstance(weights, Mapping):
        injection = _inject_dict(result, weights)
    elif is_module:
        injection = _inject_module(result, pytorch.unwrapped(weights), options)
    else:
        raise InputError(f"Weights are a path, a dict, a state_dict or a module, not a {type(weights).__name__}.")
    if output is not None:
        injection.save(output)
    return injection


def _inject_dict(result: Snapshot, weights: Mapping[str, Any]) -> Injection:
    placement = _placed(result, weights, may_guess=False)
    try:
        injection = _injected(result, "The dict", partial(_as_tensors, placement.values))
    except InputError as error:
        if placement.unplaced and result.proto.producer_name == "pytorch":
            raise InputError(f"{error}\n{_EXPORTERS_FOLD} {_GIVE_MODULE} {_EXPORT_UNFOLDED}") from None
        raise
    if placement.doubts:
        doubts = "\n  ".join(["The dict would leave the model wrong, so nothing was written:", *placement.doubts])
        raise RefusedError(f"{doubts}\n{_GIVE_MODULE} {_EXPORT_UNFOLDED}")
    return injection


def _inject_module(result: Snapshot, module: Any, options: Options) -> Injection:
    from ..pipeline.comparing import assert_equivalent  # slow to import

    placement = _placed(result, module.state_dict(), may_guess=True)
    if not placement.values:
        raise InputError(f"The model has none of the module's weights: {listing(placement.unplaced) or 'it has none'}.")
    injection = _injected(result, "The module", partial(_as_tensors, placement.values))
    try:
        assert_equivalent(module, injection, **options)
    except MismatchError as error:
        lost = [f"{listing(map(repr, placement.unplaced))} found no place."] if placement.unplaced else []
        causes = [*lost, *placement.doubts[:_MAX_SUGGESTIONS]]
        if not causes:
            raise
        headline = "With the weights that have a place, the model is unlike the module, so nothing was written:"
        raise RefusedError("\n  ".join([headline, *causes]) + f"\n{_EXPORTERS_FOLD} {_EXPORT_UNFOLDED}") from error
    return replace(injection, unplaced=placement.unplaced)


def _placed(result: Snapshot, weights: Mapping[str, Any], may_guess: bool) -> Placement:
    initializers = _initializers(result.proto)
    old = _tensors(result, initializers)
    return place(weights, result.proto, old | MergedWeights(initializers, old).gone(), may_guess)


def _as_tensors(arrays: Mapping[str, np.ndarray], _expected: object) -> Iterator[tuple[str, ir.TensorProtocol]]:
    for name, array in arrays.items():
        yield name, ir.StringTensor(array) if array.dtype.kind == "O" else ir.Tensor(array)


def _injected(result: Snapshot, source: str, read: Reader) -> Injection:
    """`result` is a copy, which is edited."""
    initializers = _initializers(result.proto)
    old = _tensors(result, initializers)
    spill, places, given, files = Spill(), {}, set(), dict(result.files)
    merged = MergedWeights(initializers, old)
    for name, new, array in _fitting(source, read, old | merged.gone()):
        given.add(name)
        merged.note(name, array)
        if name not in initializers:
            continue
        if isinstance(held := initializers[name], onnx.SparseTensorProto):
            _store_sparse(held, array)
        elif not belongs_on_disk(held.data_type, [*held.dims]):
            _store(held, array)
        elif isinstance(new, StoredTensor) and new.dtype == old[name].dtype:  # its bytes can be copied as they lie
            files[new.stored.file.location] = new.stored.file
            point_at(held, new.stored.file.location, new.stored.offset, new.stored.length)
        else:
            packed = old[name].dtype.bitwidth < 8
            places[name] = spill.append(ir.Tensor(array).tobytes() if packed else array.ravel().view(np.uint8).data)
    if not given:
        raise InputError(f"{source} holds no tensors.")
    if problems := list(merged.problems()):
        raise RefusedError("\n  ".join([f"{source} would change more than it names:", *problems]))
    file = spill.finish()
    for name, span in places.items():
        point_at(initializers[name], file.location, *span)
    snapshot = replace(result, files=files | {file.location: file})
    return Injection([name for name in old if name in given], [name for name in old if name not in given], [], snapshot)


def _fitting(
    source: str, read: Reader, old: Mapping[str, ir.TensorProtocol]
) -> Iterator[tuple[str, ir.TensorProtocol, np.ndarray]]:
    """The given tensors by the model's names, and their values in its types. Misfits are reported at the end."""
    seen: set[str] = set()
    problems: list[str] = []
    # An accent is one character or two, depending on where the file was saved.
    spellings = {unicodedata.normalize(form, name): name for name in old for form in ("NFC", "NFD")}
    spellings |= {name: name for name in old}
    for spelled, new in read({spelled: old[name] for spelled, name in spellings.items()}):
        name = spellings.get(spelled, spelled)
        if name not in old:
            hint = suggestion(name, old) if len(problems) < _MAX_SUGGESTIONS else ""
            problems.append(f"{name!r} is not in the model.{hint}")
        elif name in seen:
            problems.append(f"{name!r} is given more than once.")
        elif shape_of(new) != shape_of(old[name]):
            problems.append(f"{name!r} has the shape {[*shape_of(new)]}, but the model's is {[*shape_of(old[name])]}.")
        elif (array := cast_exactly(new.numpy(), old[name].dtype.numpy())) is None:
            given, needed = (protos.dtype_name(tensor.dtype) for tensor in (new, old[name]))
            problems.append(f"{name!r} has {given} values that the model's {needed} cannot hold. Cast them first.")
        else:
            yield name, new, array
        seen.add(name)
    if problems:
        raise InputError("\n  ".join([f"{source} does not fit the model, so nothing was written:", *problems]))


def _suffix(path: Path) -> str:
    suffix = path.suffix.lower().replace(".ndjson", ".jsonl")
    if suffix not in _WRITERS:
        raise InputError(f"The name of a weights file ends in {' or '.join(_WRITERS)}, and {path} does not.")
    return suffix


def _read(path: Path, expected: Mapping[str, ir.TensorProtocol]) -> Iterable[tuple[str, ir.TensorProtocol]]:
    if _suffix(path) == ".jsonl":
        return jsonl_reading.read(path, expected)
    return npz.read(path) if _suffix(path) == ".npz" else safetensors.read(path).items()


def _initializers(model: onnx.ModelProto) -> dict[str, Initializer]:
    """Those of every graph. Subgraphs may share a name, which then goes on as NAME#2, NAME#3."""
    named: list[tuple[str, Initializer]] = []
    for graph in protos.graphs(model):
        named += [(tensor.name, tensor) for tensor in graph.initializer]
        named += [(sparse.values.name, sparse) for sparse in graph.sparse_initializer]
    real = {name for name, _ in named}
    found: dict[str, Initializer] = {}
    for name, tensor in named:
        if not isinstance(name, str):
            raise InputError(f"The model is not valid ONNX: the name {name!r} is not UTF-8.")
        key, count = name, 1
        while key in found or (count > 1 and key in real):
            count += 1
            key = f"{name}#{count}"
        found[key] = tensor
    return found


def _select(initializers: dict[str, Initializer], patterns: Sequence[str]) -> dict[str, Initializer]:
    if not initializers:
        raise RefusedError("The model has no initializers.")
    chosen = set()
    for pattern in patterns:
        matches = [pattern] if pattern in initializers else fnmatch.filter(initializers, pattern)
        if not matches:
            raise InputError(f"No initializer matches {pattern!r}. The model has {listing(map(repr, initializers))}.")
        chosen.update(matches)
    return {name: tensor for name, tensor in initializers.items() if name in chosen or not patterns}


def _tensors(snapshot: Snapshot, initializers: Mapping[str, Initializer]) -> dict[str, ir.TensorProtocol]:
    def load(held: Initializer) -> ir.TensorProtocol:
        if isinstance(held, onnx.SparseTensorProto):
            return ir.Tensor(_dense(held))
        if held.data_type == onnx.TensorProto.STRING:
            return ir.StringTensor(np.array(held.string_data[:], object).reshape(held.dims))
        return ir.Tensor(snapshot.array(held))

    def element(held: Initializer) -> ir.DataType:
        return ir.DataType((held.values if isinstance(held, onnx.SparseTensorProto) else held).data_type)

    return {
        name: ir.LazyTensor(partial(load, held), element(held), ir.Shape(held.dims))
        for name, held in initializers.items()
    }


def _dense(sparse: onnx.SparseTensorProto) -> np.ndarray:
    name, values, indices = sparse.values.name, *map(numpy_helper.to_array, (sparse.values, sparse.indices))
    if np.prod(sparse.dims, dtype=float) > MAX_DENSE_VALUES or values.dtype.kind == "O":
        raise RefusedError(f"Sparse tensor {name!r} holds strings, or is past the limit of 2^31 values when dense.")
    try:
        array = np.zeros(sparse.dims, values.dtype)
        array.flat[np.ravel_multi_index(tuple(indices.T), array.shape) if indices.ndim == 2 else indices] = values
    except (ValueError, IndexError, TypeError) as error:
        raise InputError(f"Sparse tensor {name!r} is damaged: {error}.") from error
    return array


def _store(tensor: onnx.TensorProto, array: np.ndarray) -> None:
    """Only the values change: the name, doc string and metadata stay."""
    for name in (*DATA_FIELDS, "string_data", "dims"):
        tensor.ClearField(name)
    tensor.MergeFrom(numpy_helper.from_array(array))


def _store_sparse(sparse: onnx.SparseTensorProto, array: np.ndarray) -> None:
    values = array.ravel()
    indices = np.flatnonzero(values.view(np.uint8).reshape(-1, values.itemsize).any(axis=1))  # -0.0 counts
    _store(sparse.values, values[indices])
    _store(sparse.indices, indices.astype(np.int64))
