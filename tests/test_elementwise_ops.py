"""Every elementwise op of the standard is known to the shape analysis, the lanes, last-token and float16.

The ops are found by running onnx's reference on each one, and not in ops/, so that a name that is missing there fails.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
from builders import copy, model, run, session
from onnx import helper
from onnx.reference import ReferenceEvaluator

from onnx_gpt2_tools import ops, transform
from onnx_gpt2_tools.graph.shapes import Shapes
from onnx_gpt2_tools.passes.opset import newest_opset
from onnx_gpt2_tools.protos.inference import declared_types

DTYPES = {"tensor(float)": "float32", "tensor(uint8)": "uint8", "tensor(bool)": "bool", "tensor(string)": "object"}
SETTINGS = {"Cast": {"to": 1}, "BitCast": {"to": 6}, "BitShift": {"direction": "LEFT"}, "Mod": {"fmod": 1}}
SETTINGS |= {"RegexFullMatch": {"pattern": "1.*"}}
# They give back their input only because the search hands them a tensor, asks for one part, or overwrites all of it.
LOOK_ALIKES = {"OptionalGetElement", "Split", "TensorScatter"}
# They magnify a rounding error or turn it into a whole step, or they soon leave float16's range, if only inside.
STAY_IN_FLOAT32 = """Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Exp Expm1 Floor Log Log1p Mean Mod Pow Reciprocal
    Round Sign Sin Sinh Softplus Sqrt Tan"""


class Op(NamedTuple):
    name: str
    since: int
    operands: tuple[str, ...]  # their dtypes
    result: str = ""

    def node(self, inputs, output):
        return helper.make_node(self.name, inputs, [output], name=self.name, **SETTINGS.get(self.name, {}))

    def alone(self, opset=None):
        names = [f"x{index}" for index in range(len(self.operands))]
        inputs = [
            helper.make_tensor_value_info(name, code(dtype), ["a", "b", "c"])
            for name, dtype in zip(names, self.operands)
        ]
        graph = helper.make_graph([self.node(names, "y")], "g", inputs, [onnx.ValueInfoProto(name="y")])
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset or self.since)], ir_version=10)


def code(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def with_operands(schema):
    """The op with its required inputs, or with two if it takes any number."""
    allowed = {kind.type_param_str: kind.allowed_type_strs for kind in schema.type_constraints}
    ports = list(schema.inputs[: schema.min_input])
    if schema.max_input > 1000:
        ports += schema.inputs[-1:]
    types = [allowed.get(port.type_str, [port.type_str]) for port in ports]
    dtypes = [next((dtype for name, dtype in DTYPES.items() if name in among), None) for among in types]
    return Op(schema.name, schema.since_version, tuple(dtypes)) if dtypes and None not in dtypes else None


def result_if_elementwise(op):
    """Its result's dtype, if entries give the same in a block as shuffled into a row, and as one by itself."""
    random = np.random.default_rng(0)
    numbers = [random.uniform(0.1, 3, (2, 3, 5)) for _ in op.operands]
    kinds = {"bool": lambda array: array > 1.5, "object": lambda array: array.astype(str).astype(object)}
    operands = [kinds.get(dtype, np.asarray)(array).astype(dtype) for array, dtype in zip(numbers, op.operands)]
    order = random.permutation(30)
    try:
        with np.errstate(all="ignore"):
            evaluator = ReferenceEvaluator(op.alone())
            [whole] = evaluator.run(None, {f"x{index}": array for index, array in enumerate(operands)})
            for picks in (order.reshape(1, 1, 30), order[:1].reshape(1, 1, 1)):
                [part] = evaluator.run(None, {f"x{index}": array.take(picks) for index, array in enumerate(operands)})
                assert (whole.shape, part.shape) == ((2, 3, 5), picks.shape)
                if whole.dtype.kind == "f":
                    np.testing.assert_allclose(part, whole.take(picks), rtol=1e-5)
                else:
                    np.testing.assert_array_equal(part, whole.take(picks))
    except Exception:  # most ops do not even run on such operands
        return None
    return "object" if whole.dtype.kind in "OU" else whole.dtype.name


@cache
def elementwise_ops():
    names = sorted({schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain} - LOOK_ALIKES)
    schemas = [onnx.defs.get_schema(name) for name in names]
    candidates = [with_operands(schema) for schema in schemas if "seed" not in schema.attributes]
    found = [op._replace(result=result_if_elementwise(op)) for op in candidates if op]
    return [op for op in found if op.result]


OPSET = min(newest_opset(), 24)


@cache
def runnable_ops():
    """Those on numbers that the installed ONNX Runtime has."""
    found = []
    for op in elementwise_ops():
        if "object" not in op.operands and onnx.defs.has(op.name, OPSET):
            try:
                session(op.alone(OPSET))
            except Exception:
                continue
            found.append(op)
    return found


def applied(op, output):
    """Nodes that apply the op to `h`, which lies between 0 and 1, or to `above`, and give floats."""
    source = "above" if op.name == "Acosh" or "uint8" in op.operands else "h"
    nodes = []
    inputs = []
    for index, dtype in enumerate(op.operands):
        inputs.append(source if dtype == "float32" else f"{op.name}_{index}")
        if dtype != "float32":
            nodes.append(helper.make_node("Cast", [source], inputs[-1:], to=code(dtype)))
    if op.name == "Div":
        inputs[1] = "one"  # a computed divisor stays in float32
    if op.result == "float32":
        return [*nodes, op.node(inputs, output)]
    return [*nodes, op.node(inputs, f"{op.name}_raw"), helper.make_node("Cast", [f"{op.name}_raw"], [output], to=1)]


def all_side_by_side(batch, chosen):
    """A layer, then each op with a layer of its own, and the sum of them all."""
    random = np.random.default_rng(0)
    weights = {name: random.uniform(0, 1 / 32, (32, 32)).astype("f") for name in ("first", "second")}
    signature = f"(float[{batch}, tokens, 32] x) => (float[{batch}, tokens, 32] logits)"
    proto = model(f"{signature} {{ h = MatMul(x, first) above = Add(h, one) }}", OPSET, **weights, one=np.float32(1))
    for op in chosen:
        proto.graph.node.extend(applied(op, f"{op.name}_result"))
        proto.graph.node.append(helper.make_node("MatMul", [f"{op.name}_result", "second"], [f"{op.name}_mixed"]))
    proto.graph.node.append(helper.make_node("Sum", [f"{op.name}_mixed" for op in chosen], ["logits"]))
    return proto


def takes_float16(op):
    return any(
        "tensor(float16)" in kind.allowed_type_strs for kind in onnx.defs.get_schema(op.name, OPSET).type_constraints
    )


def feed(rows):
    return {"x": np.random.default_rng(1).uniform(0.2, 1, (rows, 5, 32)).astype("f")}


def test_the_search_finds_what_ops_lists():
    found = {op.name for op in elementwise_ops()}
    assert found >= {"Add", "Mish", "Where", "Not", "BitShift", "IsNaN", "StringConcat"}
    standard = {name for name in ops.ELEMENTWISE if onnx.defs.has(name)}
    assert found == standard - ops.RANDOM
    assert len(runnable_ops()) > 60


def test_the_shape_analysis_knows_each():
    for op in elementwise_ops():
        editable = ir.from_proto(op.alone())
        shapes = Shapes(editable)
        operands = editable.graph.inputs[:1] if op.name == "CastLike" else editable.graph.inputs
        result = shapes[editable.graph.outputs[0]]
        assert result.dims == shapes.symbols.broadcast_shapes(*map(shapes.dims, operands)), op.name
        assert result.dtype == code(op.result), op.name


def test_dynamic_batch_follows_the_rows_through_each():
    original = all_side_by_side(1, runnable_ops())
    batched = transform(original, "dynamic-batch", verify=False).model
    assert [node.op_type for node in batched.graph.node] == [node.op_type for node in original.graph.node]
    one_by_one = np.concatenate([run(original, {"x": row[None]})[0] for row in feed(3)["x"]])
    np.testing.assert_allclose(run(batched, feed(3))[0], one_by_one, rtol=1e-5, equal_nan=False, strict=True)


def test_last_token_cuts_in_front_of_each():
    original = all_side_by_side("batch", runnable_ops())
    cut = transform(original, "last-token:axis=1", verify=False).model
    [expected] = run(original, feed(2))
    np.testing.assert_allclose(run(cut, feed(2))[0], expected[:, -1:], rtol=1e-5, equal_nan=False, strict=True)

    watched = copy(cut)
    watched.graph.output.extend(onnx.ValueInfoProto(name=f"{op.name}_result") for op in runnable_ops())
    results = run(watched, feed(2))[1:]
    assert [op.name for op, result in zip(runnable_ops(), results) if result.shape != (2, 1, 32)] == []


def test_float16_casts_around_none_but_the_risky_ones():
    on_floats = [op for op in runnable_ops() if op.result == "float32" and op.name not in ("Cast", "CastLike")]
    on_floats = [op for op in on_floats if takes_float16(op)]
    original = all_side_by_side("batch", on_floats)
    halved = transform(original, "float16:budget=0.1", inputs=[feed(8)], verify=False).model
    types = declared_types(onnx.shape_inference.infer_shapes(halved).graph)
    made = {node.name: types[node.output[0]].tensor_type.elem_type for node in halved.graph.node}
    in_float32 = {op.name for op in on_floats if made[op.name] != onnx.TensorProto.FLOAT16}
    assert in_float32 == {op.name for op in on_floats} & set(STAY_IN_FLOAT32.split())
    np.testing.assert_allclose(run(halved, feed(2))[0], run(original, feed(2))[0], rtol=0.01, equal_nan=False)
