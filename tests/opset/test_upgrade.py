import numpy as np
import onnx
import pytest
from opset.support import assert_agree, converted, feed_for, listing, model, ops, refusal, run, same

from onnx_gpt2_tools.passes.opset import newest_opset
from onnx_gpt2_tools.rewriting.base import Log

IMAGE = "(float[N,2,H,W] x) => (float[?,?,?,?] y)"
STATISTICS = "float[2,3] s, float[2,3] b, float[2,3] m, float[2,3] v"
CASES = {
    "slice": (9, f"{IMAGE} {{ y = Slice<starts=[1,0], ends=[99,-1], axes=[2,3]>(x) }}"),
    "slice without axes": (9, f"{IMAGE} {{ y = Slice<starts=[1], ends=[2]>(x) }}"),
    "top-k": (9, "(float[N,5] x) => (float[N,2] y, int64[N,2] i) { y, i = TopK<k=2>(x) }"),
    "clip": (7, f"{IMAGE} {{ y = Clip<max=0.5>(x) }}"),
    "clip in float16": (10, "(float16[N] x) => (float16[N] y) { y = Clip<min=-0.5, max=1e30>(x) }"),
    "pad": (7, f"{IMAGE} {{ y = Pad<pads=[0,0,1,2,0,0,2,-1], value=1.5>(x) }}"),
    "pad in double": (10, "(double[N] x) => (double[?] y) { y = Pad<pads=[1,2], value=1.5>(x) }"),
    "pad by reflection": (10, '(float[5] x) => (float[8] y) { y = Pad<pads=[1,2], mode="reflect", value=3.0>(x) }'),
    "scatter": (9, "(float[3] x, float[1] u) => (float[3] y) <int64[1] i={2}> { y = Scatter(x, i, u) }"),
    "upsample": (7, f"{IMAGE} {{ y = Upsample<scales=[1.0,1.0,1.7,3.0]>(x) }}"),
    "upsample linearly": (7, f'{IMAGE} {{ y = Upsample<scales=[1.0,1.0,2.0,3.0], mode="linear">(x) }}'),
    "squeeze all": (11, "(float[1,3,1] x) => (float[3] y) { y = Squeeze(x) }"),
    "unsqueeze": (11, "(float[N] x) => (float[1,N,1] y) { y = Unsqueeze<axes=[0,-1]>(x) }"),
    "split evenly": (11, "(float[6] x) => (float[3] a, float[3] b) { a, b = Split(x) }"),
    "split by sizes": (11, "(float[6] x) => (float[1] a, float[5] b) { a, b = Split<split=[1,5]>(x) }"),
    "reduce all": (
        11,
        "(float[N,M] x) => (float y, float z) { y = ReduceSum<keepdims=0>(x) z = ReduceL2<keepdims=0>(x) }",
    ),
    "reduce some": (11, "(float[N,M] x) => (float[N,1] y) { y = ReduceLogSumExp<axes=[-1]>(x) }"),
    "dft": (17, "(float[2,4,3,1] x) => (float[2,4,3,2] y) { y = DFT(x) }"),
    "grid sample": (
        16,
        '(float[1,1,4,4] x, float[1,2,2,2] g) => (float[1,1,2,2] y) { y = GridSample<mode="bicubic">(x, g) }',
    ),
    "group norm": (
        18,
        """(float[N,C,3] x, float[2] s, float[2] b) => (float[N,C,3] y)
        { y = GroupNormalization<num_groups=2>(x, s, b) }""",
    ),
    "batch norm by element": (
        7,
        f"""(float[N,2,3] x, {STATISTICS}) => (float[N,2,3] y)
        {{ a = Abs(v) y = BatchNormalization<spatial=0>(x, s, b, m, a) }}""",
    ),
    "batch norm in training": (
        9,
        """(float[N,2,3] x, float[2] s) => (float[N,2,3] y, float[2] m, float[2] v)
        { y, m, v, a, b = BatchNormalization(x, s, s, s, s) }""",
    ),
    "affine": (8, f"{IMAGE} {{ y = Affine<alpha=2.0, beta=0.5>(x) }}"),
    "scale": (8, f"{IMAGE} {{ y = Scale<scale=2.0>(x) }}"),
    "image scaler": (8, f"{IMAGE} {{ y = ImageScaler<scale=2.0, bias=[1.0,-3.0]>(x) }}"),
    "scaled tanh": (8, f"{IMAGE} {{ y = ScaledTanh<alpha=2.0, beta=0.5>(x) }}"),
    "parametric softplus": (8, f"{IMAGE} {{ y = ParametricSoftplus<alpha=2.0, beta=0.5>(x) }}"),
    "crop": (8, "(float[1,2,5,6] x) => (float[?,?,?,?] y) { y = Crop<border=[1,2,0,1]>(x) }"),
    "crop to size": (8, "(float[1,2,5,6] x) => (float[?,?,?,?] y) { y = Crop<border=[1,2,0,1], scale=[2,3]>(x) }"),
    "dynamic slice": (9, "(float[5] x) => (float[?] y) <int64[1] a={1}, int64[1] b={4}> { y = DynamicSlice(x, a, b) }"),
    "thresholded relu": (8, f"{IMAGE} {{ y = ThresholdedRelu<alpha=0.3>(x) }}"),
    "mean variance": (8, f"{IMAGE} {{ y = MeanVarianceNormalization<across_channels=1>(x) }}"),
    "mean only": (8, f"{IMAGE} {{ y = MeanVarianceNormalization<normalize_variance=0>(x) }}"),
    "swish": (24, "(float[N] x) => (float[N] y) { y = Swish<alpha=0.5>(x) }"),
}


@pytest.mark.parametrize("name", CASES)
def test_each_rule_keeps_the_outputs_at_every_later_opset(name):
    opset, text = CASES[name]
    for target in range(max(opset + 1, 10 if name != "group norm" else 21), min(28, newest_opset()) + 1):
        same(model(opset, text), target, {"C": 6})


@pytest.mark.parametrize("op_type", ["Softmax", "LogSoftmax", "Hardmax"])
@pytest.mark.parametrize("target", [13, 14])
def test_softmax_works_on_all_later_axes_even_empty_ones(op_type, target):
    for axis in ("", "<axis=0>", "<axis=-2>", "<axis=2>"):
        source = model(11, f"(float[A,B,C] x) => (float[A,B,C] y) {{ y = {op_type}{axis}(x) }}")
        same(source, target, {}, {"A": 0}, {"B": 0}, {"C": 0}, {"A": 0, "C": 0})


def test_softmax_of_unknown_rank():
    source = model(
        11,
        """(float[24] x, int64[R] s) => (float[24] y) <int64[1] f={-1}>
        { a = Reshape(x, s) b = Softmax(a) y = Reshape(b, f) }""",
    )
    same(source, 13, {"s": [2, 12]}, {"s": [2, 3, 4]}, {"s": [1, 2, 3, 4]})


def test_a_last_axis_softmax_stays_one_node_behind_a_computed_reshape():
    text = """(float[B,8] x) => (float[B,2,4] y) <int64[2] tail={2,4}, int64[1] first={0}> {
        s = Shape(x) b = Gather(s, first) shape = Concat<axis=0>(b, tail) a = Reshape(x, shape)
        y = Softmax<axis=2>(a) }"""
    assert ops(same(model(10, text), 13)) == ops(model(10, text))


def test_a_softmax_before_dims_of_one_stays_one_node():
    assert ops(same(model(9, "(float[N,9,1,1] x) => (float[N,9,1,1] y) { y = Softmax(x) }"), 13)) == ["Softmax"]


@pytest.mark.parametrize("seed", range(30))
def test_resize_10_at_random_scales(seed):
    rng = np.random.default_rng(seed)
    scales = [1, 1, *rng.choice([0.3, 0.5, 0.6, 0.75, 1, 1.1, 1.2, 1.5, 2, 2.7], 2).tolist()]
    mode = "linear" if seed % 5 == 0 else "nearest"
    listed = ",".join(map(str, scales))
    source = model(10, f'{IMAGE} <float[4] s={{{listed}}}> {{ y = Resize<mode="{mode}">(x, s) }}')
    for target in (11, 13):
        same(source, target, *({"H": h, "W": w} for h, w in rng.integers(4, 12, (3, 2))))


def test_resize_10_with_scales_known_only_at_run_time():
    source = model(10, "(float[1,1,7,9] x, float[4] s) => (float[?,?,?,?] y) { y = Resize(x, s) }")
    same(source, 13, {"s": [1, 1, 0.6, 0.6]}, {"s": [1, 1, 0.6, 1.7]}, {"s": [1, 1, 2, 3]})


@pytest.mark.parametrize("rounding", ["floor", "round_prefer_floor", "round_prefer_ceil", "ceil"])
def test_the_removed_resize_mode(rounding):
    text = f"""(float[1,1,H,W] x, int64[4] sizes) => (float[?,?,?,?] y) <float[0] none={{}}> {{
        y = Resize<coordinate_transformation_mode="tf_half_pixel_for_nn", nearest_mode="{rounding}">(x,
        none, none, sizes) }}"""
    feeds = [
        {"H": h, "W": w, "sizes": [1, 1, a, b]} for h, w, a, b in np.random.default_rng(0).integers(1, 13, (25, 4))
    ]
    same(model(11, text), 13, *feeds)


def test_roi_align_keeps_its_old_sampling():
    text = """(float[1,1,6,6] x) => (float[1,1,2,2] y) <float[1,4] r={1,1,4,5}, int64[1] i={0}>
        { y = RoiAlign<output_height=2, output_width=2>(x, r, i) }"""
    same(model(10, text), 21)


@pytest.mark.parametrize("lengths", ["", "n"])
def test_scan_8_keeps_its_batch_axis(lengths):
    text = f"""(float[B,2] start, float[B,4,2] x, int64[B] n) => (float[B,2] end, float[B,4,2] y) {{
        end, y = Scan<num_scan_inputs=1, directions=[1], body=step (float[2] a, float[2] b) => (float[2] c, float[2] d)
            {{ c = Add(a, b) d = Clip<min=0.0>(c) }}>("{lengths}", start, x) }}"""
    for target in (11, 13, 21) if lengths else (9, 13, 21):
        same(model(8, text), target, {"B": 3, "n": [4, 1, 2]})


def test_dropout_masks_keep_their_type_and_the_change_is_noted():
    source, log = model(7, "(float[3] x) => (float[3] y, float[3] m) { y, m = Dropout<ratio=0.3>(x) }"), Log()
    result, feed = converted(source, 13, log), feed_for(source)
    onnx.checker.check_model(result, full_check=True)
    assert_agree(run(result, feed), [feed["x"], np.ones(3, np.float32)])
    assert [onnx.numpy_helper.to_array(tensor) for tensor in result.graph.initializer] == [np.float32(0.3)]
    assert "all true" in log.notes[0]


def test_the_older_layer_norm_stays_until_17_and_is_standard_from_there():
    text = """(float[N,4] x, float[4] s) => (float[N,4] y, float[N,1] m, float[N,1] d)
        { y, m, d = LayerNormalization<axis=1, epsilon=0.01, note=1>(x, s, s) }"""
    assert listing(converted(model(10, text), 16)) == listing(model(10, text))
    assert ops(same(model(10, text), 17)) == ["LayerNormalization"]


def test_integers_that_an_operator_no_longer_takes_are_cast():
    result = converted(model(9, "(int32[3] x) => (int32[3] y) { y = Erf(x) }"), 13)
    assert run(result, {"x": np.array([0, 1, -9], np.int32)})[0].tolist() == [0, 0, -1]
    same(model(18, "(int32[3] x) => (int32[1] y) { y = ReduceLogSum(x) }"), 28, {"x": [5, 9, 200]})


def test_types_are_found_behind_a_custom_operator():
    text = "(float[3] x) => (float[3] y) { a = com.microsoft.FastGelu(x) b = Clip<min=0.1>(a) y = Relu(b) }"
    assert "com.microsoft" in [entry.domain for entry in same(model(10, text), 12).opset_import]


def test_a_type_that_cannot_be_found_is_matched_at_run_time_or_refused():
    text = """(float[3, 3] x) => (float[3, 3] y)
        { a = com.microsoft.Trilu(x) b = Clip<min=0.1>(a) y = com.microsoft.Trilu(b) }"""
    same(model(10, text), 15)
    assert "element type of 'a' is unknown" in refusal(model(10, text), 14)


def test_what_has_no_newer_form_is_refused_with_the_highest_opset():
    text = """(float[4,2,3] x, float[2] s) => (float[2] a) { y, m, v, a, b = BatchNormalization(x, s, s, s, s) }"""
    message = refusal(model(9, text), 17)
    assert "saved_mean" in message
    assert "highest opset that can be reached is 13" in message
