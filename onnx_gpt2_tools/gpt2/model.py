"""GPT-2 in no particular format: its hyperparameters, its weights under Hugging Face's names, and its tokenizer."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from ..errors import InputError, RefusedError
from ..storage.bits import same_bits
from ..storage.manifests import brief, is_count
from ..text import listing
from ..weights.arrays import shape_of

Weights = dict[str, ir.TensorProtocol]
Spell = Callable[[str], str]  # gives a format's own name for a weight
TOKENS = "wte.weight"
POSITIONS = "wpe.weight"
HEAD = "lm_head.weight"
ACTIVATIONS = ("gelu_new", "gelu", "relu", "silu")  # the first is GPT-2's own: GELU by way of tanh
EPSILON = 1e-5
MAX_LAYERS = 1024
_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.DOUBLE)
_OPTIONS = {  # Hugging Face's keys for Config's optional fields
    "activation_function": "activation",
    "layer_norm_epsilon": "epsilon",
    "scale_attn_weights": "scale_by_width",
    "scale_attn_by_inverse_layer_idx": "scale_by_layer",
}


@dataclass(frozen=True)
class Config:
    vocabulary: int
    context: int
    width: int
    heads: int
    layers: int
    inner: int  # the width inside the MLP
    activation: str = ACTIVATIONS[0]
    epsilon: float = EPSILON
    scale_by_width: bool = True  # attention scores are divided by the root of a head's width
    scale_by_layer: bool = False  # and by the layer's number, counted from 1

    def __str__(self) -> str:
        return (
            f"layers {self.layers}, heads {self.heads}, width {self.width}, "
            f"context {self.context}, vocabulary {self.vocabulary}"
        )

    @property
    def head_width(self) -> int:
        return self.width // self.heads

    def scale(self, layer: int) -> float:
        return (self.head_width**-0.5 if self.scale_by_width else 1.0) / (layer + 1 if self.scale_by_layer else 1)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Every weight but an untied head, in Hugging Face's parameter order."""
        width = self.width
        inner = self.inner
        block = {
            "ln_1": (width,),
            "attn.c_attn": (width, 3 * width),
            "attn.c_proj": (width, width),
            "ln_2": (width,),
            "mlp.c_fc": (width, inner),
            "mlp.c_proj": (inner, width),
        }
        parts = {f"h.{layer}.{part}": shape for layer in range(self.layers) for part, shape in block.items()}
        shapes: dict[str, tuple[int, ...]] = {TOKENS: (self.vocabulary, width), POSITIONS: (self.context, width)}
        for part, shape in (*parts.items(), ("ln_f", (width,))):
            shapes |= {f"{part}.weight": shape, f"{part}.bias": shape[-1:]}
        return shapes


@dataclass(frozen=True, eq=False)
class GPT2:
    config: Config
    weights: Weights  # HEAD is among them only if it differs from the token embeddings
    tokenizer: Mapping[str, bytes] = field(default_factory=dict)  # files, under Hugging Face's names
    hf_config: Mapping[str, Any] = field(default_factory=dict)  # the config.json it came with, for dropout and the like
    hf_generation: Mapping[str, Any] = field(default_factory=dict)  # and its generation_config.json
    paths: frozenset[Path] = frozenset()  # the files that the weights lie in
    notes: tuple[str, ...] = ()  # what its reader had to say

    @property
    def head(self) -> str:
        return HEAD if HEAD in self.weights else TOKENS

    def array(self, name: str) -> np.ndarray:
        """A weight as float32, without a copy if it lies on disk that way."""
        return self.weights[name].numpy().astype(np.float32, copy=False)

    @property
    def stop_tokens(self) -> list[int]:
        return declared_stops(self.hf_generation, self.hf_config)

    def require_original_design(self, target: str) -> None:
        """Refuse whatever differs from OpenAI's design, which is all that some formats can express."""
        config = self.config
        found = {
            "an untied head": self.head != TOKENS,
            f"the activation {config.activation}": config.activation != ACTIVATIONS[0],
            f"the layer-norm epsilon {config.epsilon}": config.epsilon != EPSILON,
            "another attention scale": not config.scale_by_width or config.scale_by_layer,
            f"an MLP of width {config.inner}, not {4 * config.width}": config.inner != 4 * config.width,
        }
        if departures := [what for what, differs in found.items() if differs]:
            raise RefusedError(f"{target} cannot express {listing(departures)}. Use hf, onnx or tfjs.")


def declared_stops(*settings: Mapping[str, Any]) -> list[int]:
    """The end-of-text ids in the first of Hugging Face's settings files that has any."""
    declared = next((file["eos_token_id"] for file in settings if "eos_token_id" in file), None)
    return [stop for stop in (declared if isinstance(declared, list) else [declared]) if type(stop) is int]


def assemble(weights: Weights, where: object, heads: int, spell: Spell = str, **options: Any) -> GPT2:
    """The model that these weights make, if they are exactly GPT-2's."""
    config = _config_of(weights, where, heads, spell, options)
    _check_options(config, where)
    shapes = config.shapes() | ({HEAD: (config.vocabulary, config.width)} if HEAD in weights else {})
    _check_weights(weights, shapes, where, spell)
    if HEAD in weights and same_bits(weights[HEAD].numpy(), weights[TOKENS].numpy()):
        del shapes[HEAD]
    ranges = (getattr(tensor, "stored", None) for tensor in weights.values())
    paths = {stored.file.path for stored in ranges if stored}
    return GPT2(config, {name: weights[name] for name in shapes}, paths=frozenset(paths))


def _config_of(weights: Weights, where: object, heads: int, spell: Spell, options: Mapping[str, Any]) -> Config:
    """The sizes are read off three matrices, and the depth off the names."""
    matrices = (TOKENS, POSITIONS, "h.0.mlp.c_fc.weight")
    for name in matrices:
        if name not in weights:
            found = listing(brief(spell(name)) for name in weights) or "no weights"
            raise RefusedError(f"{where} is not a whole GPT-2: it lacks {spell(name)}, and holds {found}.")
        if len(shape := shape_of(weights[name])) != 2 or 0 in shape:
            raise InputError(f"{where}: {spell(name)} has the shape {[*shape]}, and should be a matrix.")
    (vocabulary, width), (context, _), (_, inner) = (shape_of(weights[name]) for name in matrices)
    in_layers = (re.match(r"h\.(\d{1,9})\.", name) for name in weights)
    layers = 1 + max(int(match[1]) for match in in_layers if match)
    if layers > MAX_LAYERS:
        raise RefusedError(f"{where} has {layers:,} layers, past the limit of {MAX_LAYERS:,}.")
    if width % heads:
        raise InputError(f"{where} gives {heads} heads, which do not divide the width {width}.")
    return Config(vocabulary, context, width, heads, layers, inner, **options)


def _check_weights(weights: Weights, shapes: Mapping[str, tuple[int, ...]], where: object, spell: Spell) -> None:
    if missing := [spell(name) for name in shapes if name not in weights]:
        raise InputError(f"{where} is incomplete: it lacks {listing(missing)}.")
    if unknown := [brief(spell(name)) for name in weights if name not in shapes]:
        raise RefusedError(f"{where} holds weights that GPT-2 has no place for: {listing(unknown)}.")
    for name, shape in shapes.items():
        if shape_of(tensor := weights[name]) != shape:
            raise InputError(f"{where}: {spell(name)} has the shape {[*shape_of(tensor)]}, and should be {[*shape]}.")
        if tensor.dtype not in _FLOATS:
            raise RefusedError(f"{where} is quantised: {spell(name)} is {tensor.dtype.name.lower()}.")


def _check_options(config: Config, where: object) -> None:
    if config.activation not in ACTIVATIONS:
        raise RefusedError(f"{where} has the activation {brief(config.activation)}, not {listing(ACTIVATIONS)}.")
    if type(config.epsilon) not in (int, float) or not 0 <= config.epsilon < math.inf:
        raise InputError(f"{where} gives the layer-norm epsilon as {brief(config.epsilon)}, which is not a number.")
    for switch in (config.scale_by_width, config.scale_by_layer):
        if not isinstance(switch, bool):
            raise InputError(f"{where} gives an attention-scale setting as {brief(switch)}, not as true or false.")


def count_in(settings: Mapping[str, Any], key: str, where: object) -> int:
    if key not in settings:
        raise InputError(f"{where} lacks {key!r}. It has {listing(map(brief, settings), 8) or 'no keys'}.")
    value = settings[key]
    if not is_count(value) or not 0 < value < 2**31:
        raise InputError(f"{where} gives {key} as {brief(value)}, which is not a positive whole number.")
    return int(value)


def check_declared(config: Config, settings: Mapping[str, Any], fields: Mapping[str, str], where: object) -> None:
    """The sizes in a settings file must be those of the weights. `fields` maps its keys to Config's."""
    for key, name in fields.items():
        actual = getattr(config, name)
        if settings.get(key) is not None and count_in(settings, key, where) != actual:
            raise InputError(f"{where} gives {key} as {settings[key]}, but the weights have {actual}.")


def description(config: Config) -> dict[str, Any]:
    """What the weights alone do not tell, for formats with no config of their own. Keys are never renamed."""
    return {"version": 1, "n_head": config.heads, **{key: getattr(config, name) for key, name in _OPTIONS.items()}}


def options_in(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Config's optional fields, from a `description` or from Hugging Face's config.json, whose keys it shares."""
    return {name: settings[key] for key, name in _OPTIONS.items() if key in settings}


def assemble_described(weights: Weights, where: object, described: object, spell: Spell = str) -> GPT2:
    if not isinstance(described, dict):
        raise RefusedError(
            f"{where} was not written by `convert`, and no weight gives the number of heads. "
            f"It holds {listing(brief(spell(name)) for name in weights) or 'no weights'}."
        )
    if described.get("version") != 1:
        raise RefusedError(f"{where} has the version {brief(described.get('version'))}, which needs a later release.")
    if missing := description(Config(1, 1, 1, 1, 1, 1)).keys() - described.keys():
        raise InputError(f"{where} is damaged: its description of the model lacks {listing(sorted(missing))}.")
    return assemble(weights, where, count_in(described, "n_head", where), spell, **options_in(described))
