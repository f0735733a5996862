"""The forms in which `int8` and `int4` can store a weight, each with the nodes that read it.

| form | stores | is read by |
| --- | --- | --- |
| `Blocks` | 4 or 8 bits, with a scale for each block of a column | ONNX Runtime's MatMulNBits |
| `Nibbles` | 4 bits, likewise | DequantizeLinear, from opset 21 |
| `PerColumn` | 8 bits, with a scale for each column | Cast and Mul |
| `Dynamic` | 7 or 8 bits, likewise | an integer product or convolution, whose input is rounded too |
| `Static` | 7 bits, likewise | a convolution between bytes of fixed ranges |
| `Recurrent` | 7 bits, likewise | ONNX Runtime's DynamicQuantizeLSTM |
| `Restored` | 8 bits with scales both ways, or float16 | Cast and Mul |
"""

from .base import Form
from .blocks import Blocks
from .dynamic import Dynamic
from .nibbles import Nibbles
from .per_column import PerColumn
from .recurrent import Recurrent
from .restored import Restored
from .static import Static

__all__ = ["Blocks", "Dynamic", "Form", "Nibbles", "PerColumn", "Recurrent", "Restored", "Static"]
