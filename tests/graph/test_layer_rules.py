"""Dims through ONNX Runtime's own ops, and dims that only later nodes settle."""

import numpy as np
import onnx_ir as ir
import pytest
from builders import floats, model, run

from onnx_gpt2_tools.graph.shapes import Shapes

BYTES = np.arange(256, dtype=np.uint8)
WEIGHTS = {"g": floats(32), "w": floats(32, 96), "b": floats(96), "step": np.float32(0.1), "middle": np.uint8(128)}
WEIGHTS |= {"packed": BYTES[:80].reshape(5, 1, 16), "scales": floats(5), "bytes": BYTES.reshape(32, 8)}
WEIGHTS |= {"table": BYTES.reshape(16, 16), "table_scales": floats(16, 1), "rows": floats(16, 32), "w_t": floats(6, 32)}
WEIGHTS |= {"lengths": np.int32([2, 2]), "total": np.int32(3), "angles": floats(16, 4)}
QUANTISED = "q = com.microsoft.QuantizeLinear(x, step, middle) "


@pytest.mark.parametrize(
    "body",
    [
        "y = com.microsoft.MatMulNBits<K=32, N=5, bits=4, block_size=32>(x, packed, scales)",
        "y = com.microsoft.GatherBlockQuantized<block_size=32>(table, ids, table_scales)",
        "y = com.microsoft.DynamicQuantizeMatMul(x, bytes, step)",
        QUANTISED + "y = com.microsoft.MatMulIntegerToFloat(q, bytes, step, step)",
        QUANTISED + "s = com.microsoft.QLinearAdd(q, step, middle, q, step, middle, step, middle) "
        "y = com.microsoft.DequantizeLinear(s, step, middle)",
        "y = com.microsoft.FusedMatMul<transB=1>(x, w_t)",
        "y = com.microsoft.QuickGelu(x)",
        "n, , , y = com.microsoft.SkipSimplifiedLayerNormalization(x, x, g)",
        'short = Cast<to=6>(ids) y, m = com.microsoft.EmbedLayerNormalization(short, "", rows, rows, "", g, g)',
        "y = com.microsoft.RotaryEmbedding(x, ids, angles, angles)",
        "y = com.microsoft.Attention<num_heads=4>(x, w, b)",
        "y = com.microsoft.MultiHeadAttention<num_heads=4>(x, x, x)",
        'y, k, v = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=1>(x, "", "", "", "", lengths, total)',
    ],
    ids=lambda body: body.split("com.microsoft.")[-1].split("<")[0].split("(")[0],
)
def test_dims_flow_through_the_runtimes_own_ops(body):
    text = f"(float[B, S, 32] x, int64[B, S] ids) => (float[?, ?, ?] out) {{ {body} out = Identity(y) }}"
    proto = model(text, domains=', "com.microsoft" : 1', **WEIGHTS)
    [actual] = run(proto, {"x": floats(2, 3, 32), "ids": np.ones((2, 3), np.int64)})
    editable = ir.from_proto(proto)
    shapes = Shapes(editable)
    found = shapes[editable.graph.node(-1).inputs[0]]
    assert found.dims[:2] in [shapes.dims(value)[:2] for value in editable.graph.inputs]
    assert (found.dims[2:], found.dtype.numpy()) == (actual.shape[2:], actual.dtype)


SPLIT = """rows = Shape<end=1>(ids) tokens = Shape<start=1, end=2>(x) target = Concat<axis=0>(rows, tokens, rest)
    y = Reshape(x, target)"""


def heads(body, batch="B", trusting=False):
    text = f"(float[B, S, 32] x, int64[{batch}, S] ids, float[B, P, 4, 8] past) => (float[?, ?, ?, ?] y) {{ {SPLIT} {body} }}"
    weights = {"rest": np.array([-1, 8]), "by_head": floats(4, 1), "by_pair": floats(2, 1), "half": floats(32, 16)}
    editable = ir.from_proto(model(text, **weights))
    shapes = Shapes.trusting(editable) if trusting else Shapes(editable)
    shapes.analyse_all()
    return shapes.dims(editable.graph.outputs[0]), shapes.dims(editable.graph.inputs[0])


def test_a_cache_settles_the_heads_and_so_the_batch():
    found, given = heads("whole = Concat<axis=1>(past, y)")
    assert found == (*given[:2], 4, 8)


def test_two_broadcasts_settle_what_one_leaves_open():
    assert heads("a = Mul(y, by_head)")[0][2] != 4  # a quarter of the rows would give one head
    assert heads("a = Mul(y, by_head) k = MatMul(x, half) few = Reshape(k, target) b = Mul(few, by_pair)")[0][2] == 4


def test_only_a_trusting_analysis_goes_by_names():
    assert heads("", trusting=True)[0][2] == 4
    assert heads("")[0][2] != 4 != heads("", batch="other", trusting=True)[0][2]


def test_a_branch_is_no_evidence():
    branch = "g () => (float[?, ?, ?, ?] r) { r = Concat<axis=1>(past, y) }"
    body = f"c = Cast<to=9>(rows) z = If(c) <then_branch = {branch}, else_branch = {branch.replace('r)', 'e)').replace('r =', 'e =')}>"
    assert heads(body)[0][2] != 4
