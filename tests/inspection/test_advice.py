"""What `inspect` advises works when pasted, and does what it says."""

import shlex

import numpy as np
import onnx
import pytest
from builders import floats, inference_gpt2, legacy_gpt2, model, nodes, ops, saved
from onnx import helper

from onnx_gpt2_tools import inspect_model, protos, transform
from onnx_gpt2_tools.inspection.architecture import recognise

ATTENTION = """kt = Transpose <perm = [0, 1, 3, 2]> (x)
    scores = MatMul(x, kt)
    p = Softmax <axis = -1> (scores)
    mixed = MatMul(p, x)"""
GELU = "a = Div(x, root) b = Erf(a) c = Add(b, one) d = Mul(x, c) gelu = Mul(d, half)"
NUMBERS = {"root": np.float32(2**0.5), "one": np.float32(1), "half": np.float32(0.5)}


def block(body, opset=14, kind="float", **weights):
    return model(f"({kind}[B, 2, T, 4] x) => ({kind}[B, 2, T, 4] y) {{ {body} }}", opset, **weights)


def texts(found):
    return {finding["kind"]: finding["text"] for finding in found["findings"]}


@pytest.fixture
def pasted(tmp_path, command):
    """The opset and the ops of the model that the advised command makes, in a newer opset if one is offered."""

    def paste(proto):
        found = inspect_model(saved(proto, tmp_path / "model.onnx"))
        newer = [offer["command"] for offer in found["offers"] if offer["kind"] == "newer-opset"]
        words = shlex.split(newer[0] if newer else found["command"])
        result = command(*words[1:], "-o", tmp_path / "out.onnx")
        assert result.exit_code == 0, result.stderr
        assert inspect_model(tmp_path / "out.onnx")["command"] is None
        made = onnx.load(tmp_path / "out.onnx")
        return protos.opset(made), ops(made)

    return paste


def test_the_counts_are_those_that_fuse_makes(pasted):
    _, made = pasted(inference_gpt2())
    found = inspect_model(inference_gpt2())
    assert (made["Attention"], made["Gelu"], made["LayerNormalization"]) == (2, 2, 5)
    assert texts(found)["fusable-formula"].startswith("5 x LayerNormalization")
    assert found["offers"][0]["text"].startswith("2 x Attention and 2 x Gelu can be fused in opset 23")
    assert texts(inspect_model(inference_gpt2(opset=23)))["fusable-attention"].startswith("2 x")


def test_an_opset_that_the_runtime_cannot_run_is_not_advised(pasted):
    noise = "noise = RandomNormalLike <seed = 1.0> (x)"
    proto = block(f"{ATTENTION} {GELU} {noise} y = Sum(mixed, gelu, noise)", **NUMBERS)
    opset, made = pasted(proto)
    assert (opset, made["Gelu"]) == (20, 1)
    assert "RandomNormalLike" in texts(inspect_model(proto))["unfusable-attention"]


@pytest.mark.parametrize(("opset", "expected"), [(14, 20), (21, 21)])
def test_the_opset_rises_only_as_far_as_a_fusion_needs(pasted, opset, expected):
    near_miss = ATTENTION.replace("axis = -1", "axis = 2")
    reached, made = pasted(block(f"{near_miss} {GELU} y = Add(mixed, gelu)", opset, **NUMBERS))
    assert (reached, made["Gelu"]) == (expected, 1)


@pytest.mark.parametrize("opset", [23, 25])
def test_attention_is_fused_from_a_late_opset(pasted, opset):
    assert pasted(block(f"{ATTENTION} y = Neg(mixed)", opset))[1]["Attention"] == 1


@pytest.mark.parametrize(
    ("body", "kind", "says"),
    [
        (f"{ATTENTION} total = ReduceSum(p) y = Add(mixed, total)", "float", "used elsewhere"),
        (f"{ATTENTION} y = Neg(mixed)", "double", "float32 or float16"),
    ],
)
def test_fuse_is_not_advised_where_it_would_fuse_nothing(body, kind, says):
    found = inspect_model(block(body, kind=kind))
    assert found["command"] is None
    assert says in texts(found)["unfusable-attention"]


def test_a_pass_that_would_refuse_is_left_out():
    proto = legacy_gpt2()
    ratio = protos.constants(proto)[nodes(proto, "TrainableDropout")[0].input[1]]
    ratio.CopyFrom(onnx.numpy_helper.from_array(np.float32(7), ratio.name))
    found = inspect_model(proto)
    assert "dropout" not in found["command"].split()[-1].split(",")
    assert "has the ratio" in texts(found)["legacy-op"]


def test_nothing_is_advised_for_a_model_that_cannot_be_edited():
    proto = inference_gpt2()
    proto.training_info.add()
    proto.graph.initializer.append(onnx.numpy_helper.from_array(floats(3), "spare"))
    found = inspect_model(proto)
    assert found["command"] is None and "training_info" in texts(found)["dead-weight"]


def test_what_cleanup_keeps_is_not_reported():
    table = floats(128, 4)
    head = table.T.copy()
    head[0, 1] += 1  # in a row that a sample would skip
    text = "(int64[T] ids) => (float[T, 128] y) { rows = Gather(table, ids) y = MatMul(rows, head) }"
    proto = model(text, table=table, head=head, step=np.float32(2))
    proto.graph.quantization_annotation.add(tensor_name="y").quant_parameter_tensor_names.add(key="SCALE", value="step")
    assert len(transform(proto, "cleanup").model.graph.initializer) == 3
    assert inspect_model(proto)["findings"] == []


def encoder(embedding=8, projected=8, tail="y = Identity(mixed)", quantised=False):
    """One layer with three tables and heads of size 4."""
    tables = {"words": floats(50, embedding), "places": floats(20, embedding), "kinds": floats(2, embedding)}
    lookups = " ".join(f"{name}_rows = Gather({name}, ids)" for name in tables)
    weights = {"up": floats(embedding, 8), "wq": floats(8, projected), "split": np.array([0, 0, -1, 4])}
    if quantised:
        lookups = lookups.replace("words_rows = Gather(words, ids)", "stored = Gather(words, ids)")
        lookups += " words_rows = DequantizeLinear(stored, step) wq = DequantizeLinear(wq8, step)"
        tables["words"] = tables["words"].astype(np.int8)
        weights |= {"wq8": weights.pop("wq").astype(np.int8), "step": np.float32(0.1)}
    text = f"""(int64[B, T] ids) => (float[B, H, T, 4] y) {{ {lookups}
        rows = Sum(words_rows, places_rows, kinds_rows) hidden = MatMul(rows, up) q = MatMul(hidden, wq)
        heads = Reshape(q, split) x = Transpose <perm = [0, 2, 1, 3]> (heads) {ATTENTION} {tail} }}"""
    return model(text, **tables, **weights)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {"name": "BERT", "heads": 2}),
        ({"quantised": True}, {"name": "BERT", "heads": 2}),
        ({"embedding": 4}, {"name": "transformer", "heads": 2}),  # as in ALBERT
        ({"projected": 16}, {"name": "transformer"}),  # as in Gemma
    ],
)
def test_the_width_is_that_of_the_layers(options, expected):
    assert inspect_model(encoder(**options))["architecture"] == {"layers": 1, "width": 8, "vocabulary": 50} | expected


@pytest.mark.parametrize(
    ("added", "expected"), [(["Conv", "ConvTranspose"], {"convolutions": 2}), (["LSTM"], {"recurrent": 1})]
)
def test_attention_among_other_layers_is_no_plain_transformer(added, expected):
    proto = encoder()
    for op_type in added:
        proto.graph.node.append(helper.make_node(op_type, ["hidden", "up"], [op_type]))
    assert inspect_model(proto)["architecture"] == {"name": "hybrid", "layers": 1} | expected


def test_the_width_is_found_behind_a_product_whose_weight_is_not_its_second_input():
    proto = encoder()
    [projection] = [node for node in proto.graph.node if node.output == ["q"]]
    projection.op_type = "QLinearMatMul"
    projection.input[:] = ["hidden", "split", "split", "wq", "split", "split", "split", "split"]
    assert recognise(proto) == recognise(encoder()) and recognise(proto)["width"] == 8


def test_fusing_does_not_change_the_architecture():
    fused = transform(encoder(), "opset23,fuse", verify=False).model
    assert ops(fused)["Attention"] == 1
    assert inspect_model(fused)["architecture"] == inspect_model(encoder())["architecture"]


def test_the_runtimes_own_ops_are_not_custom():
    body = "n = SimplifiedLayerNormalization(x, g) y = com.microsoft.FastGelu(n)"
    proto = model(f"(float[N, 4] x) => (float[N, 4] y) {{ {body} }}", domains=', "com.microsoft" : 1', g=floats(4))
    assert inspect_model(proto)["findings"] == []
    proto.graph.node[1].op_type = "Homemade"
    assert "com.microsoft.Homemade" in texts(inspect_model(proto))["unknown-op"]


def test_a_command_asks_for_the_feed_that_it_needs(tmp_path, command, monkeypatch):
    text = "(string[N] x) => (float[N] y) { same = Identity(x) n = Cast<to=7>(same) at = Sub(n, key) y = Gather(table, at) }"
    found = inspect_model(saved(model(text, key=[104729], table=floats(3)), tmp_path / "model.onnx"))
    assert "none of the generated feeds" in texts(found)["no-feed"]
    monkeypatch.chdir(tmp_path)
    np.savez("FEED.npz", x=np.array(["104730"]))
    assert command(*shlex.split(found["command"])[1:]).exit_code == 0


def test_no_command_is_given_for_a_model_that_does_not_load():
    found = inspect_model(model("(double[N] x) => (double[N] y) { same = Identity(x) y = Atanh(same) }"))
    assert found["command"] is None and "Atanh" in texts(found)["does-not-load"]
