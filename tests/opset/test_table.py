from collections import Counter

import onnx
from opset.support import model, refusal

from onnx_gpt2_tools.graph import schemas
from onnx_gpt2_tools.passes.opset import runtime, table

VERSIONS = [
    (schema.name, schema.since_version)
    for schema in onnx.defs.get_all_schemas_with_history()
    if not schema.domain and 8 <= schema.since_version <= runtime.NEWEST_IN_TABLE
]
WITHDRAWN = "Affine Crop DynamicSlice ImageScaler ParametricSoftplus Scale ScaledTanh"


def entries(part):
    return [(name, opset) for opset in part for name in part[opset].split()]


def test_every_operator_version_is_in_exactly_one_place():
    ruled = entries({opset: " ".join(rules) for opset, rules in table.RULES.items()})
    listed = Counter(ruled + entries(table.COMPATIBLE) + entries(table.NEW))
    assert listed == Counter(VERSIONS + entries({10: WITHDRAWN}))


def test_new_operators_have_no_earlier_version():
    assert [entry for entry in entries(table.NEW) if schemas.schema(entry[0], entry[1] - 1)] == []


def test_a_version_with_no_rule_upwards_accepts_every_older_node_as_it_is():
    faults = []
    for name, opset in VERSIONS:
        old, new = schemas.schema(name, opset - 1), schemas.schema(name, opset)
        if old is None or table.history(name)[opset].up:
            continue
        kept = all(
            key in new.attributes and new.attributes[key].default_value == attribute.default_value
            for key, attribute in old.attributes.items()
        )
        required = all(key in old.attributes for key, attribute in new.attributes.items() if attribute.required)
        typed = all(a.types <= b.types for a, b in (*zip(old.inputs, new.inputs), *zip(old.outputs, new.outputs)))
        counted = new.min_input <= old.min_input and new.max_input >= old.max_input and new.max_output >= old.max_output
        if new.deprecated or not (kept and required and typed and counted):
            faults.append((name, opset))
    assert faults == []


def test_a_version_missing_from_the_table_is_refused(monkeypatch):
    monkeypatch.setattr(table, "history", lambda op_type: {})
    monkeypatch.setattr(table, "step", table.step.__wrapped__)
    message = refusal(model(12, "(float[2] x) => (float[2] y) { y = Relu(x) }"), 13)
    assert "Relu node 'y'" in message
    assert "newer than the table" in message


def test_the_runtime_loses_no_kernel_before_it_is_asked():
    lost = [
        (name, opset)
        for name, opset in VERSIONS
        if opset <= runtime.ALWAYS_RUNS and runtime.has_kernel(name, opset - 1) and not runtime.has_kernel(name, opset)
        if not (schema := schemas.schema(name, opset)).deprecated
        if not (schema.has_function or schema.has_context_dependent_function)
    ]
    assert lost == []
