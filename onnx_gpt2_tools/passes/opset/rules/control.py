"""Operators that hold subgraphs, sequences or optionals."""

from __future__ import annotations

import onnx_ir as ir

from ....graph.values import subgraphs
from ....rewriting.site import Replacement, Site, require
from .shapes import END


def scan_9(s: Site) -> Replacement:
    """Scan-8 runs once for each row of a leading batch axis. That becomes an outer Scan over the rows."""
    node, editor = s.node, s.space.editor
    lengths, *given = s.inputs
    states = len(given) - s.attribute("num_scan_inputs")
    s.set(scan_input_directions=s.pop("directions"))
    batched = given if lengths is None else [*given, lengths]
    rows = [ir.Value(name=editor.fresh_name(f"{value.name}_row")) for value in batched]
    body = ir.Graph(rows, [], nodes=[], name=editor.fresh_name("each_row"))
    outer = s.op.Scan(*batched, outputs=len(node.outputs), body=body, num_scan_inputs=len(batched))

    # New nodes need one to stand before, so the body gets a stand-in, which the inner Scan replaces.
    results = [ir.Value(name=editor.fresh_name(f"{value.name}_row")) for value in outer]
    stand_in = ir.Node("", "Scan", rows, node.attributes.values(), outputs=results, name=editor.fresh_name("row"))
    node.attributes.clear()
    body.append(stand_in)
    body.outputs.extend(results)
    row = Site(s.space, stand_in, s.opset)
    if lengths is None:
        made = row.copy(rows)
    else:  # scan the first `length` steps, and pad the outputs with zeros
        require(s.space.opset >= 11, "its sequence_lens needs the Slice and Pad of opset 11")
        row.opset = 11
        length = row.op.Unsqueeze(rows[-1], axes=[0])
        made = row.copy([*rows[:states], *(row.op.Slice(steps, [0], length) for steps in rows[states:-1])])
        missing = row.op.Sub(row.size(rows[states], 0), length)
        made = [*made[:states], *(_pad_first_axis(row, stack, missing) for stack in made[states:])]
    stand_in.attributes.clear()  # or the body would be removed with it
    editor.replace(stand_in, *made)
    return outer


def _pad_first_axis(s: Site, value: ir.Value, count: ir.Value) -> ir.Value:
    zeros = s.op.Mul(s.op.Shape(value), 0)
    return s.op.Pad(value, s.op.Concat(zeros, count, s.op.Slice(zeros, [1], [END]), axis=0))


def declare_scan_ranks(s: Site) -> None:
    """ONNX Runtime needs the rank of a Scan body's outputs, which it may fail to infer in an older opset."""
    for value in (value for body in subgraphs(s.node) for value in body.outputs):
        if value.shape is None and s.dims(value) is not None:
            value.type, value.shape = s.type(value), ir.Shape([None] * s.rank(value))


def sequence_map(s: Site) -> Replacement:
    """A Loop over the positions, whose body is the mapped graph and which carries the output sequences."""
    body, editor, inputs = s.attribute("body"), s.space.editor, s.inputs
    require(all(s.type(value) for value in inputs), "the types of its inputs are unknown")
    dtypes = [s.dtype(value) for value in body.outputs]

    def variable(name: str, type_: ir.TypeProtocol, shape: ir.Shape | None = None) -> ir.Value:
        return ir.Value(name=editor.fresh_name(name), type=type_, shape=shape)

    index = variable("index", ir.TensorType(ir.DataType.INT64), ir.Shape([]))
    going, still_going = (variable("going", ir.TensorType(ir.DataType.BOOL), ir.Shape([])) for _ in range(2))
    before = [variable("items", ir.SequenceType(ir.TensorType(dtype))) for dtype in dtypes]
    body.append(ir.node("Identity", [going], outputs=[still_going], version=s.opset, name=editor.fresh_name("go_on")))
    head, tail = (Site(s.space, anchor, s.opset).op for anchor in (body[0], body[-1]))
    for value, element in zip(inputs, body.inputs):
        picked = head.SequenceAt(value, index) if isinstance(s.type(value), ir.SequenceType) else head.Identity(value)
        picked.type = ir.TensorType(s.dtype(value))
        element.replace_all_uses_with(picked, replace_graph_outputs=True)
    after = [tail.SequenceInsert(items, result) for items, result in zip(before, body.outputs)]
    for old, new in zip(before, after):
        new.type = old.type
    body.inputs[:], body.outputs[:] = [index, going, *before], [still_going, *after]
    s.node.attributes.clear()
    empty = [s.op.SequenceEmpty(dtype=int(dtype)) for dtype in dtypes]
    return s.op.Loop(s.op.SequenceLength(s.x), True, *empty, outputs=len(empty), body=body)


def optional_before_18(s: Site) -> Replacement:
    """Since 18 these also take a plain value, which is always there, or no input."""
    value = s.input(0)
    type_ = s.type(value)
    if value is None or not (type_ is None or isinstance(type_, ir.OptionalType)):
        return s.const(value is not None) if s.node.op_type == "OptionalHasElement" else value
    return None


def identity_before_14(s: Site) -> Replacement:
    """Identity took no sequence. Adding an element and erasing it does the same."""
    if isinstance(s.type(s.x), ir.SequenceType):
        return s.op.SequenceErase(s.op.SequenceInsert(s.x, s.like(0)))
    return None
