"""`float32`. It edits the proto, where sparse tensors, maps and functions' defaults have their own form."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir
from onnx import TensorProto

from .. import protos
from ..adapters import bridge
from ..closeness import check_budget
from ..errors import RefusedError
from ..promise import InFloat32
from ..protos.floats import OTHER_FLOATS, in_float32
from ..protos.inference import declared_types, infer
from ..rewriting.base import Log, Pass
from ..rewriting.driver import apply_and_log
from ..rewriting.site import Replacement, Site
from ..rewriting.workspace import Workspace
from ..storage.datafile import spill
from ..storage.snapshot import DATA_FIELDS, Snapshot, belongs_on_disk, point_at

# The attributes whose number is an element type, in the standard's ops and in ONNX Runtime's.
_TYPE_ATTRIBUTES = {"to", "dtype", "output_datatype", "output_dtype", "precision", "softmax_precision", "stash_type"}
_LIMITS = np.finfo(np.float32)


@dataclass(frozen=True)
class Float32(Pass):
    """Bring a float16, bfloat16 or float64 model to float32: its weights, its arithmetic, its inputs and its outputs.

    A wider type loses no digit, and the outputs must agree within the narrow type's rounding. float64 loses some: on
    real data, that loss is measured, against a budget of 0.000001 by default. Without any, the outputs must agree
    within float32's rounding on generated feeds, and no loss is claimed. A `budget` always calls for real data.

    ONNX Runtime's CPU lacks most kernels for float64 and bfloat16. If this is the first pass, such a model's answers
    come from onnx's reference evaluator, which is slow. Constants beyond float32's range become its largest or its
    smallest number. A BitCast of a type that would change is refused.

        x: float16  ->  Cast(x, to=float)  ->  Softmax  ->  Cast(to=float16)    becomes    x: float32  ->  Softmax
    """

    budget: float | None = None
    mends_types = True

    def __post_init__(self) -> None:
        if self.budget is not None:
            check_budget(self.budget)

    def apply(self, model: ir.Model, log: Log) -> InFloat32 | None:
        source = bridge.from_ir(model)
        _refuse_bit_casts(source)
        proto = source.copy().proto
        _retype_declarations(proto, log)
        _retype_attributes(proto, log)
        converted = _with_float32_tensors(Snapshot(proto, source.files, source.origin), log)
        if converted.proto == source.proto:
            return None
        bridge.take_over(model, bridge.to_ir(converted))
        _remove_idle_casts(model, log)
        return InFloat32(feed=in_float32, outputs=in_float32, budget=self.budget)


def _refuse_bit_casts(old: Snapshot) -> None:
    if not old.census.has({"BitCast"}):
        return
    types = {name: type_ for graph in protos.graphs(infer(old.proto)) for name, type_ in declared_types(graph).items()}
    for node in protos.nodes(old.proto):
        ends = [types[name] for name in (*node.input, *node.output) if name in types]
        if node.op_type == "BitCast" and any(end.tensor_type.elem_type in OTHER_FLOATS for end in ends):
            raise RefusedError(f"{protos.describe_node(node)} depends on the very bits of a type that would change.")


def _attributes(model: onnx.ModelProto) -> Iterator[onnx.AttributeProto]:
    for node in protos.nodes(model):
        yield from node.attribute[:]
    for function in model.functions:
        yield from function.attribute_proto


def _retype_declarations(model: onnx.ModelProto, log: Log) -> None:
    for info in (*model.graph.input, *model.graph.output):
        log.changed("input or output to float32", _retype(info.type))
    for body in protos.bodies(model):
        for info in protos.declarations(body):
            _retype(info.type)
    for attribute in _attributes(model):
        if attribute.HasField("tp"):
            _retype(attribute.tp)


def _retype(type_: onnx.TypeProto) -> bool:
    """True if it changed."""
    held = protos.innermost(type_)
    if held.HasField("map_type"):
        return _retype(held.map_type.value_type)
    tensor = held.sparse_tensor_type if held.HasField("sparse_tensor_type") else held.tensor_type
    if tensor.elem_type not in OTHER_FLOATS:
        return False
    tensor.elem_type = TensorProto.FLOAT
    return True


def _retype_attributes(model: onnx.ModelProto, log: Log) -> None:
    """A function's own attribute names a type if its body hands it on to one that does."""
    functions = {(function.domain, function.name, function.overload): function for function in model.functions}

    def type_attributes(node: onnx.NodeProto) -> list[onnx.AttributeProto]:
        function = functions.get((node.domain, node.op_type, node.overload))
        names = _TYPE_ATTRIBUTES if function is None else handed_on(function)
        return [attribute for attribute in node.attribute[:] if attribute.name in names]

    def handed_on(function: onnx.FunctionProto) -> set[str]:
        nodes = (node for body in protos.nested(function) for node in body.node)
        return {attribute.ref_attr_name for node in nodes for attribute in type_attributes(node)}

    found = [attribute for node in protos.nodes(model) for attribute in type_attributes(node)]
    for function in model.functions:
        found += [default for default in function.attribute_proto if default.name in handed_on(function)]
    for attribute in found:
        if attribute.i in OTHER_FLOATS:
            attribute.i = TensorProto.FLOAT
            log.changed("type attribute to float32")


def _with_float32_tensors(model: Snapshot, log: Log) -> Snapshot:
    """It edits the proto, and returns it with the file that now holds its large tensors."""
    proto = model.proto
    sparse = [tensor for graph in protos.graphs(proto) for tensor in graph.sparse_initializer]
    sparse += [attribute.sparse_tensor for attribute in _attributes(proto) if attribute.HasField("sparse_tensor")]
    always_inline = [tensor.values for tensor in sparse]
    always_inline += [default.t for function in proto.functions for default in function.attribute_proto]
    large: list[TensorProto] = []
    small = [tensor for tensor in always_inline if tensor.data_type in OTHER_FLOATS]
    for tensor in protos.tensors(proto):
        if tensor.data_type in OTHER_FLOATS:
            (large if belongs_on_disk(TensorProto.FLOAT, [*tensor.dims]) else small).append(tensor)

    for tensor in small:
        data = _values_in_float32(model, tensor, log).tobytes()
        for name in (*DATA_FIELDS, "external_data", "data_location"):
            tensor.ClearField(name)
        tensor.raw_data = data
    ranges = spill(_values_in_float32(model, tensor, log).data for tensor in large)
    for tensor, stored in zip(large, ranges):
        point_at(tensor, stored.file.location, stored.offset, stored.length)
    for tensor in (*small, *large):
        tensor.data_type = TensorProto.FLOAT
        log.changed("constant to float32")
    return Snapshot(proto, {**model.files, **{stored.file.location: stored.file for stored in ranges}}, model.origin)


def _values_in_float32(model: Snapshot, tensor: TensorProto, log: Log) -> np.ndarray:
    """What is out of range stays finite, and not 0: a mask's fill times 0 must be 0, and an epsilon must count."""
    old = model.array(tensor).reshape(-1)
    with np.errstate(over="ignore"):
        new = old.astype("<f4")
    if tensor.data_type == TensorProto.DOUBLE:
        is_out_of_range = (np.isinf(new) & np.isfinite(old)) | ((new == 0) & (old != 0))
        if is_out_of_range.any():
            lost = old[is_out_of_range]
            new[is_out_of_range] = np.sign(lost) * np.abs(lost).clip(_LIMITS.smallest_normal, _LIMITS.max)
            log.note("Constants beyond the range of float32 became its largest or its smallest number.")
    return new


def _remove_idle_casts(model: ir.Model, log: Log) -> None:
    space = Workspace(model, log)
    for node in space.settled_nodes("Cast"):
        apply_and_log(_idle_cast, space, node)


def _idle_cast(site: Site) -> Replacement:
    is_idle = site.attribute("to") == TensorProto.FLOAT and site.has_type(site.x, ir.DataType.FLOAT)
    return site.x if is_idle else None
