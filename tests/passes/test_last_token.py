"""last-token finds the axis that the tokens are on."""

import numpy as np
import pytest
from builders import floats, model, run

from onnx_gpt2_tools import InputError, transform

WEIGHTS = {"table": floats(20, 8), "head": floats(8, 20), "shift": floats(1, 20), "w": floats(1, 24, 8) / 2}
WEIGHTS |= {"r": floats(1, 24, 8, seed=1) / 2, "one": [1], "zero": 0, "unit": 1}
MIXING = {
    "recurrent": "all = GRU<hidden_size=8>(x, w, r) h = Squeeze(all, one)",
    "down": "h = CumSum(x, zero)",
    "across": "h = CumSum(x, unit)",
    "none": "h = Tanh(x)",
}


def language_model(dims, mixing):
    body = f"x = Gather(table, input_ids) {MIXING[mixing]} z = MatMul(h, head) logits = Add(z, shift)"
    return model(f"(int64[{dims}] input_ids) => (float[{dims}, 20] logits) {{ {body} }}", **WEIGHTS)


@pytest.mark.parametrize(
    ("dims", "mixing", "options", "axis"),
    [
        ("sequence, batch", "recurrent", "", 0),
        ("batch, sequence", "recurrent", "", 0),  # mislabelled
        ("4, 4", "down", "", 0),
        ("4, 4", "across", "", 1),
        ("u, 1", "down", "", 0),
        ("u, 1", "across", "", 1),
        ("time, n", "none", "", 0),
        ("u, v", "none", "", 1),
        ("u, v", "none", ":axis=0", 0),
    ],
)
def test_each_row_keeps_its_last_token(dims, mixing, options, axis):
    old = language_model(dims, mixing)
    new = transform(old, f"last-token{options}").model
    sizes = [int(dim) if dim.isdigit() else free for dim, free in zip(dims.split(", "), (5, 3))]
    feed = {"input_ids": np.random.default_rng(0).integers(0, 20, sizes)}
    np.testing.assert_allclose(run(new, feed)[0], run(old, feed)[0].take([-1], axis), atol=1e-5, strict=True)


def test_there_is_no_third_axis_for_tokens():
    with pytest.raises(InputError, match="axis 0 or 1"):
        transform(language_model("u, v", "none"), "last-token:axis=2")
