"""The roles of a model's inputs, and feeds of given sizes."""

import numpy as np
import pytest
from builders import floats, model, run

from onnx_gpt2_tools.signature.convention import Convention
from onnx_gpt2_tools.signature.feeds import completed, make_feed
from onnx_gpt2_tools.signature.roles import Role, describe_inputs, language_model_inputs
from onnx_gpt2_tools.signature.sizes import Plan, planned_shapes, shapes_along

DECODER = """(int64[B, T] attention_mask, int64[B, S] input_ids, int32[B, S] position_ids, float16[2, B, 3, P, 4] past_0)
    => (float[B, S, 5] logits) { logits = Gather(table, input_ids) }"""


@pytest.fixture
def inputs():
    return describe_inputs(model(DECODER, table=floats(2, 5)))


def test_a_planned_feed_ties_the_mask_to_the_cache_and_keeps_ids_in_their_table(inputs):
    feed = make_feed(inputs, planned_shapes(inputs, Plan(2, (7,), past=4)))
    assert {name: (value.dtype.name, value.shape) for name, value in feed.items()} == {
        "attention_mask": ("int64", (2, 11)),
        "input_ids": ("int64", (2, 7)),
        "position_ids": ("int32", (2, 7)),
        "past_0": ("float16", (2, 2, 3, 4, 4)),
    }
    assert feed["attention_mask"].all() and set(feed["input_ids"].flat) == {0, 1}


def test_one_axis_of_each_input_can_be_sized_apart(inputs):
    shapes = shapes_along(inputs, {"attention_mask": 0, "input_ids": 0, "position_ids": 0, "past_0": 1}, 5, 3)
    assert list(shapes.values()) == [(5, 6), (5, 3), (5, 3), (2, 5, 3, 3, 4)]


def test_tokens_alone_are_completed_as_generation_would_feed_them(inputs):
    tokens = np.array([[1, 0, 1], [0, 0, 1]])
    feed = completed({"input_ids": tokens}, inputs)
    assert feed["position_ids"].tolist() == [[0, 1, 2]] * 2 and feed["past_0"].shape == (2, 2, 3, 0, 4)
    for name, value in Convention(inputs, ["logits"], "it").feed(tokens).items():
        np.testing.assert_array_equal(feed[name], value, strict=True)


def test_segment_ids_are_not_taken_for_positions():
    """Counted up as positions are, they would run off their table of two rows."""
    text = """(int64[1, 8] input_ids, int64[1, 8] segment_ids, int64[1, 8] places) => (float[1, 8, 4] y) {
        a = Gather(words, input_ids) b = Gather(segments, segment_ids) c = Gather(rows, places) y = Sum(a, b, c) }"""
    encoder = model(text, words=floats(50, 4), segments=floats(2, 4), rows=floats(8, 4))
    inputs = language_model_inputs(encoder)
    assert [port.role for port in inputs] == [Role.TOKENS, Role.TOKENS, Role.POSITIONS]
    [y] = run(encoder, make_feed(inputs, planned_shapes(inputs, Plan(1, (8,)))))
    assert y.shape == (1, 8, 4)
