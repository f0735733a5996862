"""Range runs on one-value vectors, but shape inference rejects them once folding has made them constant."""

from ...graph.values import constant
from ...rewriting.site import Site
from .functions import cleanup_rule


@cleanup_rule("Range")
def make_range_bounds_scalar(site: Site) -> None:
    site.change = "Range bound made a scalar"
    bounds = zip(site.inputs, map(constant, site.inputs))
    site.set_inputs(*(value if bound is None or bound.shape != (1,) else bound.reshape(()) for value, bound in bounds))
