"""Each safeguard of the part-by-part comparison, alone: no whole-model run is there to catch what it misses."""

import numpy as np
import pytest
from builders import floats, model

from onnx_gpt2_tools.runtime.session import Runtime
from onnx_gpt2_tools.storage.snapshot import Snapshot
from onnx_gpt2_tools.verification.changes.conditions import Conditions, Sample
from onnx_gpt2_tools.verification.changes.examination import Examination
from onnx_gpt2_tools.verification.changes.matching import Matcher, Sides
from onnx_gpt2_tools.verification.circuit import Circuit
from onnx_gpt2_tools.verification.judges.compare import Tolerance

F = np.float32
ROWS = "float[N, 8]"
SIGNATURE = f"({ROWS} x, {ROWS} u, int64[N] ids, bool flag) => (y, z)"
FEED = {"x": np.abs(floats(4, 8)), "u": floats(4, 8, seed=1), "ids": np.arange(4)}
WEIGHTS = {
    "w": floats(8, 8),
    "nearly_w": floats(8, 8) * F(1 + 2e-7),
    "v": floats(8, 8, seed=1),
    "not_v": floats(8, 8, seed=2),
}
WEIGHTS |= {"slope": F(0.1), "cap": F(50), "rare": F(0.123), "faint": F(1e-9), "eight": 8}
RARELY = "s = Sin(x) p = ReduceProd<keepdims = 0>(s) rarely = Equal(p, rare)"
SAME_Z = "z = Neg(u)"


def branches(then, otherwise, outputs="a"):
    declared = [", ".join(f"{ROWS} {name}{way}" for name in outputs) for way in (1, 2)]
    return (
        f"<then_branch = t() => ({declared[0]}) {{ {then} }}, else_branch = e() => ({declared[1]}) {{ {otherwise} }}>"
    )


def doubts(old_body, new_body):
    old, new = (Circuit(Snapshot(model(f"{SIGNATURE} {{ {body} }}", **WEIGHTS))) for body in (old_body, new_body))
    sides = Sides(old, new, {name: name for name in new.inputs}, {name: name for name in new.outputs})
    feeds = [FEED | {"flag": np.array(flag)} for flag in (True, False)]
    with Runtime() as runtime:
        conditions = Conditions(runtime, Tolerance(), fed={}, left_padding=True, is_light=True)
        return Examination(Matcher(sides), [Sample(feed, feed) for feed in feeds], conditions).doubts()


# The old nodes, the new ones, and the values that must then be in doubt.
DOUBTED = {
    "outputs that are each other's": ("y = Relu(x) z = Abs(x)", "z = Relu(x) y = Abs(x)", {"y", "z"}),
    "a like change with another weight": (
        "y = MatMul(x, w) z = MatMul(u, v)",
        "y = MatMul(x, nearly_w) z = MatMul(u, not_v)",
        {"z"},
    ),
    "a like change with another attribute": (
        "y = LeakyRelu<alpha = 0.1>(x) z = LeakyRelu<alpha = 0.2>(u)",
        "y = PRelu(x, slope) z = PRelu(u, slope)",
        {"z"},
    ),
    "a like change with wider bounds": (
        "a = Sigmoid(x) b = Softplus(x) y = Relu(a) z = Relu(b)",
        "a = Sigmoid(x) b = Softplus(x) y = Min(a, cap) z = Min(b, cap)",
        {"z"},
    ),
    "new nodes that fail on made-up values": (
        f"{SAME_Z} i = Mod(ids, eight) y = Gather(w, i)",
        f"{SAME_Z} y = Gather(w, ids)",
        {"y"},
    ),
    "a product that shows only on large values": (
        f"{SAME_Z} y = Mul(x, u)",
        f"{SAME_Z} a = Mul(x, u) b = Mul(a, a) c = Mul(b, faint) y = Add(a, c)",
        {"y"},
    ),
    "a branch that nothing takes": (
        f"{SAME_Z} {RARELY} y = If(rarely) {branches('a1 = Neg(u)', 'a2 = Abs(u)')}",
        f"{SAME_Z} {RARELY} y = If(rarely) {branches('a1 = Relu(u)', 'a2 = Abs(u)')}",
        {"y", "a1"},
    ),
    "a new If that goes only one way": (
        f"{SAME_Z} y = Abs(u)",
        f"{SAME_Z} {RARELY} y = If(rarely) {branches('a1 = Neg(u)', 'a2 = Abs(u)')}",
        {"y"},
    ),
    "an If whose outputs changed places": (
        f"y, z = If(flag) {branches('a1 = Neg(u) b1 = Abs(u)', 'a2 = Relu(u) b2 = Tanh(u)', 'ab')}",
        f"z, y = If(flag) {branches('a1 = Neg(u) b1 = Max(u, a1)', 'a2 = Relu(u) b2 = Tanh(u)', 'ab')}",
        {"y", "z"},
    ),
    "a constant in one graph, and a gate that stays shut in the other": (
        f"{SAME_Z} m = ReduceMax<keepdims = 0>(x) y = Less(m, m)",
        f"{SAME_Z} {RARELY} y = Identity(rarely)",
        {"y"},
    ),
}


@pytest.mark.parametrize("name", DOUBTED)
def test_what_raises_a_doubt(name):
    old, new, expected = DOUBTED[name]
    assert {doubt.region.new.output for doubt in doubts(old, new)} == expected
