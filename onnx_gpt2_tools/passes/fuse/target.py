"""Whether a fused op can be used."""

import onnx_ir as ir

from ...rewriting.site import Site, require


def require_op(site: Site, op_type: str, since: int, dtype: ir.DataType | None) -> None:
    require(site.opset >= since, f"{op_type} needs opset {since}; put opset{since} before fuse")
    is_float = dtype in (ir.DataType.FLOAT, ir.DataType.FLOAT16)
    require(is_float, f"{op_type} is fused only for tensors known to be float32 or float16")
