"""Random stacks of layers that end in a random cut give the same after skip-unread, at every size that they run at."""

import random

import numpy as np
import onnx
import pytest
from builders import floats, model, session

from onnx_gpt2_tools import transform

END = 2**63 - 1
_HEADS = " ".join(
    f"{x}p# = MatMul(IN, {w}) {x}r# = Reshape({x}p#, heads) {x}# = Transpose<perm=[0, 2, 1, 3]>({x}r#)"
    for x, w in zip("qkv", ("w", "u", "w"))
)
_JOINED = "t# = Transpose<perm=[0, 2, 1, 3]>(m#) OUT = Reshape(t#, joined)"
_TARGET = "lead# = Shape<end=2>(x) target# = Concat<axis=0>(lead#, four)"
STEPS = [  # each makes OUT of IN, and both are [batch, tokens, 4]
    "OUT = MatMul(IN, w)",
    "p# = MatMul(IN, u) OUT = Add(p#, IN)",
    "OUT = Add(IN, other)",
    "OUT = Mul(IN, x)",
    "OUT = LayerNormalization(IN, gain)",
    "OUT = Softmax<axis=1>(IN)",
    "m# = ReduceMean(IN, one) OUT = Sub(IN, m#)",
    "a#, b# = Split<axis=2, num_outputs=2>(IN) OUT = Concat<axis=-1>(b#, a#)",
    "t# = Transpose<perm=[1, 0, 2]>(IN) p# = MatMul(t#, w) OUT = Transpose<perm=[1, 0, 2]>(p#)",
    f"{_TARGET} f# = Reshape(IN, rows) p# = Gemm(f#, w) OUT = Reshape(p#, target#)",
    f"{_TARGET} t# = Transpose<perm=[1, 0, 2]>(IN) f# = Flatten<axis=2>(t#) p# = Gemm(f#, w) OUT = Reshape(p#, target#)",
    f"{_TARGET} r# = Reshape(IN, pairs) p# = MatMul(r#, narrow) OUT = Reshape(p#, target#)",
    f"""{_HEADS} kt# = Transpose<perm=[0, 1, 3, 2]>(k#) s# = MatMul(q#, kt#) b# = Add(s#, mask) w# = Softmax(b#)
        m# = MatMul(w#, v#) {_JOINED}""",
    f"""{_HEADS} f# = Reshape(q#, folded) p# = MatMul(f#, narrow) batch# = Shape<end=1>(x) s# = Shape<start=1, end=2>(x)
        apart# = Concat<axis=0>(batch#, two, s#, two) m# = Reshape(p#, apart#) {_JOINED}""",
    f"{_HEADS} m# = Attention(q#, k#, v#) {_JOINED}",
    f"{_HEADS} m# = Attention<is_causal=1>(q#, k#, v#) {_JOINED}",
]
INDICES = [0, -1, 1, -2, [0], [-1], [0, -1], [2, 0], [1, 1]]
BOUNDS = [(0, 1), (-1, END), (0, 3), (-3, END), (-2, 5), (1, 2), (-2, -1), (4, 99), (0, END)]
# The batch, the tokens, and the tokens of `other` and the rows of `mask`, which may be broadcast
SIZES = [(2, 6, 6, 6), (1, 6, 1, 6), (3, 6, 6, 1), (1, 1, 1, 1), (2, 2, 2, 2), (3, 3, 1, 1), (2, 1, 4, 1), (0, 6, 6, 6)]


def random_model(rng):
    steps = [*rng.choices(STEPS, k=rng.randint(1, 3)), STEPS[0]]
    body = " ".join(
        step.replace("IN", f"h{at}").replace("OUT", f"h{at + 1}").replace("#", str(at)) for at, step in enumerate(steps)
    )
    axis = rng.choice([1, 1, 1, -2, 0])
    cut = rng.choice([f"Gather<axis={axis}>(LAST, indices)", "Slice(LAST, start, end, axes)"])
    start, end = rng.choice(BOUNDS)
    indices = rng.choice(INDICES)
    rank = 2 if cut.startswith("Gather") and np.ndim(indices) == 0 else 3
    tokens = rng.choice(["S", "S", "6"])
    inputs = f"float[B, {tokens}, 4] x, float[B, S, 4] other, float[B, 1, S, S] mask"
    body = f"h0 = Tanh(x) {body} y = {cut.replace('LAST', f'h{len(steps)}')}"
    sizes = {"heads": [0, 0, -1, 2], "joined": [0, 0, 4], "rows": [-1, 4], "pairs": [0, -1, 2], "four": [4], "one": [1]}
    sizes |= {"folded": [0, 1, -1, 2], "two": [2]}
    weights = {"w": floats(4, 4) / 2, "u": floats(4, 4, seed=1) / 2, "narrow": floats(2, 2), "gain": floats(4)}
    settings = {"indices": indices, "start": [start], "end": [end], "axes": [axis]}
    return model(f"({inputs}) => (float[{', '.join('?' * rank)}] y) {{ {body} }}", 23, **sizes | weights | settings)


def feeds():
    for batch, tokens, others, queries in SIZES:
        mask = floats(batch, 1, queries, tokens, seed=2)
        yield {"x": floats(batch, tokens, 4), "other": floats(batch, others, 4, seed=1), "mask": mask}


def compare(old, new):
    """How many feeds the old model runs on."""
    before = session(old)
    after = session(new)
    has_attention = any(node.op_type == "Attention" for node in old.graph.node)
    count = 0
    for feed in feeds():
        if has_attention and not feed["x"].size:  # on which some releases of the kernel crash
            continue
        try:
            [expected] = before.run(None, feed)
        except Exception:
            continue
        np.testing.assert_allclose(after.run(None, feed)[0], expected, atol=1e-4, strict=True, err_msg=printed(new))
        count += 1
    return count


def printed(proto):
    return onnx.printer.to_text(proto.graph)


@pytest.mark.parametrize("seed", range(3))
def test_outputs_stay_the_same(seed):
    rng = random.Random(seed)
    compared = 0
    for _ in range(30):
        old = random_model(rng)
        new = transform(old, "skip-unread", verify=False).model
        if new.graph.node != old.graph.node:
            compared += compare(old, new)
            assert transform(new, "skip-unread", verify=False).model.graph.node == new.graph.node
    assert compared > 50
