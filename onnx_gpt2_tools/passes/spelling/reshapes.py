"""Spellings of Reshape."""

from __future__ import annotations

from ...graph.dims import never_negative
from ...rewriting.site import Site
from .spelling import spelling


@spelling("Reshape without allowzero", "Reshape", form="allowzero")
def without_allowzero(site: Site) -> None:
    """With allowzero a 0 in the shape is a size, and without it a copy of the input's dim on that axis."""
    if not site.attribute("allowzero"):
        return
    entries = site.shapes[site.input(1)].content
    if entries is None:
        site.decline("its shape is unknown, and may hold a 0")
    wanted = list(entries.flat)
    given = site.dims() or ()
    if -1 not in wanted:  # allowzero forbids a 0 beside a -1
        doubtful = [dim for axis, dim in enumerate(wanted) if (dim,) != given[axis : axis + 1]]
        site.require(not site.shapes.symbols.may_vanish(*doubtful), "a dim of its result may be 0")
        if not all(never_negative(dim - 1) for dim in doubtful):
            site.space.log.note("allowzero was dropped where only an empty input of the model could make a dim 0.")
    site.set(allowzero=None)
