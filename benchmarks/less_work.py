"""What `optimize` and `skip-padding` gain on padded batches, as ratios to onnxslim's result in the same run.

python benchmarks/less_work.py SENTENCES MODEL.onnx...

SENTENCES has the folders `give` and `score`, each with one .npz of `input_ids` and `attention_mask` for a batch.
`int8` is given the first, and all is timed on the second: on one thread, under the default optimiser, with the models
taking turns at each batch. The error of logits is their KL divergence, and that of states is 1 - the cosine of their
means over the real tokens. With --keep FOLDER, the converted models stay there and are used again.
"""

import argparse
import logging
import statistics
import tempfile
import time
from pathlib import Path

import measure  # noqa: F401 (it turns the peers' telemetry off)
import numpy as np
import onnx
import onnxruntime as ort
import onnxslim
from onnxruntime.quantization import QuantType, quantize_dynamic

from onnx_gpt2_tools import transform

PEER = "onnxslim"
QUANTISING_PEER = "quantize_dynamic"
INPUT = "the input"
EXACT = "optimize,skip-padding"
ROUNDED = "optimize,skip-padding,int8"
LONG = 128  # tokens
EVERY_FEW = 3  # of the batches, where all would take too long


def convert(model, name, target, sentences):
    if name == PEER:
        onnx.save(onnxslim.slim(onnx.load(model)), target)
    elif name == QUANTISING_PEER:
        plain = onnx.load(model)
        del plain.graph.value_info[:]  # it stops at the shapes that torch.export declares for weights
        quantize_dynamic(plain, target, weight_type=QuantType.QInt8)
    elif name == ROUNDED:
        given = read_batches(sentences / "give", model)
        transform(model, name, inputs=given).save(target)
    else:  # the errors that are printed check these
        transform(model, name, verify=False).save(target)


def load(model, name, folder, sentences):
    path = model if name == INPUT else folder / f"{model.stem}.{name.replace(',', '.')}.onnx"
    if not path.exists():
        convert(model, name, path, sentences)
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    return ort.InferenceSession(path, options)


def read_batches(folder, model):
    """With token types of 0, if the model takes them."""
    names = [info.name for info in onnx.load(model, load_external_data=False).graph.input]
    batches = [dict(np.load(path)) for path in sorted(folder.glob("*.npz"))]
    return [{name: batch.get(name, np.zeros_like(batch["input_ids"])) for name in names} for batch in batches]


def padded(batch, length):
    return {name: np.pad(array, [(0, 0), (0, length)])[:, :length] for name, array in batch.items()}


def unpadded(batch):
    return batch | {"attention_mask": np.ones_like(batch["attention_mask"])}


def error(output, wanted, mask):
    output = output.astype(np.float64)
    wanted = wanted.astype(np.float64)
    if output.ndim == 2:
        ours, theirs = (logits - np.logaddexp.reduce(logits, axis=1, keepdims=True) for logits in (output, wanted))
        return (np.exp(theirs) * (theirs - ours)).sum(axis=1).mean()
    ours, theirs = ((states * mask[..., None]).sum(axis=1) for states in (output, wanted))
    cosines = (ours * theirs).sum(axis=1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)
    return 1 - cosines.mean()


def race(title, sessions, names, batches):
    """Print each model's speed and error beside the peer's. Returns its seconds on each batch, and its mean error."""
    names = [PEER, *names]
    seconds = {name: [] for name in names}
    errors = dict.fromkeys(names, 0.0)
    for name in names:
        sessions[name].run(None, max(batches, key=lambda batch: batch["input_ids"].size))
    for turn, batch in enumerate(batches):
        outputs = {}
        for name in np.roll(names, turn):
            start = time.thread_time()
            outputs[name] = sessions[name].run(None, batch)[0]
            seconds[name].append(time.thread_time() - start)
        for name in names:
            errors[name] += error(outputs[name], outputs[PEER], batch["attention_mask"]) / len(batches)

    share = np.concatenate([batch["attention_mask"].ravel() for batch in batches]).mean()
    milliseconds = 1000 * statistics.mean(seconds[PEER])
    print(f"  {title}: {share:.0%} of the tokens are real, and {PEER}'s result takes {milliseconds:.0f} ms a batch")
    for name in names[1:]:
        print(f"    {name:28} {sum(seconds[PEER]) / sum(seconds[name]):5.2f}x   error {abs(errors[name]):.1e}")
    return seconds, errors


def report(model, folder, sentences):
    print(model, flush=True)
    names = [PEER, QUANTISING_PEER, INPUT, "skip-padding", "optimize", EXACT, ROUNDED]
    sessions = {name: load(model, name, folder, sentences) for name in names}
    batches = read_batches(sentences / "score", model)
    few = batches[::EVERY_FEW]

    seconds, errors = race("padded to the longest", sessions, ["optimize", EXACT, QUANTISING_PEER, ROUNDED], batches)
    speed = sum(seconds[QUANTISING_PEER]) / sum(seconds[ROUNDED])
    loss = errors[ROUNDED] / errors[QUANTISING_PEER]
    print(f"    with int8, beside {QUANTISING_PEER}: {speed:.2f}x, at {loss:.3f} of its error")

    race(f"padded to {LONG}", sessions, [EXACT], [padded(batch, LONG) for batch in few])

    # Alone, skip-padding also skips unread work, which hides its cost. After optimize there is none left to skip.
    pairs = {"skip-padding": INPUT, EXACT: "optimize"}
    seconds, _ = race("not padded", sessions, [*pairs.values(), *pairs], [unpadded(batch) for batch in few * 2])
    for skipping, plain in pairs.items():
        cost = statistics.median(np.divide(seconds[skipping], seconds[plain])) - 1
        print(f"    {skipping} beside {plain}: {cost:+.1%} in time, as the median of the batches", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sentences", type=Path)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--keep", type=Path)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)  # the peers' advice
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for model in arguments.models:
            report(model, folder, arguments.sentences)


if __name__ == "__main__":
    main()
