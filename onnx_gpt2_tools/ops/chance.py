"""Ops whose results may differ from run to run. The schemas' `non_deterministic` is no guide: it includes Gemm."""

from .elementwise import DROPOUTS
from .names import named

RANDOM_GENERATORS = named("Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike")
RANDOM = RANDOM_GENERATORS | DROPOUTS  # a dropout draws only while it is training
