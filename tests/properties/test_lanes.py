"""Along each lane that an op claims, ONNX Runtime gives for a slice of the inputs that slice of the outputs."""

import zlib
from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from builders import session
from onnx import helper
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidGraph
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as NoKernel
from properties.lane_cases import MAKERS, Draw

from onnx_gpt2_tools import ops
from onnx_gpt2_tools.passes.interface.flow.lanes import LANE_RULES, lanes
from onnx_gpt2_tools.passes.interface.flow.traced_node import TracedNode
from onnx_gpt2_tools.passes.opset import newest_opset

DRAWS = 10
DRAWS_IF_ELEMENTWISE = 2  # they all share two rules
# Random ops give other numbers in each run. The others share a rule with ops that are tried, and take long to set up.
UNTRIED = ops.RANDOM_GENERATORS | ops.named(
    "SVMClassifier SVMRegressor TreeEnsemble TreeEnsembleClassifier TreeEnsembleRegressor ZipMap", ops.ML_DOMAIN
)


class Run:
    """One node in ONNX Runtime. It also stands in for the trace of that node."""

    def __init__(self, op, call):
        domain, _, op_type = op.rpartition(".")
        self.opset = min(call.opset or newest_opset(), newest_opset())
        self.names = ["" if array is None else f"x{index}" for index, array in enumerate(call.inputs)]
        results = [f"y{index}" for index in range(call.outputs)]
        node = helper.make_node(op_type, self.names, results, domain=domain, **call.attributes)
        self.arrays = self.feed(call.inputs)
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), None)
            for name, array in self.arrays.items()
        ]
        graph = helper.make_graph([node], op, inputs, [onnx.ValueInfoProto(name=name) for name in results])
        versions = {"": self.opset, ops.RUNTIME_DOMAIN: 1, ops.ML_DOMAIN: 3}
        proto = helper.make_model(graph, opset_imports=[helper.make_opsetid(*entry) for entry in versions.items()])
        proto.ir_version = 10
        self.session = session(proto)
        self.outputs = self.on(call.inputs)
        self.arrays |= zip(results, self.outputs)
        self.traced = TracedNode(ir.serde.deserialize_graph(graph)[0], self)

    def feed(self, inputs):
        return {name: np.array(array) for name, array in zip(self.names, inputs) if name}

    def on(self, inputs):
        return self.session.run(None, self.feed(inputs))

    def dims(self, value):
        return () if value is None else self.arrays[value.name].shape

    def content(self, value):
        return self.arrays[value.name]


def assert_same(actual, expected, context):
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4, strict=True, err_msg=context)
    else:
        np.testing.assert_array_equal(actual, expected, strict=True, err_msg=context)


def check_lane(op, call, run, lane):
    length = run.outputs[0].shape[lane.result_axis]
    picks = list(range(length - 1, 0, -1)) or [0]  # fewer, and in another order
    inputs = list(call.inputs)
    for index, axis in lane.inputs.items():
        if run.traced.has_input(index) and axis >= 0 and inputs[index].shape[axis] != 1:
            inputs[index] = inputs[index].take(picks, axis)
    if run.traced.has_input(sizes := ops.RESULT_DIMS_INPUT.get(op, len(inputs))):  # the lane's user must restate them
        inputs[sizes] = inputs[sizes].copy()
        inputs[sizes][lane.result_axis] = len(picks)
    for actual, whole, axis in zip(run.on(inputs), run.outputs, lane.outputs):
        assert_same(actual, whole.take(picks, axis), f"{lane} of {call}")


def check_extra_axis(op, call, run, lane):
    """The inputs on the lane are stacked with other ones. The axes that the node names come one later."""
    traced = run.traced
    others = list(call.inputs)
    stacked = list(call.inputs)
    for index, axis in lane.inputs.items():
        is_scale_of_norm = op in ops.LAYER_NORMS and index > 0  # which older runtimes do not broadcast
        if traced.has_input(index) and not is_scale_of_norm:
            given = np.asarray(call.inputs[index])
            others[index] = np.flip(given)
            stacked[index] = np.stack([given, others[index]]).reshape(2, *[1] * (-axis - 1), *given.shape)
    attributes = dict(call.attributes)
    if op == "Transpose":
        attributes["perm"] = [0, *(axis + 1 for axis in traced.permutation())]
    elif op in ops.REDUCTIONS and (axes := [axis + 1 for axis in traced.reduced_axes()]):
        if "axes" in attributes:
            attributes["axes"] = axes
        else:
            stacked[1] = np.array(axes)
    elif 0 in lane.inputs and ("axis" in attributes or ops.default_axis(op, run.opset) is not None):
        attributes["axis"] = traced.axis() + 1
    together = Run(op, replace(call, inputs=stacked, attributes=attributes)).outputs
    for actual, first, second in zip(together, run.outputs, run.on(others)):
        assert_same(actual, np.stack([first, second]), f"{lane} of {call}")


def first_run(op, call):
    if op.isalnum() and not onnx.defs.has(op, min(call.opset or 99, newest_opset())) and "Simplified" not in op:
        pytest.skip("the installed onnx or ONNX Runtime ends before this op")
    try:
        return Run(op, call)
    except (NoKernel, InvalidGraph) as error:
        if isinstance(error, NoKernel) or "No Op registered" in str(error):
            pytest.skip("ONNX Runtime has no kernel for it")
        raise


@pytest.mark.parametrize("op", sorted(LANE_RULES.keys() - UNTRIED))
def test_an_op_works_slice_by_slice_along_its_lanes(op):
    draw = Draw(zlib.crc32(op.encode()))
    checked = 0
    for _ in range(DRAWS_IF_ELEMENTWISE if op in ops.ELEMENTWISE else DRAWS):
        call = MAKERS[op](draw, op)
        run = first_run(op, call)
        for lane in lanes(run.traced):
            check = check_extra_axis if lane.result_axis < 0 else check_lane
            check(op, call, run, lane)
            checked += 1
    assert checked
