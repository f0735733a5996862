import errno
import os

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from builders import Edit, as_text, decorated, floats, model, saved
from onnx import TensorProto, helper, numpy_helper

from onnx_gpt2_tools import InputError, RefusedError, protos, transform
from onnx_gpt2_tools.storage import reading, writing
from onnx_gpt2_tools.storage.datafile import Range

EXTERNAL = {"save_as_external_data": True, "location": "weights.bin"}
TOUCH = Edit(lambda model: model.metadata_props.update(touched="yes"))


def linear(seed=0):
    return model("(float[N, 64] x) => (float[N, 64] y) { y = MatMul(x, w) }", w=floats(64, 64, seed=seed))


def untouched(proto):
    del proto.metadata_props[-1]
    for tensor in protos.tensors(proto):
        tensor.ClearField("data_location")
    return as_text(proto)


@pytest.mark.parametrize("storage", [{}, EXTERNAL])
def test_what_no_pass_touches_survives(tmp_path, storage):
    transform(saved(decorated(), tmp_path / "in.onnx", **storage), TOUCH).save(tmp_path / "out.onnx")
    assert untouched(onnx.load(tmp_path / "out.onnx")) == as_text(decorated())


@pytest.mark.parametrize("count", [3, 40001])
@pytest.mark.parametrize("external_data", [False, True])
def test_every_dtype_survives(tmp_path, count, external_data):
    proto = linear()
    for data_type in protos.BIT_WIDTHS:
        array = (np.arange(count) % 2).astype(str if data_type == TensorProto.STRING else np.float32)
        array = array.astype(helper.tensor_dtype_to_np_dtype(data_type))
        proto.graph.initializer.append(numpy_helper.from_array(array, f"t{data_type}"))
    transform(saved(proto, tmp_path / "in.onnx"), TOUCH, verify=False).save(tmp_path / "out.onnx", external_data)
    result = onnx.load(tmp_path / "out.onnx")
    for ours, theirs in zip(result.graph.initializer, proto.graph.initializer, strict=True):
        assert (ours.data_type, ours.dims, ours.raw_data) == (theirs.data_type, theirs.dims, theirs.raw_data)
        assert ours.string_data == theirs.string_data


def test_maps_and_sparse_attributes_survive():
    proto = model(
        """(float[N, 2] x) => (seq(map(int64, float)) y, float[4] z) {
            y = ai.onnx.ml.ZipMap <classlabels_int64s = [3, 5]> (x)
        }""",
        domains=', "ai.onnx.ml" : 2',
    )
    sparse = helper.make_sparse_tensor(
        numpy_helper.from_array(floats(1), "v"), numpy_helper.from_array(np.array([2])), [4]
    )
    proto.graph.node.extend(
        [helper.make_node("Constant", [], ["c"], sparse_value=sparse), helper.make_node("Neg", ["c"], ["z"])]
    )
    assert untouched(transform(proto, TOUCH).model) == as_text(proto)


def test_what_cannot_be_carried_is_refused():
    training = linear()
    training.training_info.add()
    with pytest.raises(RefusedError, match="training_info"):
        transform(training, "cleanup")
    with pytest.raises(RefusedError, match="does not know"):
        transform(onnx.ModelProto.FromString(linear().SerializeToString() + b"\xf8\x07\x01"), "cleanup")


def test_the_output_keeps_the_inputs_storage_and_stands_alone(tmp_path):
    (tmp_path / "in").mkdir()
    transform(saved(linear(), tmp_path / "in/a.onnx", **EXTERNAL), "opset18").save(tmp_path / "a.onnx")
    transform(saved(linear(), tmp_path / "in/b.onnx"), "opset18").save(tmp_path / "b.onnx")
    (tmp_path / "in/weights.bin").unlink()
    assert sorted(os.listdir(tmp_path)) == ["a.onnx", "a.onnx.data", "b.onnx", "in"]
    assert onnx.load(tmp_path / "a.onnx").graph.initializer[0].raw_data == floats(64, 64).tobytes()


def test_a_model_too_large_for_one_file_gets_a_data_file(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "MAX_SINGLE_FILE_BYTES", 10_000)
    result = transform(linear(), "opset18")
    with pytest.raises(RefusedError, match="external data"):
        result.save(tmp_path / "out.onnx", external_data=False)
    result.save(tmp_path / "out.onnx")
    assert sorted(os.listdir(tmp_path)) == ["out.onnx", "out.onnx.data"]


def test_the_input_is_never_overwritten(tmp_path):
    path = saved(linear(), tmp_path / "in.onnx", save_as_external_data=True, location="out.onnx.data")
    (tmp_path / "link.onnx").symlink_to(path)
    before = (tmp_path / "out.onnx.data").read_bytes()
    result = transform(path, "opset18")
    for name in ("in.onnx", "link.onnx", "out.onnx.data"):
        with pytest.raises(InputError, match="never changed"):
            result.save(tmp_path / name)
    result.save(tmp_path / "out.onnx")
    assert (tmp_path / "out.onnx.data").read_bytes() == before
    assert reading.load(tmp_path / "out.onnx").origin.data_paths == {tmp_path / "out.onnx.1.data"}


def test_a_renamed_output_keeps_its_weights(tmp_path):
    transform(linear(1), "opset18").save(tmp_path / "out.onnx", external_data=True)
    (tmp_path / "out.onnx").rename(tmp_path / "kept.onnx")
    for seed in (2, 3):
        transform(linear(seed), "opset18").save(tmp_path / "out.onnx", external_data=True)
    for name, seed in (("kept.onnx", 1), ("out.onnx", 3)):
        assert onnx.load(tmp_path / name).graph.initializer[0].raw_data == floats(64, 64, seed=seed).tobytes()
    assert len(os.listdir(tmp_path)) == 4


@pytest.mark.parametrize("external_data", [False, True])
@pytest.mark.parametrize("trouble", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_write_leaves_the_old_output(tmp_path, monkeypatch, external_data, trouble):
    transform(linear(1), "opset18").save(tmp_path / "out.onnx", external_data)
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    result = transform(linear(2), "opset18")

    def fail(self, target):
        target.write(b"half")
        raise trouble

    monkeypatch.setattr(Range, "copy_to", fail)
    with pytest.raises((InputError, KeyboardInterrupt)):
        result.save(tmp_path / "out.onnx", external_data)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_an_input_overwritten_before_the_save_is_noticed(tmp_path):
    result = transform(saved(linear(1), tmp_path / "in.onnx"), "opset18")
    os.utime(saved(linear(2), tmp_path / "in.onnx"), (0, 0))
    with pytest.raises(InputError, match="overwritten"):
        result.save(tmp_path / "out.onnx")


def test_an_onnx_ir_model_with_external_data(tmp_path):
    source = ir.load(saved(linear(), tmp_path / "in.onnx", **EXTERNAL))
    assert transform(source, "opset18").model.graph.initializer[0].raw_data == floats(64, 64).tobytes()
    assert source.opset_imports[""] == 17
