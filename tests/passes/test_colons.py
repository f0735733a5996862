"""Names with colons, as TensorFlow's and PyTorch's exporters write them, in the options of passes."""

import pytest
from builders import model

from onnx_gpt2_tools import protos, transform
from onnx_gpt2_tools.passes.registry import parse


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("static-shapes:a:0.0=2:b:0.1=3:n=4", {"sizes": {"a:0.0": 2, "b:0.1": 3, "n": 4}}),
        ("static-shapes:0.0=1:0.1=3:x::y.0=2:a:b.0=5", {"sizes": {"0.0": 1, "0.1": 3, "x::y.0": 2, "a:b.0": 5}}),
        ("rename:a:0=x:b:0=y:0:c=z", {"names": {"a:0": "x", "b:0": "y:0", "c": "z"}}),
        ("rename:0=x:1=y:onnx::Add_1=z", {"names": {"0": "x", "1": "y", "onnx::Add_1": "z"}}),
        ("cut:inputs=a:0+onnx::Add_1:outputs=b:0", {"inputs": ("a:0", "onnx::Add_1"), "outputs": ("b:0",)}),
    ],
)
def test_where_an_option_ends(text, expected):
    [pass_] = parse(text)
    assert vars(pass_) == expected and parse(str(pass_)) == [pass_]


def test_such_an_input_is_pinned():
    proto = model("(float[N, 4] x) => (float[N, 4] y) { y = Relu(x) }")
    proto.graph.input[0].name = proto.graph.node[0].input[0] = "input:0"
    assert protos.dims(transform(proto, "static-shapes:input:0.0=2").model.graph.input[0].type) == [2, 4]
