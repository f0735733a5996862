"""Every command and library call beside a peer that does the same job, and checks nothing.

python benchmarks/commands.py graph MODEL.onnx [JOB]...      (a text encoder or a decoder without a cache)
python benchmarks/commands.py picture MODEL.onnx [JOB]...    (of a fixed size)
python benchmarks/commands.py gpt2 HUB_ID --data HELLASWAG.jsonl [JOB]...

A command is timed as a whole process. A call is timed in a loop, without the imports; both count their fastest run.
"""

import argparse
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

from measure import TOOL, measure, python

SLOW_SECONDS, ROUNDS = 8, 2  # a job that takes longer is run once
PRELUDE = "import sys; model, weights, data, out = sys.argv[1:]"
LOOP = """
import time
times = []
while not times or (len(times) < {rounds} and times[0] < {slow}) or sum(times) < 1:
    start = time.perf_counter()
    {call}
    times.append(time.perf_counter() - start)
print(min(times))
"""
OURS = "from onnx_gpt2_tools import *; from onnx_gpt2_tools import gpt2; from onnx_gpt2_tools.weights import *"
IN_MEMORY = "import onnx; proto = onnx.load(model)"
PROMPT = "Alan Turing theorized that computers would one day become"


class Peer(NamedTuple):
    name: str
    setup: str
    call: str


class Job(NamedTuple):
    command: list[str] | None
    call: str | None
    peer: Peer | None = None
    setup: str = ""
    preparation: str = ""  # code that writes a further model, and may use edits.py


def passes(names, peer=None):
    return Job(["transform", "{model}", "-p", names, "-o", "{out}"], f"transform(model, {names!r}, output=out)", peer)


def freeing(names, sizes):
    """On a copy of the model that is pinned to these sizes, and has them folded in."""
    pinning = f"static-shapes:{sizes},cleanup"
    return Job(
        ["transform", "{weights}.static.onnx", "-p", names, "-o", "{out}"],
        f"transform(weights + '.static.onnx', {names!r}, output=out)",
        preparation=f"{OURS}; transform(model, {pinning!r}, verify=False, output=weights + '.static.onnx')",
    )


def convert(to, peer=None, **options):
    flags = [word for name, value in options.items() for word in (f"--{name}", str(value))]
    command = ["convert", "{model}", "--to", to, "-o", "{out}", *flags]
    return Job(command, f"gpt2.convert(model, {to!r}, out, **{options})", peer)


CONVERTER = Peer("version_converter", "import onnx", "onnx.version_converter.convert_version({}, 21)")
SLIM = Peer("onnxslim", "import onnxslim", "onnxslim.slim(model, out)")
TWO_RUNS = """
import numpy as np, onnxruntime as ort
def run(path):
    session = ort.InferenceSession(path)
    return session.run(None, {port.name: np.ones((2, 16), np.int64) for port in session.get_inputs()})[0]
"""
SAFETENSORS = "import onnx; from onnx.numpy_helper import *; from safetensors.numpy import load_file, save_file"
INJECT = f"""{SAFETENSORS}
def inject():
    proto, arrays = onnx.load(model), load_file(weights)
    for tensor in proto.graph.initializer:
        tensor.CopyFrom(from_array(arrays[tensor.name], tensor.name))
    onnx.save(proto, out)
"""
EDITS = f"sys.path.append({str(Path(__file__).parent)!r}); import edits"
GRAPH = {
    "opset21": passes(
        "opset21", CONVERTER._replace(call=f"onnx.save({CONVERTER.call.format('onnx.load(model)')}, out)")
    ),
    "cleanup": passes("cleanup", SLIM),
    "optimize": passes("optimize", SLIM),
    "opset21 in memory": Job(
        None,
        "transform(proto, 'opset21').model",
        Peer(CONVERTER.name, IN_MEMORY, CONVERTER.call.format("proto")),
        IN_MEMORY,
    ),
    "cleanup in memory": Job(
        None,
        "transform(proto, 'cleanup').model",
        Peer(SLIM.name, f"{SLIM.setup}; {IN_MEMORY}", "onnxslim.slim(proto)"),
        IN_MEMORY,
    ),
    "float16": passes(
        "float16",
        Peer(
            "ORT's converter",
            "import onnx; from onnxruntime.transformers.float16 import convert_float_to_float16",
            "onnx.save(convert_float_to_float16(onnx.load(model), keep_io_types=True), out)",
        ),
    ),
    "int8": passes(
        "int8",
        Peer(
            "quantize_dynamic", "from onnxruntime.quantization import quantize_dynamic", "quantize_dynamic(model, out)"
        ),
    ),
    "join": Job(
        ["join", "{model}", "{weights}.head.onnx", "-o", "{out}"],
        "join(model, weights + '.head.onnx', output=out)",
        Peer("onnx.compose", EDITS, "edits.join(model, weights + '.head.onnx', out)"),
        preparation="edits.write_head(model, weights + '.head.onnx')",
    ),
    "pool": passes("pool", Peer("onnx.helper", EDITS, "edits.pool(model, out)")),
    "rename-dims": passes("rename-dims:input_ids.0=rows", Peer("onnx", EDITS, "edits.rename_batch(model, out)")),
    "float32": Job(
        ["transform", "{weights}.half.onnx", "-p", "float32", "-o", "{out}"],
        "transform(weights + '.half.onnx', 'float32', output=out)",
        Peer("onnx, numpy", EDITS, "edits.float32(weights + '.half.onnx', out)"),
        preparation="edits.write_in_float16(model, weights + '.half.onnx')",
    ),
    "skip-padding": passes("skip-padding"),
    "spell-out": passes("spell-out:ops=Softmax"),
    "dynamic-length": freeing("dynamic-length", "batch=1:sequence=64"),
    "optimize --for": Job(
        ["transform", "{model}", "-p", "optimize", "--for", "openvino", "-o", "{out}"],
        "transform(model, 'optimize', targets=['openvino'], output=out)",
    ),
    "verify": Job(
        ["verify", "{model}", "{weights}.onnx"],
        "assert_equivalent(model, weights + '.onnx')",
        Peer("one run of each", TWO_RUNS, "assert np.allclose(run(model), run(weights + '.onnx'), atol=1e-3)"),
    ),
    "inspect": Job(
        ["inspect", "{model}"], "inspect_model(model)", SLIM._replace(call="onnxslim.slim(model, inspect=True)")
    ),
    "bench": Job(["bench", "{model}", "--seconds", "0.5"], "bench(model, seconds=0.5)"),
    "passes": Job(["passes"], None),
    "extract": Job(
        ["extract", "{model}", "-o", "{out}.safetensors"],
        "extract(model, out + '.safetensors')",
        Peer(
            "onnx, safetensors",
            SAFETENSORS,
            "save_file({t.name: to_array(t) for t in onnx.load(model).graph.initializer}, out)",
        ),
    ),
    "inject": Job(
        ["inject", "{model}", "{weights}", "-o", "{out}"],
        "inject(model, weights, out)",
        Peer("onnx, safetensors", INJECT, "inject()"),
    ),
}
PICTURE = {"take-pixels": passes("take-pixels", Peer("onnx.helper", EDITS, "edits.take_pixels(model, out)"))}
PICTURE["dynamic-size"] = passes("dynamic-size")

TRANSFORMERS = f"""
import json, torch, transformers
sys.path.append({str(Path(__file__).parents[1] / "tests")!r})
from exports import export_decoder
torch.set_grad_enabled(False)
def load():
    return transformers.AutoModelForCausalLM.from_pretrained(model), transformers.AutoTokenizer.from_pretrained(model)
def generate(net, tokenizer):
    net.generate(**tokenizer({PROMPT!r}, return_tensors="pt"), max_new_tokens=40, min_new_tokens=40, do_sample=False)
def hellaswag(net, tokenizer):
    tokenizer.pad_token = tokenizer.eos_token
    for line in list(open(data))[:20]:
        row = json.loads(line)
        texts = [row["ctx"] + " " + ending for ending in row["endings"]]
        net(**tokenizer(texts, padding=True, return_tensors="pt"), use_cache=False).logits.log_softmax(-1)
"""
GPT2 = {
    "convert to onnx": convert("onnx", Peer("torch.onnx", TRANSFORMERS, "export_decoder(load()[0], out, False)")),
    "convert to hf": convert(
        "hf", Peer("transformers", TRANSFORMERS, "[part.save_pretrained(out) for part in load()]")
    ),
    "convert to openai": convert("openai"),
    "convert to tfjs": convert("tfjs"),
    "convert to disco": convert("disco"),  # for the shapes that DISCO has
    "convert to tflite": convert("tflite", length=64),
    "generate": Job(
        ["generate", "{model}", PROMPT, "-n", "40"],
        f"gpt2.generate(model, {PROMPT!r}, 40)",
        Peer("transformers", TRANSFORMERS, "generate(*load())"),
    ),
    "hellaswag": Job(
        ["hellaswag", "{model}", "--data", "{data}", "--limit", "20"],
        "gpt2.hellaswag(model, data, limit=20)",
        Peer("transformers", TRANSFORMERS, "hellaswag(*load())"),
    ),
}


class Timer:
    def __init__(self, model, data, folder):
        self.outputs = folder / "outputs"
        self.paths = {"model": model, "weights": folder / "w.safetensors", "data": data, "out": self.outputs / "out"}

    def run(self, command):
        shutil.rmtree(self.outputs, ignore_errors=True)
        self.outputs.mkdir()
        return measure(command)

    def script(self, *lines):
        return python("\n".join([PRELUDE, *lines]), *self.paths.values())

    def processes(self, commands):
        """The fastest of a few turns of each."""
        first = [self.run(command).seconds for command in commands]
        later = [
            [self.run(command).seconds for command in commands]
            for _ in range((ROUNDS - 1) * (max(first) < SLOW_SECONDS))
        ]
        return [min(column) for column in zip(first, *later)]

    def call(self, setup, call):
        loop = LOOP.format(rounds=ROUNDS, slow=SLOW_SECONDS, call=call)
        return float(self.run(self.script(setup, loop)).stdout.split()[-1])

    def row(self, job):
        commands, calls, peer = [], [], job.peer
        if job.preparation:
            self.run(self.script(EDITS, job.preparation))
        if job.command:
            ours = [*TOOL, *(word.format(**self.paths) for word in job.command)]
            commands = self.processes([ours, *([self.script(peer.setup, peer.call)] if peer else [])])
        if job.call:
            calls = [self.call(f"{OURS}\n{job.setup}", job.call), *([self.call(peer.setup, peer.call)] if peer else [])]
        return [peer.name if peer else "", *cells(commands), *cells(calls)]


def cells(seconds):
    """Ours, and its ratio to the peer's."""
    return [f"{seconds[0]:.2f}" if seconds else "", f"{seconds[0] / seconds[1]:.2f}" if seconds[1:] else ""]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=["graph", "picture", "gpt2"])
    parser.add_argument("model")
    parser.add_argument("jobs", nargs="*")
    parser.add_argument("--data", default="")
    args = parser.parse_intermixed_args()
    jobs = {"graph": GRAPH, "picture": PICTURE, "gpt2": GPT2}[args.kind]
    with tempfile.TemporaryDirectory() as folder:
        timer = Timer(args.model, args.data, Path(folder))
        if args.kind == "graph":
            measure([*TOOL, "extract", args.model, "-o", timer.paths["weights"]])
            measure([*TOOL, "transform", args.model, "-p", "cleanup", "-o", f"{timer.paths['weights']}.onnx"])
        print("| job | peer | command, s | ratio | call, s | ratio |\n| --- | --- | ---: | ---: | ---: | ---: |")
        for name in args.jobs or jobs:
            print("|", " | ".join([name, *timer.row(jobs[name])]), "|", flush=True)
