"""Random single faults in a model, and an independent opinion on whether each one changes its behaviour."""

import random

import numpy as np
from builders import copy, session
from onnx import AttributeProto, numpy_helper

from onnx_gpt2_tools import protos

_SWAPS = {"Add": "Sub", "Sub": "Add", "Mul": "Div", "Div": "Mul", "Tanh": "Erf", "Sqrt": "Abs", "Softmax": "LogSoftmax"}
_SWAPS |= {"Max": "Min", "Greater": "GreaterOrEqual", "Relu": "Softplus", "Sigmoid": "HardSigmoid", "Log": "Sqrt"}
_GATES = ("Greater", "Equal", "Clip", "Max", "NonMaxSuppression")
_WORDS = {b"BRANCH_LEQ": b"BRANCH_GT", b"reflect": b"edge"}


def _edit(tensor, index, change):
    array = numpy_helper.to_array(tensor).copy()
    array[index] = change(array[index])
    tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))


def _moved(value, chance):
    if isinstance(value, int | np.integer):
        return value + chance.choice([-1, 1])
    with np.errstate(over="ignore"):
        return value * chance.choice([0.99, 0.9, 0.5, 0.1, 2]) if value else 0.1


def _floats(model, wanted):
    return [tensor for tensor in protos.tensors(model) if tensor.data_type == 1 and wanted(tensor.dims)]


def constant(model, chance):
    _edit(chance.choice(_floats(model, lambda dims: not dims)), (), lambda value: _moved(value, chance))


def weight(model, chance):
    tensor = chance.choice(_floats(model, len))
    _edit(tensor, tuple(map(chance.randrange, tensor.dims)), lambda value: value + 0.1)


def row(model, chance):
    tensor = chance.choice(_floats(model, lambda dims: len(dims) > 1))
    _edit(tensor, chance.randrange(tensor.dims[0]), lambda values: values * 0.9)


def mask_entry(model, chance):
    tensor = chance.choice([mask for mask in protos.tensors(model) if "attn.bias" in mask.name and len(mask.dims) == 4])
    _edit(tensor, tuple(map(chance.randrange, tensor.dims)), np.logical_not)


def threshold(model, chance):
    constants = protos.constants(model)
    read = [name for node in protos.nodes(model) if node.op_type in _GATES for name in node.input if name in constants]
    tensor = constants[chance.choice(read)]
    _edit(tensor, (0,) * len(tensor.dims), lambda value: _moved(value, chance))


def attribute(model, chance):
    settings = [given for node in protos.nodes(model) for given in node.attribute if given.name not in ("value", "to")]
    chosen = chance.choice([given for given in settings if given.type != AttributeProto.GRAPH])
    if values := chosen.ints or chosen.floats or chosen.strings:
        index = chance.randrange(len(values))
        values[index] = _WORDS.get(values[index], values[index]) if chosen.strings else _moved(values[index], chance)
    elif chosen.type == AttributeProto.STRING:
        chosen.s = _WORDS.get(chosen.s, chosen.s)
    else:
        field = "i" if chosen.type == AttributeProto.INT else "f"
        setattr(chosen, field, _moved(getattr(chosen, field), chance))


def _node(nodes, chance, ops):
    return chance.choice([node for node in nodes if node.op_type in ops])


def operator(model, chance):
    node = _node(model.graph.node, chance, _SWAPS)
    node.op_type = _SWAPS[node.op_type]


def bypass(model, chance):
    node = _node(model.graph.node, chance, ("Add", "Mul", "Div", "Where", "Tanh", "Clip", "Max", "Relu"))
    node.input[:], node.op_type = [node.input[node.op_type == "Where"]], "Identity"


def operands(model, chance):
    _node(protos.nodes(model), chance, ("Sub", "Div", "Add", "Mul")).input.reverse()


def branch(model, chance):
    inner = [node for graph in list(protos.graphs(model))[1:] for node in graph.node]
    if chance.random() < 0.3:
        first, second = _node(protos.nodes(model), chance, ["If"]).attribute
        first.name, second.name = second.name, first.name
    else:
        node = _node(inner, chance, _SWAPS)
        node.op_type = _SWAPS[node.op_type]


KINDS = [constant, weight, row, mask_entry, threshold, attribute, operator, bypass, operands, branch]


def plant(original, seed):
    """The kind of fault, and a copy of the model that has it."""
    chance, model = random.Random(seed), copy(original)
    for kind in chance.sample(KINDS, len(KINDS)):
        try:
            kind(model, chance)
        except IndexError:  # the model has nothing of this kind
            continue
        return kind.__name__.replace("_", " "), model


def largest_effect(family, faulty):
    """The largest error on the family's own feeds, as a share of the output's scale. None if it does not load."""
    try:
        original, changed = session(family.model), session(faulty)
    except Exception:
        return None
    effects = [0.0]
    for feed in family.feeds:
        try:
            results = changed.run(None, feed)
        except Exception:
            return np.inf
        for expected, actual in zip(original.run(None, feed), results):
            if actual.shape != expected.shape:
                return np.inf
            if expected.size:
                effects.append(_share(expected, actual))
    return float(max(effects))


def _share(expected, actual):
    if (np.isnan(expected) != np.isnan(actual)).any():
        return np.inf
    error = np.nan_to_num(np.abs(actual - expected)).max()
    return error / np.nanmax(np.abs(expected)) if error else 0.0
