"""Fusions for convolutional and dense layers."""

from ....rewriting.driver import Rewrite
from .gemm import fuse_gemm
from .hard_swish import fuse_hard_swish
from .scales import fuse_input_scales, fuse_scales
from .unit_axes import fuse_unit_transposes

# Activations come first, since their formulas begin and end with constants that a layer would take.
MEMBERS: list[Rewrite] = [fuse_hard_swish, fuse_scales, fuse_input_scales, fuse_gemm, fuse_unit_transposes]
