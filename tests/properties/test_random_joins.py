"""Two random graphs, with the same names and in any two opsets, give joined what they give in turn."""

import numpy as np
import onnx
import pytest
from builders import run
from random_graphs import RandomGraph, feeds

from onnx_gpt2_tools import join


def first_model(seed):
    """Its last output can stand for the input `x` of another."""
    graph = RandomGraph(seed)
    proto = graph.model()
    source = proto.graph.input[0]
    graph.nodes.clear()
    graph.weights.clear()
    name = graph.keeping_dims("x", graph.pool[0][1], 0)
    proto.graph.node.extend(graph.nodes)
    proto.graph.initializer.extend(graph.weights)
    proto.graph.output.add(name=name, type=source.type)
    return proto, name


@pytest.mark.parametrize("seed", range(12))
def test_outputs_are_those_in_turn(seed):
    first, link = first_model(seed)
    second = RandomGraph(100 + seed).model()
    joined = join(first, second, connect={link: "x"}).model
    onnx.checker.check_model(joined)
    compared = 0
    for feed in feeds():
        try:
            *kept, between = run(first, feed)
            wanted = [*run(second, feed | {"x": between}), *kept]
        except Exception:  # a random graph does not run at every size
            continue
        compared += 1
        for actual, expected in zip(run(joined, feed), wanted, strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-5, rtol=1e-5, strict=True)
    assert compared
