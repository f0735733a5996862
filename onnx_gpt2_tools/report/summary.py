"""The counts and the interface that reports show for a model."""

from .. import protos
from ..storage.snapshot import Snapshot
from .record import Summary


def summarise(snapshot: Snapshot) -> Summary:
    model = snapshot.proto
    return Summary(
        opset=protos.opset(model),
        ops=dict(snapshot.census.ops.most_common()),
        inputs={str(info.name): protos.describe_type(info.type) for info in protos.required_inputs(model)},
        outputs={str(info.name): protos.describe_type(info.type) for info in model.graph.output},
        weight_bytes=snapshot.weight_bytes(),
    )
