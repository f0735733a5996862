"""A runtime with the faults that its options name, as another package would add it. Underneath, it is ONNX Runtime."""

import os

import onnx
import onnxruntime


def op_types(graph):
    inner = [op_types(given.g) for node in graph.node for given in node.attribute if given.HasField("g")]
    return {node.op_type for node in graph.node}.union(*inner)


class Backend:
    title = "Quirky"
    install = "Run: pip install quirky"
    version = "1.0"

    def __init__(self, lacks="", crashes="", negates="", opset="99", needs="", missing="", shortest="0"):
        if missing:
            raise ImportError("No module named 'quirky'")
        self.lacks, self.crashes, self.negates = (set(ops.split("+")) for ops in (lacks, crashes, negates))
        self.opset, self.needs, self.shortest = int(opset), needs, int(shortest)

    def load(self, model):
        proto = onnx.load(model.path)
        ops = op_types(proto.graph)
        dims = [dim for info in proto.graph.input for dim in info.type.tensor_type.shape.dim]
        if ops & self.crashes:
            os.abort()
        if ops & self.lacks:
            raise NotImplementedError(f"no kernel for {min(ops & self.lacks)}")
        if proto.opset_import[0].version > self.opset:
            raise ValueError("the opset is too new")
        if self.needs == "names" and not all(dim.dim_value or dim.dim_param.isidentifier() for dim in dims):
            raise ValueError("a dim has no name")
        if self.needs == "sizes" and not all(dim.dim_value for dim in dims):
            raise ValueError("a dim is free")
        for index, node in reversed(list(enumerate(proto.graph.node))):
            if node.op_type in self.negates:
                proto.graph.node.insert(
                    index + 1, onnx.helper.make_node("Neg", [f"{node.output[0]}'"], node.output[:1])
                )
                node.output[0] += "'"
        session = onnxruntime.InferenceSession(proto.SerializeToString())

        def run(feed):
            if any(array.shape[-1] < self.shortest for array in feed.values() if array.ndim):
                raise ValueError("it is too short")
            return dict(zip(model.outputs, session.run(None, feed)))

        return run
