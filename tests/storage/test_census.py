import random
from collections import Counter

import pytest
from builders import decorated, model
from random_graphs import RandomGraph

from onnx_gpt2_tools import protos
from onnx_gpt2_tools.protos.census import Census

LATE_CAPTURE = """(bool c, float[2] x) => (float[2] y) {
    y = If(c) <then_branch = t () => (float[2] a) { a = Neg(late) }, else_branch = e () => (float[2] b) { b = Abs(x) }>
    late = Relu(x)
}"""


@pytest.mark.parametrize("seed", range(30))
def test_it_finds_what_the_separate_walks_do(seed):
    proto = RandomGraph(seed).model() if seed else decorated()
    nodes = list(proto.graph.node)
    if seed % 2:
        random.Random(seed).shuffle(nodes)
    proto.graph.ClearField("node")
    proto.graph.node.extend(nodes)
    census = Census(proto)
    assert (census.graphs, census.tensors) == (list(protos.graphs(proto)), list(protos.tensors(proto)))
    assert census.ops == Counter(f"{node.domain}.{node.op_type}".lstrip(".") for node in protos.nodes(proto))
    assert census.is_sorted != protos.sort(proto)


def test_a_subgraph_that_reads_a_later_value_is_out_of_order():
    census = Census(model(LATE_CAPTURE))
    assert (census.is_sorted, census.depth) == (False, 1)
