"""What onnx's checker and strict shape inference find wrong with a model, in a form that can be compared.

Many published models have such errors already. A pass is blamed only for a kind of error that is new.
"""

from __future__ import annotations

import re
from collections.abc import Callable

import onnx

from .. import protos
from ..protos.inference import contradictions, inferable
from ..storage.snapshot import Snapshot, once_per_snapshot

Errors = dict[str, str]  # onnx's messages, by their kind
_ONNX_ERRORS = (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError, RuntimeError)
_QUARANTINE = "onnx_gpt2_tools.rejected"  # a domain that the checker does not know, and so does not check


def _kind(message: str) -> str:
    """The message without its names and numbers, which a pass may change."""
    message = re.sub(r"\(op_type:.*?\): ", "", message.splitlines()[0])
    return re.sub(r"'[^']*'|\([^)]*\)|-?\d+", "_", message)


def _complaint(check: Callable[..., object], *arguments: object, **options: object) -> str | None:
    try:
        check(*arguments, **options)
    except _ONNX_ERRORS as error:
        return str(error).strip() or type(error).__name__
    return None


@once_per_snapshot
def checker_errors(snapshot: Snapshot) -> Errors:
    """The checker stops at its first complaint, so each known fault is set aside to let it see the rest."""
    if _complaint(onnx.checker.check_model, snapshot.proto) is None:
        return {}
    model = snapshot.copy().proto
    errors = _mend_declarations(model.graph)
    errors |= _quarantine_wrong_nodes(model)
    message = _complaint(onnx.checker.check_model, model)
    if message:
        errors[_kind(message)] = " ".join(message.split())
    return errors


def _mend_declarations(graph: onnx.GraphProto) -> Errors:
    """Returns what was wrong."""
    errors = {}
    for info in (*graph.input, *graph.output):
        kind = info.type.WhichOneof("value")
        if kind is None or (kind == "tensor_type" and not info.type.tensor_type.HasField("shape")):
            errors["no type or shape"] = f"{info.name!r} declares no type or no shape"
            info.type.CopyFrom(onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, []))
    if not graph.name:
        errors["no graph name"] = "the graph has no name"
        graph.name = "unnamed"
    return errors


def _quarantine_wrong_nodes(model: onnx.ModelProto) -> Errors:
    """Returns what was wrong."""
    context = onnx.checker.C.CheckerContext()
    context.ir_version = min(model.ir_version, onnx.IR_VERSION)
    context.opset_imports = {entry.domain: entry.version for entry in model.opset_import} | {"": protos.opset(model)}
    errors = {}
    for node in protos.nodes(model):
        if protos.subgraphs(node):  # alone, it would lack the outer values that they read
            continue
        message = _complaint(onnx.checker.check_node, node, context)
        if message:
            errors[f"{node.op_type}: {_kind(message)}"] = f"{protos.describe_node(node)}: {message.splitlines()[0]}"
            node.domain = _QUARANTINE
    for holder in (model, *model.functions):
        holder.opset_import.add(domain=_QUARANTINE, version=1)
    return errors


@once_per_snapshot
def inference_errors(snapshot: Snapshot) -> Errors:
    """A wrong type ends inference at once, so it is asked again for the wrong shapes behind that."""
    model = inferable(snapshot.proto, snapshot.census)
    errors = _inference_errors(model, check_type=True)
    if not errors:
        return {}
    return _inference_errors(model, check_type=False) | errors


def _inference_errors(model: onnx.ModelProto, check_type: bool) -> Errors:
    message = _complaint(onnx.shape_inference.infer_shapes, model, check_type, strict_mode=True, data_prop=True)
    lines = (message or "").replace("[ShapeInferenceError] Inference error(s): ", "").splitlines()
    # One failure leaves the nodes behind it without types, and each of those complains too.
    causes = [line for index, line in enumerate(lines) if line and (not index or "[ShapeInferenceError]" in line)]
    return {_kind(line): line for line in reversed(causes)}


def new_errors(before: Snapshot, after: Snapshot) -> list[str]:
    found = []
    for label, find in (("onnx's checker", checker_errors), ("strict shape inference", inference_errors)):
        for kind, message in find(after).items():
            if kind not in find(before):
                found.append(f"{label}: {message}")
    return found


def without_stale_shapes(before: Snapshot, after: Snapshot) -> tuple[Snapshot, list[str]]:
    """Mend the wrong declarations that `after` merely inherited: an edit can let inference see far enough to object.

    Also returns a note for each output whose declaration changed.
    """
    if not inference_errors(after):
        return after, []
    inherited = {
        (info.name, info.type.SerializeToString())
        for graph in protos.graphs(before.proto)
        for info in (*graph.value_info, *graph.output)
    }
    mended = after.copy()
    notes = []
    outputs = {info.name for info in after.proto.graph.output}
    for info, inferred in contradictions(mended.proto):
        if (info.name, info.type.SerializeToString()) not in inherited:
            continue
        if info.name not in outputs:
            info.type.tensor_type.ClearField("shape")
        elif not inference_errors(before):  # a valid model stays valid; otherwise the interface is left alone
            was = protos.describe_type(info.type)
            info.type.tensor_type.shape.CopyFrom(inferred.tensor_type.shape)
            notes.append(f"output {info.name!r} was declared {was}, but is {protos.describe_type(inferred)}")
    # onnx's propagation of computed shapes can itself be wrong, and a declaration must not be made to follow it.
    if notes and _fails_without_propagation(mended) and not _fails_without_propagation(after):
        return after, []
    return mended, notes


def _fails_without_propagation(snapshot: Snapshot) -> bool:
    model = inferable(snapshot.proto, snapshot.census)
    return _complaint(onnx.shape_inference.infer_shapes, model, strict_mode=True) is not None
