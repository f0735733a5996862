import numpy as np
import onnx
import pytest
from gpt2 import tiny
from gpt2 import variations as v

from onnx_gpt2_tools import RefusedError, transform
from onnx_gpt2_tools.gpt2 import convert, read

KINDS = {
    "anonymous and transposed": ("old", v.transposed, v.copied_head, v.anonymous),
    "legacy dropout": ("old", v.dropout("TrainableDropout"), v.fixed("attention_mask", batch_size=1)),
    "training mode": ("plain", v.dropout("Dropout")),
    "no head": ("plain", v.no_head),
    "fixed sizes": ("plain", v.ids_alone, v.fixed(batch_size=2, sequence_length=20)),
    "stacked cache": ("cached", v.stacked_cache),
    "last token": ("plain", v.last_token),
    "two branches": ("cached", v.two_branches),
}


@pytest.mark.parametrize("kind", KINDS)
def test_weights_are_found_by_their_roles(tmp_path, hf, graphs, kind):
    start, *edits = KINDS[kind]
    path = v.varied(graphs[start], tmp_path / "m.onnx", *edits)
    assert (read(path).config, tiny.bits(path)) == (read(hf).config, tiny.bits(hf))


@pytest.mark.parametrize("passes", ["cleanup", "opset23,cleanup,fuse"])
def test_our_own_passes_output(tmp_path, hf, graphs, passes):
    transform(graphs["old"], passes).save(path := tmp_path / "m.onnx")
    assert (read(path).config, tiny.bits(path)) == (read(hf).config, tiny.bits(hf))


@pytest.mark.parametrize("config", [{}, {"activation_function": "gelu", "scale_attn_by_inverse_layer_idx": True}])
def test_an_untrained_model_whose_logits_barely_show_its_settings(tmp_path, config):
    weights = {n: a * 0.02 if a.ndim == 2 else np.full_like(a, "weight" in n) for n, a in tiny.arrays().items()}
    source = tiny.write_hf(tmp_path / "hf", weights, **config)
    path = v.varied(convert(source, "onnx", tmp_path / "a.onnx", opset=13).path, tmp_path / "b.onnx", v.merged)
    assert len(onnx.load(path).graph.initializer) < len(onnx.load(tmp_path / "a.onnx").graph.initializer) - 10
    assert (read(path).config, tiny.bits(path)) == (read(source).config, tiny.bits(weights))


def odd_scale(model):
    next(attribute for attribute in v.find(model, "Attention")[0].attribute if attribute.name == "scale").f = 0.51


def not_causal(model):
    del v.find(model, "Attention")[1].input[3:]


def odd_activation(model):
    v.find(model, "Gelu")[0].attribute[0].s = b"none"


def odd_epsilon(model):
    v.find(model, "LayerNormalization")[2].attribute[0].f = 1e-6


def no_residual(model):
    last = v.find(model, "Add")[-1]
    last.op_type = "Identity"
    del last.input[0]


def no_positions(model):
    first = v.find(model, "Add")[0]
    first.op_type = "Identity"
    del first.input[1]


def head_bias(model):
    v.find(model, "Gemm")[0].input.append(v.constant(model, np.ones(len(tiny.VOCABULARY), np.float32)))


def quantised(model):
    table = v.take(model.graph.initializer, "transformer.wte.weight")
    v.node(model, "DequantizeLinear", [np.ones(table.dims, np.int8), np.float32(1)], table.name)


@pytest.mark.parametrize(
    ("edit", "says"),
    [
        (odd_scale, "layer 0, the attention"),
        (not_causal, "the attention is not causal"),
        (odd_activation, "layer 0, the activation"),
        (odd_epsilon, "different epsilons 1e-06, 1e-05"),
        (no_residual, "computes something else"),
        (no_positions, "no position embeddings"),
        (head_bias, "no place for: 'lm_head.bias'"),
        (quantised, "quantised"),
    ],
)
def test_what_is_not_gpt2_is_refused(tmp_path, graphs, edit, says):
    with pytest.raises(RefusedError, match=says):
        read(v.varied(graphs["plain"], tmp_path / "m.onnx", edit))


def test_a_model_of_another_kind(tmp_path):
    text = "<ir_version: 8, opset_import: ['' : 17]> g (float[1, 3] image) => (float[1, 3] y) { y = Relu(image) }"
    onnx.save(onnx.parser.parse_model(text.replace("''", '""')), tmp_path / "m.onnx")
    with pytest.raises(RefusedError, match=r"'image'.*not GPT-2"):
        read(tmp_path / "m.onnx")
