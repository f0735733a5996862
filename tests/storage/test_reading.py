import os

import huggingface_hub
import numpy as np
import onnx
import pytest
from builders import floats, model, run, saved
from onnx import helper

from onnx_gpt2_tools import InputError, RefusedError, transform
from onnx_gpt2_tools.storage import reading

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n"


def linear():
    return model("(float[N, 64] x) => (float[N, 64] y) { y = MatMul(x, w) }", w=floats(64, 64))


def external(folder, location="weights.bin"):
    folder.mkdir(exist_ok=True, parents=True)
    path = saved(linear(), folder / "model.onnx", save_as_external_data=True, location="weights.bin")
    proto = onnx.load(path, load_external_data=False)
    proto.graph.initializer[0].external_data[0].value = location
    path.write_bytes(proto.SerializeToString())
    return path


def test_large_weights_stay_in_the_file(tmp_path):
    snapshot = reading.load(saved(linear(), tmp_path / "model.onnx"))
    assert snapshot.proto.ByteSize() < 1000
    assert snapshot.to_proto() == linear()


@pytest.mark.parametrize(
    ("content", "says"),
    [
        (b"", "is empty"),
        (LFS, "Git LFS pointer"),
        (linear().SerializeToString()[:9000], "is truncated"),
        (linear().SerializeToString()[:-6], "truncated or incomplete"),
        (b"<!DOCTYPE html><html>", "not an ONNX model"),
        (b"PK\x03\x04 a zip", "not an ONNX model"),
        (linear().graph.initializer[0].SerializeToString(), "not an ONNX model"),
    ],
    ids=["empty", "lfs", "cut", "cut-at-a-field", "html", "zip", "tensor"],
)
def test_each_bad_file_has_its_own_message(tmp_path, command, content, says):
    (tmp_path / "model.onnx").write_bytes(content)
    result = command("transform", tmp_path / "model.onnx", "--passes", "cleanup")
    assert (result.exit_code, says in result.stderr) == (2, True), result.stderr
    assert os.listdir(tmp_path) == ["model.onnx"]


@pytest.mark.parametrize(("name", "says"), [("absent.onnx", "does not exist"), (".", "is a folder")])
def test_a_path_that_is_no_file(tmp_path, name, says):
    with pytest.raises(InputError, match=says):
        reading.load(tmp_path / name)


@pytest.mark.parametrize(("content", "says"), [(None, "does not exist"), (b"\0" * 99, "too short"), (LFS, "Git LFS")])
def test_bad_data_files(tmp_path, content, says):
    path = external(tmp_path)
    (tmp_path / "weights.bin").unlink()
    if content:
        (tmp_path / "weights.bin").write_bytes(content)
    with pytest.raises(InputError, match=says):
        reading.load(path)


@pytest.mark.parametrize("location", ["../other/weights.bin", "..\\other\\weights.bin", "ABSOLUTE", "link.bin"])
def test_data_outside_the_folder_is_refused(tmp_path, location):
    outside = external(tmp_path / "other").with_name("weights.bin")
    path = external(tmp_path / "model", str(outside) if location == "ABSOLUTE" else location)
    path.with_name("link.bin").symlink_to(outside)
    with pytest.raises(InputError, match="outside its own folder"):
        reading.load(path)


def test_a_model_in_the_hub_cache_opens(tmp_path):
    external(tmp_path / "blobs")
    snapshot = tmp_path / "snapshots" / "revision"
    snapshot.mkdir(parents=True)
    for name, blob in (("model.onnx", "aa"), ("weights.bin", "bb")):
        (tmp_path / "blobs" / name).rename(tmp_path / "blobs" / blob)
        (snapshot / name).symlink_to(f"../../blobs/{blob}")
    result = transform(snapshot / "model.onnx", "opset18")
    np.testing.assert_array_equal(*(run(model, {"x": floats(2, 64)}) for model in (result.model, linear())))


def in_shared_cache(cache, shared):
    """The model's path in a cache as huggingface_hub 2.9 lays it out, with these files among the shared blobs."""
    repo = cache / "models--owner--name"
    folder = external(repo / "snapshots" / "revision" / "onnx").parent
    (repo / "blobs").mkdir()
    for name, digest in (("model.onnx", "a" * 64), ("weights.bin", "b" * 64)):
        blob = (folder / name).rename(repo / "blobs" / digest)
        (folder / name).symlink_to(f"../../../blobs/{digest}")
        if name in shared:
            (cache / "blobs" / digest[:2]).mkdir(parents=True)
            blob.rename(cache / "blobs" / digest[:2] / digest)
            blob.symlink_to(f"../../blobs/{digest[:2]}/{digest}")
    return folder / "model.onnx"


@pytest.mark.parametrize("shared", [["model.onnx", "weights.bin"], ["model.onnx"], ["weights.bin"]])
def test_a_model_in_a_cache_with_shared_blobs_opens(tmp_path, shared):
    weights = reading.load(in_shared_cache(tmp_path, shared)).to_proto().graph.initializer
    assert weights == linear().graph.initializer


@pytest.mark.parametrize("moved", ["blobs/bb/" + "b" * 64, "blobs/bb", "blobs"])
@pytest.mark.parametrize("target", ["elsewhere", "cache/token"])
def test_a_link_out_of_the_caches_blobs_is_refused(tmp_path, moved, target):
    path = in_shared_cache(tmp_path / "cache", ["weights.bin"])
    link = tmp_path / "cache" / moved
    link.symlink_to(link.rename(tmp_path / target))
    with pytest.raises(InputError, match="outside its own folder"):
        reading.load(path)


@pytest.mark.parametrize("revision", [None, "v1.0", "refs/pr/3"])
@pytest.mark.parametrize("has_data", [True, False])
def test_each_hub_file_is_asked_for_once_at_the_revision(tmp_path, monkeypatch, revision, has_data):
    proto = model("(float[64, 64] x) => (float[64, 64] y) { y = Sum(x, a, b) }", a=floats(64, 64), b=floats(64, 64))
    saved(proto, tmp_path / "model.onnx", save_as_external_data=True, location="weights.bin")
    asked = []

    def download(repo, name, repo_type, revision):
        asked.append((repo, name, revision))
        if name.endswith(".bin") and not has_data:
            raise OSError("404")
        return tmp_path / os.path.basename(name)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    _, problems = reading.load_damaged(f"hf://owner/name{f'@{revision}' if revision else ''}/onnx/model.onnx")
    assert asked == [("owner/name", "onnx/model.onnx", revision), ("owner/name", "onnx/weights.bin", revision)]
    assert problems == ([] if has_data else ["Cannot download onnx/weights.bin from owner/name: 404"])


@pytest.mark.parametrize("address", ["hf://", "hf://owner", "hf://owner/name@v1", "hf://owner/name@/model.onnx"])
def test_a_bad_hub_address_is_named(address):
    with pytest.raises(InputError, match="not of the form"):
        reading.load(address)


def test_a_proto_without_its_external_data_is_refused(tmp_path):
    with pytest.raises(InputError, match="Pass the model's path"):
        transform(onnx.load(external(tmp_path), load_external_data=False), "cleanup")


@pytest.mark.parametrize(
    ("dims", "says"), [([64, 65], "but holds"), ([2**30, 2**30], "limit"), ([-64, -64], "negative")]
)
def test_declared_sizes_must_match_the_data(tmp_path, dims, says):
    proto = linear()
    proto.graph.initializer[0].dims[:] = dims
    with pytest.raises(InputError, match=says):
        reading.load(saved(proto, tmp_path / "model.onnx"))


def test_a_cycle_is_named():
    with pytest.raises(InputError, match="cycle"):
        transform(model("(float[2] x) => (float[2] y) { y = Add(x, z) z = Neg(y) }"), "cleanup")


def nested_ifs(depth):
    proto = model("(bool c, float[2] x) => (float[2] y) { y = Neg(x) }")
    graph = proto.graph
    for level in range(depth):
        name = f"v{level}"
        output = helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [2])
        branch = helper.make_graph([helper.make_node("Neg", ["x"], [name])], "branch", [], [output])
        graph.node[0].CopyFrom(
            helper.make_node("If", ["c"], graph.node[0].output, then_branch=branch, else_branch=branch)
        )
        graph = graph.node[0].attribute[0].g
    return proto


def test_nesting_up_to_the_limit_works_and_past_it_is_refused(tmp_path):
    assert transform(nested_ifs(reading.MAX_SUBGRAPH_DEPTH), "opset19,cleanup").report.verdict == "verified"
    for depth in (reading.MAX_SUBGRAPH_DEPTH + 1, 200):
        (tmp_path / "deep.onnx").write_bytes(nested_ifs(depth).SerializeToString())
        with pytest.raises((RefusedError, InputError), match="nest"):
            reading.load(tmp_path / "deep.onnx")


@pytest.mark.interop
def test_a_model_is_read_from_the_hub(tmp_path, command, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = command("transform", "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx", "--passes", "opset23,cleanup,fuse")
    assert result.exit_code == 0, result.stderr
    assert sum(node.op_type == "Attention" for node in onnx.load("model_opset23.onnx").graph.node) == 6
