"""Values that the verifier gives one number are never tested, so they must be equal in ONNX Runtime."""

import random
from collections import defaultdict

import numpy as np
import onnx
import pytest
from builders import floats, model, run, saved

from onnx_gpt2_tools.runtime.session import Runtime
from onnx_gpt2_tools.storage import reading
from onnx_gpt2_tools.storage.snapshot import Snapshot
from onnx_gpt2_tools.verification import soundness
from onnx_gpt2_tools.verification.changes.fingerprints import fingerprints, paired
from onnx_gpt2_tools.verification.changes.matching import Matcher, Sides
from onnx_gpt2_tools.verification.circuit import Circuit

F = np.float32
CUBE = "float[3, 3, 3]"
BRANCHES = f"If(%s) <then_branch = t() => ({CUBE} {{y}}p) {{{{ {{y}}p = %s }}}}, else_branch = e() => ({CUBE} {{y}}q) {{{{ {{y}}q = %s }}}}>"
# Many are one small step apart, and some are two ways to write one thing.
FORMS = [f"{op}({{a}}, {{b}})" for op in ("Add", "Sub", "Mul", "Div", "MatMul", "PRelu")]
FORMS += [f"Mul({{a}}, {name})" for name in ("row", "column", "same_row", "other_row")]
FORMS += ["Identity({a})", "Softmax({a})", "Softmax<axis = 1>({a})", "Softmax<axis = -1>({a})"]
FORMS += ["LeakyRelu({a})", "LeakyRelu<alpha = 0.01>({a})", "LeakyRelu<alpha = 0.02>({a})", "Elu<alpha = 0.02>({a})"]
FORMS += ["Transpose<perm = [0, 2, 1]>({a})", "Transpose<perm = [1, 0, 2]>({a})"]
FORMS += ["Clip({a}, half)", 'Clip({a}, half, "")', 'Clip({a}, "", half)']
FORMS += [BRANCHES % fill for fill in (("yes", "Neg({a})", "Abs({b})"), ("no", "Neg({a})", "Abs({b})"))]
FORMS += [BRANCHES % fill for fill in (("yes", "Abs({b})", "Neg({a})"), ("no", "Neg({a})", "Neg({b})"))]
WEIGHTS = {"row": F([[1, 2, 3]]), "column": F([[1], [2], [3]]), "same_row": F([[1, 2, 3]]), "other_row": F([[1, 2, 4]])}
WEIGHTS |= {"half": F(0.5), "yes": True, "no": False}


def random_graph(seed, opset):
    """All its values are outputs."""
    chooser = random.Random(seed)
    names = ["x", "z"]
    lines = []
    for number in range(150):
        a, b = (chooser.choice(names[: chooser.choice([2, 2, 6, len(names)])]) for _ in range(2))
        lines.append(f"v{number} = " + chooser.choice(FORMS).format(a=a, b=b, y=f"v{number}"))
        names.append(f"v{number}")
    outputs = ", ".join(f"{CUBE} {name}" for name in names[2:])
    return model(f"({CUBE} x, {CUBE} z) => ({outputs}) {{ {' '.join(lines)} }}", opset, **WEIGHTS)


def numbers(old, new):
    """Of the values of two snapshots, with nothing taken on trust."""
    old, new = Circuit(old), Circuit(new)
    match = Matcher(Sides(old, new, {name: name for name in new.inputs}, {})).match({})
    return match.old.values, match.new.values


def are_identical(old, new):
    old_numbers, new_numbers = numbers(old, new)
    return old_numbers["y"] == new_numbers["y"]


@pytest.mark.parametrize("seed", range(8))
def test_values_with_one_number_are_equal(seed):
    protos = [random_graph(2 * seed, 17), random_graph(2 * seed + 1, 12 if seed % 2 else 17)]
    feed = {"x": floats(3, 3, 3), "z": floats(3, 3, 3, seed=1)}
    by_number = defaultdict(list)
    for proto, numbered in zip(protos, numbers(*map(Snapshot, protos))):
        for info, value in zip(proto.graph.output, run(proto, feed)):
            by_number[numbered[info.name]].append(value)
    assert sum(len(values) > 1 for values in by_number.values()) > 20
    for first, *others in by_number.values():
        for other in others:
            np.testing.assert_array_equal(other, first, strict=True)


@pytest.mark.parametrize("storage", ["in memory", "in two files", "in one file"])
@pytest.mark.parametrize("place", [0, 64, 5000, -1, None])
def test_weights_are_identical_only_if_every_value_is(storage, place, tmp_path):
    weight = floats(96, 96)
    other = weight.copy()
    if place is not None:
        other.flat[place] = np.nextafter(other.flat[place], F(9))
    text = "(float[N, 96] x) => (float[N, 96] y) { y = MatMul(x, %s) }"
    protos = [model(text % name, first=weight, second=other) for name in ("first", "second")]
    if storage == "in memory":
        old, new = map(Snapshot, protos)
    else:
        old, new = (reading.load(saved(proto, tmp_path / f"{index}.onnx")) for index, proto in enumerate(protos))
        assert old.range(old.proto.graph.initializer[0]) is not None
    if storage == "in one file":
        new = old.copy()
        new.proto.graph.node[0].input[1] = "second"
    assert are_identical(old, new) == (place is None)


LOOP = """y = Loop(turns, "", x) <body = b(int64 i, bool go, float[2, 3, 4] s) => (bool on, float[2, 3, 4] t) {
    on = Identity(go)
    t = Loop(turns, "", x) <body = c(int64 j, bool go2, float[2, 3, 4] u) => (bool on2, float[2, 3, 4] v) { on2 = Identity(go2) v = Add(u, %s) }>
}>"""
STATES = """y, z = Loop(turns, "", x, zero) <body = b(int64 i, bool go, s, r) => (bool on, t, q) {
    on = Identity(go)   t = Neg(%s)   q = Abs(x)
}>"""
# Two bodies, each with its opset, and whether they are identical.
PAIRS = {
    "axes that became an input": (("y = Unsqueeze<axes = [1]>(x)", 11), ("y = Unsqueeze(x, one)", 13), True),
    "other axes as an input": (("y = Unsqueeze<axes = [0]>(x)", 11), ("y = Unsqueeze(x, one)", 13), False),
    "an op that changed its meaning": (("y = Softmax<axis = 1>(x)", 11), ("y = Softmax<axis = 1>(x)", 13), False),
    "an op that kept it": (("y = Relu(x)", 11), ("y = Relu(x)", 17), True),
    "two outputs of a node": (("y, r = Split(x)", 17), ("r, y = Split(x)", 17), False),
    "two numbers of outputs": (("y, r = Split<axis = 2>(x)", 17), ("y, r, s, t = Split<axis = 2>(x)", 17), False),
    "the arguments of two loops": ((LOOP % "s", 17), (LOOP % "u", 17), False),
    "two states of one loop": ((STATES % "s", 17), (STATES % "r", 17), False),
    "a standard sum": (("y = Add(x, zero)", 17), ("y = Add(zero, x)", 17), True),
    "a sum of another domain": (("y = mine.Add(x, zero)", 17), ("y = mine.Add(zero, x)", 17), False),
    "a copy of another domain": (("y = mine.Identity(x)", 17), ("y = Identity(x)", 17), False),
    "equal bytes of two types": (("y = Identity(zero)", 17), ("y = Identity(whole_zero)", 17), False),
}


@pytest.mark.parametrize("name", PAIRS)
def test_what_counts_as_identical(name):
    *bodies, expected = PAIRS[name]
    constants = {"one": [1], "turns": 2, "zero": F(0), "whole_zero": np.int32(0)}
    protos = (
        model(f"(float[2, 3, 4] x) => (y) {{ {body} }}", opset, domains=', "mine" : 1', **constants)
        for body, opset in bodies
    )
    assert are_identical(*map(Snapshot, protos)) == expected


def test_inputs_with_other_defaults_are_not_identical():
    old, new = (model("(float x) => (float y) { y = Neg(x) }", x=F(default)) for default in (1, 2))
    assert not are_identical(Snapshot(old), Snapshot(new))


def test_an_op_whose_defaults_changed_is_known_to_have_changed_its_meaning():
    """Attributes that equal their defaults are left out of a node's number."""
    defaults = defaultdict(set)
    for schema in onnx.defs.get_all_schemas_with_history():
        if not schema.domain and 7 <= schema.since_version <= soundness.LAST_KNOWN_OPSET:
            for name, attribute in schema.attributes.items():
                defaults[schema.name, name].add(attribute.default_value.SerializeToString())
    changed = {op for (op, _), values in defaults.items() if len(values) > 1}
    assert "Softmax" in changed and changed <= soundness.CHANGED_MEANING


def test_fingerprints_pair_equal_values_whatever_their_names():
    text = "(float[4, 6] x) => (y) { %s y = Sum(a, b, c) }"
    old = model(text % "a = Add(x, x) b = Tanh(x) c = Neg(x)")
    new = model(text % "b = Mul(x, two) a = Tanh(x) c = Abs(x)", two=F(2))
    with Runtime() as runtime:
        prints = [fingerprints(Circuit(Snapshot(proto)), "abc", {"x": floats(4, 6)}, runtime) for proto in (old, new)]
    assert paired(*prints, guesses={name: name for name in "abc"}) == {"b": "a", "a": "b"}
