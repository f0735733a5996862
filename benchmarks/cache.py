"""What `add-cache` costs and gains, under ONNX Runtime's default settings.

python benchmarks/cache.py convert MODEL.onnx OUT.onnx                  time and memory, verified; 40 greedy tokens
python benchmarks/cache.py step MODEL.onnx OUT.onnx [EXPORTED.onnx]     one step at 256 tokens

EXPORTED is the same model as its framework exports it with a cache. With --passes, as in --passes optimize, those
follow `add-cache`, and EXPORTED is put through them too. With --cpu-time, steps run on one thread and are timed by its
own clock, which holds on a busy machine.
"""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime as ort
from measure import TOOL, measure

from onnx_gpt2_tools import transform

LENGTH, GREEDY_TOKENS = 256, 40
PROMPT = [464, 3290, 318, 257, 845, 922]


def feed(session, tokens, cache=None):
    """For the tokens that the cache does not hold yet."""
    seen = cache[0].shape[2] if cache else 0
    known = {
        "input_ids": np.array([tokens[seen:]]),
        "position_ids": np.arange(seen, len(tokens))[None],
        "attention_mask": np.ones((1, len(tokens)), np.int64),
    }
    pasts = [port for port in session.get_inputs() if port.name not in known]
    cache = cache or [np.zeros((1, port.shape[1], 0, port.shape[3]), np.float32) for port in pasts]
    known |= {port.name: tensor for port, tensor in zip(pasts, cache)}
    return {port.name: known[port.name] for port in session.get_inputs()}


def greedy(path):
    session, tokens, cache = ort.InferenceSession(path), list(PROMPT), None
    for _ in range(GREEDY_TOKENS):
        logits, *cache = session.run(None, feed(session, tokens, cache))
        tokens.append(int(logits[0, -1].argmax()))
    return tokens[len(PROMPT) :]


def convert(model, out, passes):
    cost = measure([*TOOL, "transform", model, "--passes", ",".join(["add-cache", *passes]), "-o", out])
    same = sum(ours == theirs for ours, theirs in zip(greedy(model), greedy(out)))
    busy = sum(os.times()[2:4])
    spent = f"{cost.seconds:.1f} s ({busy:.1f} s of CPU), {cost.megabytes:,.0f} MB"
    print(f"{spent}; {same} of {GREEDY_TOKENS} greedy tokens are the same")


def stepper(path, cpu_time):
    """A function that times the logits of the last token, with the others in the cache if the model has one."""
    options, clock = ort.SessionOptions(), time.thread_time if cpu_time else time.perf_counter
    options.intra_op_num_threads = int(cpu_time)
    session = ort.InferenceSession(path, options)
    tokens = np.random.default_rng(0).integers(0, 40_000, LENGTH).tolist()
    last = feed(session, tokens, session.run(None, feed(session, tokens[:-1]))[1:])

    def seconds(runs):
        time.sleep(0.1)  # for the other sessions' threads to stop spinning
        session.run(None, last)
        start = clock()
        for _ in range(runs):
            session.run(None, last)
        return (clock() - start) / runs

    return seconds


def step(model, out, exported, passes, cpu_time):
    with tempfile.TemporaryDirectory() as folder:
        if exported and passes:
            transform(exported, passes, verify=False, output=(exported := Path(folder, "exported.onnx")))
        original, ours, theirs = (path and stepper(path, cpu_time) for path in (model, out, exported))
        rounds = [(original(1), ours(5), theirs(5) if theirs else 1) for _ in range(5 if cpu_time else 9)]
    whole, cached, peer = (statistics.median(column) for column in zip(*rounds))
    words = f"whole text {whole * 1e3:,.0f} ms, one step {cached * 1e3:.1f} ms: {whole / cached:.1f} times as fast"
    if theirs:
        ratio = statistics.median(ours / theirs for _, ours, theirs in rounds)
        words += f"; exported with a cache {peer * 1e3:.1f} ms: {ratio:.2f} of its time"
    print(words)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=["convert", "step"])
    parser.add_argument("model")
    parser.add_argument("out")
    parser.add_argument("exported", nargs="?")
    parser.add_argument("--passes", type=lambda text: text.split(","), default=[])
    parser.add_argument("--cpu-time", action="store_true")
    given = parser.parse_args()
    if given.job == "convert":
        convert(given.model, given.out, given.passes)
    else:
        step(given.model, given.out, given.exported, given.passes, given.cpu_time)
