"""Small models of eight kinds, each with feeds that were written for it, knowing what it does."""

from typing import NamedTuple

import build_legacy_gpt2 as example
import numpy as np
import onnx
from builders import inference_gpt2, model
from onnx import helper


class Family(NamedTuple):
    model: onnx.ModelProto
    feeds: list


def built(text, shapes, domains="", **constants):
    """`shapes` names random weights, scaled so that each layer keeps its input's size."""
    random = np.random.default_rng(0)
    weights = {}
    for name, shape in shapes.items():
        fan_in = {1: 16, 2: shape[0], 3: np.prod(shape[1:]), 4: np.prod(shape[1:])}[len(shape)]
        weights[name] = (random.standard_normal(shape) / np.sqrt(fan_in)).astype("f")
    arrays = {name: np.asarray(value) for name, value in constants.items()}
    numbers = {name: array.astype("f") if array.dtype == "d" else array for name, array in arrays.items()}
    return model(text, domains=domains, **weights, **numbers)


def noise(*shape, scale=1.0):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype("f") * scale


def text_feed(batch, length, vocabulary):
    random = np.random.default_rng(99)
    mask = np.arange(length) < random.integers(1, length + 1, (batch, 1))
    mask[:8], mask[12:] = True, mask[12:, ::-1]
    ids = random.permutation(batch * length).reshape(batch, length) % vocabulary
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64)}


def decoder():
    positions = {"position_ids": np.tile(np.arange(example.CONTEXT), (16, 1))}
    return Family(inference_gpt2(), [text_feed(16, example.CONTEXT, example.VOCABULARY) | positions])


def encoder():
    text = """(int64[B, S] input_ids, int64[B, S] attention_mask) => (float[B, 8] pooled) {
        length = Shape<start = 1>(input_ids)   rows = Slice(positions, first, length, first)
        words = Gather(table, input_ids)   e = Add(words, rows)
        h = LayerNormalization<epsilon = 1e-3>(e, gain, shift)
        q = MatMul(h, wq)   k = MatMul(h, wk)   v = MatMul(h, wv)   kt = Transpose<perm = [0, 2, 1]>(k)
        raw = MatMul(q, kt)   scaled = Div(raw, root)
        keep = Cast<to = 1>(attention_mask)   row = Unsqueeze(keep, middle)   gone = Sub(one, row)
        bias = Mul(gone, low)   scores = Add(scaled, bias)   p = Softmax<axis = -1>(scores)
        mixed = MatMul(p, v)   a = Add(mixed, h)   up = MatMul(a, w1)   bent = LeakyRelu<alpha = 0.1>(up)
        down = MatMul(bent, w2)   o = Add(down, a)
        column = Unsqueeze(keep, last)   real = Mul(o, column)
        total = ReduceSum<keepdims = 0>(real, middle)   count = ReduceSum<keepdims = 0>(column, middle)
        mean = Div(total, count)   pooled = LpNormalization<axis = 1, p = 2>(mean)
    }"""
    shapes = {"table": (500, 8), "positions": (600, 8), "gain": (8,), "shift": (8,), "w1": (8, 16), "w2": (16, 8)}
    shapes |= dict.fromkeys(["wq", "wk", "wv"], (8, 8))
    proto = built(text, shapes, first=[0], middle=[1], last=[2], root=8**0.5, one=1.0, low=-10000.0)
    return Family(proto, [text_feed(128, 4, 500), text_feed(16, 40, 500), text_feed(1, 600, 500)])


def cnn():
    text = """(float[N, 3, H, W] image) => (float[N, 5] scores) {
        a = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(image, k1, b1)
        b = BatchNormalization<epsilon = 1e-3>(a, gain, shift, mean, variance)   c = Clip(b, zero, six)
        d = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1], ceil_mode = 0>(c)
        e = Conv<dilations = [2, 2], pads = [2, 2, 2, 2]>(d, k2)   f = Add(e, d)
        g = HardSigmoid<alpha = 0.2, beta = 0.5>(f)   h = Mul(f, g)
        i = AveragePool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1], count_include_pad = 1>(h)
        j = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(i, k3)   k = Relu(j)
        l = GlobalAveragePool(k)   m = Flatten<axis = 1>(l)   scores = Gemm<alpha = 1.0, beta = 1.0>(m, head, b2)
    }"""
    shapes = {"k1": (6, 3, 3, 3), "k2": (6, 6, 3, 3), "k3": (6, 6, 3, 3), "head": (6, 5), "b2": (5,)}
    shapes |= dict.fromkeys(["b1", "shift", "mean"], (6,))
    proto = built(text, shapes, gain=np.linspace(1, 2, 6), variance=np.linspace(0.1, 1, 6), zero=0.0, six=6.0)
    return Family(proto, [{"image": noise(2, 3, 64, 48, scale=2)}, {"image": noise(1, 3, 45, 67)}])


def detector():
    """Its scores pass the threshold only on bright objects, which noise lacks."""
    text = """(float[1, 3, 32, 32] image) => (float[K, 4] found, float[K] confidence) {
        a = Conv<strides = [4, 4]>(image, k1)   b = Relu(a)
        offsets = Conv(b, box_head)   flat = Reshape(offsets, by_box)   turned = Transpose<perm = [0, 2, 1]>(flat)
        squashed = Tanh(turned)   moved = Mul(squashed, reach)   boxes = Add(anchors, moved)
        logits = Conv(b, score_head, prior)   line = Reshape(logits, by_score)   scores = Sigmoid(line)
        kept = NonMaxSuppression<center_point_box = 0>(boxes, scores, most, overlap, least)
        index = Gather<axis = 1>(kept, two)   all_boxes = Squeeze(boxes, first)   picked = Gather(all_boxes, index)
        found = Clip(picked, zero, edge)   all_scores = Reshape(scores, any)   confidence = Gather(all_scores, index)
    }"""
    corners = np.array([[y, x, y + 9, x + 9] for y in range(0, 32, 4) for x in range(0, 32, 4)], float)
    proto = built(
        text,
        {"k1": (6, 3, 4, 4), "box_head": (4, 6, 1, 1)},
        score_head=np.full((1, 6, 1, 1), 0.25),
        prior=[-4.0],
        anchors=corners[None],
        by_box=[1, 4, 64],
        by_score=[1, 1, 64],
        most=[10],
        overlap=[0.3],
        least=[0.5],
        two=2,
        first=[0],
        any=[-1],
        reach=2.0,
        zero=0.0,
        edge=32.0,
    )
    images = np.random.default_rng(5).standard_normal((12, 1, 3, 32, 32)).astype("f")
    return Family(proto, [{"image": image * scale} for image, scale in zip(images, [4, 6, 9] * 4)])


def audio():
    text = """(float[N, T] sound) => (float[N, 4, F] features) {
        wave = Unsqueeze(sound, middle)   padded = Pad<mode = "reflect">(wave, pads)
        real = Conv<strides = [160]>(padded, cosines)   imaginary = Conv<strides = [160]>(padded, sines)
        a = Mul(real, real)   b = Mul(imaginary, imaginary)   power = Add(a, b)
        floored = Max(power, floor)   level = Log(floored)
        top = ReduceMax<axes = [1, 2]>(level)   bottom = Sub(top, span)   limited = Max(level, bottom)
        scaled = Div(limited, four)   c = Conv<pads = [2, 2], dilations = [2]>(scaled, k)   features = Elu<alpha = 1.0>(c)
    }"""
    shapes = {"cosines": (6, 1, 400), "sines": (6, 1, 400), "k": (4, 6, 3)}
    proto = built(text, shapes, middle=[1], pads=[0, 0, 200, 0, 0, 200], floor=1e-10, span=18.0, four=4.0)
    speech = noise(2, 4000, scale=0.2) * (np.arange(4000) > 1500)
    return Family(proto, [{"sound": speech}, {"sound": noise(1, 1777, scale=1e-3) * (np.arange(1777) < 600)}])


def recurrent():
    text = """(float[T, N, 4] x, float[2, N, 3] state) => (float[N, 2] y, float[1, N, 3] next) {
        a, unused = GRU<hidden_size = 3, direction = "bidirectional", linear_before_reset = 1>(x, w1, r1, b1, , state)
        b = Transpose<perm = [0, 2, 1, 3]>(a)   c = Reshape(b, merged)
        d, next = LSTM<hidden_size = 3, clip = 3.0, input_forget = 0>(c, w2, r2)
        e = ReduceMean<axes = [0, 1], keepdims = 0>(d)   f = MatMul(e, head)   g = Mul(f, sharpness)
        y = Softmax<axis = 1>(g)
    }"""
    shapes = {"w1": (2, 9, 4), "r1": (2, 9, 3), "b1": (2, 18), "w2": (1, 12, 6), "r2": (1, 12, 3), "head": (3, 2)}
    proto = built(text, shapes, merged=[0, 0, 6], sharpness=4.0)
    return Family(proto, [{"x": noise(steps, 8, 4, scale=3), "state": noise(2, 8, 3)} for steps in (1, 30)])


def tree_ensemble():
    """Its features are ages, incomes and the like, far from what noise holds."""
    random, centres = np.random.default_rng(0), np.array([40, 50_000, 700, 0.3])
    splits = [(tree, node) for tree in range(4) for node in range(15)]
    features = random.integers(0, 4, len(splits))
    leaves = [(tree, node) for tree, node in splits if node >= 7]
    proto = built(
        "(float[N, 4] x) => (float[N, 1] y) { raw = Identity(x)  half = Mul(raw, rate)  y = Sigmoid(half) }",
        {},
        ', "ai.onnx.ml" : 3',
        rate=0.5,
    )
    forest = helper.make_node(
        "TreeEnsembleRegressor",
        ["x"],
        ["raw"],
        domain="ai.onnx.ml",
        n_targets=1,
        nodes_treeids=[tree for tree, _ in splits],
        nodes_nodeids=[node for _, node in splits],
        nodes_featureids=features.tolist(),
        nodes_values=(centres[features] * random.uniform(0.6, 1.4, len(splits))).tolist(),
        nodes_modes=["BRANCH_LEQ" if node < 7 else "LEAF" for _, node in splits],
        nodes_truenodeids=[(2 * node + 1) * (node < 7) for _, node in splits],
        nodes_falsenodeids=[(2 * node + 2) * (node < 7) for _, node in splits],
        target_treeids=[tree for tree, _ in leaves],
        target_nodeids=[node for _, node in leaves],
        target_ids=[0] * len(leaves),
        target_weights=random.standard_normal(len(leaves)).tolist(),
    )
    proto.graph.node[0].CopyFrom(forest)
    return Family(proto, [{"x": (centres * random.uniform(0.3, 1.7, (4000, 4))).astype("f")}])


def control_flow():
    text = """(float[N, T] x, int64 rate) => (float[N, T] y) {
        is_wide = Equal(rate, wide)
        a = If(is_wide) <
            then_branch = wideband() => (float[N, T] b) { scaled = Mul(x, gain)   b = Selu<alpha = 1.5>(scaled) },
            else_branch = other() => (float[N, T] c) {
                peak = ReduceMax<keepdims = 0>(x)   is_loud = Greater(peak, loud)
                c = If(is_loud) <
                    then_branch = limit() => (float[N, T] d) { shrunk = Div(x, peak)   d = Sub(shrunk, offset) },
                    else_branch = keep() => (float[N, T] e) { e = Tanh(x) }>
            }>
        length = Shape<start = 1>(x)   is_long = Greater(length, window)
        f = If(is_long) <
            then_branch = long() => (float[N, T] g) { g = Mul(a, fade) },
            else_branch = short() => (float[N, T] h) { h = Add(a, lift) }>
        y = Loop(turns, yes, f) <body = step(int64 i, bool go, float[N, T] v) => (bool on, float[N, T] w) {
            on = Identity(go)   decayed = Mul(v, decay)   w = Add(decayed, a)
        }>
    }"""
    numbers = {"gain": 2.0, "loud": 50.0, "offset": 0.25, "fade": 0.7, "lift": 0.5, "decay": 0.9}
    proto = built(text, {}, wide=16000, window=[512], turns=3, yes=True, **numbers)
    sizes = [(rate, length, peak) for rate in (8000, 16000) for length in (9, 512, 513) for peak in (1, 47, 50.2)]
    sounds = {length: noise(2, length) / noise(2, length).max() for _, length, _ in sizes}
    return Family(proto, [{"x": sounds[length] * peak, "rate": np.array(rate)} for rate, length, peak in sizes])


FAMILIES = [decoder, encoder, cnn, detector, audio, recurrent, tree_ensemble, control_flow]
