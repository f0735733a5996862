"""Whether a fused op can be used: for this type, in the model's opset, and with a kernel in ONNX Runtime."""

from typing import NoReturn

import onnx_ir as ir

from ...rewriting.base import Wanted
from ...rewriting.site import Site, decline
from ...runtime.kernels import has_kernel
from ..opset.runtime import ALWAYS_RUNS, last_kernel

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
    if site.opset < first:
        _ask_for(site, op_type, first, f"{op_type} needs opset {first}")
    if site.opset > ALWAYS_RUNS and not has_kernel(op_type, site.opset):  # it would be slower than the original
        reason = f"the installed ONNX Runtime has no kernel for {op_type} in opset {site.opset}"
        if last := last_kernel(op_type, first, site.opset):
            _ask_for(site, op_type, last, reason)
        decline(reason)


def _ask_for(site: Site, op_type: str, opset: int, reason: str) -> NoReturn:
    reason = f"{reason}; put opset{opset} before fuse"
    site.space.log.wanted[reason] = Wanted(op_type, opset)
    decline(reason)
