"""dynamic-batch on streaming models: what one step gives, the next must take."""

import numpy as np
import pytest
from builders import floats, model, run

from onnx_gpt2_tools import RefusedError, protos, transform

INTEGERS = {"zero": 0, "one": 1, "first": [0]}


def stacked(size, lead, names):
    """Two states, stacked on the first of the `lead` axes in front of the batch."""
    dims = ", ".join(map(str, [*lead, size, 4]))
    body = f"""h = Gather({names[0]}, zero) c = Gather({names[0]}, one) a = Add(x, h) p = Tanh(a) q = Mul(p, c)
        y = Neg(x) u = Unsqueeze(p, first) v = Unsqueeze(q, first) {names[1]} = Concat<axis=0>(u, v)"""
    signature = f"(float[{size}, 4] x, float[{dims}] {names[0]}) => (float[{size}, 4] y, float[{dims}] {names[1]})"
    return model(f"{signature} {{ {body} }}", **INTEGERS)


@pytest.mark.parametrize("names", [("state", "state_out"), ("t7", "add_12")])
@pytest.mark.parametrize(("size", "lead"), [(1, [2]), (1, [2, 3]), (1, [2, 1]), (2, [2]), (2, [2, 3]), (2, [2, 2])])
def test_a_stream_takes_its_second_step(size, lead, names):
    old = stacked(size, lead, names)
    new = transform(old, "dynamic-batch").model
    dims = protos.dims(new.graph.input[1].type)
    assert dims == protos.dims(new.graph.output[1].type) and "batch" in dims
    axis = dims.index("batch")
    state = floats(*(3 * size if dim == "batch" else dim for dim in dims))
    parts = np.split(state, 3, axis)
    for step in range(2):
        x = floats(3 * size, 4, seed=step)
        _, state = run(new, {"x": x, names[0]: state})
        parts = [run(old, {"x": rows, names[0]: part})[1] for rows, part in zip(np.split(x, 3), parts)]
        np.testing.assert_allclose(state, np.concatenate(parts, axis), atol=1e-6)


def test_a_state_of_one_number_is_no_gain():
    body = "m = ReduceMean<axes=[1], keepdims=0>(x) g = Mul(m, gain) level_out = Add(level, g) y = Neg(g)"
    signature = "(float[1, 4] x, float[1] gain, float[1] level) => (float[1] y, float[1] level_out)"
    new = transform(model(f"{signature} {{ {body} }}"), "dynamic-batch").model
    assert protos.dims(new.graph.input[2].type) == protos.dims(new.graph.output[1].type) == ["batch"]


def test_a_state_with_no_room_for_the_batch_is_refused():
    text = "(float[1, 4] x, float[4] h0) => (float[4] hn) { row = Squeeze(x, first) hn = Add(row, h0) }"
    with pytest.raises(RefusedError, match="'hn' no longer fits its input 'h0'"):
        transform(model(text, **INTEGERS), "dynamic-batch")
    [step] = transform(model(text, **INTEGERS), "dynamic-batch:inputs=x").report.steps
    assert "no longer fits" in " ".join(step.notes)
