"""Whether a fused op can be used: for this type, in the model's opset, in ONNX Runtime and in the targets."""

from typing import NoReturn

import onnx_ir as ir

from ...rewriting.base import Wanted
from ...rewriting.site import Site, decline
from ...rewriting.targets import targets_of
from ...runtime.kernels import has_kernel
from ..opset.runtime import ALWAYS_RUNS, last_kernel
from .samples import sample_of

FUSED_TYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16)
FIRST_OPSET = {
    "HardSwish": 14,
    "LayerNormalization": 17,
    "Gelu": 20,
    "Attention": 23,
    "RMSNormalization": 23,
    "RotaryEmbedding": 23,
}


def require_float(op_type: str, dtype: ir.DataType | None) -> ir.DataType:
    if dtype is None or dtype not in FUSED_TYPES:
        decline(f"{op_type} is fused only for tensors known to be float32 or float16")
    return dtype


def require_op(site: Site, op_type: str, dtype: ir.DataType | None) -> None:
    """To be asked last, since `optimize` takes it that another opset is all that the fusion lacks."""
    require_float(op_type, dtype)
    first = FIRST_OPSET[op_type]
    if objection := objection_to(site, op_type):
        decline(f"{op_type} is not fused, since {objection}")
    if site.opset < first:
        _ask_for(site, op_type, first, f"{op_type} needs opset {first}")
    if site.opset > ALWAYS_RUNS and not has_kernel(op_type, site.opset):  # it would be slower than the original
        reason = f"the installed ONNX Runtime has no kernel for {op_type} in opset {site.opset}"
        if last := last_kernel(op_type, first, site.opset):
            _ask_for(site, op_type, last, reason)
        decline(reason)


def objection_to(site: Site, op_type: str) -> str | None:
    """That of a runtime that `--for` names, in the opset that the fusion would have."""
    targets = targets_of(site.space.model)
    if targets is None:
        return None
    return targets.objection(sample_of(op_type, max(site.opset, FIRST_OPSET[op_type])))


def _ask_for(site: Site, op_type: str, opset: int, reason: str) -> NoReturn:
    reason = f"{reason}; put opset{opset} before fuse"
    site.space.log.wanted[reason] = Wanted(op_type, opset)
    decline(reason)
