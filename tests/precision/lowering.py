"""Models to lower, and measures that share nothing with the tool's."""

import numpy as np
import onnx
from builders import floats, model, session
from gpt2 import tiny

from onnx_gpt2_tools import gpt2, protos, transform


def weight(*shape, seed=0):
    return floats(*shape, seed=seed) / np.float32(np.sqrt(shape[0] if len(shape) == 2 else np.prod(shape[1:])))


def rows(width=128, count=4, size=64):
    """Feeds that stand for a user's data."""
    return [{"x": floats(size, width, seed=100 + seed)} for seed in range(count)]


def lowered(original, passes, inputs=None, **options):
    return transform(original, passes, inputs=rows() if inputs is None else inputs, **options)


def mlp(width=128, **weights):
    text = f"""(float[N, {width}] x) => (float[N, {width}] y) {{
        [first] a = MatMul(x, w1)   b = Tanh(a)   [second] c = MatMul(b, w2)   d = Relu(c)   [third] y = MatMul(d, w3)
    }}"""
    return model(text, **{f"w{index}": weight(width, width, seed=index) for index in (1, 2, 3)} | weights)


def decoder(folder, loud=0):
    """A GPT-2 with a cache and a tied head, whose last norm makes one column `loud`."""
    weights = tiny.arrays(width=64, context=80)
    weights |= {name: array / 3 for name, array in weights.items() if "c_" in name}
    weights["ln_f.bias"][5] = loud
    tiny.write_hf(folder / "hf", weights)
    gpt2.convert(folder / "hf", "onnx", folder / "gpt2.onnx")
    return folder / "gpt2.onnx"


def text_feed(length=40, rows=4):
    feed = {
        "input_ids": np.random.default_rng(5).integers(0, 261, (rows, length)),
        "attention_mask": np.ones((rows, length), np.int64),
        "position_ids": np.tile(np.arange(length), (rows, 1)),
    }
    empty = np.zeros((rows, 4, 0, 16), np.float32)
    return feed | {f"past_key_values.{layer}.{part}": empty for layer in (0, 1) for part in ("key", "value")}


def answer(proto, feed):
    return session(proto, optimised=True).run(None, feed)[0]


def noise(before, after, feed):
    """Half the noise-to-signal ratio, as a budget counts it."""
    old, new = answer(before, feed), answer(after, feed)
    assert (new.dtype, new.shape) == (old.dtype, old.shape)
    return np.square(new.astype(float) - old).sum() / np.square(old.astype(float)).sum() / 2


def kl(before, after, feed):
    old, new = (
        logits - np.logaddexp.reduce(logits, -1, keepdims=True)
        for logits in (answer(before, feed).astype(float), answer(after, feed).astype(float))
    )
    return (np.exp(old) * (old - new)).sum(-1).mean()


def size(proto):
    return sum(map(protos.byte_count, protos.tensors(proto)))


def assert_valid_with_same_interface(before, after):
    onnx.checker.check_model(after, full_check=True)
    for old, new in ((before.graph.input, after.graph.input), (before.graph.output, after.graph.output)):
        assert [(info.name, info.type) for info in old] == [(info.name, info.type) for info in new]
