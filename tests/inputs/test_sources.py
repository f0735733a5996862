"""What `--inputs` takes."""

import itertools
import json
import tracemalloc

import numpy as np
import onnx
import pytest
from builders import floats, model, saved
from precision.lowering import decoder, mlp, weight

from onnx_gpt2_tools import InputError, assert_equivalent, bench, transform
from onnx_gpt2_tools.inputs.sampling import EvenSample
from onnx_gpt2_tools.inputs.sources import read_inputs
from onnx_gpt2_tools.storage import reading


def read(inputs, proto=None, **options):
    return read_inputs(inputs, reading.adopt(proto or mlp()), **options)


def numbered(count, width=128):
    return ({"x": np.full((1, width), number, "f")} for number in range(count))


def numbers(data):
    return [int(feed.values["x"].flat[0]) for feed in data.feeds]


@pytest.mark.parametrize("count", [1, 256, 257, 1000, 12_345])
def test_a_sample_is_bounded_even_and_out_of_step_with_any_loop(count):
    sample = EvenSample()
    for place in filter(sample.wants, range(count)):
        sample.add(place, place, 1)
    kept = np.array(sample.items)
    assert min(count, 128) <= len(kept) <= 256 and kept[0] == 0
    assert np.diff([*kept, count]).max() <= 2 * count / (len(kept) - 1 or 1)
    assert count < 1000 or len(set(kept % 16)) == 16


def test_thousands_of_feeds_are_sampled_and_not_held():
    wide = model("(float[N, 20000] x) => (float[N, 20000] y) { y = Relu(x) }")
    tracemalloc.start()
    data = read(numbered(5000, 20_000), wide)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30e6 and numbers(data)[-1] > 4900
    assert data.notes == [f"took an even sample of {len(data.feeds)} of the 5,000 feeds in the given inputs"]


def test_an_endless_iterable_ends():
    assert "drew only the first 20,000 feeds" in read(itertools.repeat(floats(1, 128))).notes


def test_listed_feeds_are_all_kept():
    assert numbers(read(list(numbered(300)))) == list(range(300))


class Tensor:
    """As PyTorch's with a gradient: NumPy may read it only once it is detached."""

    dtype = "torch.float32"

    def __init__(self, values):
        self._values = values

    def __array__(self, *_, **__):
        raise RuntimeError("it requires grad")

    def detach(self):
        return self

    def cpu(self):
        return self._values


@pytest.mark.parametrize(
    ("wrap", "spare"),
    [
        (lambda x: x, None),
        (Tensor, None),
        (lambda x: (x,), None),
        (lambda x: [Tensor(x), np.zeros(3)], "'item 2'"),
        (lambda x: {"x": Tensor(x), "labels": ["a", None]}, "'labels'"),
        (lambda x: ({"x": x}, np.zeros(3)), None),
    ],
)
def test_any_iterable_of_dicts_arrays_or_tensors(wrap, spare):
    data = read(wrap(feed["x"].astype(float)) for feed in numbered(3))
    assert numbers(data) == [0, 1, 2] and data.feeds[0].values["x"].dtype == np.float32
    assert data.notes == ([f"left {spare} out of the feeds, since the model has no such input"] if spare else [])


def test_a_bare_array_is_one_feed_and_a_reused_buffer_is_copied():
    assert [feed.values["x"].shape for feed in read(floats(5, 128)).feeds] == [(5, 128)]
    buffer = np.zeros((1, 128), "f")
    assert numbers(read(np.add(buffer, 1, out=buffer) for _ in range(3))) == [1, 2, 3]


def test_lists_of_feeds_may_be_listed_and_a_dataset_ends_at_its_length():
    class Dataset:
        def __len__(self):
            return 10**5

        def __getitem__(self, index):
            return {0: None}[index] if index >= len(self) else np.full(128, index, "f")

    assert numbers(read([list(numbered(3)), list(numbered(2))])) == [0, 1, 2, 0, 1]
    data = read(Dataset())
    assert numbers(data)[-1] > 99_000 and data.frames[0]["x"].shape == (1, 128)


def test_a_tuple_is_the_inputs_in_order_or_an_input_with_its_labels():
    two = model("(float[N] a, float[N] b) => (float[N] y) { y = Sub(a, b) }")
    [feed] = read((np.ones(3), np.zeros(3)), two).frames
    assert feed["a"].all() and not feed["b"].any()
    assert len(read((floats(9, 128), np.zeros(9))).feeds) == 1 and len(read((floats(9, 128),) * 3).feeds) == 3


def test_a_loaders_batches_are_cut_or_filled_to_the_models():
    fixed = model("(float[4, 2] x) => (float[4, 2] y) { y = Relu(x) }")
    batches = (np.arange(start, end).repeat(2).reshape(-1, 2) for start, end in ((0, 8), (8, 11)))
    found = [feed["x"][:, 0].tolist() for feed in read(batches, fixed).frames]
    assert found == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 8]]


def test_a_spare_key_of_a_file_is_never_read(tmp_path):
    np.savez(tmp_path / "feed.npz", x=floats(1, 128), about=np.array([{}], object))
    assert "left 'about' out" in read(tmp_path / "feed.npz").notes[0]


def test_a_python_file_may_use_workers_arguments_and_another_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "loading.py").write_text("""
import argparse, os, pickle, numpy as np
argparse.ArgumentParser().parse_args()
def load(number):
    return np.full((1, 128), number)
def feeds():
    os.chdir("..")
    return map(pickle.loads(pickle.dumps(load)), range(3))
""")
    assert numbers(read("loading.py")) == [0, 1, 2] and tmp_path.samefile(".")


def test_a_folder_is_read_in_counting_order_and_a_recording_by_the_models_name(tmp_path):
    path, folder = saved(mlp(), tmp_path / "net.onnx"), tmp_path / "feeds" / "net"
    folder.mkdir(parents=True)
    for number, feed in enumerate(numbered(12)):
        np.savez(folder / f"frame{number}.npz", **feed)
    for litter in ("._frame1.npz", ".DS_Store", "README.txt"):
        (folder / litter).write_text("not a feed")
    for given in (folder, folder.parent):
        assert numbers(read_inputs(given, reading.load(path))) == list(range(12))
    (folder.parent / "net-2").mkdir()
    with pytest.raises(InputError, match="Name one of its folders: net, net-2"):
        read_inputs(folder.parent, reading.load(path))


def test_a_python_file_serves_every_command(tmp_path, command):
    (tmp_path / "neighbour_of_feeds.py").write_text("WIDTH = 128")
    (tmp_path / "make.py").write_text("""
import numpy as np
from neighbour_of_feeds import WIDTH
def feeds():
    print("loading")
    for seed in range(8):
        yield {"x": np.random.default_rng(seed).normal(size=(16, WIDTH)), "labels": np.zeros(16)}
if __name__ == "__main__":
    raise SystemExit("not to be run")
""")
    path, inputs = saved(mlp(), tmp_path / "m.onnx"), ("--inputs", tmp_path / "make.py")
    result = command("transform", path, "-p", "int8", *inputs)
    assert "within its budget" in result.stdout and "left 'labels' out" in result.stdout
    result = command("verify", path, tmp_path / "m_transformed.onnx", "--approximate", *inputs)
    assert "The models are close" in result.stdout and "left 'labels' out" in result.stdout
    found = json.loads(command("bench", path, "--seconds", 0.01, "--json", *inputs).stdout)
    assert len(found["workloads"]) == 3 and "left 'labels' out" in found["notes"][0]


@pytest.mark.parametrize(
    ("name", "content", "says"),
    [
        ("make.py", b"x = 1", "defines no feeds"),
        ("make.py", b"def feeds(:", "SyntaxError"),
        ("make.py", b"def feeds():\n    yield 1 / 0", "line 2, raised ZeroDivisionError"),
        ("make.py", b"def feeds():\n    return []", "no feeds in"),
        ("make.py", b"def feeds():\n    yield 5", "feed 1 is a int"),
        ("make.py", b"def feeds():\n    yield {'z': [1]}", "no input 'z', only x"),
        ("rows.csv", b"1,2", "is none of"),
        ("lines.txt", b"hello", "no input takes token ids"),
        ("feed.npz", b"", "cannot be read as a .npz"),
        ("nothing", None, "does not exist"),
    ],
)
def test_bad_data_is_bad_usage(tmp_path, command, name, content, says):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    result = command("transform", saved(mlp(), tmp_path / "m.onnx"), "-p", "int8", "--inputs", tmp_path / name)
    assert result.exit_code == 2 and says in result.stderr


def encoder(folder, length="S"):
    """Below its tokenizer, as on the hub."""
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "a", "b", "é"]
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 2], "sep": ["[SEP]", 3]},
        "model": {
            "type": "WordPiece",
            "vocab": {word: number for number, word in enumerate(words)},
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
        },
    }
    (folder / "onnx").mkdir()
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    text = f"""(int64[B, {length}] input_ids, int64[B, {length}] attention_mask, int64[B, {length}] token_type_ids) => (float[B, {length}, 64] y)
        <int64 zero = {{0}}, int64 one = {{1}}> {{
        dims = Shape(input_ids)   count = Gather(dims, one)   places = Range(zero, count, one)
        a = Gather(words, input_ids)   b = Gather(types, token_type_ids)   c = Gather(positions, places)   d = Sum(a, b, c)   y = MatMul(d, w)
    }}"""
    proto = model(text, words=floats(7, 64), types=floats(2, 64), positions=floats(20, 64), w=weight(64, 64))
    return saved(proto, folder / "onnx" / "model.onnx")


@pytest.mark.parametrize("content", ["a b\né a\n", "\ufeffa b\r\n\r\n é a", "a b\ré a\r"])
def test_each_line_of_a_text_file_is_a_feed_however_it_was_saved(tmp_path, content):
    (tmp_path / "lines.txt").write_bytes(content.encode())
    feeds = read_inputs(tmp_path / "lines.txt", reading.load(encoder(tmp_path))).frames
    assert [feed["input_ids"].tolist() for feed in feeds] == [[[2, 4, 5, 3]], [[2, 6, 4, 3]]]
    assert all(feed["attention_mask"].all() and not feed["token_type_ids"].any() for feed in feeds)


@pytest.mark.parametrize(("length", "longest"), [("S", 18), ("6", 6)])
def test_a_text_is_cut_or_padded_to_what_the_model_takes(tmp_path, length, longest):
    (tmp_path / "lines.txt").write_text("a " * 100 + "\nb")
    path = encoder(tmp_path, length)
    long, short = read_inputs(tmp_path / "lines.txt", reading.load(path)).frames
    assert long["input_ids"].tolist() == [[2, *[4] * (longest - 2), 3]]
    assert short["attention_mask"].sum() == 3
    assert transform(path, "int8", inputs=tmp_path / "lines.txt").report.quality.feeds == "given"


def test_text_needs_a_tokenizer_and_utf8(tmp_path):
    path, lines = encoder(tmp_path), tmp_path / "lines.txt"
    lines.write_text("a b")
    with pytest.raises(InputError, match="--tokenizer FOLDER_OR_ID"):
        assert_equivalent(onnx.load(path), path, inputs=lines)
    assert assert_equivalent(onnx.load(path), path, inputs=lines, tokenizer=tmp_path).feeds[0].name.endswith("line 1")
    with pytest.raises(InputError, match="there is none"):
        assert_equivalent(path, path, tokenizer=tmp_path)
    lines.write_text("a b", encoding="utf-16")
    with pytest.raises(InputError, match="not UTF-8"):
        assert_equivalent(path, path, inputs=lines)


def test_text_feeds_a_decoder_with_its_empty_cache(tmp_path):
    path, lines = decoder(tmp_path), tmp_path / "lines.txt"
    lines.write_text("".join(f"the cat sat on the mat, and then it left at {hour}\n" for hour in range(30)))
    assert transform(path, "int8", inputs=lines, tokenizer=tmp_path / "hf").report.quality.feeds == "given"
    [timed, *_] = bench(path, inputs=lines, tokenizer=tmp_path / "hf", seconds=0.01)["workloads"]
    assert timed["results"][0]["inputs"]["past_key_values.0.key"] == "float32[1, 4, 0, 16]"
