"""`float16`, `int8` and `int4` beside ONNX Runtime's own tools, scored on real text that no pass ever sees.

    precision.py decoder MODEL.onnx TOKENIZER HELLASWAG.jsonl [NAME]...    size, KL and speed of a decoder with a cache
    precision.py encoder MODEL.onnx TOKENIZER HELLASWAG.jsonl [NAME]...    size, least pooled cosine and speed
    precision.py seq2seq MODEL.onnx TOKENIZER HELLASWAG.jsonl [NAME]...    size and KL of T5

A NAME is a pipeline, one of the peers below, or a file that is already made. TOKENIZER is a name on the Hugging Face
hub. An encoder and T5 get other rows of the text as --inputs. Speeds are ratios to MODEL's, taken in turns, on one
thread under the default optimiser. No measure here is the tool's own.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from measure import TOOL, measure, python
from tokenizers import Tokenizer

PEERS = {
    "quantize_dynamic": """import sys; from onnxruntime.quantization import quantize_dynamic
quantize_dynamic(sys.argv[1], sys.argv[2])""",
    "ort-int4": """import sys; from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
tool = MatMulNBitsQuantizer(sys.argv[1], block_size=32, is_symmetric=True, accuracy_level=4)
tool.process(); tool.model.save_model_to_file(sys.argv[2])""",
    "ort-float16": """import sys, onnx; from onnxruntime.transformers.float16 import convert_float_to_float16
onnx.save(convert_float_to_float16(onnx.load(sys.argv[1]), keep_io_types=True), sys.argv[2])""",
}
ROWS, LENGTH, PAST, ROUNDS = 12, 128, 64, 15


def load(path, folder=None):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if folder:
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
    session = ort.InferenceSession(path, options)
    session.path = path
    return session


def feed(session, ids, past=0, **others):
    rows, length = ids.shape
    known = {
        "input_ids": ids,
        "attention_mask": np.ones((rows, past + length), np.int64),
        "position_ids": np.tile(np.arange(past, past + length), (rows, 1)),
        "token_type_ids": np.zeros_like(ids),
    } | others
    return {
        port.name: known[port.name] if port.name in known else np.zeros((rows, port.shape[1], past, port.shape[3]), "f")
        for port in session.get_inputs()
    }


def first_output(session, values):
    return session.run([session.get_outputs()[0].name], values)[0]


def log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def divergence(original, session, feeds):
    kl, agreement = [], []
    for values in feeds:
        old, new = (log_softmax(first_output(model, values)) for model in (original, session))
        kl.append((np.exp(old) * (old - new)).sum(axis=-1).mean())
        agreement.append((old.argmax(axis=-1) == new.argmax(axis=-1)).mean())
    return {"KL": f"{np.mean(kl):.2g}", "top-1": f"{np.mean(agreement):.1%}"}


def speed(original, session, values, repeats):
    def seconds(model):
        start = time.thread_time()
        for _ in range(repeats):
            first_output(model, values)
        return time.thread_time() - start

    return f"{np.median([seconds(original) / seconds(session) for _ in range(ROUNDS)]):.2f}x"


def decoder(original, session, tokenizer, rows):
    text = np.array(tokenizer.encode(" ".join(rows)).ids[: ROWS * LENGTH]).reshape(ROWS, 1, LENGTH)
    return divergence(original, session, [feed(original, ids) for ids in text]) | {
        "decoding": speed(original, session, feed(original, text[0, :, :1], PAST), 4),
        "prompt": speed(original, session, feed(original, text[0]), 1),
    }


def encoder(original, session, tokenizer, rows):
    cosines = []
    for row in rows:
        values = feed(original, np.array([tokenizer.encode(row).ids]))
        old, new = (first_output(model, values)[0].mean(axis=0) for model in (original, session))
        cosines.append(old @ new / np.linalg.norm(old) / np.linalg.norm(new))
    text = np.array([tokenizer.encode(" ".join(rows)).ids[:LENGTH]])
    return {"least cosine": f"{min(cosines):.6f}", "speed": speed(original, session, feed(original, text), 4)}


def summaries(original, tokenizer, rows):
    texts = (np.array([tokenizer.encode(f"summarize: {row}").ids]) for row in rows[:40])
    starts = ((ids, np.pad(ids[:, 2:-1], ((0, 0), (1, 0)))) for ids in texts)
    return [feed(original, ids, decoder_input_ids=start) for ids, start in starts]


def seq2seq(original, session, tokenizer, rows):
    feeds = summaries(original, tokenizer, rows)
    return divergence(original, session, feeds) | {"largest float16": f"{largest_half(session.path, feeds):,.0f}"}


def largest_half(path, feeds):
    """Among inner values. The CPU computes them in float32, where an overflow shows only if they are made outputs."""
    model = onnx.shape_inference.infer_shapes(onnx.load(path, load_external_data=False))
    made = {name for node in model.graph.node if node.op_type not in ("Transpose", "Constant") for name in node.output}
    halves = [info for info in model.graph.value_info if info.type.tensor_type.elem_type == onnx.TensorProto.FLOAT16]
    model.graph.ClearField("output")
    model.graph.output.extend(info for info in halves if info.name in made)
    session = load(model.SerializeToString(), Path(path).parent) if model.graph.output else None
    values = (value for given in feeds for value in (session.run(None, given) if session else ()))
    return max((float(np.abs(value.astype("f")).max()) for value in values), default=0)


def given(kind, original, tokenizer, rows, folder):
    """The options that give our passes their data. A decoder samples its own."""
    if kind == "decoder":
        return []
    texts = [feed(original, np.array([tokenizer.encode(row).ids])) for row in rows] if kind == "encoder" else []
    for number, values in enumerate(texts or summaries(original, tokenizer, rows)):
        np.savez(f"{folder}/{number}.npz", **values)
    return ["--inputs", folder]


def main(kind, model, tokenizer_name, data, *names):
    tokenizer, original = Tokenizer.from_pretrained(tokenizer_name), load(model)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    lines = map(json.loads, Path(data).read_text().splitlines()[:400])
    texts = [f"{line['ctx']} {line['endings'][int(line['label'])]}" for line in lines]
    rows, others = texts[:200], texts[200:]
    for name in names or ("float16", "int8", "int4"):
        with tempfile.TemporaryDirectory() as folder:
            path, figures = Path(name if name.endswith(".onnx") else f"{folder}/out.onnx"), {}
            if not name.endswith(".onnx"):
                ours = [*TOOL, "transform", model, "--passes", name, "-o", path]
                ours += given(kind, original, tokenizer, others, folder)
                run = measure(python(PEERS[name], model, path) if name in PEERS else ours)
                figures = {"seconds": f"{run.seconds:.1f}", "private MB": f"{run.megabytes:,.0f}"}
            figures["MB"] = f"{sum(file.stat().st_size for file in path.parent.glob(f'{path.name}*')) / 1e6:.1f}"
            figures |= KINDS[kind](original, load(path), tokenizer, rows)
        print(f"{name}: " + ", ".join(f"{label} {value}" for label, value in figures.items()), flush=True)


KINDS = {"decoder": decoder, "encoder": encoder, "seq2seq": seq2seq}

if __name__ == "__main__":
    if len(sys.argv) < 5 or sys.argv[1] not in KINDS:
        sys.exit(__doc__)
    main(*sys.argv[1:])
