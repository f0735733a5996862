"""Whether a fused op can be used."""

import onnx_ir as ir

from ...rewriting.site import Site, decline, require
from ..opset.runtime import ALWAYS_FAST, has_kernel, last_kernel


def require_op(site: Site, op_type: str, since: int, dtype: ir.DataType | None) -> None:
    require(site.opset >= since, f"{op_type} needs opset {since}; put opset{since} before fuse")
    is_float = dtype in (ir.DataType.FLOAT, ir.DataType.FLOAT16)
    require(is_float, f"{op_type} is fused only for tensors known to be float32 or float16")
    if site.opset > ALWAYS_FAST and not has_kernel(op_type, site.opset):  # it would be slower than the original
        advice = f"; put opset{last} before fuse" if (last := last_kernel(op_type, since, site.opset)) else ""
        decline(f"the installed ONNX Runtime has no kernel for {op_type} in opset {site.opset}{advice}")
