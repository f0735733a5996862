"""The counts and the interface that reports show for a model."""

from collections import Counter

from .. import protos
from ..storage.snapshot import Snapshot
from .record import Summary


def summarise(snapshot: Snapshot) -> Summary:
    model = snapshot.proto
    ops = Counter(
        str(node.op_type) if node.domain in protos.DEFAULT_DOMAINS else f"{node.domain}.{node.op_type}"
        for node in protos.nodes(model)
    )
    return Summary(
        opset=protos.opset(model),
        ops=dict(ops.most_common()),
        inputs={str(info.name): protos.describe_type(info.type) for info in protos.required_inputs(model)},
        outputs={str(info.name): protos.describe_type(info.type) for info in model.graph.output},
        weight_bytes=snapshot.weight_bytes(),
    )
