"""Decides which nodes compute in float16. To halve a node or a value is to give it that type.

It starts at the layers, which are the nodes that multiply by weights, and goes on through each op that may be halved
and all of whose inputs are float16 by then. So masks, positions, statistics and whatever is computed from them stay in
float32, with no need to recognise them. A node also stays if one of its values would not fit.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping

import onnx_ir as ir

from ...graph import schemas
from ...graph.values import is_op, subgraphs
from ...rewriting.workspace import Workspace
from .arrays import FLOAT, fits_float16, peak
from .weights import Weight

# A weight's rungs
COMPUTED = 0  # it is stored in float16, and its layers compute in that
STORED = 1  # it is only stored so
KEPT = 2  # it stays in float32

_LARGEST_RESULT = 32  # of a last layer: from here, steps of 1/32 would show in logits


class Halving:
    def __init__(
        self,
        space: Workspace,
        halvable_ops: Collection[str],
        rungs: Mapping[Weight, int],
        peaks: Mapping[str, float] | None,
    ) -> None:
        """`rungs` has every weight of the model.

        `peaks` has the largest magnitude that each value was seen to have. Without it, every value is taken to fit.
        """
        self._space = space
        self._peaks = peaks
        self._half_weights = {weight.value for weight, rung in rungs.items() if rung != KEPT}
        self._half_values = set(self._half_weights)
        self._layers: set[ir.Node] = set()
        self._float32_layers: set[ir.Node] = set()
        for weight, rung in rungs.items():
            layers = [use.node for use in weight.uses if not is_op(use.node, "Gather")]  # a lookup computes nothing
            self._layers.update(layers)
            if rung != COMPUTED:
                self._float32_layers.update(layers)
        self._last_layers = _last_layers(space.model, self._layers)

        self.nodes: dict[ir.Node, list[ir.Value]] = {}  # those to halve, each with its inputs and outputs that change
        for node in space.nodes(*halvable_ops):
            self._consider(node)
        self._drop_moves_of_the_batch()
        self._drop_last_transposes()

    def computed_values(self) -> Iterator[tuple[ir.Node, ir.Value]]:
        """The halved values whose magnitude only a run can tell, each with its node."""
        for node, floats in self.nodes.items():
            for value in floats:
                if not (self._is_constant(value) or self._is_weight_view(value)):
                    yield node, value

    def _consider(self, node: ir.Node) -> None:
        if node in self._float32_layers or self._half_values.isdisjoint(node.inputs):
            return
        floats = self._floats(node)
        if not floats:
            return
        if node not in self._layers and not self._reads_only_halves(node, floats):
            return
        if all(self._fits(value, node) for value in floats):
            self.nodes[node] = floats
            self._half_values.update(value for value in node.outputs if value in floats)

    def _floats(self, node: ir.Node) -> list[ir.Value]:
        """Its float32 inputs and outputs that can be float16. None at all, if no result can."""
        # A schema gives each input and output a type variable, and those with the same one must change together.
        slots = [
            (value, variable)
            for value, variable, types in schemas.slots(node, self._space.opset)
            if "tensor(float16)" in types
        ]
        float_variables = {variable for value, variable in slots if self._is_float32(value)}
        floats = [value for value, variable in slots if variable in float_variables]
        # Resize may read one empty tensor as its region, which can be float16, and as its scales, which cannot.
        if is_op(node, "Resize"):
            floats = [value for value in floats if value not in node.inputs[1:]]
        return floats if any(value in floats for value in node.outputs) else []

    def _reads_only_halves(self, node: ir.Node, floats: list[ir.Value]) -> bool:
        """Or constants, which can be rounded."""
        if is_op(node, "Div") and not self._is_constant(node.inputs[1]):  # which may be tiny on another feed
            return False
        operands = [value for value in node.inputs if value in floats]
        return all(value in self._half_values or self._is_constant(value) for value in operands)

    def _fits(self, value: ir.Value, node: ir.Node) -> bool:
        """Whether this input or output of the node can be float16. If what was measured says no, that is logged."""
        if value in self._half_weights:
            return True
        tensor = self._space.shapes.tensor(value)
        if tensor is not None:
            return fits_float16(peak(tensor.numpy()))
        if self._peaks is None or self._is_weight_view(value):
            return True
        largest = self._peaks.get(str(value.name))
        if largest is None:  # no feed reached it
            return False
        if not fits_float16(largest):
            self._space.log.declined(node, "in float32, since its values are near or past float16's range")
            return False
        if node in self._last_layers and value in node.outputs and largest > _LARGEST_RESULT:
            self._space.log.declined(node, "in float32, since float16 is too coarse for so large an output")
            return False
        return True

    def _drop_moves_of_the_batch(self) -> None:
        """A float16 Transpose of the first axis before a MatMul, as behind an RNN, crashes ONNX Runtime's optimiser."""
        for product in [node for node in self.nodes if is_op(node, "MatMul")]:
            for operand in product.inputs:
                folded = list(self._folded_into_product(operand))
                if any(map(_moves_the_batch, folded)):
                    for node in folded:
                        self.nodes.pop(node, None)

    def _folded_into_product(self, operand: ir.Value | None) -> Iterator[ir.Node]:
        """The transposes and scalings that end in a MatMul's operand, which the optimiser makes part of it."""
        while operand is not None and (maker := operand.producer()):
            computed = [value for value in maker.inputs if not self._is_constant(value)]
            if len(computed) != 1 or not (is_transpose_or_copy(maker) or is_op(maker, "Mul", "Div")):
                return
            yield maker
            [operand] = computed

    def _drop_last_transposes(self) -> None:
        """A float16 Transpose, a Cast and a float32 MatMul crash ONNX Runtime's optimiser. So the Cast comes first."""
        for node in reversed(list(self.nodes)):
            if is_transpose_or_copy(node) and any(reader not in self.nodes for reader in node.outputs[0].consumers()):
                del self.nodes[node]

    def _is_float32(self, value: ir.Value) -> bool:
        type_ = self._space.shapes.type(value)
        return type_ is not None and type_.dtype == FLOAT

    def _is_constant(self, value: ir.Value | None) -> bool:
        return self._space.shapes.tensor(value) is not None

    def _is_weight_view(self, value: ir.Value | None) -> bool:
        """Whether it is a halved weight, or a transpose of one, and so is known to fit."""
        if value in self._half_weights:
            return True
        maker = value.producer() if value else None
        return maker is not None and is_transpose_or_copy(maker) and self._is_weight_view(maker.inputs[0])


def is_transpose_or_copy(node: ir.Node) -> bool:
    """The optimiser removes an Identity, so one may hide a Transpose from us, but not from it."""
    return is_op(node, "Transpose", "Identity")


def _moves_the_batch(node: ir.Node) -> bool:
    order = node.attributes.get_ints("perm", ())
    return len(order) > 2 and order[0] != 0  # a matrix has no batch


def _last_layers(model: ir.Model, layers: set[ir.Node]) -> set[ir.Node]:
    """Those whose results reach an output with no other layer between."""
    seen: set[ir.Node] = set()
    pending: list[ir.Value | None] = list(model.graph.outputs)
    while pending:
        value = pending.pop()
        node = value.producer() if value else None
        if node is None or node in seen:
            continue
        seen.add(node)
        if node not in layers:
            pending += node.inputs
            pending += [output for body in subgraphs(node) for output in body.outputs]
    return seen & layers
