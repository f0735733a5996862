"""The `opsetN` pass. Its rules load on first use, so that listing the passes stays quick."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from ...errors import InputError
from ...graph.values import all_nodes, opset
from ...rewriting.base import Log, Pass
from .container import settle_ir_version
from .runtime import gap, newest_opset

__all__ = ["Opset", "convert", "first_gap", "newest_opset", "settle_ir_version"]


@dataclass(frozen=True)
class Opset(Pass):
    """Convert to another opset, up or down, keeping the meaning: `opset17`, `opset-latest`.

    Upgrades start from opset 7, or older if none of the model's operators had changed by 7. Downgrades go as far as 11.
    What has no exact form there is refused, with the lowest opset that can be reached. Subgraphs and local functions
    are converted too, and other domains are left alone, as is TrainableDropout. The node that makes a rewritten node's
    first output takes over its name, doc string and metadata.

    Upgrades keep what a default meant, as for Resize, Softmax, RoiAlign, DFT and GridSample, and replace the withdrawn
    experimental operators. They refuse a Scan with sequence_lens below opset 11, a linear or cubic Resize with
    tf_half_pixel_for_nn, and a BatchNormalization whose saved_mean or saved_var is read. ONNX Runtime's older
    LayerNormalization becomes the standard one at 17. From 21, an int8 pair is repeated as in `repeat-int8-pairs`.

    Downgrades expand newer operators, compute a type that the older operator lacks in a wider one, turn constant inputs
    into attributes, and keep empty tensors working. Some expansions need the rank of their input, which may be unknown
    behind a custom operator.

    A local function is converted with the types, attributes and small constants of each of its calls. If calls need
    different bodies, the further ones are named F_1, F_2 and so on. An upgrade keeps the functions, and the IR version
    high enough for them. Where the older IR version of a downgrade lacks something:

    - local functions (below opset 15) are inlined, and their doc strings and metadata pass to their nodes;
    - their attribute defaults (below 19) are written into the calls, and functions that forward one are inlined;
    - an overload (below 21) joins the function's name;
    - metadata on nodes, values and tensors (below 21) is kept, since older readers skip it;
    - for an element type, optionals or device configurations, the downgrade is refused. If the opset is not lowered,
      the IR version stays high enough instead, with a note, as it does for the imported version of ai.onnx.ml.

    Where ONNX Runtime 1.32 and the standard part:

    - An inference Dropout's mask is all false there before opset 12. It is all true in a model that crosses 12.
    - Before opset 25 its Attention reads the lowest float in a mask as -inf. That reading is kept, up and down.
    - Before 25 it ignores is_causal for one query with a cache and several new keys. The standard is followed, so the
      verifier reports a difference for such a feed. So it does for an AveragePool on a padded input shorter than its
      kernel, whose divisor changes at opset 19.
    - It does not run RoiAlign, MaxRoiPool, GlobalLpPool or the random generators from opset 22, nor the Optional
      operators from 28: opset-latest stops before, and opsetN is refused.
    - Nor Swish from 25, or QuantizeLinear and DequantizeLinear from 28: opset-latest stops before, and opsetN expands
      them, with a note. From 25 it runs Attention's definition, and a note names the last opset with a kernel.
    - A pool on an empty batch of length 0 has length 0 or 1 there, depending on how its pads are spelt, so a downgrade
      that respells ceil_mode can change that empty shape.

        opset 10                        opset13
        Clip<min=0>(x)             ->   Clip(x, 0)
        Softmax<axis=1>(x: 3-D)    ->   Reshape(Softmax(Flatten(x)), Shape(x))

        opset 20                        opset13
        Gelu(x)                    ->   0.5 * x * (1 + Erf(x / sqrt(2)))
    """

    version: int | None = None
    can_chain = True

    def __post_init__(self) -> None:
        if self.version is not None and (type(self.version) is not int or self.version < 1):
            raise InputError(f"There is no opset {self.version!r}. Name one by its number, such as opset17.")

    def __str__(self) -> str:
        return "opset-latest" if self.version is None else f"opset{self.version}"

    def apply(self, model: ir.Model, log: Log) -> None:
        target = self.version or _latest_for(model, log)
        is_upgrade = opset(model) < target
        convert(model, target, log)
        settle_ir_version(model, target, log, keeps_functions=is_upgrade)


def _latest_for(model: ir.Model, log: Log) -> int:
    newest = newest_opset()
    if (found := first_gap(model, newest)) is None:
        return newest
    op_type, at = found
    log.note(f"Stopped at opset {at - 1}: the installed ONNX Runtime does not run {op_type} in a newer one.")
    return at - 1


def first_gap(model: ir.Model, target: int) -> tuple[str, int] | None:
    """The first of the model's operators that the runtime stops running on the way up to `target`, and where."""
    op_types = sorted({node.op_type for node in all_nodes(model) if not node.domain})
    gaps = [(op_type, at) for op_type in op_types if (at := gap(op_type, opset(model), target))]
    return min(gaps, key=lambda found: found[1], default=None)


def convert(model: ir.Model, target: int, log: Log) -> None:
    """Convert a sorted model in place. After a RefusedError it is half converted, and of no use."""
    from .converter import Converter

    Converter(model, target, log).run()
