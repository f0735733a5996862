"""Damaged files give the right weights or a clear error, and nothing else."""

import json
import shutil
import struct

import numpy as np
import pytest
from gpt2 import tiny

from onnx_gpt2_tools import InputError, RefusedError
from onnx_gpt2_tools.gpt2 import convert, read
from onnx_gpt2_tools.gpt2.formats import checkpoint, table

ROUNDS = 250
ODD_VALUES = [None, True, -1, 0, 1.5, 2**70, "", "x", "../x", "\0", [], [[]], [-1], [2**62, 0], {}, {"a": 1}]


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clean")
    source = tiny.write_hf(folder / "hf", tiny.arrays(3, 48, 4, 5), tokenizer=False, n_head=3)
    for kind in ("openai", "tfjs", "disco", "tflite"):
        convert(source, kind, folder / kind, length=4 if kind == "tflite" else None)
    shutil.copytree(source, folder / "sharded")
    (folder / "sharded/model.safetensors").rename(folder / "sharded/a.safetensors")
    homes = dict.fromkeys(tiny.bits(source), "a.safetensors")
    (folder / "sharded/model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    return folder


@pytest.fixture
def copy(clean, tmp_path):
    return shutil.copytree(clean, tmp_path / "copy")


def refusals(source, path, versions, is_right):
    count = 0
    for version in versions:
        path.write_bytes(version)
        try:
            found = tiny.bits(source)
        except (InputError, RefusedError) as error:
            assert source.parent.name in str(error)  # it names the file
            count += 1
        else:
            assert is_right(found)
    return count


def damaged_bytes(data, places, rounds=ROUNDS):
    random = np.random.default_rng(0)
    for at in random.choice(places, rounds):
        new = bytes([data[at] ^ 1 << random.integers(8)])
        yield data[:at] + [new + data[at + 1 :], b"\xff" + data[at + 1 :], new + data[at:], b""][random.integers(4)]


def damaged_json(content, within=lambda content: content):
    random = np.random.default_rng(0)
    for _ in range(ROUNDS):
        holder = within(changed := json.loads(json.dumps(content)))
        while True:
            key = random.choice(list(holder)) if isinstance(holder, dict) else random.integers(len(holder))
            if not (isinstance(holder[key], dict | list) and holder[key] and random.random() < 0.85):
                break
            holder = holder[key]
        if random.random() < 0.2:
            del holder[key]
        else:
            holder[key] = ODD_VALUES[random.integers(len(ODD_VALUES))]
        yield json.dumps(changed).encode()


@pytest.mark.parametrize(
    ("name", "least"), [("model.ckpt.index", 130), ("model.ckpt.data-00000-of-00001", 140), ("checkpoint", 1)]
)
def test_damaged_checkpoint_files(copy, name, least):
    data, wanted = (path := copy / "openai" / name).read_bytes(), tiny.bits(copy / "hf")
    assert refusals(copy / "openai", path, damaged_bytes(data, len(data), 150), wanted.__eq__) >= least


def test_damaged_index_entries_under_a_valid_checksum(copy):
    entries = table.read((path := copy / "openai/model.ckpt.index").read_bytes())
    versions = (
        table.write(entries | {key: value})
        for key in entries
        for value in damaged_bytes(entries[key], len(entries[key]), 7)
    )
    assert refusals(copy / "openai", path, versions, tiny.bits(copy / "hf").__eq__) > 200


def test_damaged_index_blocks_under_a_valid_checksum(copy, monkeypatch):
    data, wanted = (path := copy / "openai/model.ckpt.index").read_bytes(), tiny.bits(copy / "hf")
    make = table._block
    block = make(table.read(data), 16)

    def versions():
        for changed in damaged_bytes(block, len(block)):
            monkeypatch.setattr(
                table, "_block", lambda held, restart_every, new=changed: new if restart_every == 16 else make(held, 1)
            )
            yield table.write({b"model": b""})

    assert refusals(copy / "openai", path, versions(), wanted.__eq__) > 200


@pytest.mark.parametrize(
    "name", ["tfjs/model.json", "sharded/model.safetensors.index.json", "hf/config.json", "openai/hparams.json"]
)
def test_damaged_manifests(copy, name):
    content = json.loads((path := copy / name).read_text())
    content.pop("modelTopology", None)
    assert refusals(path.parent, path, damaged_json(content), tiny.bits(copy / "hf").__eq__) > 50


def test_damaged_safetensors_header(copy):
    data, wanted = (path := copy / "hf/model.safetensors").read_bytes(), tiny.bits(copy / "hf")
    end = 8 + int.from_bytes(data[:8], "little")
    versions = [struct.pack("<Q", len(text)) + text + data[end:] for text in damaged_json(json.loads(data[8:end]))]
    assert refusals(copy / "hf", path, [*versions, *damaged_bytes(data, end)], wanted.__eq__) > 400


def test_damaged_disco_structure(copy):
    data, wanted = (path := copy / "disco").read_bytes(), tiny.bits(copy / "hf")
    is_structure, at = np.ones(len(data), bool), 0
    for _, _, values in wanted.values():  # nothing guards the values themselves
        at = data.index(values, at)
        is_structure[at : at + len(values)] = False
    assert refusals(path, path, damaged_bytes(data, np.flatnonzero(is_structure)), wanted.__eq__) > 200


def test_truncated_tflite(copy):
    data = (path := copy / "tflite").read_bytes()
    versions = (data[:end] for end in np.random.default_rng(0).integers(len(data) - 64, size=20))
    assert refusals(path, path, versions, lambda _: False) == 20


@pytest.mark.parametrize("seed", range(20))
def test_any_table_comes_back(seed):
    random = np.random.default_rng(seed)
    keys = (bytes(random.choice([97, 98, 99], random.integers(1, 9)).tolist()) for _ in range(random.integers(1, 80)))
    entries = {key: random.bytes(random.integers(200)) for key in keys}
    assert table.read(table.write(entries)) == entries


def test_index_limits(copy):
    for entries, says in [
        ({b"m" * 2000: b""}, "limit of 1,024 bytes"),
        ({b"%d" % number: b"" for number in range(100_002)}, "limit of 100,000 tensors"),
    ]:
        (copy / "openai/model.ckpt.index").write_bytes(table.write(entries))
        with pytest.raises(InputError, match=says):
            read(copy / "openai")


def test_manifest_limits(copy):
    path = copy / "tfjs/model.json"
    tiny.edit_json(path, lambda content: content["weightsManifest"][0]["weights"][0].update(shape=[2**30, 2**30]))
    with pytest.raises(InputError, match=r"2\^40 values"):
        read(path)
    with path.open("r+b") as file:
        file.truncate(65 << 20)
    with pytest.raises(InputError, match="limit of 64 MiB"):
        read(path)


def test_optimiser_slots_are_skipped_but_other_weights_are_not(copy):
    folder = copy / "openai"
    tensors = {name: np.array(t.numpy()) for name, t in checkpoint.read(folder / "model.ckpt", list).items()}
    slots = {f"{name}/{slot}": array + 1 for name, array in tensors.items() for slot in ("Adam", "Adam_1")}
    checkpoint.write(folder / "model-9", sorted((tensors | slots | {"beta1_power": np.array(0.9, "f")}).items()))
    checkpoint.write(folder / "other", sorted((tensors | {"model/value/w": np.ones(3, "f")}).items()))
    (folder / "checkpoint").write_text('model_checkpoint_path: "C:\\\\runs\\\\model-9"\r\n')
    (folder / "model.ckpt.index").unlink()
    assert tiny.bits(folder) == tiny.bits(str(folder / "model-9")) == tiny.bits(copy / "hf")
    with pytest.raises(RefusedError, match="model/value/w"):
        read(folder / "other.index")


def test_hparams_as_people_save_them(copy):
    text = (path := copy / "openai/hparams.json").read_text()
    for version in (
        text.replace("\n", "\r\n").encode("utf-8-sig"),
        text.encode("utf-16"),
        text.replace(": 3,", ": 3.0,").encode(),
    ):
        path.write_bytes(version)
        assert read(path.parent).config == read(copy / "hf").config
    for extra, says in (('"n_head": 4', "more than once"), ('"activation": "relu"', "sets 'activation'")):
        path.write_text(text.replace("{", f"{{{extra},"))
        with pytest.raises((InputError, RefusedError), match=says):
            read(path.parent)
