"""inject, on a model in which equal weights have been merged."""

import numpy as np
import onnx
import pytest
from builders import assert_same_outputs, floats, model, saved

from onnx_gpt2_tools import RefusedError, transform
from onnx_gpt2_tools.weights import inject

FEED = {"x": floats(2, 64)}


def adapters(size=64, first=None, second=None):
    zeros = np.zeros((64, size), "f")
    body = "t = Tanh(x) p = MatMul(x, b1) q = MatMul(t, b2) y = Sub(p, q)"
    weights = {"b1": zeros if first is None else first, "b2": zeros if second is None else second}
    return model(f"(float[N, 64] x) => (float[N, {size}] y) {{ {body} }}", **weights)


@pytest.fixture
def injected(tmp_path):
    def into_optimised(proto, passes="optimize", inputs=(), **arrays):
        np.savez(tmp_path / "new.npz", **arrays)
        optimised = saved(transform(proto, passes, inputs=inputs).model, tmp_path / "model.onnx")
        inject(optimised, tmp_path / "new.npz", tmp_path / "out.onnx")
        return onnx.load(tmp_path / "out.onnx")

    return into_optimised


@pytest.mark.parametrize("size", [1, 64])
@pytest.mark.parametrize("names", [["b1"], ["b2"], ["b1", "b2"]])
def test_two_layers_are_not_changed_by_one_tensor(injected, tmp_path, names, size):
    arrays = {name: floats(64, size, seed=seed) for seed, name in enumerate(names)}
    with pytest.raises(RefusedError, match="'b1' was merged with 'b2'"):
        injected(adapters(size), "optimize,opset18,cleanup", **arrays)
    assert not (tmp_path / "out.onnx").exists()


@pytest.mark.parametrize(("inputs", "name"), [(FEED, "b1"), ((), "b1.codes")])
def test_the_record_outlives_float16(injected, inputs, name):
    same = floats(64, 64) / 8
    with pytest.raises(RefusedError, match=f"'{name}' was merged with 'b2'"):
        injected(adapters(first=same, second=same), "optimize,float16", inputs, **{name: np.ones((64, 64), np.float16)})


def test_the_way_on_that_the_refusal_names(injected):
    new = floats(64, 64)
    result = injected(adapters(), "optimize:skip=merge-initializers", b1=new)
    assert_same_outputs(adapters(first=new), result, FEED)


def test_weights_that_stay_equal_are_taken(injected):
    new = floats(64, 64)
    assert_same_outputs(adapters(first=new, second=new), injected(adapters(), b1=new, b2=new), FEED)
    assert_same_outputs(adapters(), injected(adapters(), b1=np.zeros((64, 64), "f")), FEED)


def test_a_head_that_was_tied_to_its_table(injected):
    def tied(table):
        text = "(int64[T] ids) => (float[T, 128] y) { rows = Gather(table, ids) y = MatMul(rows, head) }"
        return model(text, table=table, head=table.T.copy())

    new = floats(128, 4, seed=1)
    with pytest.raises(RefusedError, match="'table' was merged with 'head'"):
        injected(tied(floats(128, 4)), table=new)
    assert_same_outputs(tied(new), injected(tied(floats(128, 4)), table=new, head=new.T), {"ids": np.arange(5)})


def test_a_scalar_that_was_merged_with_a_constant(injected):
    text = "(float[N] x) => (float[N] y) { two = Constant<value_float=2.0>() a = Pow(x, two) y = Add(a, gate) }"
    with pytest.raises(RefusedError, match="other constants"):
        injected(model(text, gate=np.float32(2)), gate=np.float32(3))
