"""What the stored files were made from. Values come from formulas, as a random generator's stream may change."""

import ml_dtypes
import numpy as np
import onnx
from gpt2 import tiny
from onnx import helper, numpy_helper

SETTINGS = {
    "n_head": 2,
    "activation_function": "relu",
    "layer_norm_epsilon": 1e-3,
    "scale_attn_weights": False,
    "scale_attn_by_inverse_layer_idx": True,
}
TENSORS = {
    "float32": np.array([[0.1, -0.0, 1e-45], [np.nan, np.inf, -np.inf]], np.float32),
    "nan with a payload": np.array([0xFFC00001, 0x3F800000], np.uint32).view(np.float32),
    "float64": np.array([1 / 3, 1e300]),
    "float16": np.array([0.1, 65504], np.float16),
    "bfloat16": np.array([0.1, -3e38], ml_dtypes.bfloat16),
    "int64": np.array([-(2**63), 2**53 + 1]),
    "int4": np.array([-8, 7, 1], ml_dtypes.int4),
    "bool": np.array([True, False]),
    "scalar": np.array(7, np.uint8),
    "empty": np.zeros((2, 0, 3), np.float32),
    "clé": np.array(["naïve", 'a "b"\n'], object),
}
BREAKER = """
from onnx_gpt2_tools import Pass
class Breaker(Pass):
    def apply(self, model, log):
        next(node for node in model.graph if node.op_type == "Tanh").op_type = "Erf"
"""
RUNS = {"verified": ["--passes", "cleanup"], "different": ["--load", "breaker.py", "--passes", "cleanup,breaker"]}


def gpt2_weights():
    shapes = {name: array.shape for name, array in tiny.arrays(layers=1, width=4, context=6, vocabulary=10).items()}
    return {
        name: ((np.arange(np.prod(shape)) * 37 + 11 * index) % 101 / 101 - 0.5).astype(np.float32).reshape(shape)
        for index, (name, shape) in enumerate(sorted(shapes.items()))
    }


def model_holding(arrays):
    tensors = [numpy_helper.from_array(array, name) for name, array in arrays.items()]
    return helper.make_model(helper.make_graph([], "weights", [], [], tensors))


def write_run_inputs(folder):
    """The model and the pass that RUNS name."""
    text = """<ir_version: 10, opset_import: ["": 18]>
    chain (float[n, 3] x) => (float[n, 3] y) { same = Identity(x) bent = Tanh(same) y = Neg(bent) }"""
    onnx.save(onnx.parser.parse_model(text), folder / "model.onnx")
    (folder / "breaker.py").write_text(BREAKER)
