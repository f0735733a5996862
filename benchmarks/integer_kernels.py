"""`int8` on convolutional and recurrent models, beside ONNX Runtime's own tools, on feeds that neither ever saw.

    integer_kernels.py (MODEL.onnx FEEDS MEASURE PASSES)...

FEEDS and MEASURE are as for real_loss.py. The peer is `quantize_static` by channel in the QDQ form, with unsigned
activations, which is its fastest on x86. For a model with an LSTM it is `quantize_dynamic`. Speeds are those of the
fastest runs, taken in turns, on one thread under the default optimiser. No measure here is the tool's own.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from measure import TOOL, measure, python
from precision import first_output, load
from real_loss import MEASURES

PEER = """import sys, pathlib, numpy, onnx
from onnxruntime import quantization as q
from onnx_gpt2_tools import transform
source, target, feeds, name = sys.argv[1:]
model = onnx.load(source)
if name == "quantize_dynamic":
    q.quantize_dynamic(model, target, op_types_to_quantize=["LSTM", "MatMul"], extra_options={"EnableSubgraph": True})
    sys.exit()
if model.opset_import[0].version < 13:  # it needs that opset, and folded normalisations
    model = transform(model, "opset13,optimize", verify=False).model
class Reader(q.CalibrationDataReader):
    paths = iter(sorted(pathlib.Path(feeds).glob("*.npz")))
    def get_next(self):
        path = next(self.paths, None)
        return path and dict(numpy.load(path))
q.quantize_static(model, target, Reader(), per_channel=True, activation_type=q.QuantType.QUInt8)"""
TURNS = 20
RUNS_A_TURN = 3


def fastest(sessions, feed):
    times = np.zeros((TURNS, len(sessions), RUNS_A_TURN))
    for turn, index, run in np.ndindex(times.shape):
        start = time.thread_time()
        first_output(sessions[index], feed)
        times[turn, index, run] = time.thread_time() - start
    return times.min(axis=(0, 2))


def compare(model, feeds, kind, passes, folder):
    given = Path(feeds, "give")
    peer = "quantize_dynamic" if b'"\x04LSTM' in Path(model).read_bytes() else "quantize_static"  # a node's op_type
    paths = {peer: folder / "peer.onnx", passes: folder / "ours.onnx"}
    conversions = [
        measure(python(PEER, model, paths[peer], given, peer)),
        measure([*TOOL, "transform", model, "--passes", passes, "--inputs", given, "-o", paths[passes]]),
    ]
    scored = [dict(np.load(path)) for path in sorted(Path(feeds, "score").glob("*.npz"))]
    sessions = [load(path) for path in (model, *paths.values())]
    expected, *answers = ([first_output(session, feed) for feed in scored] for session in sessions)
    before, *times = fastest(sessions, scored[0])
    for name, conversion, found, seconds in zip(paths, conversions, answers, times):
        cells = [Path(model).stem, f"`{name}`", f"{before / seconds:.2f}", f"{times[0] / seconds:.2f}"]
        cells += [MEASURES[kind](expected, found), f"{conversion.seconds:.0f}"]
        print(f"| {' | '.join(cells)} |", flush=True)


def main(arguments):
    print("| model | tool | speed | of the peer's | loss | seconds to convert |")
    print("| --- | --- | ---: | ---: | --- | ---: |")
    for start in range(0, len(arguments), 4):
        with tempfile.TemporaryDirectory() as folder:
            compare(*arguments[start : start + 4], Path(folder))


if __name__ == "__main__":
    words = sys.argv[1:]
    if not words or len(words) % 4 or not set(words[2::4]) <= MEASURES.keys():
        sys.exit(__doc__)
    main(words)
