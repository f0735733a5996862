"""Other members can bring a dequantised int8 tensor next to an op that only moves it."""

from __future__ import annotations

from ...rewriting.site import Replacement, Site
from ..opset.rules.quantization import MOVERS, requantize_21
from .functions import cleanup_rule


@cleanup_rule(*MOVERS)
def repeat_int8_pairs(site: Site) -> Replacement:
    """From opset 21, quantise again behind an op that only moves int8 values, or a default session rejects the model.

    Transpose(Dequantize(q))  ->  Dequantize(Quantize(Transpose(Dequantize(q))))
    """
    site.change = "int8 pair repeated for ONNX Runtime's optimiser"
    return requantize_21(site) if site.opset >= 21 else None
