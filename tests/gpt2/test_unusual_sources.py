"""Sources that are legitimate but unusual, and ones that only look like GPT-2."""

import json
import shutil

import onnx
import pytest
from gpt2 import tiny

from onnx_gpt2_tools import InputError, RefusedError, gpt2, transform


def test_a_decoder_that_takes_one_token_at_a_time_is_read(tmp_path):
    source = tiny.write_hf(tmp_path / "hf", scale_attn_by_inverse_layer_idx=True)
    model = onnx.load(gpt2.convert(source, "onnx", tmp_path / "any.onnx").path)
    for info in model.graph.input:
        if info.name in ("input_ids", "position_ids"):
            info.type.tensor_type.shape.dim[1].dim_value = 1
    onnx.save(model, tmp_path / "step.onnx")
    assert gpt2.read(tmp_path / "step.onnx").config == gpt2.read(source).config
    assert tiny.bits(tmp_path / "step.onnx") == tiny.bits(source)


def test_anonymous_inputs_when_the_context_is_longer_than_the_vocabulary(tmp_path):
    source = tiny.write_hf(tmp_path / "hf", tiny.arrays(context=300))
    model = onnx.load(gpt2.convert(source, "onnx", tmp_path / "named.onnx", cache=False).path)
    names = {"input_ids": "a", "position_ids": "b"}
    for info in model.graph.input:
        info.name = names.get(info.name, info.name)
    for node in model.graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
    onnx.save(model, tmp_path / "anonymous.onnx")
    assert tiny.bits(tmp_path / "anonymous.onnx") == tiny.bits(source)


def test_probabilities_are_not_taken_for_logits(tmp_path, hf, graphs):
    model = onnx.load(graphs["plain"])
    model.graph.node.append(onnx.helper.make_node("Softmax", ["logits"], ["chances"]))
    model.graph.output[0].name = "chances"
    onnx.save(model, tmp_path / "soft.onnx")
    with pytest.raises(RefusedError, match="gives probabilities"):
        gpt2.generate(tmp_path / "soft.onnx", "the", 2, tokenizer=hf)
    transform(tmp_path / "soft.onnx", "cut:outputs=logits").save(tmp_path / "cut.onnx")
    assert (
        gpt2.generate(tmp_path / "cut.onnx", "the", 5, tokenizer=hf).text == gpt2.generate(gpt2.read(hf), "the", 5).text
    )


def test_a_config_that_is_not_causal_is_refused(tmp_path):
    with pytest.raises(RefusedError, match="is_causal"):
        gpt2.read(tiny.write_hf(tmp_path / "hf", is_causal=False))


def test_a_padding_token_without_an_embedding_does_not_spoil_the_checkpoint(tmp_path):
    source = tiny.write_hf(tmp_path / "hf")
    (source / "added_tokens.json").write_text(json.dumps({"[PAD]": len(tiny.VOCABULARY)}))
    assert "[PAD]" in gpt2.convert(source, "openai", tmp_path / "openai").notes[0]
    assert gpt2.generate(tmp_path / "openai", "the", 5).token_ids == gpt2.generate(source, "the", 5).token_ids


def test_add_prefix_space_is_honoured(tmp_path, hf):
    source = tiny.write_hf(tmp_path / "hf")
    (source / "tokenizer_config.json").write_text(json.dumps({"add_prefix_space": True}))
    assert gpt2.load(source).tokenizer.encode("the") == gpt2.load(hf).tokenizer.encode(" the")


def test_a_file_stops_where_the_config_beside_it_says(tmp_path, hf):
    tokens = gpt2.generate(hf, "the", 4).token_ids
    source = tiny.write_hf(tmp_path / "hf", eos_token_id=tokens[0])
    conversion = gpt2.convert(source, "onnx", source / "model.onnx")
    assert any("eos_token_id" in note for note in conversion.notes)
    assert gpt2.generate(conversion.path, "the", 4).stop_reason == "end_of_text"


@pytest.mark.parametrize("settings", ["config.json", "generation_config.json"])
@pytest.mark.parametrize("source", ["repo/onnx/model.onnx", "repo/onnx", "hf://owner/name/onnx/model.onnx"])
def test_a_file_stops_where_the_config_above_it_says(tmp_path, hf, monkeypatch, source, settings):
    def download(repo, *, allow_patterns, **_):
        assert repo == "owner/name"
        for name in allow_patterns:
            if (tmp_path / "repo" / name).exists():
                shutil.copy(tmp_path / "repo" / name, tmp_path / "cache" / name)
        return tmp_path / "cache"

    [first] = gpt2.generate(hf, "the", 1).token_ids
    (tiny.write_hf(tmp_path / "repo") / "onnx").mkdir()
    (tmp_path / "cache/onnx").mkdir(parents=True)
    path = gpt2.convert(hf, "onnx", tmp_path / "alone.onnx").path.rename(tmp_path / "repo/onnx/model.onnx")
    (tmp_path / "repo" / settings).write_text(json.dumps({"eos_token_id": [first]}))
    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, **__: path)
    monkeypatch.chdir(tmp_path)
    result = gpt2.generate(source, "the", 4)
    assert (result.token_ids, result.stop_reason) == ([], "end_of_text")


def test_the_second_model_is_checked_before_the_first_is_scored(tmp_path, hf, command):
    short = tiny.write_hf(tmp_path / "short", tiny.arrays(context=4))
    result = command("hellaswag", hf, short, "--data", tiny.write_rows(tmp_path / "rows.jsonl", tiny.rows()))
    assert result.exit_code == 2 and "reads at most 4" in result.stderr and "acc" not in result.stderr


def test_a_file_format_is_not_written_under_a_folders_name(tmp_path, hf):
    with pytest.raises(InputError, match="writes a file"):
        gpt2.convert(hf, "onnx", f"{tmp_path}/out/")
