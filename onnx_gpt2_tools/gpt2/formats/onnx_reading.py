"""Reads GPT-2 from any exporter's graph.

The weights are found by their roles. What lies between them (heads, attention scale, activation) is spelled differently
by every exporter, so it is measured: noise is put in, and what comes out is compared with each candidate. Last, the
whole graph must agree with the NumPy forward pass on the weights that were found.
"""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from ... import protos
from ...adapters.sources import ModelSource, label, open_model
from ...errors import RefusedError
from ...promise import Values
from ...protos.functions import flattened
from ...protos.inference import declared_types, infer
from ...runtime.process import RunFailure
from ...runtime.session import Runtime
from ...signature.convention import Convention
from ...storage.snapshot import Snapshot
from ...text import listing
from ...verification.randomness import repeatable
from ..agreement import TOLERANCE, relative_error, sample_tokens
from ..engines import RunFile
from ..model import ACTIVATIONS, GPT2, HEAD, POSITIONS, TOKENS, Config, Weights, assemble
from ..reference import ACTIVATE, NumPyGPT2, attend
from .onnx_weights import FoundWeights, Sublayer, find_weights

Sublayers = dict[str, Sublayer]  # by Hugging Face's names
_BLOCK = ("ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj")
_NOISE = "/noise"
_PROBE_TOKENS = 12
_PROBE_TOLERANCE = 2e-5  # the two forms of GELU differ by ten times this
_HALF_PROBE_TOLERANCE = 2e-3  # above float16's rounding, and below the gap between GELU and its look-alikes
_HALF_PRECISION_TOLERANCE = 2e-2
_HALF = {onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16}
_SCALES: list[dict[str, Any]] = [  # GPT-2's own comes first
    {"scale_by_width": by_width, "scale_by_layer": by_layer} for by_width in (True, False) for by_layer in (False, True)
]


def read(given: ModelSource) -> GPT2:
    snapshot = _flat(open_model(given))
    source = label(given)
    try:
        convention = Convention.of_onnx(snapshot.proto, source)
    except RefusedError as error:
        raise RefusedError(f"{error} So it is not GPT-2 as `convert` knows it.") from None
    found = find_weights(snapshot, convention.tokens.name)
    sublayers = _named_sublayers(found, snapshot, source)
    epsilons = sorted({sublayer.epsilon for sublayer in sublayers.values() if sublayer.kind == "norm"})
    if len(epsilons) > 1:
        raise RefusedError(f"{source} is not GPT-2: its layer norms have the different epsilons {listing(epsilons)}.")
    model = assemble(_weights(found, sublayers), source, heads=1, epsilon=epsilons[0])
    model = _fit_to_graph(model, snapshot, convention, sublayers, source)
    if found.positions_folded:
        note = f"The graph's length is fixed, and it holds only the {model.config.context} positions that it uses."
        model = replace(model, notes=(note,))
    paths = {snapshot.origin.path, *snapshot.origin.data_paths}
    return replace(model, paths=frozenset(path.resolve() for path in paths if path))


def _fit_to_graph(
    model: GPT2, snapshot: Snapshot, convention: Convention, sublayers: Sublayers, source: object
) -> GPT2:
    """The model with the heads, scale and activation that make it compute what the graph does."""
    longest = min(_PROBE_TOKENS, model.config.context)
    count = min(longest, convention.length or longest)
    stepwise = count < 2
    if stepwise and not convention.caches:
        raise RefusedError(f"{source} takes one token and keeps no cache, which does not show its number of heads.")
    runnable, feed = repeatable(snapshot, dropout_off=True), convention.feed(sample_tokens(model.config, 1, count))
    probed, noise = _with_noise(runnable, sublayers, feed[convention.tokens.name].size)
    tokens = sample_tokens(model.config, 1, min(longest, convention.capacity or longest) if stepwise else count)
    try:
        with Runtime() as runtime:
            probes = runtime.run(probed, feed | noise) | {name.removesuffix(_NOISE): noise[name] for name in noise}
            results = _results(lambda feed: runtime.run(runnable, feed), convention, tokens, stepwise)
    except RunFailure as failure:
        raise RefusedError(f"{source} cannot be run, so what it computes is unknown: {failure}") from None
    probe_tolerance, tolerance = _tolerances(snapshot.proto)
    configs = [_measured(model.config, sublayers, probes, count, probe_tolerance, source)]
    if stepwise:  # one token shows nothing of attention, but the cache declares the heads, and the logits the scale
        configs = [replace(configs[0], heads=convention.cache_heads, **scale) for scale in _SCALES]
    candidates = (replace(model, config=config) for config in configs)
    errors = {candidate: _whole_error(candidate, tokens, results, "lm_head" in sublayers) for candidate in candidates}
    best = min(errors, key=errors.__getitem__)
    if not errors[best] <= tolerance:
        raise RefusedError(
            f"{source} has GPT-2's weights, but computes something else with them: "
            f"its output differs from GPT-2's by {errors[best]:.2g} of its size."
        )
    return best


def _tolerances(model: onnx.ModelProto) -> tuple[float, float]:
    """For one attention or activation, and for the whole graph."""
    types = {tensor.data_type for tensor in protos.tensors(model)}
    types.update(protos.attributes(node).get("to", 0) for node in model.graph.node if node.op_type == "Cast")
    return (_HALF_PROBE_TOLERANCE, _HALF_PRECISION_TOLERANCE) if types & _HALF else (_PROBE_TOLERANCE, TOLERANCE)


def _results(run: RunFile, convention: Convention, tokens: np.ndarray, stepwise: bool) -> list[np.ndarray]:
    """The outputs other than the cache."""
    if not stepwise:
        outputs = run(convention.feed(tokens))
        return [outputs[name] for name in convention.results]
    cache, steps = None, []
    for seen, column in enumerate(tokens.T, 1):
        steps.append(run(convention.feed(column[:, None], cache)))
        cache = convention.cache(steps[-1], seen)
    return [
        np.stack([step[name].reshape(-1, step[name].shape[-1])[0] for step in steps]) for name in convention.results
    ]


def _flat(snapshot: Snapshot) -> Snapshot:
    """With functions inlined, and of Optimum's two branches, with and without a past, the second alone."""
    result = replace(snapshot, proto=flattened(snapshot.proto))
    nodes, inputs = result.proto.graph.node, {info.name for info in result.proto.graph.input}
    if not (nodes and nodes[-1].op_type == "If" and inputs.intersection(nodes[-1].input)):
        return result
    result = result.copy()
    graph = result.proto.graph
    choice = graph.node.pop()
    branch = protos.attributes(choice).get("else_branch", onnx.GraphProto())
    graph.initializer.extend(branch.initializer)
    graph.node.extend(branch.node)
    ends = zip((info.name for info in branch.output), choice.output)
    graph.node.extend(onnx.helper.make_node("Identity", [inner], [outer]) for inner, outer in ends if inner != outer)
    return result


def _named_sublayers(found: FoundWeights, snapshot: Snapshot, source: object) -> Sublayers:
    ops = dict.fromkeys(node.op_type for node in protos.nodes(snapshot.proto))
    if quantised := [op for op in ops if re.search("Quantize|Integer|NBits", op)]:
        raise RefusedError(f"{source} is quantised ({listing(quantised)}), so the original weights are not in it.")
    parts = [f"h.{layer}.{part}" for layer in range(len(found.sublayers) // len(_BLOCK)) for part in _BLOCK]
    names = [*parts, "ln_f", "lm_head"][: len(found.sublayers)]
    if fault := _unlike_gpt2(found, names):
        custom = {node.op_type for node in protos.nodes(snapshot.proto) if node.domain not in protos.DEFAULT_DOMAINS}
        hint = f" Weights inside its custom ops ({listing(sorted(custom))}) cannot be found." if custom else ""
        raise RefusedError(f"{source} is not GPT-2: {fault}.{hint}")
    return dict(zip(names, found.sublayers))


def _unlike_gpt2(found: FoundWeights, names: list[str]) -> str | None:
    if found.tokens is None or found.positions is None:
        return f"it has no {'token' if found.tokens is None else 'position'} embeddings"
    kinds = [sublayer.kind for sublayer in found.sublayers]
    if "ln_f" in names[1:] and kinds == ["norm" if "ln_" in name else "linear" for name in names]:
        return None
    return (
        f"after its embeddings come {listing(kinds, 8) or 'no layers'}, where GPT-2 repeats "
        "norm, linear, linear and ends with a norm"
    )


def _weights(found: FoundWeights, sublayers: Sublayers) -> Weights:
    """An optimiser may have removed a gain of ones or a bias of zeros."""
    assert found.tokens is not None and found.positions is not None
    arrays = {TOKENS: found.tokens, POSITIONS: found.positions}
    for name, sublayer in sublayers.items():
        weight = np.ones(found.tokens.shape[1], found.tokens.dtype) if sublayer.weight is None else sublayer.weight
        arrays[f"{name}.weight"] = weight.reshape(-1) if sublayer.kind == "norm" else weight
        arrays[f"{name}.bias"] = (
            np.zeros(weight.shape[-1:], weight.dtype) if sublayer.bias is None else sublayer.bias.reshape(-1)
        )
    if HEAD in arrays:
        arrays[HEAD] = arrays[HEAD].T
        if not arrays["lm_head.bias"].any():
            del arrays["lm_head.bias"]
    return {name: ir.Tensor(array) for name, array in arrays.items()}


def _with_noise(snapshot: Snapshot, sublayers: Sublayers, rows: int) -> tuple[Snapshot, Values]:
    """A graph that takes noise into each attention and activation and gives what comes out of them, and that noise."""
    noisy = (sublayer for name, sublayer in sublayers.items() if name.endswith(("c_attn", "c_fc")))
    widths = {sublayer.output: sublayer.weight.shape[1] for sublayer in noisy if sublayer.weight is not None}
    types, random, noise = declared_types(infer(snapshot.proto).graph), np.random.default_rng(0), {}
    result = snapshot.copy()
    graph = result.proto.graph
    graph.ClearField("node")
    for node in snapshot.proto.graph.node:
        graph.node.append(node)
        if node.output and (name := node.output[0]) in widths:
            element = types.get(name, onnx.TypeProto()).tensor_type.elem_type or onnx.TensorProto.FLOAT
            dtype = onnx.helper.tensor_dtype_to_np_dtype(element)
            noise[name + _NOISE] = random.standard_normal(rows * widths[name]).astype(dtype)
            if name in types and all(info.name != name for info in graph.value_info):
                graph.value_info.add(name=name, type=types[name])  # Attention's inference needs the last size
            graph.node[-1].output[0] = f"{name}/unused"
            graph.input.append(onnx.helper.make_tensor_value_info(name + _NOISE, element, [None]))
            graph.node.append(onnx.helper.make_node("Shape", [f"{name}/unused"], [f"{name}/shape"]))
            graph.node.append(onnx.helper.make_node("Reshape", [name + _NOISE, f"{name}/shape"], [name]))
    graph.ClearField("output")
    graph.output.extend(
        onnx.ValueInfoProto(name=sublayer.input) for name, sublayer in sublayers.items() if "c_proj" in name
    )
    return result, noise


def _measured(
    config: Config, sublayers: Sublayers, probes: Values, count: int, tolerance: float, source: object
) -> Config:
    def rows(name: str, width: int) -> np.ndarray:
        return probes[name].reshape(1, -1, width)[:, :count].astype(np.float32)

    def gap(got: np.ndarray, wanted: np.ndarray) -> float:
        return float(np.sqrt(np.mean(np.square(got - wanted)))) if got.shape == wanted.shape else np.inf

    def attention_gap(candidate: Config, layer: int) -> float:
        qkv = rows(sublayers[f"h.{layer}.attn.c_attn"].output, 3 * config.width)
        mixed = rows(sublayers[f"h.{layer}.attn.c_proj"].input, config.width)
        return gap(mixed, attend(qkv, candidate.heads, candidate.scale(layer))[0])

    def activation_gap(candidate: Config, layer: int) -> float:
        before = rows(sublayers[f"h.{layer}.mlp.c_fc"].output, config.inner)
        return gap(rows(sublayers[f"h.{layer}.mlp.c_proj"].input, config.inner), ACTIVATE[candidate.activation](before))

    divisors = [heads for heads in range(1, config.width + 1) if config.width % heads == 0]
    attentions = [{"heads": heads, **scale} for heads in divisors for scale in _SCALES]
    searches = (
        (attention_gap, attentions, "attention is not causal attention with a scale that GPT-2 can have"),
        (activation_gap, [{"activation": name} for name in ACTIVATIONS], f"activation is not {listing(ACTIVATIONS)}"),
    )
    for measure, choices, fault in searches:
        # The last layer tells every choice apart; the others then only have to agree. A tie goes to GPT-2's own.
        candidates = [replace(config, **choice) for choice in choices]
        config = min(candidates, key=lambda candidate: measure(candidate, candidate.layers - 1))
        if bad := [layer for layer in range(config.layers) if not measure(config, layer) <= tolerance]:
            raise RefusedError(f"{source} is not GPT-2: in layer {listing(bad)}, the {fault}.")
    return config


def _whole_error(model: GPT2, tokens: np.ndarray, results: list[np.ndarray], has_head: bool) -> float:
    if model.config.width % model.config.heads:
        return np.inf
    reference = NumPyGPT2(model)
    wanted = (reference.logits(tokens) if has_head else reference.hidden(tokens)[0])[0]
    errors = [np.inf]
    for result in results:
        if isinstance(result, np.ndarray) and result.shape[-1:] == wanted.shape[-1:]:
            got = result.reshape(-1, wanted.shape[-1])
            last_only = result.shape[-2:-1] == (1,) or len(got) < len(wanted)
            errors.append(
                relative_error(got[0], wanted[-1]) if last_only else relative_error(got[: len(wanted)], wanted)
            )
    return min(errors)
