"""Builds legacy_gpt2.onnx: a two-layer GPT-2 with random weights, in the style of a 2020 training graph.

It is at opset 10, holds TrainableDropout nodes appended out of order, and pins its mask's batch to 1.

    python examples/build_legacy_gpt2.py [OUT.onnx]
"""

import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

VOCABULARY, CONTEXT, WIDTH, HEADS = 97, 32, 16, 2


class Writer:
    """Writes nodes as the TorchScript exporter did, with a Shape chain for every size."""

    def __init__(self, seed):
        self.nodes, self.appended, self.weights = [], [], []
        self.random = np.random.default_rng(seed)

    def op(self, op_type, *inputs, outputs=1, into=None, **attributes):
        inputs = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        name = f"{op_type}_{len(self.nodes) + len(self.appended)}"
        names = [f"{name}_out{index}" for index in range(outputs)]
        (self.nodes if into is None else into).append(helper.make_node(op_type, inputs, names, name, **attributes))
        return names[0] if outputs == 1 else names

    def constant(self, value):
        array = np.asarray(value)
        return self.op("Constant", value=numpy_helper.from_array(array.astype("f") if array.dtype == "d" else array))

    def weight(self, name, *shape, mean=0.0):
        return self.stored(name, self.random.normal(mean, 0.25, shape).astype("f"))

    def stored(self, name, array):
        self.weights.append(numpy_helper.from_array(array, name))
        return name

    def size(self, x, axis):
        return self.op("Gather", self.op("Shape", x), axis, axis=0)

    def vector(self, *sizes):
        return self.op("Concat", *(self.op("Unsqueeze", size, axes=[0]) for size in sizes), axis=0)

    def reshape(self, x, like, *last):
        return self.op("Reshape", x, self.vector(self.size(like, 0), self.size(like, 1), *last))

    def dropout(self, x):
        return self.op("TrainableDropout", x, [0.1], outputs=2, into=self.appended)[0]

    def linear(self, x, name, rows, columns):
        weights = self.weight(f"{name}.weight", rows, columns), self.weight(f"{name}.bias", columns)
        return self.reshape(self.op("Gemm", self.op("Reshape", x, self.vector(-1, rows)), *weights), x, columns)

    def layer_norm(self, x, name):
        op = self.op
        centred = op("Sub", x, op("ReduceMean", x, axes=[-1]))
        deviation = op("Sqrt", op("Add", op("ReduceMean", op("Pow", centred, 2.0), axes=[-1]), 1e-5))
        scaled = op("Mul", op("Div", centred, deviation), self.weight(f"{name}.weight", WIDTH, mean=1))
        return op("Add", scaled, self.weight(f"{name}.bias", WIDTH))

    def gelu(self, x):
        op = self.op
        inner = op("Mul", op("Add", x, op("Mul", op("Pow", x, 3.0), 0.044715)), np.sqrt(2 / np.pi))
        return op("Mul", op("Mul", x, 0.5), op("Add", op("Tanh", inner), 1.0))

    def attention(self, x, padding, name):
        op = self.op
        parts = op("Split", self.linear(x, f"{name}.c_attn", WIDTH, 3 * WIDTH), outputs=3, axis=2, split=[WIDTH] * 3)
        q, k, v = (
            op("Transpose", self.reshape(part, part, HEADS, WIDTH // HEADS), perm=perm)
            for part, perm in zip(parts, ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]))
        )
        scores = op("Div", op("MatMul", q, k), np.sqrt(WIDTH // HEADS))
        queries, keys = self.size(scores, 2), self.size(scores, 3)
        table = self.stored(f"{name}.bias", np.tri(CONTEXT, dtype=bool)[None, None])
        rows = op("Slice", table, self.vector(op("Sub", keys, queries)), self.vector(keys), [2])
        scores = op("Where", op("Slice", rows, [0], self.vector(keys), [3]), scores, np.finfo("f").min)
        weights = self.dropout(op("Softmax", op("Add", scores, padding), axis=3))
        mixed = op("Transpose", op("MatMul", weights, v), perm=[0, 2, 1, 3])
        return self.dropout(self.linear(self.reshape(mixed, mixed, WIDTH), f"{name}.c_proj", WIDTH, WIDTH))


def build(layers=2, mask_batch=1, seed=0):
    writer = Writer(seed)
    op = writer.op
    mask = op("Cast", op("Unsqueeze", "attention_mask", axes=[1, 2]), to=TensorProto.FLOAT)
    padding = op("Mul", op("Sub", 1.0, mask), np.finfo("f").min)
    wte, wpe = writer.weight("wte.weight", VOCABULARY, WIDTH), writer.weight("wpe.weight", CONTEXT, WIDTH)
    x = writer.dropout(op("Add", op("Gather", wte, "input_ids"), op("Gather", wpe, "position_ids")))
    for name in (f"h.{layer}" for layer in range(layers)):
        x = op("Add", x, writer.attention(writer.layer_norm(x, f"{name}.ln_1"), padding, f"{name}.attn"))
        hidden = writer.gelu(writer.linear(writer.layer_norm(x, f"{name}.ln_2"), f"{name}.mlp.c_fc", WIDTH, 4 * WIDTH))
        x = op("Add", x, writer.dropout(writer.linear(hidden, f"{name}.mlp.c_proj", 4 * WIDTH, WIDTH)))
    op("MatMul", writer.layer_norm(x, "ln_f"), op("Transpose", wte, perm=[1, 0]))
    writer.nodes[-1].output[0] = "logits"
    batches = {"input_ids": "batch", "position_ids": "batch", "attention_mask": mask_batch}
    graph = helper.make_graph(
        writer.nodes + writer.appended,
        "gpt2",
        [
            helper.make_tensor_value_info(name, TensorProto.INT64, [batch, "sequence"])
            for name, batch in batches.items()
        ],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", "sequence", VOCABULARY])],
        writer.weights,
    )
    return helper.make_model(graph, ir_version=5, opset_imports=[helper.make_opsetid("", 10)], producer_name="example")


if __name__ == "__main__":
    onnx.save(build(), sys.argv[1] if sys.argv[1:] else Path(__file__).with_name("legacy_gpt2.onnx"))
