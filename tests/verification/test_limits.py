"""Models that part only past a limit or on a rare value, and honest changes that look like them."""

import shlex

import numpy as np
import pytest
from builders import floats, model, run
from families import Family
from far_faults import FAR_FAULTS, chunks_dropped, gathered_table_cut, pair, sines_baked, table_cut_in_a_branch
from planted_faults import largest_effect

from onnx_gpt2_tools import MismatchError, RefusedError, assert_equivalent
from onnx_gpt2_tools.verification.feeds import maker

F = np.float32


@pytest.mark.parametrize("make", [make for makers in FAR_FAULTS.values() for make in makers])
def test_a_far_fault_is_shown_by_a_feed_that_replays(make, command):
    original, faulty, witness = make(333)
    assert largest_effect(Family(original, [witness]), faulty) > 1e-5
    with pytest.raises(MismatchError) as caught:
        assert_equivalent(original, faulty)
    assert command(*shlex.split(caught.value.report.failure.replay)[1:]).exit_code == 1


@pytest.mark.parametrize("make", [gathered_table_cut, chunks_dropped, table_cut_in_a_branch])
@pytest.mark.parametrize("seed", range(2))
def test_a_heavy_models_limit_is_found_wherever_it_lies(make, seed, monkeypatch):
    monkeypatch.setattr(maker, "_LIGHT_WEIGHT_BYTES", 0)
    original, faulty, _ = make(int(np.random.default_rng(seed).integers(34, 900)))
    with pytest.raises(MismatchError, match="at or past a limit"):
        assert_equivalent(original, faulty)


def test_a_table_that_no_feed_gets_to_the_end_of_is_unchecked():
    original, faulty, _ = sines_baked(20_000)
    with pytest.raises(RefusedError, match=r"a dim of 20,00\d to get past the limit in Gather"):
        assert_equivalent(original, faulty)


TEXT = """(int64[B, S] input_ids) => (float[B, S, 4] y) {
    x = Gather(words, input_ids)   shape = Shape(input_ids)   n = Gather(shape, one)   position = Range(zero, n, one)
    %s   y = Add(x, e)
}"""
LABELS = "(float[N, 16] x) => (int64[N, ?] y) { s = MatMul(x, w)   %s }"
PADDED = """(float[B, S] x, int64[B, S] attention_mask) => (float[B, S] y) {
    keep = Cast<to = 9>(attention_mask)   m = Where(keep, x, %s)   y = Softmax(m)
}"""
BEST = "label = ArgMax<axis = 1>(s)"
# The text of a graph with one gap, and two ways to fill it that give the same.
HONEST = {
    "a table made longer": (TEXT, "e = Gather(table, position)", "e = Gather(longer, position)"),
    "a long table made longer": (TEXT, "e = Gather(long, position)", "e = Gather(longest, position)"),
    "a table that is read otherwise": (
        TEXT,
        "e = Gather(table, position)",
        "c = Unsqueeze(n, first)   e = Slice(table, first, c)",
    ),
    "a limit past the original's own": (
        TEXT,
        "e = Gather(table, position)",
        "p = Min(position, far)   e = Gather(table, p)",
    ),
    "positions in 32 bits": (TEXT, "e = Gather(table, position)", "p = Cast<to = 6>(position)   e = Gather(table, p)"),
    "few labels in a byte": (
        LABELS,
        BEST + " y = Identity(label)",
        BEST + " b = Cast<to = 2>(label) y = Cast<to = 7>(b)",
    ),
    "an idle bound on labels": (
        LABELS,
        "v, i = TopK(s, three)   row = Div(i, ten)   y = Min(row, twenty)",
        "v, i = TopK(s, three)   y = Div(i, ten)",
    ),
    "a remainder spelt out": (
        LABELS,
        BEST + " y = Mod(label, ten)",
        BEST + " d = Div(label, ten)   m = Mul(d, ten)   y = Sub(label, m)",
    ),
    "a wide one-hot made a lookup": (
        "(int64[B, S] input_ids) => (float[B, S, 4] y) { x = Gather(words, input_ids)   %s   y = Add(x, e) }",
        "h = OneHot(input_ids, depth, levels)   e = MatMul(h, long)",
        "e = Gather(long, input_ids)",
    ),
    "a mask that passes through a byte": (
        "(float[B, S] x, int64[B, S] attention_mask) => (float[B, S] y) { %s   y = Mul(x, m) }",
        "m = Cast<to = 1>(attention_mask)",
        "b = Cast<to = 2>(attention_mask)   m = Cast<to = 1>(b)",
    ),
    "another finite fill for padding": (PADDED, "low", "lowest"),
}
TABLE = floats(20_010, 4)
CONSTANTS = {"table": TABLE[:400], "longer": TABLE[:500], "long": TABLE[:20_000], "longest": TABLE, "far": 50_000}
CONSTANTS |= {"w": floats(16, 200), "three": [3], "ten": 10, "twenty": 20, "low": F(-1e4), "lowest": F(-3e38)}
CONSTANTS |= {"depth": 20_000, "levels": F([0, 1])}


@pytest.mark.parametrize("name", HONEST)
def test_an_honest_change_beside_a_limit_is_verified(name):
    original, changed, _ = pair(*HONEST[name], {}, **CONSTANTS)
    assert assert_equivalent(original, changed).verdict == "verified"


def test_a_slice_of_channels_is_no_limit_on_the_tokens():
    text = "(int64[B, S] input_ids) => (float[B, S, 9000] y) { x = Gather(w, input_ids)   %s }"
    bodies = ("y = Slice(x, first, end, third)", "y, rest = Split<axis = 2>(x, parts)")
    constants = {"w": floats(4, 9010), "first": [0], "third": [2], "end": [9000], "parts": [9000, 10]}
    assert assert_equivalent(*(model(text % body, **constants) for body in bodies)).verdict == "verified"


JOINED_ENDS = """(float[B, S, 9010] x) => (float[B, ?, 9000] y) {
    rows = Shape<end = 1>(x)   %s   y = Slice(x, starts, ends, axes)
}"""


def joined_ends(body):
    constants = {"starts": [0, 0, 0], "axes": [0, 1, 2], "far": [10**9], "width": [9000], "window": [40]}
    return model(JOINED_ENDS % body, fixed=[10**9, 10**9, 9000], **constants)


def test_an_end_that_is_joined_to_a_size_limits_only_its_own_axis():
    original = joined_ends("ends = Identity(fixed)")
    joined = joined_ends("ends = Concat<axis = 0>(rows, far, width)")
    assert assert_equivalent(original, joined).verdict == "verified"
    cut_short = joined_ends("ends = Concat<axis = 0>(rows, window, width)")
    with pytest.raises(MismatchError, match="a dim of 41"):
        assert_equivalent(original, cut_short)


def test_one_feed_among_many_may_be_the_one_that_reaches_a_change():
    def gated(body):
        text = f"""(float[N, 4] x) => (float[M, 4] y) <int64[1] axis = {{1}}> {{
            total = ReduceSum<keepdims = 0>(x, axis)   wave = Sin(total)   hit = Equal(wave, key)   rows = Compress<axis = 0>(x, hit)   {body}
        }}"""
        return model(text, key=key, two=np.float32(2))

    special = {"x": np.float32([[0.25, 0.5, 1, 2], [2, 1, 0.5, 0.25]])}
    [key] = run(model("(float[1] x) => (float[1] y) { y = Sin(x) }"), {"x": np.float32([3.75])})[0]
    feeds = [{"x": floats(2, 4, seed=seed)} for seed in range(20)]
    feeds[7] = special
    report = assert_equivalent(gated("y = Mul(rows, two)"), gated("y = Add(rows, rows)"), inputs=feeds)
    assert report.steps[0].coverage.exercised == 1
