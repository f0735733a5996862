"""Layers: the ops that multiply by weights or look rows up in them, and which of their inputs the weights are."""

from typing import NamedTuple

from .names import RUNTIME_DOMAIN, named

# x @ W in integers, or with a W that is stored in few bits. x is the first input, and is summed over its last axis.
QUANTIZED_PRODUCTS = named("MatMulInteger QLinearMatMul") | named(
    "DynamicQuantizeMatMul MatMulBnb4 MatMulIntegerToFloat MatMulNBits", RUNTIME_DOMAIN
)
PACKED_PRODUCTS = named("MatMulBnb4 MatMulNBits", RUNTIME_DOMAIN)  # W is one matrix, whatever dims its bytes have
MATMULS = named("MatMul") | QUANTIZED_PRODUCTS  # those that no attribute transposes
PRODUCTS = MATMULS | named("Einsum Gemm") | named("FusedGemm FusedMatMul", RUNTIME_DOMAIN)

QUANTIZED_CONVOLUTIONS = named("ConvInteger QLinearConv")
FORWARD_CONVOLUTIONS = named("Conv") | QUANTIZED_CONVOLUTIONS | named("FusedConv", RUNTIME_DOMAIN)
CONVOLUTIONS = FORWARD_CONVOLUTIONS | named("ConvTranspose DeformConv")

STANDARD_RECURRENT = named("GRU LSTM RNN")
RECURRENT = STANDARD_RECURRENT | named("DynamicQuantizeLSTM", RUNTIME_DOMAIN)
INITIAL_STATE_INPUTS = {"GRU": (5,), "LSTM": (5, 6), "RNN": (5,)}

ATTENTIONS = named("Attention") | named("Attention GroupQueryAttention MultiHeadAttention QAttention", RUNTIME_DOMAIN)

LAYERS = PRODUCTS | CONVOLUTIONS | RECURRENT | ATTENTIONS


class WeightInputs(NamedTuple):
    """Where an op takes weights of floats, and their axes as a right operand that no attribute transposes."""

    inputs: tuple[int, ...]
    channel_axis: int  # along which its results differ
    summed_axis: int


WEIGHT_INPUTS = {
    "MatMul": WeightInputs((0, 1), -1, -2),
    "Gemm": WeightInputs((0, 1), -1, -2),
    "Einsum": WeightInputs((0, 1), -1, -2),
    "Gather": WeightInputs((0,), 0, -1),
    "Conv": WeightInputs((1,), 0, 1),
    "ConvTranspose": WeightInputs((1,), 1, 0),
    **dict.fromkeys(STANDARD_RECURRENT, WeightInputs((1, 2), 1, 2)),
    "com.microsoft.Attention": WeightInputs((1,), -1, -2),
    "com.microsoft.FusedMatMul": WeightInputs((1,), -1, -2),
    "com.microsoft.FusedConv": WeightInputs((1,), 0, 1),
    "com.microsoft.EmbedLayerNormalization": WeightInputs((2, 3), 0, -1),
    "com.microsoft.MatMulNBits": WeightInputs((2,), 0, -1),  # its scales
}


def right_operand(product: str) -> int:
    """Which input of one of MATMULS is W. QLinearMatMul has x's scale and zero point before it."""
    return 3 if product == "QLinearMatMul" else 1
