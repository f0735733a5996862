"""`generate` on a decoder that is not GPT-2."""

import json

import numpy as np
import pytest
from builders import run, saved
from decoders import decoder
from gpt2 import tiny

from onnx_gpt2_tools import InputError, transform
from onnx_gpt2_tools.gpt2 import convert, generate

WORDS = ["<s>", *(f"▁{letter}" for letter in "abcdefghijklmnopqrs")]


@pytest.fixture
def folder(tmp_path):
    """With a tokenizer that opens each text, as Llama's does."""
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
    single = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    opening = {"<s>": {"id": "<s>", "ids": [0], "tokens": ["<s>"]}}
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    pair = [*single, {"Sequence": {"id": "B", "type_id": 1}}]
    whole = {
        "version": "1.0",
        "added_tokens": [{"id": 0, "content": "<s>", "special": True, **plain}],
        "pre_tokenizer": spaces,
        "decoder": spaces,
        "post_processor": {"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": opening},
        "model": {"type": "WordLevel", "vocab": {word: index for index, word in enumerate(WORDS)}, "unk_token": "<s>"},
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(whole))
    return tmp_path


@pytest.mark.parametrize("passes", ["cleanup", "add-cache", "add-cache,optimize"])
@pytest.mark.parametrize(("prompt", "ids"), [("b c", [0, 2, 3]), ("<s> b c", [0, 2, 3]), ("", [0])])
def test_greedy_tokens_follow_the_opening_token(folder, passes, prompt, ids):
    proto, tokens = decoder("rotary", "window"), list(ids)
    for _ in range(8):
        tokens.append(int(run(proto, {"input_ids": np.array([tokens])})[0][0, -1].argmax()))
    path = saved(transform(proto, passes, verify=False).model, folder / "model.onnx")
    assert generate(path, prompt, 8).token_ids == tokens[len(ids) :]


def test_a_vocabulary_that_is_merely_near_gpt2s_gets_no_tokenizer(tmp_path):
    with pytest.raises(InputError, match="no tokenizer beside it"):
        generate(saved(decoder("rotary", vocabulary=50304), tmp_path / "model.onnx"), "a")


def test_a_model_in_memory(folder, graphs, hf, tmp_path):
    path = saved(decoder("rotary"), folder / "model.onnx")
    expected = generate(path, "b c", 4).token_ids
    assert generate(transform(path, "add-cache", verify=False), "b c", 4).token_ids == expected
    assert generate(path.read_bytes(), "b c", 4, tokenizer=folder).token_ids == expected
    with pytest.raises(InputError, match="The model has no tokenizer"):
        generate(path.read_bytes(), "b c")
    assert tiny.bits(convert(graphs["plain"].read_bytes(), "hf", tmp_path / "out").path) == tiny.bits(hf)
