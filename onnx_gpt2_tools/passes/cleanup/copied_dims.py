"""ONNX Runtime's optimiser writes -1 for the only computed entry of a Reshape's target. Beside a 0 that copies an
empty dim, that -1 cannot be worked out. Folding must not leave such a target behind."""

from __future__ import annotations

from ...rewriting.site import Site
from .functions import cleanup_rule


@cleanup_rule("Reshape")
def spell_out_copied_dims(site: Site) -> None:
    concat = site.producer(site.input(1), "Concat")
    if concat is None or site.attribute("allowzero"):
        return
    arrays = [site.shapes[part].as_array() for part in concat.inputs]
    computed = [part for part, array in zip(concat.inputs, arrays) if array is None]
    if len(computed) != 1 or site.dims(computed[0]) != (1,):
        return
    entries: list[int | None] = []  # None for the computed one
    for array in arrays:
        entries += [None] if array is None else array.ravel().tolist()
    copied = [axis for axis, entry in enumerate(entries) if entry == 0 and not isinstance(site.dim(site.x, axis), int)]
    if copied and -1 not in entries:
        parts = [computed[0] if entry is None else site.const([entry]) for entry in entries]
        parts[copied[0]] = site.size(site.x, copied[0])
        site.change = "Reshape target kept safe for empty tensors"
        site.set_inputs(site.x, site.op.Concat(*parts, axis=0))
