"""Random single faults in a small GPT-2, and an independent opinion on whether each one changes its behaviour."""

import random

import build_legacy_gpt2 as example
import numpy as np
from builders import copy, session
from onnx import numpy_helper

from onnx_gpt2_tools import protos

_SWAPS = {"Add": "Sub", "Sub": "Add", "Mul": "Div", "Div": "Mul", "Tanh": "Erf", "Sqrt": "Abs", "Softmax": "LogSoftmax"}
KINDS = ["constant", "weight", "table row", "mask entry", "operator", "bypass", "operands"]


def _edit(tensor, change):
    array = numpy_helper.to_array(tensor).copy()
    tensor.CopyFrom(numpy_helper.from_array(np.asarray(change(array), array.dtype), tensor.name))


def plant(original, seed):
    """The kind of fault, and a copy of the model that has it."""
    chance, model = random.Random(seed), copy(original)
    kind, tensors, nodes = KINDS[seed % len(KINDS)], list(protos.tensors(model)), model.graph.node

    def at(index, update):
        def change(array):
            array[index] = update(array[index])
            return array

        return change

    if kind == "constant":
        scalars = [each for each in tensors if each.data_type == 1 and not each.dims]
        _edit(chance.choice(scalars), lambda value: value * chance.choice([0.99, 0.9, 0.5, 0.1]))
    elif kind == "weight":
        tensor = chance.choice([each for each in tensors if each.data_type == 1 and each.dims])
        _edit(tensor, at(tuple(map(chance.randrange, tensor.dims)), lambda value: value + 0.1))
    elif kind == "table row":
        tensor = chance.choice([each for each in tensors if each.name in ("wte.weight", "wpe.weight")])
        _edit(tensor, at(chance.randrange(tensor.dims[0]), lambda row: row * 0.9))
    elif kind == "mask entry":
        tensor = chance.choice([each for each in tensors if each.name.endswith("attn.bias") and len(each.dims) == 4])
        _edit(tensor, at((0, 0, chance.randrange(example.CONTEXT), chance.randrange(example.CONTEXT)), np.logical_not))
    elif kind == "operator":
        node = chance.choice([each for each in nodes if each.op_type in _SWAPS])
        node.op_type = _SWAPS[node.op_type]
    elif kind == "bypass":
        node = chance.choice([each for each in nodes if each.op_type in ("Add", "Mul", "Div", "Where", "Tanh")])
        node.input[:], node.op_type = [node.input[node.op_type == "Where"]], "Identity"
    else:
        node = chance.choice([each for each in nodes if each.op_type in ("Sub", "Div", "Add", "Mul")])
        node.input.reverse()
    return kind, model


def largest_effect(original, faulty):
    """The largest error, as a share of the logits' scale, on feeds that read every row and every position."""
    values = np.random.default_rng(99)
    batch, length = 16, example.CONTEXT
    mask = np.arange(length) < values.integers(1, length + 1, (batch, 1))
    mask[:8], mask[12:] = True, mask[12:, ::-1]
    feed = {
        "input_ids": values.permutation(batch * length).reshape(batch, length) % example.VOCABULARY,
        "position_ids": np.tile(np.arange(length), (batch, 1)),
        "attention_mask": mask.astype(np.int64),
    }
    [expected] = session(original).run(None, feed)
    try:
        [actual] = session(faulty).run(None, feed)
    except Exception:
        return np.inf
    if actual.shape != expected.shape:
        return np.inf
    return float(np.nan_to_num(np.abs(actual - expected), nan=np.inf).max() / np.abs(expected).max())
