"""Ops that compute each entry of their result from the entries at the same place in their operands.

A unary op has one operand, its first input, whose dims the result has. Any other inputs are settings, such as Clip's
bounds. Every input of a broadcasting op is an operand, and they are lined up at their last axes.

To teach every pass a new activation, add its name to ACTIVATIONS.
"""

from .names import ML_DOMAIN, RUNTIME_DOMAIN, named

# Unary functions of floats that grow no faster than their operand, and so are as a rule safe in float16.
ACTIVATIONS = named("""
    Celu Clip Elu Erf Gelu HardSigmoid HardSwish LeakyRelu Mish Relu Selu Shrink Sigmoid Softplus Softsign Swish Tanh
    ThresholdedRelu
""") | named("BiasGelu FastGelu Gelu QuickGelu", RUNTIME_DOMAIN)
GATED_ACTIVATIONS = named("GeGLU SwiGLU")  # an activation of the first operand, times the second

ROUNDINGS = named("Ceil Floor Round Sign")  # their results are whole numbers
CASTS = named("Cast CastLike")
DROPOUTS = named("Dropout TrainableDropout")
_FUNCTIONS = named("""
    Abs Acos Acosh Asin Asinh Atan Atanh Cos Cosh Exp Expm1 Log Log1p Neg Reciprocal Sin Sinh Sqrt Tan
""")
_UNARY_PREDICATES = named("IsInf IsNaN Not RegexFullMatch")

UNARY_KEEPING_TYPE = ACTIVATIONS | ROUNDINGS | _FUNCTIONS | DROPOUTS | named("BitwiseNot Identity Not")
UNARY = (
    UNARY_KEEPING_TYPE
    | CASTS
    | _UNARY_PREDICATES
    | named("Bernoulli BitCast RandomNormalLike RandomUniformLike")
    | named("Binarizer CategoryMapper LabelEncoder", ML_DOMAIN)
    | named("QLinearLeakyRelu QLinearSigmoid", RUNTIME_DOMAIN)
)

ARITHMETIC = named("Add Div Mul Sub")
COMPARISONS = named("Equal Greater GreaterOrEqual Less LessOrEqual")
LOGICAL = named("And Or Xor")
BROADCASTING = (
    ARITHMETIC
    | COMPARISONS
    | LOGICAL
    | GATED_ACTIVATIONS
    | named("BitShift BitwiseAnd BitwiseOr BitwiseXor Max Mean Min Mod Pow PRelu StringConcat Sum Where")
    | named("QLinearAdd QLinearMul", RUNTIME_DOMAIN)
)

NUMPY_BROADCASTING_OPSET = 7  # before it, attributes said how operands are lined up

ELEMENTWISE = UNARY | BROADCASTING
PREDICATES = COMPARISONS | LOGICAL | _UNARY_PREDICATES  # their results are booleans

# Their two operands can be swapped without changing a bit. Max and Min choose between 0 and -0 by position, and a Sum
# of three rounds by their order.
COMMUTATIVE = LOGICAL | named("Add BitwiseAnd BitwiseOr BitwiseXor Equal Mul")

# The operand that changes nothing. It is the second one, or either if the op is commutative.
NEUTRAL_OPERAND = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1, "Pow": 1, "And": 1, "Or": 0}
