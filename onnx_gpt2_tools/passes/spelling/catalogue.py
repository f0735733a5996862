"""Every spelling, and the order in which to try them."""

from __future__ import annotations

from dataclasses import replace

from . import (
    boxes,
    classical,
    definitions,
    einsum,
    elementwise,
    fences,
    free_dims,
    number_types,
    picking,
    quantizing,
    recurrences,
    reductions,
    reshapes,
    resizing,
    sampling,
    unrolling,
    windows,
)
from .spelling import Spelling

# Of two for one op, the earlier is tried first.
RULES = [
    boxes.strict_threshold,
    classical.binarizer,
    classical.scaler,
    classical.feature_extractor,
    classical.tf_idf,
    einsum.einsum,
    elementwise.flat_bias,
    elementwise.is_nan,
    elementwise.prelu,
    elementwise.softplus,
    elementwise.de_morgan,
    elementwise.bit_shift,
    elementwise.idle_dropout,
    free_dims.concat_cut_to_fit,
    free_dims.reshape_cut_to_fit,
    free_dims.squeeze_by_gather,
    free_dims.size_as_number,
    picking.slice_within,
    picking.crop_by_slice,
    picking.crop_computed_by_slice,
    picking.gather_nd,
    picking.reverse_sequence,
    picking.compress,
    picking.one_hot,
    quantizing.scale_of_zeros,
    recurrences.forward_only,
    recurrences.with_initial_states,
    reductions.of_nothing,
    reductions.matrices_only,
    reductions.lp_normalization,
    reductions.log_softmax,
    reductions.determinant,
    reshapes.without_allowzero,
    reshapes.flatten,
    reshapes.squeeze_with_axes,
    reshapes.fixed_dims,
    resizing.resize,
    sampling.grid_sample,
    unrolling.running_total,
    unrolling.scan,
    windows.lp_pool,
    windows.col2im,
    windows.max_unpool,
    number_types.bit_cast,
    number_types.without_float16,
    number_types.without_short_integers,
    number_types.without_int64,
]
FORMS = sorted({rule.form for rule in RULES if rule.form})


def spellings_of(op_type: str) -> list[Spelling]:
    """The ways to write a node of this op, best first. Each applies to this op alone."""
    own = [rule for rule in RULES if op_type in rule.op_types]
    ways = [
        *(rule for rule in own if rule.form),
        *definitions.older_forms(op_type),
        *(rule for rule in own if not rule.form),
        *definitions.definition(op_type),
    ]
    if op_type in fences.fence.op_types:
        ways.append(fences.fence)
    return [replace(way, op_types=(op_type,)) for way in ways]
