"""Real models: faults that ordinary feeds miss, and honest changes whose rounding is amplified."""

import shlex

import numpy as np
import onnx
import pytest
from builders import copy, nodes
from onnx import numpy_helper
from published import published

from onnx_gpt2_tools import MismatchError, assert_equivalent, protos, transform
from onnx_gpt2_tools.gpt2 import convert

pytestmark = pytest.mark.interop


def assert_caught(original, broken, command):
    with pytest.raises(MismatchError) as caught:
        assert_equivalent(original, broken)
    assert command(*shlex.split(caught.value.report.failure.replay)[1:]).exit_code == 1
    return str(caught.value)


def rewrite(tensor, change):
    array = numpy_helper.to_array(tensor)
    tensor.CopyFrom(numpy_helper.from_array(np.asarray(change(array), array.dtype), tensor.name))


def exported(net, inputs, path, **options):
    import torch

    class FirstOutput(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.net = net

        def forward(self, *values):
            return self.net(**dict(zip(inputs, values)))[0]

    torch.onnx.export(FirstOutput().eval(), tuple(inputs.values()), path, input_names=list(inputs), **options)
    return path


@pytest.mark.parametrize("name", ["minilm", "piper", "silero", "ocr-detector", "ocr-reader", "ocr-classifier"])
def test_onnxslims_results_are_verified(name):
    import onnxslim

    [step] = assert_equivalent(published(name), onnxslim.slim(published(name))).steps
    assert step.verdict == "verified" and step.coverage.exercised


@pytest.mark.parametrize(("name", "passes"), [("minilm-int8", "opset23,fuse"), ("piper", "opset21,fuse")])
def test_fusions_whose_rounding_is_amplified_are_verified(name, passes):
    step = transform(published(name), passes).report.steps[-1]
    assert step.verdict == "verified" and any("LayerNormalization" in change for change in step.changes)


@pytest.mark.parametrize("branch", ["then_branch", "else_branch"])
def test_silero_with_one_sample_rate_wrecked(branch, command, tmp_path):
    broken = onnx.load(published("silero"))
    [body] = [given.g for node in broken.graph.node for given in node.attribute if given.name == branch]
    [*_, last] = (node for node in body.node if node.op_type == "Conv")
    rewrite(protos.constants(broken)[last.input[2]], lambda bias: bias - 10)
    onnx.save(broken, tmp_path / "broken.onnx")
    assert_caught(published("silero"), tmp_path / "broken.onnx", command)


def test_minilm_with_its_position_table_cut(command, tmp_path):
    broken = onnx.load(published("minilm"))
    [table] = (tensor for tensor in broken.graph.initializer if "position_embeddings" in tensor.name)
    rewrite(table, lambda rows: rows[:128])
    onnx.save(broken, tmp_path / "broken.onnx")
    assert "int64[1, 129]" in assert_caught(published("minilm"), tmp_path / "broken.onnx", command)


def test_a_resnet_whose_deep_kernels_keep_only_their_middle_column(command, tmp_path):
    import torch
    import transformers

    net = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    free = {"pixel_values": {0: "batch", 2: "height", 3: "width"}}
    inputs = {"pixel_values": torch.ones(1, 3, 64, 64)}
    original = exported(net, inputs, tmp_path / "resnet.onnx", dynamo=False, dynamic_axes=free)
    broken = onnx.load(original)
    for kernel in [tensor for tensor in broken.graph.initializer if tensor.dims[2:] == [3, 3]][-2:]:
        rewrite(kernel, lambda values: values * [0, 1, 0])
    onnx.save(broken, tmp_path / "broken.onnx")
    assert "reach every kernel" in assert_caught(original, tmp_path / "broken.onnx", command)


def test_a_llama_that_ignores_its_positions(command, tmp_path):
    import torch
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2}
    torch.manual_seed(0)
    net = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=99, use_cache=False, **sizes))
    inputs = {name: torch.ones(2, 5, dtype=torch.long) for name in ("input_ids", "attention_mask", "position_ids")}
    free = dict.fromkeys([0, 1], torch.export.Dim.DYNAMIC)
    original = onnx.load(exported(net, inputs, tmp_path / "llama.onnx", dynamic_shapes=((free,) * 3,), verbose=False))
    broken = copy(original)
    for node in broken.graph.node:
        node.input[:] = ["counted" if name == "position_ids" else name for name in node.input]
    counting = """g () => () {
        size = Shape(position_ids)   one = Constant<value_int = 1>()   ones = Expand(one, size)
        counted = CumSum<exclusive = 1>(ones, one)
    }"""
    broken.graph.node.extend(onnx.parser.parse_graph(counting).node)
    assert "positions out of order" in assert_caught(original, broken, command)


def test_gpt2_with_one_epsilon_doubled_is_not_verified(command, tmp_path):
    original = convert("openai-community/gpt2", "onnx", tmp_path / "gpt2.onnx").path
    broken = onnx.load(original)
    layer_norm = nodes(broken, "LayerNormalization")[12]
    next(given for given in layer_norm.attribute if given.name == "epsilon").f *= 2
    onnx.save(broken, tmp_path / "broken.onnx")
    result = command("verify", original, tmp_path / "broken.onnx")
    for path in tmp_path.glob("*.onnx"):
        path.unlink()  # pytest would keep the gigabyte
    assert result.exit_code in (1, 3) and protos.describe_node(layer_norm) in result.stderr
