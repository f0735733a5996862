import json
import shutil
import struct
import subprocess
import sys
from dataclasses import replace

import ml_dtypes
import msgpack
import numpy as np
import onnx
import onnx_ir as ir
import pytest
import safetensors.numpy
from click.testing import CliRunner
from gpt2 import tiny

from onnx_gpt2_tools import InputError, MismatchError, RefusedError
from onnx_gpt2_tools.cli import cli
from onnx_gpt2_tools.gpt2 import convert, generate, network, read
from onnx_gpt2_tools.gpt2.formats import hf as hf_format
from onnx_gpt2_tools.gpt2.formats import tfjs_weights
from onnx_gpt2_tools.storage import repositories, writing

NANO = {"layers": 3, "width": 48}
DEPARTURES = {
    "activation relu": {"activation_function": "relu"},
    "activation gelu": {"activation_function": "gelu"},
    "activation silu": {"activation_function": "swish"},
    "epsilon": {"layer_norm_epsilon": 1e-6},
    "attention scale": {"scale_attn_weights": False},
    "another attention scale": {"scale_attn_by_inverse_layer_idx": True},
    "untied head": {"weights": tiny.arrays(**NANO) | {"lm_head.weight": tiny.arrays(**NANO, seed=1)["wte.weight"]}},
    "MLP of width 40": {"weights": tiny.arrays(**NANO, inner=40)},
}


def nano(folder, **config):
    return tiny.write_hf(folder / "nano", **{"weights": tiny.arrays(**NANO), "n_head": 3} | config)


def through(source, folder, kinds):
    for index, kind in enumerate(kinds):
        source = convert(source, kind, folder / f"{index}-{kind}", length=8 if kind == "tflite" else None).path
    return source


def listed(folder):
    return sorted(path.name for path in folder.iterdir())


def test_every_format_in_turn_returns_every_bit(tmp_path, monkeypatch):
    monkeypatch.setattr(tfjs_weights, "SHARD_BYTES", 10_001)
    weights = tiny.arrays(**NANO)
    weights["h.0.ln_1.bias"][:2] = -0.0, 1e-45
    result = through(nano(tmp_path, weights=weights), tmp_path, ["onnx", "tfjs", "disco", "tflite", "openai", "hf"])
    stored = safetensors.numpy.load_file(result / "model.safetensors")
    assert tiny.bits({name.removeprefix("transformer."): array for name, array in stored.items()}) == tiny.bits(weights)
    assert json.loads((result / "config.json").read_text())["n_head"] == 3


@pytest.mark.parametrize("departure", DEPARTURES)
def test_a_departure_is_carried_or_refused(tmp_path, departure):
    source = nano(tmp_path, **DEPARTURES[departure])
    for kind in ("openai", "disco"):
        with pytest.raises(RefusedError, match=f"cannot express .*{departure}"):
            convert(source, kind, tmp_path / "out")
    assert listed(tmp_path) == ["nano"]
    result = through(source, tmp_path, ["onnx", "tfjs", "tflite", "hf"])
    assert (read(result).config, tiny.bits(result)) == (read(source).config, tiny.bits(source))


@pytest.mark.parametrize("seed", range(4))
def test_random_shapes_and_opsets(tmp_path, seed):
    random = np.random.default_rng(seed)
    layers, heads, head_width, context, vocabulary = random.integers([1, 1, 1, 2, 2], [4, 6, 7, 30, 40]).tolist()
    weights = tiny.arrays(layers, heads * head_width, context, vocabulary, seed=seed)
    source = tiny.write_hf(tmp_path / "hf", weights, tokenizer=False, n_head=heads)
    graph = convert(source, "onnx", tmp_path / "m.onnx", cache=seed % 2 == 0, opset=[11, 13, 17, 20][seed]).path
    written = onnx.load(graph)
    assert (written.opset_import[0].version, written.ir_version) == [(11, 6), (13, 7), (17, 8), (20, 9)][seed]
    result = through(graph, tmp_path, ["openai", "tfjs"])
    assert (read(result).config, tiny.bits(result)) == (read(source).config, tiny.bits(weights))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_precision_is_kept_or_widened_exactly(tmp_path, dtype):
    weights = {name: array.astype(dtype) for name, array in tiny.arrays().items()}
    source = tiny.write_hf(tmp_path / "half", weights)
    assert tiny.bits(convert(source, "hf", tmp_path / "hf").path) == tiny.bits(weights)
    for kind in ("onnx", "openai"):
        conversion = convert(source, kind, tmp_path / kind)
        assert "became float32, exactly" in conversion.notes[0]
        assert tiny.bits(conversion.path) == tiny.bits({n: a.astype(np.float32) for n, a in weights.items()})


def test_shards_prefixes_mask_buffers_and_a_stored_head(tmp_path):
    weights = tiny.arrays()
    folder = tiny.write_hf(tmp_path / "hf", resid_pdrop=0.25)
    (folder / "model.safetensors").unlink()
    stored = {f"transformer.{name}": array for name, array in weights.items()} | {
        "lm_head.weight": weights["wte.weight"]
    }
    stored |= {
        "transformer.h.0.attn.bias": np.ones((1, 1, 4, 4), bool),
        "transformer.h.1.attn.masked_bias": np.ones(()),
    }
    homes = {name: f"model-{index % 3}.safetensors" for index, name in enumerate(stored)}
    for shard in set(homes.values()):
        safetensors.numpy.save_file({name: stored[name] for name in stored if homes[name] == shard}, folder / shard)
    (index := folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    assert tiny.bits(convert(folder, "hf", tmp_path / "out").path) == tiny.bits(weights)
    assert json.loads((tmp_path / "out/config.json").read_text())["resid_pdrop"] == 0.25
    index.write_text(json.dumps({"weight_map": {"a": "../out/model.safetensors"}}))
    with pytest.raises(InputError, match="outside its own folder"):
        read(folder)


@pytest.mark.parametrize(
    ("options", "error", "says"),
    [
        ({"model_type": "llama"}, RefusedError, "model type 'llama'"),
        ({"activation_function": "mish"}, RefusedError, "activation 'mish'"),
        ({"n_head": 5}, InputError, "5 heads, which do not divide"),
        ({"n_head": "4"}, InputError, "n_head as '4'"),
        ({"n_layer": 3}, InputError, "n_layer as 3, but the weights have 2"),
        ({"tie_word_embeddings": False}, InputError, "lacks lm_head.weight"),
        ({"weights": {"fc": np.ones(1)}}, RefusedError, "not a whole GPT-2.*'fc'"),
        ({"weights": tiny.arrays() | {"score.weight": np.ones(1)}}, RefusedError, "no place for: 'score.weight'"),
        ({"weights": tiny.arrays() | {"h.999999.x": np.ones(1)}}, RefusedError, "past the limit"),
        ({"weights": tiny.arrays() | {"ln_f.bias": np.ones(3)}}, InputError, r"ln_f.bias has the shape \[3\]"),
        ({"weights": tiny.arrays() | {"ln_f.bias": np.ones(16)}}, RefusedError, "float64"),
        ({"weights": tiny.arrays() | {"ln_f.bias": np.full(16, np.nan, "f")}}, RefusedError, "not finite"),
    ],
)
def test_a_bad_source_says_what_was_found(tmp_path, options, error, says):
    with pytest.raises(error, match=says):
        convert(tiny.write_hf(tmp_path / "hf", **options), "onnx", tmp_path / "out")
    assert listed(tmp_path) == ["hf"]


def test_a_pickle_is_not_read_without_torch(tmp_path, monkeypatch):
    folder = tiny.write_hf(tmp_path / "hf")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(InputError, match="only torch reads safely"):
        read(folder)


def test_only_what_looks_like_a_hub_id_is_looked_up(tmp_path, hf, monkeypatch):
    asked = []
    monkeypatch.setattr(repositories, "download", lambda repo, _: asked.append(repo) or hf)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    (tmp_path / "notes").write_text("hello")
    for source, says in [("a.onnx", "not exist"), ("models/b", "not exist"), ("notes", "hello"), ("models", "nothing")]:
        with pytest.raises(InputError, match=says):
            read(source)
    assert not asked
    assert tiny.bits("owner/name") == tiny.bits("hf://owner/name") == tiny.bits(hf)
    assert set(asked) == {"owner/name"}


@pytest.mark.parametrize("revision", ["v1", "refs/pr/3"])
@pytest.mark.parametrize("file", ["", "/model.onnx"])
def test_weights_and_tokenizer_come_from_the_revision(hf, graphs, monkeypatch, revision, file):
    asked = set()

    def answer(path):
        return lambda repo, *_, revision=None, **__: asked.add((repo, revision)) or path

    monkeypatch.setattr("huggingface_hub.snapshot_download", answer(hf))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", answer(graphs["cached"]))
    assert read(f"hf://owner/name@{revision}{file}").tokenizer == read(hf).tokenizer
    assert asked == {("owner/name", revision)}


def test_onnx_has_optimums_interface_and_one_copy_of_the_embeddings(graphs):
    model = onnx.load(graphs["cached"])
    slots = [f"{layer}.{kind}" for layer in (0, 1) for kind in ("key", "value")]
    plain = ["input_ids", "attention_mask", "position_ids"]
    assert [info.name for info in model.graph.input] == plain + [f"past_key_values.{slot}" for slot in slots]
    assert [info.name for info in model.graph.output] == ["logits", *(f"present.{slot}" for slot in slots)]
    assert [info.name for info in onnx.load(graphs["plain"]).graph.input] == plain
    assert (model.opset_import[0].version, model.ir_version) == (23, 10)
    assert sum(len(tiny.VOCABULARY) in tensor.dims for tensor in model.graph.initializer) == 1


def test_onnx_past_the_size_limit_gets_a_data_file_and_spares_a_strangers(tmp_path, hf, monkeypatch):
    monkeypatch.setattr(writing, "MAX_SINGLE_FILE_BYTES", 1000)
    for _ in range(2):
        assert tiny.bits(convert(hf, "onnx", tmp_path / "m.onnx").path) == tiny.bits(hf)
    assert listed(tmp_path) == ["m.onnx", "m.onnx.data"]
    (tmp_path / "m.onnx").rename(tmp_path / "renamed.onnx")
    with pytest.raises(InputError, match="another model's weights"):
        convert(hf, "onnx", tmp_path / "m.onnx")


def test_disco_files_are_plain_msgpack_both_ways(tmp_path, hf):
    source = nano(tmp_path)
    tag, body, config = msgpack.unpackb(convert(source, "disco", tmp_path / "model.json").path.read_bytes())
    assert (tag, config) == (1, {"modelType": "gpt-nano", "contextLength": 48, "vocabSize": len(tiny.VOCABULARY)})
    entries = msgpack.unpackb(body)
    fifth = tiny.arrays(**NANO)["h.0.attn.c_attn.weight"]
    assert entries[4] == {"shape": [48, 144], "data": msgpack.ExtType(0x17, fifth.tobytes())}
    (tmp_path / "theirs").write_bytes(msgpack.packb([1, msgpack.packb(entries), config | {"lr": 0.001}]))
    assert tiny.bits(tmp_path / "theirs") == tiny.bits(source)
    with pytest.raises(RefusedError, match="no model of the shape 2/4/16"):
        convert(hf, "disco", tmp_path / "out")


def test_tfjs_uses_discos_names(tmp_path, hf):
    [group] = json.loads((convert(hf, "tfjs", tmp_path / "out").path / "model.json").read_text())["weightsManifest"]
    assert group["paths"] == ["group1-shard1of1.bin"]
    names = ["wte/embedding", "wpe/embeddings", "h0/ln_1/gamma", "h0/ln_1/beta", "h0/attn/c_attn/kernel"]
    assert [entry["name"] for entry in group["weights"][:5]] == [f"transformer/{name}" for name in names]


def test_int8_is_a_quarter_of_the_size_and_reports_its_agreement(tmp_path):
    weights = tiny.arrays(width=128)
    weights["ln_f.weight"][5], weights["ln_f.bias"][5] = 20, 200  # as in the real GPT-2
    weights["wte.weight"][:, 5] *= 0.02
    source = tiny.write_hf(tmp_path / "hf", {n: a * (0.2 if ".c_" in n else 1) for n, a in weights.items()})
    full, small = (convert(source, "tflite", tmp_path / f"{i}.tflite", length=16, int8=i) for i in (False, True))
    assert small.path.stat().st_size < 0.31 * full.path.stat().st_size
    assert small.int8_agreement > 0.93
    assert f"{small.int8_agreement:.1%}" in small.checks[-1]
    assert len(generate(small.path, "in the", 3, tokenizer=source).token_ids) == 3
    with pytest.raises(RefusedError, match="quantised"):
        read(small.path)


def test_what_is_too_large_is_refused_before_any_weight_is_read(tmp_path):
    model = read(nano(tmp_path))
    huge = ir.LazyTensor(pytest.fail, ir.DataType.FLOAT, ir.Shape([25_000_000, 48]))
    model = replace(model, weights=model.weights | {"wte.weight": huge})
    with pytest.raises(RefusedError, match=r"2 GiB\. With --int8"):
        convert(model, "tflite", tmp_path / "out", length=8)
    with pytest.raises(RefusedError, match="4 GiB"):
        convert(model, "disco", tmp_path / "out")


def test_the_tokenizer_travels_between_folders(tmp_path, hf):
    result = through(hf, tmp_path, ["openai", "tfjs", "hf"])
    for name in ("vocab.json", "merges.txt"):
        assert (result / name).read_bytes() == (hf / name).read_bytes()
    assert json.loads((result / "config.json").read_text())["eos_token_id"] == tiny.VOCABULARY.index(tiny.END)


def test_openai_files_are_made_from_tokenizer_json_alone(tmp_path, hf):
    source = tiny.write_hf(tmp_path / "hf", tokenizer=False)
    tiny.write_tokenizer_json(source / "tokenizer.json")
    result = convert(source, "openai", tmp_path / "out").path
    assert (result / "encoder.json").read_bytes() == (hf / "vocab.json").read_bytes()
    assert (result / "vocab.bpe").read_bytes() == (hf / "merges.txt").read_bytes()


def test_a_wrong_weight_is_caught_and_the_old_result_stays(tmp_path, hf, monkeypatch):
    before = tiny.bits(convert(hf, "hf", tmp_path / "out").path)
    write = hf_format.write

    def faulty(model, folder):
        write(model, folder)
        with (folder / "model.safetensors").open("r+b") as file:
            file.seek(-4, 2)
            file.write(struct.pack("<f", 0.5))

    monkeypatch.setattr(hf_format, "write", faulty)
    with pytest.raises(MismatchError, match=r"bits of ln_f\.bias"):
        convert(hf, "hf", tmp_path / "out")
    assert (listed(tmp_path), tiny.bits(tmp_path / "out")) == (["out"], before)


@pytest.mark.parametrize("kind", ["onnx", "tflite"])
def test_a_wrong_graph_is_caught(tmp_path, hf, monkeypatch, kind):
    monkeypatch.setattr(network.Network, "activate", lambda self, x: self.op("Relu", x))
    with pytest.raises(MismatchError, match="differs from NumPy's"):
        through(hf, tmp_path, [kind])
    assert not listed(tmp_path)


def test_a_folder_is_replaced_only_if_nothing_else_would_be_lost(tmp_path, hf):
    (target := tmp_path / "out").mkdir()
    other = tiny.write_hf(tmp_path / "other", tiny.arrays(seed=1))
    assert tiny.bits(convert(hf, "hf", target).path) == tiny.bits(hf)
    assert tiny.bits(convert(other, "hf", target).path) == tiny.bits(other)
    bare = tiny.write_hf(tmp_path / "bare", tokenizer=False)
    for source, kind, says in [(hf, "openai", "config.json"), (bare, "hf", "merges.txt"), (target, "hf", "the input")]:
        with pytest.raises(InputError, match=says):
            convert(source, kind, target)
    (target / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match=r"notes\.txt, which would be lost"):
        convert(hf, "hf", target)
    assert (listed(tmp_path), tiny.bits(target)) == (["bare", "other", "out"], tiny.bits(other))


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "vocab.json"])
def test_no_file_of_the_source_is_overwritten(tmp_path, hf, name):
    source = shutil.copytree(hf, tmp_path / "hf")
    with pytest.raises(InputError, match="part of the input"):
        convert(source, "onnx", source / name)
    assert convert(source, "onnx", source / "model.onnx").path.exists()


@pytest.mark.parametrize(
    ("options", "status", "says"),
    [
        (["--to", "openai"], 0, "all 28 tensors map one to one"),
        (["--to", "tflite"], 2, "--length 64"),
        (["--to", "tflite", "--length", "49"], 2, "context, 48"),
        (["--to", "hf", "--int8"], 2, "go with --to tflite"),
        (["--to", "onnx", "--opset", "9"], 2, "from 11 to 23"),
        (["--to", "disco"], 3, "no model of the shape"),
    ],
)
def test_the_command(tmp_path, hf, options, status, says):
    result = CliRunner().invoke(cli, ["convert", str(hf), "-o", str(tmp_path / "out"), *options])
    assert (result.exit_code, says in result.output, (tmp_path / "out").exists()) == (status, True, status == 0)


def test_neither_torch_nor_tensorflow_is_imported(tmp_path, hf):
    code = f"""
import sys
from onnx_gpt2_tools import gpt2
gpt2.generate(gpt2.convert({str(hf)!r}, "openai", {str(tmp_path / "out")!r}).path, "in", 1)
print(sorted({{"torch", "tensorflow", "transformers"}} & sys.modules.keys()))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
