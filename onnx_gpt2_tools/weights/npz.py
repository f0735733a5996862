"""NumPy's npz format, one array at a time and never through pickle."""

from __future__ import annotations

import math
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx_ir as ir
from numpy.lib import format as npy

from ..errors import InputError
from ..storage.bits import blocks
from ..storage.manifests import brief, checked_shape
from ..storage.reading import open_file

_MAX_STRING_BYTES = 1 << 30


def obstacle(name: str, tensor: ir.TensorProtocol) -> str | None:
    if "\0" in name:
        return "a zero byte in its name"
    if tensor.dtype == ir.DataType.STRING:
        return "a string that ends in a zero byte" if any(text[-1:] == b"\0" for text in tensor.numpy().flat) else None
    return tensor.dtype.name.lower() if tensor.dtype.numpy().type.__module__ != "numpy" else None


def write(file: BinaryIO, tensors: Mapping[str, ir.TensorProtocol]) -> Iterator[int]:
    with zipfile.ZipFile(file, "w") as archive:
        for name, tensor in tensors.items():
            array = tensor.numpy().astype(bytes) if tensor.dtype == ir.DataType.STRING else tensor.numpy()
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                header = {"descr": npy.dtype_to_descr(array.dtype), "fortran_order": False, "shape": array.shape}
                npy.write_array_header_1_0(member, header)
                member.writelines(block.data for block in blocks(array))
            yield tensor.size


def read(path: Path) -> Iterator[tuple[str, ir.TensorProtocol]]:
    """An array is unpacked only when asked for, so one of the wrong shape costs nothing."""
    open_file(path)
    with _explained(f"{path} is not an npz file, or is truncated"):
        archive = zipfile.ZipFile(path)
    with archive:
        for member in archive.infolist():
            name = member.filename.removesuffix(".npy")
            where = f"{path}: array {brief(name)}"
            with _explained(f"{where} is damaged"), archive.open(member) as file:
                old = npy.read_magic(file) == (1, 0)
                shape, _, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(file)
                held = member.file_size - file.tell()
            if dtype.kind not in "biufcSU" or dtype.char in "gG":
                kind = "pickled objects, which are never loaded" if dtype.hasobject else f"{dtype}, no ONNX type"
                raise InputError(f"{where} holds {kind}.")
            if held != math.prod(checked_shape(shape, where)) * dtype.itemsize:
                raise InputError(f"{where} is damaged: {held:,} bytes are not {dtype} of the shape {[*shape]}.")
            if dtype.kind in "SU" and held > _MAX_STRING_BYTES:
                raise InputError(f"{where} holds {held:,} bytes of strings, past the limit of 1 GiB.")
            element = ir.DataType.STRING if dtype.kind in "SU" else ir.DataType.from_numpy(dtype.newbyteorder("="))
            yield name, ir.LazyTensor(partial(_unpack, archive, member, where), element, ir.Shape(shape))


def _unpack(archive: zipfile.ZipFile, member: zipfile.ZipInfo, where: str) -> ir.TensorProtocol:
    with _explained(f"{where} is damaged"), archive.open(member) as file:
        array = npy.read_array(file, allow_pickle=False)
        if array.dtype.kind in "SU":
            return ir.StringTensor((np.strings.encode(array) if array.dtype.kind == "U" else array).astype(object))
    return ir.Tensor(array.astype(array.dtype.newbyteorder("="), copy=False))


@contextmanager
def _explained(fault: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # zipfile, its decompressors and NumPy's header parser share no base class
        raise InputError(f"{fault}: {error}.") from error
