"""Other members can bring a dequantised int8 tensor next to an op that only moves it."""

from ..opset import int8_pairs
from .functions import cleanup_rule

repeat_int8_pairs = cleanup_rule(*int8_pairs.PAIRED_OPS)(int8_pairs.repeat_int8_pairs)
