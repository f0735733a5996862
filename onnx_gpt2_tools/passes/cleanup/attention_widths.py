"""onnx's inference takes the width of Attention's values for 0 if it does not know it, and the model then does not
load. Folding can leave it knowing less than we do."""

from __future__ import annotations

import onnx_ir as ir

from ...rewriting.rules import rule
from ...rewriting.site import Site


@rule("Attention", in_functions=False)
def declare_attention_widths(site: Site) -> None:
    values = site.input(2)
    known = site.shapes[values]
    if known.dims is None or len(known.dims) != 3 or values.producer() is None:
        return
    width = known.dims[2]
    if isinstance(width, int):
        declared = list(values.shape or [None] * 3)
        values.type = known.type
        values.shape = ir.Shape([*declared[:2], width])
