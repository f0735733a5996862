"""Whether a fused op can be used."""

from typing import NoReturn

import onnx_ir as ir

from ...graph.values import RESHAPES, is_op, producer, upstream
from ...rewriting.base import Wanted
from ...rewriting.formulas import ARITHMETIC
from ...rewriting.site import Site, decline
from ...runtime.kernels import has_kernel
from ..opset.runtime import ALWAYS_RUNS, last_kernel

_MOVING = ("Cast", "Slice", "Split", "Gather", "Concat", *RESHAPES)
_COMPUTING = (*(name for name in ARITHMETIC if name != "Cast"), "Sqrt", "Erf", "Tanh", "ReduceMean", "ReduceSum")
_MAX_PATTERN = 96


def require_float(op_type: str, dtype: ir.DataType | None) -> ir.DataType:
    if dtype is None or dtype not in (ir.DataType.FLOAT, ir.DataType.FLOAT16):
        decline(f"{op_type} is fused only for tensors known to be float32 or float16")
    return dtype


def require_op(site: Site, op_type: str, since: int, dtype: ir.DataType | None) -> None:
    """To be asked last, since `optimize` takes it that another opset is all that the fusion lacks."""
    require_float(op_type, dtype)
    if site.opset < since:
        _ask_for(site, op_type, since, f"{op_type} needs opset {since}")
    if site.opset > ALWAYS_RUNS and not has_kernel(op_type, site.opset):  # it would be slower than the original
        reason = f"the installed ONNX Runtime has no kernel for {op_type} in opset {site.opset}"
        if last := last_kernel(op_type, since, site.opset):
            _ask_for(site, op_type, last, reason)
        decline(reason)


def _ask_for(site: Site, op_type: str, opset: int, reason: str) -> NoReturn:
    reason = f"{reason}; put opset{opset} before fuse"
    site.space.log.wanted[reason] = Wanted(op_type, opset)
    decline(reason)


def shared_step(source: ir.Value, *results: ir.Value) -> ir.Node | None:
    """A node that computes on the way from `source` to `results`, and whose output is needed elsewhere too."""
    behind = {value for result in results for value in upstream(result, (*_MOVING, *_COMPUTING), _MAX_PATTERN)}
    reached, is_computed = [source], {source: False}
    for value in reached:
        readers = [node for node in value.consumers() if not is_op(node, "Shape")]
        inner = [node for node in readers if not behind.isdisjoint(node.outputs)]
        if value not in results and is_computed[value] and (len(inner) < len(readers) or value.is_graph_output()):
            return producer(value, *_MOVING, *_COMPUTING)
        for node in inner:
            for output in behind.intersection(node.outputs).difference(is_computed):
                is_computed[output] = is_computed[value] or is_op(node, *_COMPUTING)
                reached.append(output)
    return None


def require_unshared(op_type: str, source: ir.Value, *results: ir.Value) -> None:
    if node := shared_step(source, *results):
        decline(f"nearly {op_type}, but what its {node.op_type} gives is also used elsewhere")
