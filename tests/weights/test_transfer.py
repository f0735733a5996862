import io
import json
import zipfile
from collections import OrderedDict

import builders
import ml_dtypes
import numpy as np
import onnx
import pytest
import safetensors.numpy
from click.testing import CliRunner
from onnx import helper, numpy_helper

from onnx_gpt2_tools import InputError, RefusedError, transform
from onnx_gpt2_tools.cli import cli
from onnx_gpt2_tools.weights import extract, inject, jsonl_reading, jsonl_writing

SUFFIXES = [".jsonl", ".npz", ".safetensors"]
COMMON = [np.float16, np.float32, np.float64, np.int8, np.uint8, np.int16, np.int32, np.int64, np.uint64, np.bool_]
EXOTIC = {
    ".jsonl": [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.float8_e4m3fnuz],
    ".npz": [np.complex64],
    ".safetensors": [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, np.complex64],
}
SHAPES = [(), (0,), (0, 3), (2, 0, 4), (1,), (7,), (3, 1, 5), (70, 90), (2, 3, 700), (3000,)]


def save(path, arrays, **graph):
    tensors = [numpy_helper.from_array(array, name) for name, array in arrays.items()]
    onnx.save(helper.make_model(helper.make_graph(graph.pop("nodes", []), "g", [], [], tensors, **graph)), path)
    return path


def bits(path):
    arrays = {tensor.name: numpy_helper.to_array(tensor) for tensor in onnx.load(path).graph.initializer}
    return {name: (a.dtype, a.shape, a.tolist() if a.dtype == object else a.tobytes()) for name, a in arrays.items()}


def random_bits(random, dtype, shape):
    """Any pattern at all, so NaNs of every payload, infinities, subnormals and -0.0."""
    raw = random.integers(2 if dtype is np.bool_ else 256, size=int(np.prod(shape)) * np.dtype(dtype).itemsize)
    return raw.astype(np.uint8).view(dtype).reshape(shape)


def round_trip(folder, arrays, suffix):
    blank = save(folder / "blank.onnx", {n: np.full_like(a, "" if a.dtype == object else 0) for n, a in arrays.items()})
    extract(save(folder / "model.onnx", arrays), folder / f"w{suffix}")
    inject(blank, folder / f"w{suffix}", folder / "out.onnx")
    assert bits(folder / "out.onnx") == bits(folder / "model.onnx")


@pytest.fixture
def small(tmp_path):
    arrays = {"w": np.arange(6, dtype=np.float32).reshape(2, 3), "b": np.float32([7, 8]), "n": np.int64([1])}
    return save(tmp_path / "small.onnx", arrays)


@pytest.fixture
def tiny_pieces(monkeypatch):
    monkeypatch.setattr(jsonl_reading, "_PIECE_BYTES", 40)
    monkeypatch.setattr(jsonl_writing, "_BLOCK_VALUES", 500)


def inject_text(model, text):
    (weights := model.with_name("w.jsonl")).write_bytes(text if isinstance(text, bytes) else text.encode())
    inject(model, weights, out := model.with_name("out.onnx"))
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in onnx.load(out).graph.initializer}


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_every_bit_pattern_comes_back(tmp_path, suffix):
    random = np.random.default_rng(0)
    kinds = [(dtype, shape) for dtype in COMMON + EXOTIC[suffix] for shape in SHAPES]
    round_trip(tmp_path, {f"é/{index}": random_bits(random, *kind) for index, kind in enumerate(kinds)}, suffix)


def test_long_lines_are_written_and_read_in_pieces(tmp_path, tiny_pieces):
    random = np.random.default_rng(1)
    arrays = {f'"value": [{shape}': random_bits(random, np.float32, shape) for shape in SHAPES}
    round_trip(tmp_path, arrays | {"ints": random_bits(random, np.uint64, (30, 4))}, ".jsonl")


def test_strings_and_four_bit_values(tmp_path):
    strings = {"s": np.array([["a", 'é"],'], ["", "NaN"]], object)}
    round_trip(tmp_path, strings, ".npz")
    nibbles = np.resize(np.arange(-8, 8), (91, 101)).astype(ml_dtypes.int4)
    round_trip(tmp_path, strings | {"q": nibbles, "few": nibbles[0, :3]}, ".jsonl")


@pytest.mark.parametrize(
    ("code", "dtype", "data", "values"),
    [
        ("F8_E4M3FNUZ", ml_dtypes.float8_e4m3fnuz, b"\x40\xc8", [1, -2]),
        ("F8_E5M2FNUZ", ml_dtypes.float8_e5m2fnuz, b"\x40\xc4", [1, -2]),
        ("F8_E8M0", ml_dtypes.float8_e8m0fnu, b"\x7f\x82", [1, 8]),
        ("F4", ml_dtypes.float4_e2m1fn, b"\x21\xf3", [0.5, 1, 1.5, -6]),
    ],
)
def test_the_narrow_floats_of_safetensors(tmp_path, code, dtype, data, values):
    entry = {"dtype": code, "shape": [len(values)]}
    header = json.dumps({"w": entry | {"data_offsets": [0, 2]}}).encode()
    (tmp_path / "theirs.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + data)
    blank = save(tmp_path / "ones.onnx", {"w": np.ones(len(values), dtype)})
    inject(blank, tmp_path / "theirs.safetensors", tmp_path / "filled.onnx")
    assert numpy_helper.to_array(onnx.load(tmp_path / "filled.onnx").graph.initializer[0]).tolist() == values
    extract(tmp_path / "filled.onnx", tmp_path / "ours.safetensors")
    assert safetensors.deserialize((tmp_path / "ours.safetensors").read_bytes()) == [("w", entry | {"data": data})]
    round_trip(tmp_path, {"large": np.resize(values, (200, 91)).astype(dtype)}, ".safetensors")


def test_lines_are_strict_json_that_a_plain_reader_gets_exactly(tmp_path):
    arrays = {
        "rounds twice": np.uint32([0x15AE43FD, 0x95AE43FD]).view(np.float32),
        "special": np.float32([np.inf, -np.inf, np.nan, -0.0, 0.1]),
        "ordinary": np.random.default_rng(0).standard_normal((50, 40), np.float32),
    }
    extract(save(tmp_path / "m.onnx", arrays), tmp_path / "w.jsonl")
    lines = [json.loads(line, parse_constant=pytest.fail) for line in (tmp_path / "w.jsonl").read_text().splitlines()]
    assert [list(line) for line in lines] == [["key", "dtype", "shape", "value"]] * 3
    for line in lines:
        assert np.array(line["value"], line["dtype"]).tobytes() == arrays[line["key"]].tobytes()


def test_other_libraries_read_ours_and_we_read_theirs(tmp_path, small):
    new = {"w": np.asfortranarray(np.float32([[1, 2, 3], [4, 5, 9]])), "b": np.array([1, 2], ">f4")}
    np.savez_compressed(tmp_path / "theirs.npz", **new)
    safetensors.numpy.save_file(
        {n: np.ascontiguousarray(a, "<f4") for n, a in new.items()}, tmp_path / "theirs.safetensors"
    )
    for suffix, load in ((".npz", np.load), (".safetensors", safetensors.numpy.load_file)):
        injection = inject(small, tmp_path / f"theirs{suffix}", tmp_path / "out.onnx")
        assert (injection.replaced, injection.left) == (["w", "b"], ["n"])
        extract(tmp_path / "out.onnx", tmp_path / f"ours{suffix}")
        found = {name: array.tolist() for name, array in load(tmp_path / f"ours{suffix}").items()}
        assert found == {"w": [[1, 2, 3], [4, 5, 9]], "b": [1, 2], "n": [1]}


@pytest.mark.parametrize(
    ("suffix", "array", "says"),
    [
        (".npz", np.ones(2, ml_dtypes.bfloat16), "bfloat16.*Use .jsonl or .safetensors"),
        (".safetensors", np.array(["a"], object), "string"),
        (".safetensors", np.ones(2, ml_dtypes.int4), "int4"),
        (".safetensors", np.ones(3, ml_dtypes.float4_e2m1fn), "odd number.*Use .jsonl"),
        (".jsonl", np.ones(2, np.complex64), "complex"),
    ],
)
def test_a_format_that_cannot_hold_a_tensor_says_so(tmp_path, suffix, array, says):
    with pytest.raises(RefusedError, match=says):
        extract(save(tmp_path / "m.onnx", {"x": array}), tmp_path / f"w{suffix}")
    assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"]


def test_filter_and_progress(tmp_path, small):
    steps = []
    assert extract(small, tmp_path / "w.npz", ["[wn]"], lambda *step: steps.append(step)) == ["w", "n"]
    assert steps == [(6, 7), (7, 7)]
    with pytest.raises(InputError, match="No initializer matches 'x'"):
        extract(small, tmp_path / "w.npz", ["w", "x"])


def test_subgraph_and_sparse_initializers(tmp_path):
    def branch(value):
        return helper.make_graph([], "b", [], [], [numpy_helper.from_array(np.float32([value]), "k")])

    parts = numpy_helper.from_array(np.float32([5]), "s"), numpy_helper.from_array(np.int64([[1, 0]]))
    node = helper.make_node("If", ["c"], [], else_branch=branch(1), then_branch=branch(2))
    model = save(tmp_path / "m.onnx", {}, nodes=[node], sparse_initializer=[helper.make_sparse_tensor(*parts, [2, 2])])
    extract(model, tmp_path / "w.npz")
    assert {n: a.tolist() for n, a in np.load(tmp_path / "w.npz").items()} == {
        "s": [[0, 0], [5, 0]],
        "k": [1],
        "k#2": [2],
    }
    inject_text(model, '{"key": "k#2", "value": [3]}\n{"key": "s", "value": [[0, 4], [0, 6]]}')
    extract(tmp_path / "out.onnx", tmp_path / "w.npz")
    assert {n: a.tolist() for n, a in np.load(tmp_path / "w.npz").items()} == {
        "s": [[0, 4], [0, 6]],
        "k": [1],
        "k#2": [3],
    }


def test_key_and_value_alone_as_people_save_them(small, tiny_pieces):
    text = '\ufeff{"value": [[0.1, 2, NaN], [-Infinity, 1e-3, 5]], "key": "w"}\r\n\r\n{"key":"n","value":[3.0]}'
    arrays = inject_text(small, text)
    assert arrays["w"].tobytes() == np.float32([[0.1, 2, np.nan], [-np.inf, 1e-3, 5]]).tobytes()
    assert (arrays["n"].dtype, arrays["n"].tolist(), arrays["b"].tolist()) == (np.int64, [3], [7, 8])


def test_a_diverged_tensor_names_its_nan_once(tmp_path):
    round_trip(tmp_path, {"w": np.full(5000, 0xFFC00000, np.uint32).view(np.float32)}, ".jsonl")
    assert json.loads((tmp_path / "w.jsonl").read_text())["nan_bits"] == ["ffc00000"]


def test_decomposed_accents_and_sizes_with_a_point(tmp_path):
    model = save(tmp_path / "m.onnx", {"\xe9": np.float32([1])})
    assert inject_text(model, '{"key": "e\u0301", "shape": [1.0], "value": [2]}')["\xe9"] == 2


def test_all_faults_are_listed_and_nothing_is_written(small):
    lines = [{"key": "ww", "value": 1}, {"key": "w", "value": [1]}, *[{"key": "b", "value": [1, 2]}] * 2]
    lines.append({"key": "n", "dtype": "float32", "value": [0.5]})
    with pytest.raises(InputError) as raised:
        inject_text(small, "\n".join(map(json.dumps, lines)))
    assert str(raised.value).splitlines()[1:] == [
        "  'ww' is not in the model. Did you mean 'w'?",
        "  'w' has the shape [1], but the model's is [2, 3].",
        "  'b' is given more than once.",
        "  'n' has float32 values that the model's int64 cannot hold. Cast them first.",
    ]
    assert not small.with_name("out.onnx").exists()


@pytest.mark.parametrize(
    ("line", "says"),
    [
        ('{"key": "b", "value": [1, null]}', "None is not a number"),
        ('{"key": "b", "value": [1, "2,5"]}', "'2,5' is not a number"),
        ('{"key": "b", "value": [1, 1e60]}', "does not fit in float32"),
        ('{"key": "n", "value": [1.5]}', "not an exact whole number"),
        ('{"key": "n", "value": [9223372036854775808]}', "does not fit in int64"),
        ('{"key": "w", "value": [[1, 2, 3], [4]]}', "differ in length"),
        ('{"key": "b", "shape": [3], "value": [1, 2]}', "declares the shape"),
        ('{"key": "b", "shape": [1099511627777], "value": []}', "past the limit"),
        ('{"key": "b", "value": [1, 2], "value": [3, 4]}', "more than once"),
        ('{"name": "b", "value": [1, 2]}', '"key"'),
        ('{"key": "b", "value": [1, 2', "not valid JSON"),
        ("[" * 100_000, "too deeply"),
    ],
    ids=lambda text: text[:40],
)
def test_a_bad_line_is_named(small, line, says):
    with pytest.raises(InputError, match=f"line 2.*{says}"):
        inject_text(small, f"\n{line}\n")


def test_pickles_and_bombs_in_npz_are_never_unpacked(tmp_path, small):
    np.savez(tmp_path / "w.npz", b=np.array([print, print]))
    with pytest.raises(InputError, match="pickled"):
        inject(small, tmp_path / "w.npz", tmp_path / "out.onnx")
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": (2**39,)})
    with zipfile.ZipFile(tmp_path / "w.npz", "w") as archive:
        archive.writestr("b.npy", header.getvalue())
    with pytest.raises(InputError, match="damaged"):
        inject(small, tmp_path / "w.npz", tmp_path / "out.onnx")


def test_inputs_are_never_overwritten(tmp_path, small):
    extract(small, weights := tmp_path / "w.npz")
    for target in (small, weights):
        with pytest.raises(InputError, match="part of the input"):
            inject(small, weights, target)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_fuzzed_files_are_read_as_their_own_library_reads_them_or_refused(tmp_path, small, suffix, tiny_pieces):
    def from_lines(path):
        lines = [json.loads(line) for line in path.read_bytes().split(b"\n") if line.strip()]
        return {line["key"]: line["value"] for line in lines}

    load = {".jsonl": from_lines, ".npz": np.load, ".safetensors": safetensors.numpy.load_file}[suffix]
    extract(small, path := tmp_path / f"w{suffix}")
    clean, random, refused = path.read_bytes(), np.random.default_rng(0), 0
    for _ in range(300):
        at, new = random.integers(len(clean)), bytes([random.choice([*b'019-,[]"e', random.integers(256)])])
        path.write_bytes(
            clean[:at] + [new + clean[at + 1 :], new + clean[at:], clean[at + 1 :], b""][random.integers(4)]
        )
        try:
            injection = inject(small, path, tmp_path / "out.onnx")
        except InputError:
            refused += 1
            continue
        theirs, ours = load(path), bits(tmp_path / "out.onnx")
        assert sorted(injection.replaced) == sorted(theirs)
        assert all(np.array(theirs[name], ours[name][0]).tobytes() == ours[name][2] for name in injection.replaced)
    assert 100 < refused < 300


def test_commands_show_names_as_text(tmp_path):
    model = str(save(tmp_path / "m.onnx", {"\x1b[2J": np.float32([1]), "[red]": np.float32([2])}))
    weights, run = str(tmp_path / "w.jsonl"), CliRunner().invoke
    assert run(cli, ["extract", model, "-o", weights, "--only", "[red]"]).stdout.startswith("Wrote 1 tensor to")
    result = run(cli, ["inject", model, weights, "-o", str(tmp_path / "out.onnx")])
    assert result.stdout.startswith("Replaced 1:\n  [red]\nLeft 1:\n  \\x1b[2J\n")
    assert run(cli, ["extract", model, "-o", str(tmp_path / "w.json")]).exit_code == 2


def tied_head():
    table = np.arange(12, dtype=np.float32).reshape(4, 3)
    text = "(int64[n] ids) => (float[n, 4] y) { rows = Gather(table, ids) y = MatMul(rows, val_7) }"
    return builders.model(text, table=table, val_7=table.T), table


def test_a_dict_reaches_an_anonymous_copy(tmp_path):
    proto, table = tied_head()
    injection = inject(proto, {"table": -table[::-1].astype(np.float64)}, tmp_path / "out.onnx")
    assert (injection.replaced, injection.left) == (["table", "val_7"], [])
    assert np.array_equal(
        builders.run(onnx.load(tmp_path / "out.onnx"), {"ids": np.arange(4)})[0], table[::-1] @ table[::-1].T
    )


def test_a_constant_that_was_folded_from_a_given_weight():
    proto, table = tied_head()
    proto.graph.initializer[1].CopyFrom(onnx.numpy_helper.from_array(2 * table.T, "val_7"))
    proto.graph.value_info.add(name="val_7").metadata_props.add(
        key="pkg.onnxscript.optimizer.folded_from", value="['table']"
    )
    with pytest.raises(RefusedError, match="'val_7' was computed from 'table'"):
        inject(proto, {"table": -table})
    assert inject(proto, {"table": -table, "val_7": -2 * table.T}).left == []


@pytest.mark.parametrize(
    ("weights", "says"),
    [
        ({}, "holds no tensors"),
        ({"tabel": np.ones((4, 3))}, "Did you mean 'table'"),
        ({"table": np.ones(3)}, r"shape \[3\]"),
        ({"table": np.full((4, 3), 0.1)}, "cannot hold"),
        ({"table": None}, "cannot be read"),
        ({"model": {}, "epoch": 3}, "checkpoint"),
        ({1: 2}, "names"),
        ([1], "not a list"),
    ],
)
def test_a_dict_that_does_not_fit(weights, says):
    with pytest.raises(InputError, match=says):
        inject(tied_head()[0], weights)


def test_a_state_dict_is_refused_where_a_pass_has_folded_a_weight_that_is_still_there():
    text = "(float[4] x) => (float[4] y) { rest = Neg(gate) gated = Mul(x, gate) y = Add(gated, rest) }"
    proto = builders.model(text, gate=builders.floats(4))
    state = OrderedDict(gate=builders.floats(4, seed=1))
    state._metadata = {}  # as PyTorch marks one
    assert inject(proto, state).replaced == ["gate"]
    with pytest.raises(RefusedError, match="'rest_folded' may have been computed"):
        inject(transform(proto, "fold-constants", verify=False), state)
