"""The real consumers and producers of each format, on a small model with random biases."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from gpt2 import tiny

from onnx_gpt2_tools import InputError
from onnx_gpt2_tools.gpt2 import convert, generate, read
from onnx_gpt2_tools.gpt2.formats import tfjs_weights
from onnx_gpt2_tools.gpt2.reference import NumPyGPT2

pytestmark = pytest.mark.interop
TOKENS = np.random.default_rng(0).integers(len(tiny.VOCABULARY), size=(2, 9))
SETTINGS = [
    {},
    {"activation_function": "gelu", "scale_attn_by_inverse_layer_idx": True, "tie_word_embeddings": False},
    {"activation_function": "silu", "scale_attn_weights": False, "layer_norm_epsilon": 0.01, "n_inner": 24},
]


def torch_model(**settings):
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    sizes = {"vocab_size": len(tiny.VOCABULARY), "n_positions": 32, "n_embd": 16, "n_layer": 2, "n_head": 4}
    config = GPT2Config(**sizes, **settings, bos_token_id=260, eos_token_id=260, attn_implementation="eager")
    model = GPT2LMHeadModel(config).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter += 0.3 * torch.randn_like(parameter)
    return model


def torch_logits(model):
    import torch

    return model(torch.tensor(TOKENS)).logits.detach().numpy()


def torch_bits(model):
    return tiny.bits(
        {name.removeprefix("transformer."): parameter.numpy() for name, parameter in model.named_parameters()}
    )


@pytest.mark.parametrize("settings", SETTINGS)
def test_transformers_and_tensorflow_js_give_the_same_logits(tmp_path, monkeypatch, settings):
    from transformers import AutoModelForCausalLM

    monkeypatch.setattr(tfjs_weights, "SHARD_BYTES", 10_000)
    (original := torch_model(**settings)).save_pretrained(tmp_path / "theirs", max_shard_size="20KB")
    assert (tmp_path / "theirs/model.safetensors.index.json").exists()
    wanted = torch_logits(original)
    np.testing.assert_allclose(NumPyGPT2(read(tmp_path / "theirs")).logits(TOKENS), wanted, atol=1e-4)

    graph = convert(convert(tmp_path / "theirs", "onnx", tmp_path / "m.onnx").path, "tfjs", tmp_path / "tfjs").path
    command = ["node", Path(__file__).with_name("run_tfjs.js"), graph, json.dumps(TOKENS.tolist())]
    printed = subprocess.check_output(command, env=os.environ | {"NODE_PATH": str(Path(sys.prefix, "node_modules"))})
    np.testing.assert_allclose(json.loads(printed.splitlines()[-1]), wanted, atol=1e-4)

    ours = convert(graph, "hf", tmp_path / "ours").path
    loaded, report = AutoModelForCausalLM.from_pretrained(ours, attn_implementation="eager", output_loading_info=True)
    assert not any(report.values())
    np.testing.assert_array_equal(torch_logits(loaded), wanted)


def test_transformers_loads_a_tokenizer_that_came_through_openais_files(tmp_path, hf):
    from transformers import AutoTokenizer

    folder = convert(convert(hf, "openai", tmp_path / "openai").path, "hf", tmp_path / "hf").path
    assert AutoTokenizer.from_pretrained(folder).tokenize("in the") == ["in", "Ġthe"]


def test_pickled_weights_load_and_pickled_code_does_not(tmp_path):
    import torch

    (model := torch_model()).config.save_pretrained(tmp_path)
    for zipped in (True, False):
        torch.save(model.state_dict(), tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
        assert tiny.bits(tmp_path) == torch_bits(model)

    class Code:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"wte.weight": Code()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match="more than tensors"):
        read(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("dynamo", "settings"), [(True, SETTINGS[0]), (False, SETTINGS[1]), (False, SETTINGS[2])])
def test_pytorchs_exports_are_read_and_run(tmp_path, hf, dynamo, settings):
    import torch

    class Logits(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = torch_model(**settings)

        def forward(self, input_ids, attention_mask):
            return self.model(input_ids, attention_mask=attention_mask, use_cache=False).logits

    module, ids, path = Logits().eval(), torch.tensor(TOKENS), tmp_path / "m.onnx"
    axes = {name: {0: "batch", 1: "length"} for name in ("input_ids", "attention_mask")}
    options = {"dynamic_shapes": axes} if dynamo else {"dynamic_axes": axes, "opset_version": 14}
    torch.onnx.export(module, (ids, torch.ones_like(ids)), path, input_names=[*axes], dynamo=dynamo, **options)
    module.model.save_pretrained(tmp_path / "hf")
    assert (read(path).config, tiny.bits(path)) == (read(tmp_path / "hf").config, torch_bits(module.model))
    as_it_is, by_numpy = (generate(path, "in the", 8, tokenizer=hf, engine=engine) for engine in ("auto", "numpy"))
    assert as_it_is.token_ids == by_numpy.token_ids


# In a process of its own, since TensorFlow and PyTorch each bring their own native libraries.
TENSORFLOW = """
import sys, numpy as np, tensorflow.compat.v1 as tf
ours, theirs = sys.argv[1:]
reader = tf.train.load_checkpoint(ours)
arrays = {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}
np.savez(f"{theirs}/seen.npz", **arrays)
tf.disable_eager_execution()
for index, (name, array) in enumerate(arrays.items()):
    with tf.device(f"/cpu:{index % 2}"):
        tf.get_variable(name, initializer=array)
loss = sum(tf.reduce_sum(variable) for variable in tf.trainable_variables())
tf.train.AdamOptimizer().minimize(loss, tf.train.get_or_create_global_step())
for index in range(400):  # enough long names for an index of several blocks
    tf.Variable(0, name=f"counter{index}_{'x' * 900}")
with tf.Session(config=tf.ConfigProto(device_count={"CPU": 2})) as session:
    session.run(tf.global_variables_initializer())
    tf.train.Saver(sharded=True).save(session, f"{theirs}/model", global_step=7)
"""


def test_tensorflow_reads_our_checkpoint_and_we_read_its(tmp_path, hf):
    ours = convert(hf, "openai", tmp_path / "ours").path
    (theirs := tmp_path / "theirs").mkdir()
    subprocess.run([sys.executable, "-c", TENSORFLOW, ours, theirs], check=True)
    seen, weights = dict(np.load(theirs / "seen.npz")), tiny.arrays()
    assert sorted(array.tobytes() for array in seen.values()) == sorted(array.tobytes() for array in weights.values())
    np.testing.assert_array_equal(seen["model/h1/attn/c_attn/w"], weights["h.1.attn.c_attn.weight"][None], strict=True)
    np.testing.assert_array_equal(seen["model/ln_f/g"], weights["ln_f.weight"], strict=True)
    (ours / "hparams.json").rename(theirs / "hparams.json")
    assert len(list(theirs.glob("model-7.data-*"))) > 1
    assert (theirs / "model-7.index").stat().st_size > 2**18
    assert tiny.bits(theirs) == tiny.bits(weights)
