"""Questions about ONNX protos. The verifier rests on these, and not on the graphs that passes edit."""

from .types import *  # noqa: F403
from .walks import *  # noqa: F403
