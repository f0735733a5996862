"""Whether the steps of a formula serve nothing else. If one does, it has to stay, and fusing computes it twice."""

import onnx_ir as ir

from ... import ops
from ...graph.values import is_op, upstream
from ...rewriting.formulas import FORMULA_OPS
from ...rewriting.site import decline

# What the fused formulas are spelt with. Only the steps that compute are worth saving.
_COMPUTING = (FORMULA_OPS - {"Cast"}) | {"Sqrt", "Erf", "Tanh", "ReduceMean", "ReduceSum"}
_STEPS = _COMPUTING | ops.RESHAPES | ops.CUTS | {"Cast", "Gather", "Concat"}
_MAX_VALUES = 96  # ends the search, which would otherwise go back through the layers before


def shared_step(source: ir.Value, *results: ir.Value) -> ir.Node | None:
    """A node that computes on the way from `source` to `results`, and whose output is needed elsewhere too."""
    behind_results = {value for result in results for value in upstream(result, _STEPS, _MAX_VALUES)}
    reached = [source]
    is_computed = {source: False}  # for each value reached: whether it is more than `source` rearranged
    for value in reached:
        readers = [node for node in value.consumers() if not is_op(node, "Shape")]
        own_readers = [node for node in readers if not behind_results.isdisjoint(node.outputs)]
        is_needed_elsewhere = len(own_readers) < len(readers) or value.is_graph_output()
        if is_needed_elsewhere and is_computed[value] and value not in results:
            maker = value.producer()
            return maker if is_op(maker, *_STEPS) else None
        for node in own_readers:
            for output in node.outputs:
                if output in behind_results and output not in is_computed:
                    is_computed[output] = is_computed[value] or is_op(node, *_COMPUTING)
                    reached.append(output)
    return None


def require_unshared(op_type: str, source: ir.Value, *results: ir.Value) -> None:
    if node := shared_step(source, *results):
        decline(f"nearly {op_type}, but what its {node.op_type} gives is also used elsewhere")
