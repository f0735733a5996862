"""Damaged files give a right read or a clear error, and nothing else."""

import contextlib
import random

import onnx
import pytest
from builders import decorated, floats, legacy_gpt2, model
from google.protobuf.message import DecodeError

from onnx_gpt2_tools import InputError, RefusedError, ToolError, inspect_model, protos, transform
from onnx_gpt2_tools.storage import reading


def mutants(proto, seed, count):
    data, chance = proto.SerializeToString(), random.Random(seed)
    inside_weights = set()
    for tensor in protos.tensors(proto):
        start = data.find(tensor.raw_data)
        inside_weights.update(range(start + 2, start + len(tensor.raw_data) - 2))
    places = [index for index in range(len(data)) if index not in inside_weights]
    for _ in range(count):
        mutant = bytearray(data)
        for place in sorted(chance.sample(places, chance.choice([1, 1, 2, 4])), reverse=True):
            noise = chance.choice([b"", b"\xff" * 10, b"\0", *(chance.randbytes(1) for _ in range(9))])
            mutant[place : None if chance.random() < 0.03 else place + 1] = noise
        yield bytes(mutant)


def branching():
    return model(
        """(bool c, float[N, 40] x) => (float[N, 40] y) {
            y = If(c) <then_branch = t () => (float[N, 40] a) { a = MatMul(x, w) },
                       else_branch = e () => (float[N, 40] b) { b = Softmax(x) }>
        }""",
        opset=11,
        w=floats(40, 40),
    )


@pytest.mark.parametrize("build", [decorated, branching])
def test_the_protobuf_walk_agrees_with_protobuf(tmp_path, build):
    read = 0
    for number, mutant in enumerate(mutants(build(), seed=0, count=600)):
        path = tmp_path / f"{number}.onnx"
        path.write_bytes(mutant)
        try:
            ours = reading.load(path).to_proto()
        except (InputError, RefusedError):
            continue
        try:
            theirs = onnx.ModelProto.FromString(mutant)
        except DecodeError:
            pytest.fail(f"mutant {number} is no protobuf, yet was read")
        protos.sort(theirs)
        assert ours == theirs, number
        read += 1
    assert 30 < read < 570


@pytest.mark.parametrize("build", [decorated, branching, lambda: legacy_gpt2(layers=1)])
def test_commands_on_damaged_models_raise_only_our_errors(tmp_path, build, seed=1, count=60):
    finished = 0
    for number, mutant in enumerate(mutants(build(), seed, count)):
        path = tmp_path / f"{number}.onnx"
        path.write_bytes(mutant)
        with contextlib.suppress(ToolError):
            inspect_model(path)
        with contextlib.suppress(ToolError):
            transform(path, "dropout,opset19,cleanup", verify=number % 3 > 0).save(tmp_path / "out.onnx")
            finished += 1
    assert finished
