"""The `dynamic-batch` pass.

It runs the model on one feed (`feeds.py`), with the batch where the user says or where it is guessed to be
(`guessing.py`). It follows the batch through the graph, with a plan for each node (`rows.py`), and then edits the
nodes so that they take any number of rows (`rewriting.py`).
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from ....errors import InputError, RefusedError
from ....promise import AnyBatch
from ....rewriting.base import Log, Pass
from ....signature.roles import Input
from ....text import listing
from ..flow.named_axes import named_axes
from ..flow.preparing import prepare
from ..flow.trace import Trace
from ..flow.tracer import Tracer, require_tracer
from .feeds import feed_that_runs, takes_any_batch, with_equal_rows
from .guessing import guesses, likely_axes, refined
from .rewriting import RowRewriter
from .rows import BatchAxes, Rows
from .states import can_be_fed_back, find_states

_LEAST_OPSET = 7  # for NumPy's broadcasting
_HIDDEN_BATCHES = (1, 2, 3, 4, 8, 16, 32)  # tried where the inputs do not say at which size the graph was traced


@dataclass(frozen=True)
class DynamicBatch(Pass):
    """Make a model that was traced at one batch size take any. Its rows must be independent.

    By default the batch is `axis` 0 of each input that has it. `inputs` names them instead, each as NAME or NAME.AXIS,
    as in dynamic-batch:inputs=x+state.1. `dim` is the batch's name.

    Without `inputs`, the token ids or else the first input with two dims give the traced size. Another input has the
    batch if its dim is the same or free, unless the graph shows otherwise: a recurrent state has it on axis 1, and a
    gain that is merely as long has none. A batch that is labelled as free, but hard-coded, is found if it is 1 to 4, 8,
    16 or 32.

    An input with the dims and type of an output is taken for a state, and gets the batch on the same axis, so that one
    step takes what the last one gave. If there is no such axis, the pass refuses when the names are alike, as h0 and hn
    are, and otherwise leaves a note.

    It frees Reshape, Expand and Resize, constants with one copy for each row, indices that count the rows, whole
    batches that are joined and parted, and the subgraphs that the rows go through. For code that works on one row only,
    such as x[0], the batch is moved to an axis that the next node can take. The batch size as a number, as in x /
    x.shape[0], stays the traced one. An output that has lost its batch of 1 to a Squeeze gains a first axis, one whose
    rows are merged with another dim is declared as, say, 10*batch, and one that depends on no row stays as it is. It
    refuses:

    - rows that mix, even at a batch of 1: a mean, softmax or product across rows, batch norm in training mode,
      DynamicQuantizeLinear;
    - a constant with other values for each row, and random numbers of a fixed shape;
    - one list for all rows, as from NonMaxSuppression or NonZero: `cut` the model before it;
    - an unknown op, a branch or a number of turns that the rows decide, and a loop whose dims change.

        x[1, 3, 8, 8]; Reshape(x, [1, -1])  ->  x[batch, 3, 8, 8]; Reshape(x, [-1, 192])
    """

    inputs: tuple[str, ...] = ()
    axis: int = 0
    dim: str = "batch"

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z_]\w*", self.dim):
            raise InputError(f"dynamic-batch: dim={self.dim} is not a name such as batch. static-shapes sets a size.")

    def apply(self, model: ir.Model, log: Log) -> AnyBatch | None:
        prepare(model, log, _LEAST_OPSET)
        with require_tracer(model) as tracer:
            axes = self._named_axes(tracer.inputs) if self.inputs else likely_axes(tracer.inputs, self.axis)
            self._check_dim_name_is_free(tracer.inputs, axes)
            declared_size = _declared_size(tracer.inputs, axes)
            if declared_size is None and takes_any_batch(tracer, axes):
                log.note("it takes any batch already")
                return None
            rows = self._follow(tracer, axes, [declared_size] if declared_size else _HIDDEN_BATCHES)
            self._check_states(rows, log)
            return RowRewriter(rows, log).rewrite(self.dim)

    def _named_axes(self, ports: list[Input]) -> BatchAxes:
        return dict(named_axes(self.name, self.inputs, ports, lambda port: self.axis))

    def _check_dim_name_is_free(self, ports: list[Input], axes: BatchAxes) -> None:
        for port in ports:
            other_dims = [dim for axis, dim in enumerate(port.dims or ()) if axis != axes.get(port.name)]
            if self.dim in other_dims:
                raise InputError(
                    f"dynamic-batch: another dim of {port.name!r} is named {self.dim!r}. Choose a name with dim=NAME."
                )

    def _follow(self, tracer: Tracer, axes: BatchAxes, sizes: Sequence[int]) -> Rows:
        """Inputs that the user names are taken as they are. Otherwise `axes` is only the first of several guesses."""
        size, feed = feed_that_runs(tracer, axes, sizes)
        refusals = []
        for guess in [axes] if self.inputs else guesses(axes, feed, size):
            try:
                rows = Rows(Trace(tracer, with_equal_rows(feed, guess)), guess, size)
            except RefusedError as refusal:
                refusals.append(refusal)
            else:
                return rows if self.inputs else refined(rows)
        taken = listing(f"axis {axis} of {name!r}" for name, axis in axes.items())
        hint = "" if self.inputs else " If that is wrong, say where it is with dynamic-batch:inputs=NAME.AXIS."
        raise RefusedError(f"{refusals[0]}\nThe batch, of {size}, was taken to be {taken}.{hint}")

    def _check_states(self, rows: Rows, log: Log) -> None:
        for state in find_states(rows):
            if can_be_fed_back(state, rows):
                continue
            problem = f"with a batch, its output {state.output.name!r} no longer fits its input {state.input!r}"
            if state.is_named_alike and not self.inputs:
                raise RefusedError(f"{problem}. If that is no state, say which have the batch with inputs=A+B.")
            log.note(problem)


def _declared_size(ports: list[Input], axes: BatchAxes) -> int | None:
    """The batch size that the inputs declare, if any of them fixes it."""
    declared = [port.sizes[axes[port.name]] for port in ports if port.name in axes]
    sizes = sorted({size for size in declared if size})
    if len(sizes) > 1:
        raise InputError(f"dynamic-batch: these inputs have unlike batch sizes, {listing(map(str, sizes))}.")
    return sizes[0] if sizes else None
