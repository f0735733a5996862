"""Small GPT-2s with random weights, written without the code under test."""

import json

import numpy as np
import safetensors.numpy

from onnx_gpt2_tools import gpt2

END = "<|endoftext|>"
MERGES = ["Ġ t", "h e", "Ġt he", "i n"]
BYTES = [chr(code) for code in (*range(33, 127), *range(161, 173), *range(174, 324))]  # GPT-2's 256 stand-ins
VOCABULARY = [*BYTES, *(merge.replace(" ", "") for merge in MERGES), END]


def arrays(layers=2, width=16, context=48, vocabulary=261, inner=None, seed=0):
    inner = inner or 4 * width
    block = {"attn.c_attn": (width, 3 * width), "attn.c_proj": (width, width)}
    block |= {"mlp.c_fc": (width, inner), "mlp.c_proj": (inner, width), "ln_1": (width,), "ln_2": (width,)}
    parts = {f"h.{layer}.{name}": shape for layer in range(layers) for name, shape in block.items()} | {
        "ln_f": (width,)
    }
    shapes = {"wte.weight": (vocabulary, width), "wpe.weight": (context, width)}
    shapes |= {f"{name}.weight": shape for name, shape in parts.items()}
    shapes |= {f"{name}.bias": shape[-1:] for name, shape in parts.items()}
    random = np.random.default_rng(seed)
    weights = {
        name: random.normal("ln_" in name and "weight" in name, 0.3, shape).astype(np.float32)
        for name, shape in shapes.items()
    }
    weights["wte.weight"][-1] *= 0.01  # so that the end of text is never the likeliest token
    return weights


def write_hf(folder, weights=None, tokenizer=True, **config):
    folder.mkdir()
    safetensors.numpy.save_file(weights or arrays(), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"model_type": "gpt2", "n_head": 4} | config))
    if tokenizer:
        (folder / "vocab.json").write_text(json.dumps({token: index for index, token in enumerate(VOCABULARY)}))
        (folder / "merges.txt").write_bytes("\n".join(["#version: 0.2", *MERGES, ""]).encode())
    return folder


def write_tokenizer_json(path):
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    model = {"type": "BPE", "vocab": {token: index for index, token in enumerate(VOCABULARY)}, "merges": MERGES}
    whole = {"version": "1.0", "added_tokens": [], "pre_tokenizer": byte_level, "decoder": byte_level, "model": model}
    path.write_text(json.dumps(whole))
    return path


def bits(source):
    """Of a dict of arrays, or of whatever `convert` reads."""
    if not isinstance(source, dict):
        source = {name: tensor.numpy() for name, tensor in gpt2.read(source).weights.items()}
    return {name: (array.dtype, array.shape, array.tobytes()) for name, array in source.items()}


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def rows(count=6):
    """In HellaSwag's form. Endings share beginnings, as real ones do."""
    random, words = np.random.default_rng(0), ["the", "in", "a", "he", "go"]

    def phrase(longest):
        return " ".join(random.choice(words, random.integers(1, longest + 1)))

    made = [
        {"activity_label": "Go", "ctx_a": phrase(3), "ctx_b": phrase(2), "label": index % 4} for index in range(count)
    ]
    return [row | {"ctx": f"{row['ctx_a']} {row['ctx_b']}", "endings": [phrase(4) for _ in range(4)]} for row in made]


def write_rows(path, made):
    path.write_text("".join(json.dumps(row) + "\n" for row in made))
    return path
