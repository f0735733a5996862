"""The shape analysis, held to what ONNX Runtime gives."""

import math
import random

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from builders import copy, floats, gpt2_feed, inference_gpt2, model, session
from random_graphs import RandomGraph, feeds

from onnx_gpt2_tools.graph import layer_rules
from onnx_gpt2_tools.graph.polynomial import terms
from onnx_gpt2_tools.graph.shapes import Shapes
from onnx_gpt2_tools.graph.values import all_nodes, defined_values


def analysed(proto):
    editable = ir.from_proto(copy(proto))
    shapes = Shapes(editable)
    values = [*defined_values(editable.graph), *(value for node in all_nodes(editable) for value in node.outputs)]
    return {value.name: shapes[value] for value in values}


def check_against_runtime(proto, feed):
    """Each symbol must take one size throughout the run. Returns how many dims that decided."""
    known, tapped = analysed(proto), copy(proto)
    del tapped.graph.output[:]
    tapped.graph.output.extend(onnx.ValueInfoProto(name=name) for node in proto.graph.node for name in node.output)
    try:
        arrays = feed | dict(zip((info.name for info in tapped.graph.output), session(tapped).run(None, feed)))
    except Exception:  # only feeds that the model runs on count
        return 0
    sizes, pairs = {}, []
    for name, array in arrays.items():
        found = known[name]
        assert found.dtype is None or found.dtype.numpy() == array.dtype, name
        if found.dims is not None:
            pairs += [(name, *pair) for pair in zip(found.dims, array.shape, strict=True)]
        if found.content is not None:
            pairs += [(name, *pair) for pair in zip(found.content.flat, array.flat, strict=True)]
    for _, dim, size in pairs:
        if len(terms(dim)) == 1 and len(key := next(iter(terms(dim)))) == 1 and terms(dim)[key] == 1:
            sizes.setdefault(key[0], int(size))
    decided = [pair for pair in pairs if all(symbol in sizes for key in terms(pair[1]) for symbol in key)]
    for name, dim, size in decided:
        assert sum(factor * math.prod(map(sizes.get, key)) for key, factor in terms(dim).items()) == size, name
    return len(decided)


@pytest.mark.parametrize("seed", range(120))
def test_every_inferred_dim_is_what_the_runtime_gives(seed):
    proto = RandomGraph(seed).model()
    if not sum(check_against_runtime(proto, feed) for feed in feeds()):
        pytest.skip("the graph runs on no feed")


def test_gpt2s_dims_are_what_the_runtime_gives():
    assert check_against_runtime(inference_gpt2(), gpt2_feed(3, 7)) > 500


def test_dims_that_share_a_name_are_not_equal_and_declared_inner_shapes_are_not_trusted():
    known = analysed(
        model("(float[N] a, float[N] b) => (float[7] y) <float[5] r> { r = Relu(a) y = Concat<axis=0>(r, b) }")
    )
    assert known["a"].dims == known["r"].dims != known["b"].dims
    assert known["y"].dims == (known["a"].dims[0] + known["b"].dims[0],)


def test_it_sees_through_calls_scans_and_sequences():
    known = analysed(
        model(
            """(float[T, 3] x, float[3] zero) => (float[] y) {
                turned = local.Turn<order = [1, 0]>(x)
                total, rows = Scan<num_scan_inputs = 1, body = step (old, row) => (new, out) { new = Add(old, row) out = Neg(row) }>(zero, x)
                parts = SplitToSequence<axis = 1>(x)
                first = Constant<value_int = 0>()
                y = SequenceAt(parts, first)
            }
            <domain: "local", opset_import: ["" : 17]> Turn <order> (a) => (b) { b = Transpose<perm: ints = @order>(a) }""",
            domains=', "local" : 1',
        )
    )
    assert known["turned"].dims == known["x"].dims[::-1]
    assert (known["new"].dims, known["total"].dims, len(known["rows"].dims)) == ((3,), (3,), 2)
    assert (known["y"].dtype, known["y"].dims[1]) == (ir.DataType.FLOAT, 1)


@pytest.mark.parametrize(
    "call",
    [
        "PRelu",
        *(f'Einsum<equation = "{text}">' for text in ["ij,ij->ji", "i...,i...->...i", "...j, ...j", "kj,bj", "ij,ij"]),
    ],
)
@pytest.mark.parametrize("rows", [1, "M"])
def test_a_first_operand_of_one_row_is_broadcast(call, rows):
    proto = model(f"(float[{rows}, 3] a, float[N, 3] b) => (float[] y) {{ y = {call}(a, b) }}")
    assert analysed(proto)["y"].dims is not None
    assert check_against_runtime(proto, {"a": floats(1, 3), "b": floats(2, 3)})


@pytest.mark.parametrize("declared, rank", [("", None), ("?, ?, ?", 4)])
def test_the_rank_of_a_loops_stack_holds_after_no_turn(declared, rank):
    proto = model(
        f"""(float[N, 3] x, int64 n) => (float[] y) {{
            y = Loop<body = turn (int64 i, bool c) => (bool d, float[{declared}] row) {{ d = Identity(c) axes = Div(one, one) row = Unsqueeze(x, axes) }}>(n, "")
        }}""",
        one=[1],
    )
    assert all(check_against_runtime(proto, {"x": floats(2, 3), "n": np.array(turns)}) for turns in (0, 2))
    dims = analysed(proto)["y"].dims
    assert (dims and len(dims)) == rank


def test_a_long_chain_of_ifs_does_not_exhaust_the_stack():
    steps = " ".join(
        f"v{n + 1} = If<then_branch = t () => (a{n}) {{ a{n} = Neg(v{n}) }}, else_branch = e () => (b{n}) {{ b{n} = Abs(v{n}) }}>(c)"
        for n in range(1200)
    )
    editable = ir.from_proto(model(f"(float[4] v0, bool c) => (float[] v1200) {{ {steps} }}"))
    assert Shapes(editable).dims(editable.graph.outputs[0]) == (4,)


@pytest.mark.parametrize("op_type", sorted(name for name in layer_rules.RULES if onnx.defs.has(name)))
def test_a_node_that_cannot_run_is_no_error(op_type):
    """A branch that is never taken may hold any node."""
    chance = random.Random(op_type)
    operands = [
        "scalar",
        "vector",
        "matrix",
        "cube",
        "tall",
        "zero",
        "minus",
        "pair",
        "wild",
        "none",
        "shape",
        "free",
        "",
    ]
    weights = {
        "zero": 0,
        "minus": [-1],
        "pair": [0, 0],
        "wild": [7, -9, 2],
        "none": ir.tensor([], ir.DataType.INT64).numpy(),
    }
    for _ in range(150):
        opset = chance.choice([9, 13, 18, 23])
        proto = model(
            "(float scalar, float[N] vector, float[2, 3] matrix, float[N, 1, 4] cube, float[N, 2, M, 4] tall, float[] free) => (float[] y) { shape = Shape(cube) }",
            opset,
            **weights,
        )
        declared = onnx.defs.get_schema(op_type, opset).attributes if onnx.defs.has(op_type, opset) else {}
        numbers = {
            "INT": lambda: chance.randrange(-4, 9),
            "INTS": lambda: [chance.randrange(-3, 5) for _ in range(chance.randint(1, 3))],
        }
        attributes = {
            name: numbers[kind.type.name]()
            for name, kind in declared.items()
            if kind.type.name in numbers and chance.random() < 0.7
        }
        proto.graph.node.append(
            onnx.helper.make_node(op_type, chance.choices(operands, k=chance.randint(1, 5)), ["y"], **attributes)
        )
        assert "y" in analysed(proto)


def test_a_bug_in_a_rule_is_not_swallowed(monkeypatch):
    monkeypatch.setitem(layer_rules.RULES, "Relu", lambda view, data: data.dims[5])
    with pytest.raises(IndexError):
        analysed(model("(float[3] x) => (float[3] y) { y = Relu(x) }"))
