"""Small models for the tests, and a judge that uses ONNX Runtime directly."""

from collections import Counter
from dataclasses import dataclass

import build_legacy_gpt2
import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import helper, numpy_helper

from onnx_gpt2_tools import Pass, protos, transform
from onnx_gpt2_tools.ops import full_name
from onnx_gpt2_tools.passes.opset import newest_opset

ort.set_default_logger_severity(4)
legacy_gpt2 = build_legacy_gpt2.build


def skip_unless_installed(*opsets):
    if max(opsets) > newest_opset():
        pytest.skip(f"the installed ONNX Runtime ends before opset {max(opsets)}")


def model(text, opset=17, ir_version=None, domains="", **weights):
    """A model from ONNX's text form, with `weights` as further initializers."""
    skip_unless_installed(opset)
    ir_version = ir_version or helper.find_min_ir_version_for([helper.make_opsetid("", opset)])
    proto = onnx.parser.parse_model(f'<ir_version: {ir_version}, opset_import: ["" : {opset} {domains}]> g {text}')
    proto.graph.initializer.extend(numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items())
    return proto


def floats(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def inference_gpt2(layers=2, opset=12):
    passes = f"strip-dropout,opset{opset}"
    return transform(legacy_gpt2(layers, mask_batch="batch"), passes, verify=False).model


def gpt2_feed(batch=2, length=6):
    mask = np.ones((batch, length), np.int64)
    mask[0, : length // 3] = 0
    ids = np.random.default_rng(1).integers(0, build_legacy_gpt2.VOCABULARY, (batch, length))
    return {"input_ids": ids, "position_ids": np.tile(np.arange(length), (batch, 1)), "attention_mask": mask}


def session(proto, optimised=False):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    if not optimised:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_mem_reuse = False
    return ort.InferenceSession(proto.SerializeToString() if isinstance(proto, onnx.ModelProto) else proto, options)


def run(proto, feed):
    return session(proto).run(None, feed)


def assert_same_outputs(before, after, *feeds, atol=2e-5):
    for feed in feeds:
        for expected, actual in zip(run(before, feed), run(after, feed), strict=True):
            np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=atol, strict=True)


def dims_read_by(proto, op_types, feed):
    """Of the first input of each such node, in a run."""
    probed = copy(proto)
    readers = [node for node in probed.graph.node if full_name(node.op_type, node.domain) in op_types]
    del probed.graph.output[:]
    for number, node in enumerate(readers):
        probed.graph.node.append(onnx.helper.make_node("Shape", node.input[:1], [f"dims_{number}"]))
        probed.graph.output.add(name=f"dims_{number}")
    return [dims.tolist() for dims in run(probed, feed)]


def ops(proto):
    return Counter(node.op_type for node in protos.nodes(proto))


def nodes(proto, op_type):
    return [node for node in protos.nodes(proto) if node.op_type == op_type]


def value(proto, name):
    return numpy_helper.to_array(protos.constants(proto)[name])


def copy(proto):
    return onnx.ModelProto.FromString(proto.SerializeToString())


def saved(proto, path, **options):
    onnx.save(copy(proto), path, **options)
    return path


@dataclass(frozen=True)
class Edit(Pass):
    """A pass made of a function of the model."""

    function: object

    def apply(self, model, log):
        return self.function(model)

    def __str__(self):
        return "edit"


def swap_op(old, new):
    def edit(model):
        next(node for node in model.graph if node.op_type == old).op_type = new

    return Edit(edit)


def decorated():
    """A model with something at every place where a careless round trip loses it."""
    proto = model(
        """(float[N, 64] x, float[64] gain) => (float[N, 64] y) {
            [projection] t = MatMul(x, w)
            s = MatMul(t, sparse)
            g = Mul(s, gain)
            shape = Constant <value_ints: ints = []> ()
            one = Reshape(unit, shape)
            scaled = Mul(g, one)
            y = local.Twice(scaled)
        }
        <domain: "local", opset_import: ["" : 18]> Twice (a) => (b) { b = Add(a, a) }""",
        opset=18,
        ir_version=10,
        domains=', "local" : 1',
        w=floats(64, 64),
        gain=floats(64, seed=1),
        unit=np.ones(1, np.float32),
        unused=floats(3),
    )
    graph = proto.graph
    values, indices = numpy_helper.from_array(floats(3), "sparse"), numpy_helper.from_array(np.array([0, 70, 4000]))
    graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [64, 64]))
    graph.value_info.append(helper.make_tensor_value_info("t", onnx.TensorProto.FLOAT, ["N", 64]))
    graph.quantization_annotation.add(tensor_name="y").quant_parameter_tensor_names.add(key="SCALE", value="unit")
    graph.input[0].type.denotation = "TEXT"
    graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    proto.producer_name, proto.producer_version, proto.domain, proto.model_version = "maker", "1.2", "org.example", 7
    holders = [proto, graph, graph.node[0], graph.input[0], graph.output[0], graph.value_info[0], proto.functions[0]]
    for index, holder in enumerate([*holders, graph.initializer[0], graph.initializer[1]]):
        holder.doc_string = f"doc {index}"
        holder.metadata_props.add(key="key", value=f"value {index}")
    return proto


def as_text(proto):
    """Equal for protos that differ only in fields which are unset in one and empty in the other."""
    return [line for line in str(proto).splitlines() if not line.endswith(': ""')]
