import numpy as np
import onnx
import pytest
from opset.support import by_the_book, converted, model, ops, refusal, same

MATRIX = "(float[N,M] x) => (float[N,M] y)"
NORM = "(float[N,3,4] x, float[3,4] s, float[4] b) => (float[N,3,4] y"
IMAGE = "(float[N,4,H,W] x) => (float[?,?,?,?] y)"
CASES = {
    "gelu": (20, f"{MATRIX} {{ y = Gelu(x) }}"),
    "gelu by tanh": (20, f'{MATRIX} {{ y = Gelu<approximate="tanh">(x) }}'),
    "gelu in float16": (20, '(float16[N] x) => (float16[N] y) { y = Gelu<approximate="tanh">(x) }'),
    "function bodies": (24, f"{MATRIX} {{ a = HardSwish(x) b = Mish(a) c = Celu<alpha=2.0>(b) y = Swish(c) }}"),
    "layer norm": (17, f"{NORM}, float[N,1,1] m, float[N,1,1] d) {{ y, m, d = LayerNormalization<axis=1>(x, s, s) }}"),
    "layer norm without bias": (17, f"{NORM}) {{ y = LayerNormalization<epsilon=0.1>(x, b) }}"),
    "layer norm in float16": (
        17,
        "(float16[N,8] x, float16[8] s) => (float16[N,8] y) { y = LayerNormalization(x, s, s) }",
    ),
    "layer norm in double": (17, "(double[N,8] x, double[8] s) => (double[N,8] y) { y = LayerNormalization(x, s, s) }"),
    "rms norm": (23, f"{NORM}) {{ y = RMSNormalization<axis=-2>(x, s) }}"),
    "group norm": (
        21,
        "(float[N,6,H,W] x, float[6] s) => (float[N,6,H,W] y) { y = GroupNormalization<num_groups=2>(x, s, s) }",
    ),
    "group norm 18": (
        18,
        "(float[N,6,H] x, float[2] s) => (float[N,6,H] y) { y = GroupNormalization<num_groups=2>(x, s, s) }",
    ),
    "batch norm in training": (
        15,
        """(float[N,2,3] x, float[2] s) => (float[N,2,3] y, float[2] m, float[2] v)
        { y, m, v = BatchNormalization<training_mode=1>(x, s, s, s, s) }""",
    ),
    "cast like": (
        19,
        """(float[N] x, int32[1] i) => (int32[N] y, float[1] z) <int64[1] c={3}>
        { y = CastLike(x, i) z = CastLike(c, x) }""",
    ),
    "softmax": (13, "(float[A,B,C] x) => (float[A,B,C] y) { a = Softmax<axis=1>(x) y = LogSoftmax<axis=0>(a) }"),
    "hardmax": (13, "(float[A,B,C] x) => (float[A,B,C] y) { y = Hardmax<axis=-2>(x) }"),
    "shape": (
        15,
        "(float[A,B,C] x) => (int64[2] y, int64[0] z) { y = Shape<start=-2>(x) z = Shape<start=2, end=1>(x) }",
    ),
    "trilu": (
        14,
        "(float[N,M] x) => (float[N,M] y, float[N,M] z) <int64 k={-1}> { y = Trilu(x) z = Trilu<upper=0>(x, k) }",
    ),
    "trilu of bool": (14, "(bool[N,M] x) => (bool[N,M] y) { y = Trilu<upper=0>(x) }"),
    "uneven split": (18, "(float[7] x) => (float[3] a, float[3] b, float[1] c) { a, b, c = Split<num_outputs=3>(x) }"),
    "dynamic split": (18, "(float[K] x) => (float[?] a, float[?] b) { a, b = Split<num_outputs=2>(x) }"),
    "reduce nothing": (
        18,
        f"{MATRIX} {{ a = ReduceSumSquare<noop_with_empty_axes=1>(x) y = ReduceMax<noop_with_empty_axes=1>(a) }}",
    ),
    "reduce bool": (20, "(bool[N,M] x) => (bool[1,M] y) <int64[1] a={0}> { y = ReduceMax(x, a) }"),
    "computed axes": (
        18,
        """(float[N,M] x) => (float[N,1] y) <int32 a={1}, int64[1] s={1}>
        { b = Cast<to=7>(a) c = Reshape(b, s) y = ReduceMean(x, c) }""",
    ),
    "last argmax": (
        13,
        "(int32[N,9] x) => (int64[N] y) { s = Sign(x) y = ArgMax<axis=1, keepdims=0, select_last_index=1>(s) }",
    ),
    "pad axes": (18, f'{IMAGE} <int64[4] p={{1,0,2,1}}, int64[2] a={{-1,1}}> {{ y = Pad(x, p, "", a) }}'),
    "pad by wrapping": (19, '(float[N,M] x) => (float[?,?] y) <int64[4] p={1,0,2,7}> { y = Pad<mode="wrap">(x, p) }'),
    "resize axes": (18, f'{IMAGE} <float[2] s={{2,1.5}}> {{ y = Resize<axes=[3,2], mode="linear">(x, "", s) }}'),
    "resize axes to sizes": (18, f'{IMAGE} <int64[1] s={{7}}> {{ y = Resize<axes=[2]>(x, "", "", s) }}'),
    "small integers wrap": (14, "(int8[N] x, int8[N] z) => (int8[N] y) { a = Mul(x, z) b = Add(a, x) y = Relu(b) }"),
    "large integers stay exact": (
        13,
        "(int64[N] x) => (int64[N] y) <int64 c={9007199254740993}> { a = Add(x, c) b = Max(a, c) y = Clip(b, c) }",
    ),
    "clip in double": (13, "(double[N] x) => (double[N] y) <double c={0.1}> { y = Clip(x, c) }"),
    "affine grid": (
        20,
        "(float[2,2,3] t) => (float[2,3,4,2] y) <int64[4] s={2,1,3,4}> { y = AffineGrid<align_corners=1>(t, s) }",
    ),
    "linear attention": (
        27,
        """(float[B,T,4] q, float[B,T,4] v) => (float[B,T,4] y, float[B,2,2,2] state)
        { y, state = LinearAttention<q_num_heads=2, kv_num_heads=2, update_rule="linear">(q, q, v) }""",
    ),
    "pow of mixed types": (15, "(float[N] x) => (float[N] y) <int64 p={3}> { y = Pow(x, p) }"),
    "comparison with nan": (16, "(float[9] x, float[9] z) => (bool[9] y) { a = Sqrt(x) y = GreaterOrEqual(a, z) }"),
    "constants": (
        13,
        """() => (int64[2] a, float b, string[1] c)
        { a = Constant<value_ints=[1,2]>() b = Constant<value_float=1.5>() c = Constant<value_strings=["é"]>() }""",
    ),
    "gather by batch": (
        13,
        "(float[2,3,4] x) => (float[2,4] y) <int64[2,1] i={2,0}> { y = GatherND<batch_dims=1>(x, i) }",
    ),
    "quantize by axis": (
        21,
        """(float[N,2,3] x) => (float[N,2,3] y, int8[N,2,3] q) <float[2] s={0.01,0.2}, int8[2] z={3,-9}>
        { q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z) }""",
    ),
    "quantize to a named type": (
        23,
        "(float[N] x) => (int8[N] y) <float s={0.1}> { y = QuantizeLinear<output_dtype=3>(x, s) }",
    ),
    "inference dropout": (
        13,
        "(float[N] x) => (float[N] y, bool[N] m) <float r={0.2}, bool t={0}> { y, m = Dropout<seed=1>(x, r, t) }",
    ),
    "bitwise not": (18, "(uint8[N] x, int32[N] z) => (uint8[N] y, int32[N] w) { y = BitwiseNot(x) w = BitwiseNot(z) }"),
    "float modulo": (28, "(float[9] x, float[9] z) => (float[9] y) { y = Mod(x, z) }"),
    "wide shift": (28, '(uint8[3] x) => (uint8[3] y) <uint8[3] n={1,8,200}> { y = BitShift<direction="LEFT">(x, n) }'),
    "space to depth": (28, '(float[N,C,4,6] x) => (float[N,?,2,3] y) { y = SpaceToDepth<blocksize=2, mode="CRD">(x) }'),
    "cache update": (
        24,
        """(float[2,5,3] x, float[2,2,3] u) => (float[2,5,3] y) <int64[2] i={4,1}>
        { y = TensorScatter<mode="circular">(x, u, i) }""",
    ),
}
NOT_IN_THE_RUNTIME = {
    "batch-first lstm": (
        14,
        """(float[N,T,3] x, float[1,8,3] w, float[1,8,2] r) => (float[N,T,1,2] y, float[N,1,2] h)
        { y, h = LSTM<hidden_size=2, layout=1>(x, w, r) }""",
    ),
    "gemm of any rank": (
        29,
        """(float[2,4,3] a, float[5,4] b, float[5] c) => (float[2,3,5] y)
        { y = Gemm<transA=1, transB=1, alpha=2.0, beta=0.5>(a, b, c) }""",
    ),
    "int32 indices": (29, "(float[3,4] x) => (float[2,4] y) <int32[2,1] i={2,0}> { y = GatherND(x, i) }"),
    "hamming": (29, "() => (float[7] y) <int64 n={7}> { y = HammingWindow(n) }"),
    "geglu": (29, "(float[N] x, float[N] z) => (float[N] y) { y = GeGLU(x, z) }"),
}


@pytest.mark.parametrize("name", CASES)
def test_each_rule_keeps_the_outputs_at_every_older_opset(name):
    opset, text = CASES[name]
    for target in range(11, opset):
        same(model(opset, text), target)


@pytest.mark.parametrize("name", NOT_IN_THE_RUNTIME)
def test_rules_for_what_only_the_reference_runs(name):
    for target in (11, 13):
        same(model(*NOT_IN_THE_RUNTIME[name]), target, reference=by_the_book)


@pytest.mark.parametrize("name", ["gelu", "layer norm", "rms norm", "softmax", "trilu"])
def test_expansions_take_an_empty_batch(name):
    same(model(*CASES[name]), 11, {"N": 0, "A": 0})


@pytest.mark.parametrize("shape", [[2, 3, 4], [0, 3, 4], [2, 0, 4], [0, 0, 4], [4, 0, 0]])
def test_reshape_still_takes_zero_for_zero(shape):
    count, listed = int(np.prod(shape)), ",".join(map(str, shape))
    for text in (
        "(float[N] x, int64[3] s) => (float[?,?,?] y) {",
        f"(float[N] x) => (float[?,?,?] y) <int64[3] s={{{listed}}}> {{",
    ):
        same(model(14, f"{text} y = Reshape<allowzero=1>(x, s) }}"), 11, {"N": count, "s": shape})


def test_a_reshape_whose_shape_holds_minus_one_stays_one_node():
    text = """(float[N,6] x, int64[1] n) => (float[?,?] y) <int64[1] m={-1}>
        { s = Concat<axis=0>(n, m) y = Reshape<allowzero=1>(x, s) }"""
    assert ops(same(model(14, text), 13, {"N": 2, "n": [3]})) == ["Concat", "Reshape"]


def test_split_by_sizes_known_only_at_run_time():
    source = model(13, "(float[2,6] x, int64[2] s) => (float[2,?] a, float[2,?] b) { a, b = Split<axis=1>(x, s) }")
    same(source, 11, {"s": [1, 5]}, {"s": [6, 0]})


@pytest.mark.parametrize("seed", range(30))
def test_ceil_mode_pools_give_the_shape_that_older_opsets_infer(seed):
    rng = np.random.default_rng(seed)
    kernel, stride, length = rng.integers(1, 4), rng.integers(1, 4), rng.integers(3, 9)
    before, after = rng.integers(0, kernel, 2)
    op_type = "MaxPool" if seed % 2 else "AveragePool"
    node = f"{op_type}<kernel_shape=[{kernel}], strides=[{stride}], pads=[{before},{after}], ceil_mode=1>"
    same(model(22, f"(float[1,1,L] x) => (float[1,1,?] y) {{ y = {node}(x) }}"), 17, {"L": length}, {"L": length + 1})
    static = model(22, f"(float[1,1,{length}] x) => (float[1,1,?] y) {{ y = {node}(x) }}")
    same(onnx.shape_inference.infer_shapes(static), 17)


def test_sequence_map_becomes_a_loop():
    text = """(float[N,2] x, float[2] b) => (float[N,2] y) { s = SplitToSequence(x) t = Identity(s)
        u = SequenceMap<body=mapped (float[1,2] a, float[2] c) => (float[1,2] d) { e = Add(a, c) d = Gelu(e) }>(t, b)
        y = ConcatFromSequence<axis=0>(u) }"""
    assert "Loop" in ops(same(model(20, text), 13))


def test_expansions_are_compact():
    assert len(ops(converted(model(*CASES["gelu"]), 13))) == 5
    assert len(ops(converted(model(*CASES["layer norm without bias"]), 13))) == 8


def test_a_refusal_names_every_blocker_and_the_lowest_opset_can_be_reached():
    text = """(float[1,1,4,4] x, float[1,2,2,2] g, int32[2] i, int64[1] axes)
        => (float[1,1,2,2] y, int32[2] j, float[?,?,?,?] z) {
        [sample] y = GridSample(x, g)  [both] k = BitwiseAnd(i, i)  [again] j = BitwiseAnd(k, i)  [sum]
        z = ReduceSum(x, axes) }"""
    message = refusal(model(21, text), 11)
    assert all(f"'{name}'" in message for name in ("sample", "both", "again", "sum"))
    assert message.endswith("The lowest opset that can be reached is 18.")
    same(model(21, text), 18, {"axes": [2]})


@pytest.mark.parametrize(
    ("opset", "text", "cause"),
    [
        (13, "(float[2] x) => (float[2] y) <float r={0.5}, bool t={1}> { y = Dropout(x, r, t) }", "training mode"),
        (
            18,
            """(float[2] x, int64[1] i) => (float[2] y) <float[1] u={1}>
        { y = ScatterElements<reduction="max">(x, i, u) }""",
            "max",
        ),
        (
            18,
            '(float[8] x) => (float[4] y) <float[1] s={0.5}> { y = Resize<mode="linear", antialias=1>(x, "", s) }',
            "antialias",
        ),
        (
            16,
            "(float[1,1,6,6] x, float[1,4] r, int64[1] i) => (float[1,1,1,1] y) { y = RoiAlign(x, r, i) }",
            "half_pixel",
        ),
        (19, "(float[2] x) => (float[2] y) { a = Cast<to=17>(x) y = Cast<to=1>(a) }", "float8e4m3fn"),
    ],
)
def test_what_is_not_exact_is_refused(opset, text, cause):
    assert cause in refusal(model(opset, text), 11)


def test_an_overridable_initializer_is_no_constant():
    text = "(float[2,3] x, int64[1] a) => (float[?,?] y) <int64[1] a={0}> { y = ReduceSum(x, a) }"
    assert "not a constant" in refusal(model(13, text), 12)
