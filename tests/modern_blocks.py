"""Blocks of today's models in text form, and attention with four heads over two of keys and values."""

import random

import numpy as np
from builders import floats, model

NUMBERS = {"one": 1, "two": 2, "eight": 8, "eps": 1e-6, "root": -0.5, "cap": 3, "zero": 0, "lowest": np.finfo("f").min}
LISTS = {f"v{number}": [number] for number in range(4)} | {"last": [-1], "middle": [1, 2], "picks": [0, 0, 1, 1]}
LISTS |= {"four": [0, 0, 4, 2], "few": [0, 0, 2, 2], "joined": [0, 0, 8], "twice": [1, 1, 2, 1, 1]}
LISTS |= {
    "regroup": [0, 4, -1, 2],
    "widths": [8, 4, 4],
    "minus": [-1],
    "n4": [4],
    "turns": [0, 1, 0, 1],
    "tiles": [1, 2, 1, 1],
}
WEIGHTS = {name: np.float32(number) for name, number in NUMBERS.items()}
WEIGHTS |= {name: np.array(numbers) for name, numbers in LISTS.items()}
WEIGHTS |= {"g": floats(8), "g16": floats(8).astype("e"), "one16": np.float16(1), "bias": floats(1, 4, 1, 1)}


def built(signature, body):
    return model(f"{signature} {{ {body} }}", 23, **WEIGHTS)


REPEATS = {
    "expand": "{0}u = Unsqueeze({0}w, v2) {0}e = Expand({0}u, twice) {0} = Reshape({0}e, regroup)",
    "tile": "{0}u = Unsqueeze({0}w, v2) {0}e = Tile({0}u, twice) {0} = Reshape({0}e, regroup)",
    "gather": "{0} = Gather<axis=1>({0}w, picks)",
}
OTHER_ORDERS = {"tiled whole": "{0} = Tile({0}w, tiles)", "in turns": "{0} = Gather<axis=1>({0}w, turns)"}
PADDING = "m4 = Unsqueeze(attention_mask, middle) keep = Cast<to=9>(m4) padding = Where(keep, zero, lowest)"
SCORES = {
    "masked": "z = Add(s, padding)",
    "capped": "d = Div(s, cap) t = Tanh(d) z = Mul(t, cap)",
    "filled": "z = Where(keep, s, lowest)",
    "floored": "a = Add(s, padding) b = Add(a, padding) z = Max(b, lowest)",
}


def grouped(repeat, scores, cache):
    inputs = "float[B, S, 16] x, int64[B, T] attention_mask"
    inputs += ", float[B, 2, P, 2] past_k, float[B, 2, P, 2] past_v" * cache
    lines = [
        "xq, xk, xv = Split<axis=2>(x, widths) q4 = Reshape(xq, four) q = Transpose<perm=[0, 2, 1, 3]>(q4)",
        PADDING,
    ]
    for name in "kv":
        whole = f"Concat<axis=2>(past_{name}, {name}n)" if cache else f"Identity({name}n)"
        lines += [f"{name}4 = Reshape(x{name}, few) {name}n = Transpose<perm=[0, 2, 1, 3]>({name}4) {name}w = {whole}"]
        lines += [repeat.format(name)]
    lines += [f"kt = Transpose<perm=[0, 1, 3, 2]>(k) s = MatMul(q, kt) {scores} p = Softmax(z) o = MatMul(p, v)"]
    lines += ["ot = Transpose<perm=[0, 2, 1, 3]>(o) y = Reshape(ot, joined)"]
    outputs = "float[B, S, 8] y" + ", float[B, 2, T, 2] kw, float[B, 2, T, 2] vw" * cache
    return built(f"({inputs if cache else inputs.replace('T]', 'S]')}) => ({outputs})", " ".join(lines))


def grouped_feed(seed, cache):
    chance = random.Random(seed)
    rows, tokens, past = chance.randint(1, 3), chance.randint(1, 5), chance.randint(0, 4) * cache
    feed = {"x": floats(rows, tokens, 16, seed=seed)}
    feed |= {f"past_{name}": floats(rows, 2, past, 2, seed=ord(name)) for name in "kv" * cache}
    return feed | {"attention_mask": (floats(rows, past + tokens, seed=seed) > -0.5).astype(np.int64)}
