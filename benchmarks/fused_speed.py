"""How fast a GPT-2 runs before and after `opset23,cleanup,fuse`, under ONNX Runtime's default settings.

python benchmarks/fused_speed.py GPT2.onnx
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import measure  # noqa: F401 (switches ONNX Runtime's telemetry off)
import numpy as np
import onnxruntime as ort

from onnx_gpt2_tools import transform

ROUNDS = {1: 40, 16: 30, 128: 12, 1024: 15}


def seconds(session, feed):
    """The second of two runs, by when the other session's threads have stopped spinning."""
    time.sleep(0.1)
    session.run(None, feed)
    start = time.perf_counter()
    session.run(None, feed)
    return time.perf_counter() - start


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        transform(sys.argv[1], "opset23,cleanup,fuse").save(fused := Path(folder, "fused.onnx"))
        sessions = [ort.InferenceSession(path) for path in (sys.argv[1], fused)]
        print("| tokens | original, ms | fused, ms | speed-up |\n| ---: | ---: | ---: | ---: |")
        for tokens, rounds in ROUNDS.items():
            known = {
                "input_ids": np.random.default_rng(0).integers(0, 50_000, (1, tokens)),
                "position_ids": np.arange(tokens)[None],
                "attention_mask": np.ones((1, tokens), np.int64),
            }
            feed = {each.name: known[each.name] for each in sessions[0].get_inputs()}
            times = [[seconds(session, feed) for session in sessions] for _ in range(rounds)]
            before, after = (statistics.median(column) for column in zip(*times))
            print(f"| {tokens:,} | {before * 1e3:,.1f} | {after * 1e3:,.1f} | {before / after:.2f} |", flush=True)
