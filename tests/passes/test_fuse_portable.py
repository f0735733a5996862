"""Attention is fused only in forms that every supported ONNX Runtime gets right. CI runs these on the oldest too."""

import numpy as np
import pytest
from builders import assert_same_outputs, floats, model, nodes, ops, run
from decoders import decoder

from onnx_gpt2_tools import transform

SHAPES = {"four": [0, 0, 4, 4], "two": [0, 0, 2, 4], "joined": [0, 0, 16], "picks": [0, 0, 1, 1]}
GUARD = "p = Softmax(z) bad = IsNaN(p) w = Where(bad, zero, p)"
MASKS = {"added": "m = Where(keep, zero, low) z = Add(s, m)", "filled": "z = Where(keep, s, low)"}


def attention(scores, weights=GUARD, mask_dims="B, 1, S, S", kind="float"):
    """Four heads over two of keys and values."""
    dtype = np.float16 if kind == "float16" else np.float32
    inputs = f"{kind}[B, S, 16] xq, {kind}[B, S, 8] xk, {kind}[B, S, 8] xv, bool[{mask_dims}] keep"
    heads = " ".join(
        f"{x}4 = Reshape(x{x}, two) {x}2 = Transpose<perm=[0, 2, 1, 3]>({x}4) {x} = Gather<axis=1>({x}2, picks)"
        for x in "kv"
    )
    body = f"""q4 = Reshape(xq, four) q = Transpose<perm=[0, 2, 1, 3]>(q4) {heads}
        kt = Transpose<perm=[0, 1, 3, 2]>(k) s = MatMul(q, kt) {scores} {weights} o = MatMul(w, v)
        ot = Transpose<perm=[0, 2, 1, 3]>(o) y = Reshape(ot, joined)"""
    numbers = {"zero": dtype(0), "low": dtype(-np.inf), "cap": dtype(2)}
    return model(f"({inputs}) => ({kind}[B, S, 16] y) {{ {body} }}", 23, **numbers, **SHAPES)


def feed(mask_dims="B, 1, S, S", kind="float"):
    """The first query of the mask's first slice sees nothing."""
    keep = floats(*(int({"B": 2, "S": 5}.get(dim, dim)) for dim in mask_dims.split(", "))) > -0.5
    keep.reshape(-1, 5)[0] = False
    widths = {"xq": 16, "xk": 8, "xv": 8}
    dtype = np.float16 if kind == "float16" else np.float32
    return {name: floats(2, 5, size, seed=ord(name[1])).astype(dtype) for name, size in widths.items()} | {"keep": keep}


@pytest.mark.parametrize("kind", ["float", "float16"])
@pytest.mark.parametrize("mask_dims", ["B, 1, S, S", "B, 1, 1, S", "B, 4, S, S", "S, S"])
@pytest.mark.parametrize("mask", MASKS)
def test_a_guarded_query_that_sees_nothing_gives_zeros(mask, mask_dims, kind):
    original = attention(MASKS[mask], mask_dims=mask_dims, kind=kind)
    fused = transform(original, "fuse", verify=False).model
    given = feed(mask_dims, kind)
    assert_same_outputs(original, fused, given, atol=1e-2 if kind == "float16" else 2e-5)
    assert not run(fused, given)[0][0, 0, :4].any()

    [node] = nodes(fused, "Attention")
    fused.graph.output.add(name=node.input[3])
    assert np.isfinite(run(fused, given)[1].max(-1)).all()  # older kernels make NaN of any other row


def test_without_a_guard_such_a_query_gives_nan():
    original = attention(MASKS["added"], "w = Softmax(z)")
    fused = transform(original, "fuse").model
    assert ops(fused)["Attention"] == 1 and np.isnan(run(fused, feed())[0][0, 0]).all()
    assert_same_outputs(original, fused, feed())


def test_a_cap_is_fused_alone_but_not_beside_a_mask():
    capped = "d = Div(s, cap) t = Tanh(d) c = Mul(t, cap)"
    original = attention(capped, "w = Softmax(c)")
    fused = transform(original, "fuse").model
    assert ops(fused)["Attention"] == 1
    assert_same_outputs(original, fused, feed())
    result = transform(attention(f"{capped} z = Where(keep, c, low)"), "fuse")
    assert "Attention" not in ops(result.model) and "before 1.27" in " ".join(result.report.steps[0].declined)


@pytest.mark.parametrize(
    ("mask_dims", "kind", "key_dims"),
    [
        ("B, 1, S, S", "float", (2, 5, 8)),
        ("B, 1, S, S", "float16", (2, 2, 5, 4)),
        ("B, 4, S, S", "float", (2, 4, 5, 4)),
    ],
)
def test_grouped_heads_are_joined_only_where_older_kernels_read_them(mask_dims, kind, key_dims):
    fused = transform(attention(MASKS["added"], mask_dims=mask_dims, kind=kind), "fuse").model
    fused.graph.output.add(name=nodes(fused, "Attention")[0].input[1])
    assert run(fused, feed(mask_dims, kind))[1].shape == key_dims


def test_a_cache_keeps_repeated_heads_beside_a_mask_for_each():
    cached = transform(decoder(mask="alibi", attention="fused after repeating"), "add-cache").model
    assert cached.graph.input[-1].type.tensor_type.shape.dim[1].dim_value == 4
