"""What a model is, as read off its graph. It takes no trial and no runtime, so it is quick."""

from __future__ import annotations

import math
from typing import Any

from .. import protos
from ..report.summary import summarise
from ..storage.snapshot import Snapshot
from .architecture import recognise

_LARGEST = 5


def describe(snapshot: Snapshot) -> dict[str, Any]:
    model = snapshot.proto
    summary = summarise(snapshot)
    weights = protos.constants(model)
    largest = sorted(weights.items(), key=lambda item: -protos.byte_count(item[1]))[:_LARGEST]
    return {
        "producer": f"{model.producer_name} {model.producer_version}".strip(),
        "ir_version": model.ir_version,
        "opsets": {str(entry.domain or "ai.onnx"): entry.version for entry in model.opset_import},
        "inputs": summary.inputs,
        "outputs": summary.outputs,
        "nodes": summary.nodes,
        "ops": summary.ops,
        "parameters": sum(math.prod(tensor.dims) for graph in protos.graphs(model) for tensor in graph.initializer),
        "weight_bytes": summary.weight_bytes,
        "external_data": sorted(map(str, snapshot.origin.data_paths)),
        "largest_weights": [
            {
                "name": str(name),
                "dtype": protos.dtype_name(tensor.data_type),
                "shape": [*tensor.dims],
                "bytes": protos.byte_count(tensor),
            }
            for name, tensor in largest
        ],
        "architecture": recognise(model),
    }
