"""The facts in ops/ agree with onnx's schemas."""

import onnx
import pytest

from onnx_gpt2_tools import ops


@pytest.mark.parametrize(
    ("op_type", "opset", "axis"),
    [
        ("Softmax", 12, 1),
        ("Softmax", 13, -1),
        ("Gather", 13, 0),
        ("LayerNormalization", 12, -1),
        ("Concat", 13, None),
        ("Relu", 13, None),
        ("Unheard", 13, None),
    ],
)
def test_default_axis(op_type, opset, axis):
    assert ops.default_axis(op_type, opset) == axis


def test_every_reduction_and_random_generator_is_listed():
    standard = {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}
    assert {name for name in standard if name.startswith("Reduce")} == ops.REDUCTIONS
    assert {name for name in standard if "seed" in onnx.defs.get_schema(name).attributes} == ops.RANDOM & standard
