"""What the name of an input, an output or a dim suggests, by the habits of exporters.

A name is only a hint: callers weigh it against types, ranks and what the graph does. Case plays no part. Each function
takes any object, since protobuf gives bytes for a name that is not UTF-8, and onnx-ir gives None for a missing one.
"""

from __future__ import annotations

import re

TEXT_IDS = "input_ids"
TEXT_INPUTS = (TEXT_IDS, "inputs_embeds")  # transformers' names for the input that carries the text
ATTENTION_MASKS = ("attention_mask", "input_mask", "attn_mask", "mask", "padding_mask", "att_mask")  # likeliest first

# Words that say only which end of a state a name is.
_TENSES = {
    "in",
    "input",
    "out",
    "output",
    "old",
    "new",
    "prev",
    "next",
    "init",
    "initial",
    "updated",
    "past",
    "present",
}


def _has(pattern: str, name: object) -> bool:
    return re.search(pattern, str(name).lower()) is not None


def canonical(name: object) -> str:
    """In lower case, and without the ":0" that TensorFlow adds."""
    return str(name).lower().removesuffix(":0")


# Inputs


def suggests_token_ids(name: object) -> bool:
    return _has("(input|token)_?ids", name)


def suggests_token_types(name: object) -> bool:
    return _has("type|segment", name)


def suggests_mask(name: object) -> bool:
    return _has("mask", name)


def suggests_positions(name: object) -> bool:
    return _has("position|pos_id", name)


def suggests_positions_loosely(name: object) -> bool:
    """For where there is no graph to consult. "pos" is part of many other words."""
    return _has("pos", name)


def suggests_cache_input(name: object) -> bool:
    return _has("past|cache", name)


def suggests_past(name: object) -> bool:
    """A cache under its usual name, which also tells how its axes lie."""
    return _has("past", name)


def suggests_cache_switch(name: object) -> bool:
    """A merged decoder's use_cache_branch."""
    return _has("cache", name)


def suggests_training_switch(name: object) -> bool:
    return _has("train", name)


def suggests_encoder(name: object) -> bool:
    """An input of a decoder that is about the encoder's text, and not its own."""
    return _has("encoder", name)


def suggests_decoder(name: object) -> bool:
    """An input of a whole encoder and decoder that is about the decoder's text."""
    return _has("decoder", name)


def suggests_length(name: object) -> bool:
    return _has("len", name)


def suggests_sample_rate(name: object) -> bool:
    return _has("^(sr|sampl(e|ing)_rate)$", name)


# Outputs


def suggests_logits(name: object) -> bool:
    return _has("logit", name)


def suggests_hidden_states(name: object) -> bool:
    return _has("hidden", name)


def suggests_features(name: object) -> bool:
    """What a network holds inside, as opposed to scores."""
    return _has("hidden|embed|present|state", name)


def suggests_cache_output(name: object) -> bool:
    return _has("(?<!re)present|past|cache", name)  # but no "representation"


# Caches and states, which are both inputs and outputs


def cache_names(layer: int, kind: str) -> tuple[str, str]:
    """The standard input and output for a layer's "key" or "value", which are those of transformers' exports."""
    return f"past_key_values.{layer}.{kind}", f"present.{layer}.{kind}"


def is_standard_cache_name(name: object) -> bool:
    """Whether `cache_names` could give exactly this."""
    return re.fullmatch(r"(past_key_values|present)\.\d+\.(key|value)", str(name)) is not None


def cache_slot(name: object) -> tuple[str, ...]:
    """past_key_values.3.key and present.3.key are one slot; so are past_3 and present_3."""
    own_part = str(name).lower().replace("key_values", "")
    return tuple(sorted(re.findall(r"\d+|key|value", own_part)))


def suggests_state(name: object) -> bool:
    """A recurrent network's state, such as h0, cell_in or out_cache1."""
    return re.fullmatch("[hc]|hidden?|cell|.*(state|cache|memory).*", _stem(name)) is not None


def are_named_alike(fed: object, made: object) -> bool:
    """As state and stateN are, or h0 and hn, or in_cache1 and out_cache1. Numbers play no part."""
    return _stem(fed) != "" and _stem(fed) == _stem(made)


def _stem(name: object) -> str:
    """Without the words, and the last "n", that say which end of a state it is."""
    snake_case = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", str(name)).lower()
    words = [word for word in re.findall(r"[a-z]+", snake_case) if word not in _TENSES]
    return "".join(words).removesuffix("n")


# Dims


def suggests_batch_dim(name: object) -> bool:
    return _has("batch|^[bn]$", name)


def suggests_token_dim(name: object) -> bool:
    return _has("seq|token|time|len|step|frame|^[tsl]$", name)


def suggests_channel_dim(name: object) -> bool:
    return _has("chan|colou?r|^c$", name)


def suggests_past_dim(name: object) -> bool:
    """The dim of a cache that grows."""
    return _has("past|seq", name)
