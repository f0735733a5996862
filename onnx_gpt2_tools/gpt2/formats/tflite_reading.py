"""Reads the weights back from a TFLite file that `convert` wrote."""

from __future__ import annotations

import struct
from pathlib import Path

import numpy as np
import onnx_ir as ir

from ...errors import InputError, RefusedError
from ...storage.manifests import optional, parse_object
from ...storage.reading import open_file
from ..model import GPT2, MAX_LAYERS, assemble_described
from .tflite_writing import METADATA, is_kernel

_MAX_TENSORS = 100 * MAX_LAYERS


def contents(path: Path) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray], object]:
    """The weights as stored, the scales of those that are int8, and the model's description."""
    schema = optional("ai_edge_litert.schema_py_generated", "tflite")
    arrays, scales, described = {}, {}, None
    try:
        model = schema.Model.GetRootAs(open_file(path).data)
        graph = model.Subgraphs(0)
        if max(model.MetadataLength(), graph.TensorsLength()) > _MAX_TENSORS:
            raise ValueError(f"it is past the limit of {_MAX_TENSORS:,} tensors")
        for entry in map(model.Metadata, range(model.MetadataLength())):
            if entry.Name() == METADATA.encode():
                described = parse_object(model.Buffers(entry.Buffer()).DataAsNumpy().data, f"The metadata of {path}")
        for tensor in map(graph.Tensors, range(graph.TensorsLength())):
            if described and (name := tensor.Name().decode()).endswith((".weight", ".bias")):
                dtype = {schema.TensorType.FLOAT32: np.float32, schema.TensorType.INT8: np.int8}[tensor.Type()]
                arrays[name] = model.Buffers(tensor.Buffer()).DataAsNumpy().view(dtype).reshape(tensor.ShapeAsNumpy())
                if dtype == np.int8:
                    scales[name] = tensor.Quantization().ScaleAsNumpy()
    except (struct.error, ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
        # flatbuffers checks nothing, and fails wherever a bad offset leads it
        raise InputError(f"{path} is truncated or damaged: {error}.") from error
    return arrays, scales, described


def read(path: Path) -> GPT2:
    arrays, scales, described = contents(path)
    if scales:
        raise RefusedError(f"{path} is quantised to int8, so the original weights are not in it.")
    if described is None:
        raise RefusedError(f"{path} is a TFLite file that `convert` did not write, so its weights cannot be read.")
    weights = {name: ir.Tensor(array.T if is_kernel(name) else array) for name, array in arrays.items()}
    return assemble_described({**weights}, path, described)
