"""Runs sixteen models in other runtimes: as they are, after onnxslim, and after `optimize --for`.

    python benchmarks/targets_models.py FOLDER TARGET... [--match REGEX]

FOLDER is filled by real_models.py, with the names in FEEDS. A result is right if, at two sizes where it takes two, each
output has its type and shape, and a root mean square error of at most 0.1% of its spread in ONNX Runtime. The tool
never sees these feeds.
"""

import argparse
import re
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import measure  # noqa: F401 (switches ONNX Runtime's telemetry off)
import numpy as np
import onnx
import onnxruntime as ort

from onnx_gpt2_tools import ToolError, transform
from onnx_gpt2_tools.runtime.deployment import Deployment
from onnx_gpt2_tools.runtime.process import RunFailure
from onnx_gpt2_tools.runtime.target import parse_target
from onnx_gpt2_tools.storage import reading

RANDOM = np.random.default_rng(7)
LIMIT = 1e-3


def floats(*shape):
    return RANDOM.random(shape, np.float32)


def ids(*shape):
    return RANDOM.integers(1, 50, shape)


def text(k):
    return [ids(k, 4 + k), np.ones((k, 4 + k), np.int64), np.zeros((k, 4 + k), np.int64)]


def cached_text(k):
    positions = np.tile(np.arange(3, 7 + k), (k, 1))
    return [ids(k, 4 + k), np.ones((k, 7 + k), np.int64), positions, *(floats(k, 2, 3, 8) for _ in range(4))]


# The inputs in order, at size 1 or 2.
FEEDS = {
    "ocr-classifier": lambda k: [floats(k, 3, 48, 192)],
    "ocr-detector": lambda k: [floats(1, 3, 64 * k, 96)],
    "ocr-reader": lambda k: [floats(k, 3, 48, 160 * k)],
    "silero": lambda k: [floats(k, 576), floats(2, k, 128), np.array(16000)],
    "magika": lambda k: [ids(k, 2048).astype(np.int32)],
    "basic-pitch": lambda k: [floats(k, 43844, 1)],
    "minilm": text,
    "piper": lambda k: [ids(1, 8 + k), np.array([8 + k]), np.float32([0, 1, 0])],
    "resnet50": lambda k: [floats(k, 3, 224, 224)],
    "whisper-encoder": lambda k: [floats(k, 80, 3000)],
}
for exporter in ("script", "dynamo"):
    FEEDS[f"tiny-llama-{exporter}"] = cached_text
    FEEDS[f"tiny-gpt2-{exporter}"] = text
    FEEDS[f"tiny-vit-{exporter}"] = lambda k: [floats(k, 3, 32, 32)]


def answers(path, make):
    session = ort.InferenceSession(path)
    names = [port.name for port in session.get_inputs()]
    feeds = [dict(zip(names, make(k))) for k in (1, 2)]
    return [(feed, dict(zip((port.name for port in session.get_outputs()), session.run(None, feed)))) for feed in feeds]


def is_close(got, wanted):
    if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
        return False
    return np.sqrt(np.mean(np.square(got.astype(float) - wanted))) <= max(LIMIT * wanted.std(), 1e-6)


def judge(path, runs, deployment):
    model = reading.load(path)
    try:
        results = [(deployment.run(model, feed), expected) for feed, expected in runs]
    except RunFailure:
        return "fails"
    is_right = all(is_close(got[name], wanted) for got, expected in results for name, wanted in expected.items())
    return "right" if is_right else "wrong"


def after_ours(path, passes, runs, deployment, out):
    try:
        start = time.perf_counter()
        result = transform(path, passes, targets=[str(deployment.target)], output=out)
        seconds = time.perf_counter() - start
    except ToolError as error:
        print(f"{path.stem}, {deployment.title}, {passes}: {error}", file=sys.stderr)
        return "refused", time.perf_counter() - start, ""
    return judge(out, runs, deployment), seconds, ", ".join(result.report.steps[-1].changes)


def pinning(path, feed):
    inputs = reading.load(path).proto.graph.input
    dims = [(info.name, *place) for info in inputs for place in enumerate(info.type.tensor_type.shape.dim)]
    sizes = [f"{name}.{axis}={feed[name].shape[axis]}" for name, axis, dim in dims if dim.dim_value < 1]
    return ":".join(["static-shapes", *sizes])


def slimmed(path, out):
    import onnxslim

    onnx.save(onnxslim.slim(str(path)), out)
    return out


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("targets", nargs="+")
    parser.add_argument("--match", default="")
    args = parser.parse_args()
    ort.set_default_logger_severity(4)
    counts = Counter()
    print("| model | runtime | as it is | onnxslim | optimize --for | seconds | pinned first | mended by |")
    print("| --- | --- | --- | --- | --- | ---: | --- | --- |")
    for name in (name for name in FEEDS if re.search(args.match, name)):
        path = args.folder / f"{name}.onnx"
        runs = answers(path, FEEDS[name])
        with tempfile.TemporaryDirectory() as scratch:
            slim = slimmed(path, Path(scratch, "slim.onnx"))
            for number, target in enumerate(args.targets):
                out = Path(scratch, f"{number}.onnx")
                with Deployment(parse_target(target)) as deployment:
                    before, peer = (judge(model, runs, deployment) for model in (path, slim))
                    free, seconds, changes = after_ours(path, "optimize", runs, deployment, out)
                    pinned = "-"
                    if free != "right":
                        passes = f"{pinning(path, runs[0][0])},optimize"
                        pinned, _, changes = after_ours(path, passes, runs[:1], deployment, out)
                    cells = [name, deployment.title, before, peer, free, f"{seconds:.1f}", pinned, changes]
                    print(f"| {' | '.join(cells)} |", flush=True)
                counts.update([f"as it is: {before}", f"onnxslim: {peer}", f"ours: {free}", f"pinned first: {pinned}"])
    print(*(f"{what}: {count}" for what, count in sorted(counts.items())), sep="\n")
