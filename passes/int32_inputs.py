"""onnx-gpt2 transform model.onnx --load passes/int32_inputs.py --passes int32-inputs"""

from dataclasses import dataclass

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from onnx_gpt2_tools import Log, NewInterface, SurgeonPass


@dataclass(frozen=True)
class Int32Inputs(SurgeonPass):
    """Take int32 in place of int64, for runtimes and languages that have no 64-bit integers.

    input_ids: int64  ->  input_ids: int32, cast inside the graph
    """

    def edit(self, graph: gs.Graph, log: Log) -> NewInterface:
        narrowed = set()
        for index, wide in enumerate(graph.inputs):
            if wide.dtype == np.int64:
                graph.inputs[index] = narrow = gs.Variable(wide.name, np.int32, wide.shape)
                wide.name += "_int64"
                graph.nodes.append(
                    gs.Node("Cast", attrs={"to": onnx.TensorProto.INT64}, inputs=[narrow], outputs=[wide])
                )
                narrowed.add(narrow.name)
                log.changed("input narrowed to int32")
        return NewInterface(feed=lambda old: old | {name: old[name].astype(np.int32) for name in narrowed})
