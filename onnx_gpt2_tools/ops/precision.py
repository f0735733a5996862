"""Ops that change the precision of values, and ops that bear a lower one."""

from .elementwise import ACTIVATIONS, ARITHMETIC, GATED_ACTIVATIONS
from .layers import STANDARD_RECURRENT
from .moving import MOVES
from .names import RUNTIME_DOMAIN, named

QUANTIZERS = named("DynamicQuantizeLinear QuantizeLinear") | named("QuantizeLinear", RUNTIME_DOMAIN)
DEQUANTIZERS = named("DequantizeLinear") | named("DequantizeLinear", RUNTIME_DOMAIN)
QUANTIZATION = QUANTIZERS | DEQUANTIZERS

# They work one scale out from their whole input, so every entry has a say in how the others are rounded.
SCALED_AS_A_WHOLE = named("DynamicQuantizeLinear") | named("DynamicQuantizeLSTM DynamicQuantizeMatMul", RUNTIME_DOMAIN)

# Each entry of the result is an entry of an input, so nothing is rounded.
EXACT_IN_FLOAT16 = MOVES | named("MaxPool Where")

# Left out are the ops that magnify a rounding error or soon leave float16's range (Exp, Log, Pow, Sqrt, Reciprocal,
# the trigonometric functions), and those that turn it into a whole step (roundings, comparisons). So are those with an
# inner value that no run shows: some runtimes sum a pool, a reduction or a Mean in float16, which overflows although
# the mean would not, and Softplus as it is defined takes an Exp that overflows from 12 on.
SAFE_IN_FLOAT16 = (
    EXACT_IN_FLOAT16
    | (ACTIVATIONS - named("Softplus"))
    | GATED_ACTIVATIONS
    | ARITHMETIC
    | STANDARD_RECURRENT
    | named("Abs Max Min Neg PRelu Sum")
    | named("Conv ConvTranspose Einsum Gemm MatMul")
    | named("GlobalMaxPool Resize")
    | named("BatchNormalization LayerNormalization RMSNormalization Softmax")
)
