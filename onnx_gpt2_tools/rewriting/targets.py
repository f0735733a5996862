"""What a pass can learn about the runtimes that `--for` names. It shows them a small sample of what it would write."""

from __future__ import annotations

from typing import Protocol

import onnx
import onnx_ir as ir

TARGETS = "onnx_gpt2_tools.targets"  # in a model's `meta`, if there are any


class Targets(Protocol):
    def objection(self, sample: onnx.ModelProto, rival: onnx.ModelProto | None = None) -> str | None:
        """Such as "tract does not run it". None if all run the sample rightly, and no slower than its `rival`."""


def targets_of(model: ir.Model) -> Targets | None:
    return model.meta.get(TARGETS)
