"""What an output may be off by, and what no excuse covers."""

import numpy as np
import pytest
from builders import floats, model

from onnx_gpt2_tools.signature.roles import Input, Role
from onnx_gpt2_tools.verification.judges import Observation, judge, without_overflow
from onnx_gpt2_tools.verification.judges.compare import Yardstick, compare
from onnx_gpt2_tools.verification.judges.padding import AtRealTokens

F = np.float32


def changed(values, place, value):
    result = values.copy()
    result[place] = value
    return result


@pytest.mark.parametrize("special", [np.nan, np.inf])
def test_a_nan_or_an_infinity_must_be_in_both_or_in_neither(special):
    plain = floats(4, 8)
    odd = changed(plain, (1, 2), special)
    assert compare(odd, odd * F(1 + 1e-6), Yardstick()).passes
    assert not compare(plain, odd, Yardstick()).passes
    assert not compare(odd, plain, Yardstick()).passes


@pytest.mark.parametrize("fill", [-1e4, -1e9, np.finfo(F).min])
def test_masking_constants_do_not_widen_the_tolerance_of_the_scores_beside_them(fill):
    scores = np.where(np.eye(8, dtype=bool), F(fill), floats(8, 8))
    assert compare(scores, changed(scores, (1, 2), scores[1, 2] + 1e-6), Yardstick()).passes
    assert not compare(scores, changed(scores, (1, 2), scores[1, 2] + 1e-3), Yardstick()).passes


@pytest.mark.parametrize("length", [1, 3])
def test_a_sequence_must_keep_its_length(length):
    assert compare([floats(2)] * 2, [floats(2)] * length, Yardstick()).detail == f"it has {length} items instead of 2"


@pytest.mark.parametrize(("scale", "is_excused"), [(1, False), (1000, True)])
def test_an_infinity_is_taken_for_an_overflow_only_on_large_inputs(scale, is_excused):
    seen = Observation({"x": floats(3) * scale}, "y", F([1, -np.inf]), F([1, 0]), Yardstick())
    assert judge(without_overflow(seen), []).passes == is_excused


@pytest.mark.parametrize(("token", "is_excused"), [(1, True), (2, False), (4, False)])
def test_only_the_padding_before_the_first_real_token_is_ignored(token, is_excused):
    ids, mask = model("(int64[B, S] ids, int64[B, S] mask) => () {}").graph.input
    inputs = [Input("ids", ids.type, Role.TOKENS, 10), Input("mask", mask.type, Role.MASK, None)]
    feed = {"ids": np.ones((1, 5), np.int64), "mask": np.array([[0, 0, 1, 1, 0]])}
    states = floats(1, 5, 8)
    seen = Observation(feed, "y", states, changed(states, (0, token), 0), Yardstick())
    assert judge(seen, [AtRealTokens(inputs, allowed=True)]).passes == is_excused
