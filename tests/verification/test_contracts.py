"""Each promise has a contract, and no pass's promise outlives its own check."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
import pytest
from builders import Edit, inference_gpt2, model, swap_op

from onnx_gpt2_tools import MismatchError, NewInterface, SameOutputs, transform
from onnx_gpt2_tools.promise import Promise
from onnx_gpt2_tools.rewriting.base import Preset
from onnx_gpt2_tools.verification.cases import Run
from onnx_gpt2_tools.verification.contracts.base import Contract
from onnx_gpt2_tools.verification.feeds.series import Series

CHAIN = "(float[N, 3] x) => (float[N, 3] y) { a = Relu(x) y = Neg(a) }"


def nan_at_padding(editable):
    graph, [logits] = editable.graph, editable.graph.outputs
    mask = next(value for value in graph.inputs if value.name == "attention_mask")
    steps = [("Cast", {"to": 1}), ("CumSum", {}), ("Unsqueeze", {"axes": [2]}), ("Div", {}), ("Mul", {})]
    one = ir.node("Constant", [], {"value_int": 1})
    graph.append(one)
    for op, attributes in steps:
        others = {"CumSum": one.outputs, "Div": [mask], "Mul": [logits]}.get(op, [])
        graph.append(node := ir.node(op, [mask, *others], attributes))
        [mask] = node.outputs
    mask.name, mask.type, mask.shape, logits.name = logits.name, logits.type, logits.shape, "clean"
    graph.outputs[0] = mask


def test_leave_to_differ_at_padding_ends_with_the_pass_that_asked_for_it():
    def rename_a_node(editable):
        editable.graph[0].name = "other"
        return SameOutputs(except_at_padding=True)

    for first in (Edit(rename_a_node), "fuse"):
        with pytest.raises(MismatchError, match=r"edit broke the model.*nan"):
            transform(inference_gpt2(), [first, Edit(nan_at_padding)])


def expose_a(editable):
    inner = editable.graph[0].outputs[0]
    inner.type, inner.shape = editable.graph.inputs[0].type, editable.graph.inputs[0].shape
    editable.graph.outputs.append(inner)
    return NewInterface()


def test_a_new_interface_may_add_outputs():
    assert list(transform(model(CHAIN), Edit(expose_a)).report.after.outputs) == ["y", "a"]


@dataclass(frozen=True)
class Both(Preset):
    second: object

    def steps(self, editable, log):
        for member in (Edit(expose_a), self.second):
            yield member, member.apply(editable, log)


def test_a_preset_keeps_each_members_promise():
    assert transform(model(CHAIN), Both(Edit(lambda editable: None))).report.verdict == "verified"
    with pytest.raises(MismatchError):
        transform(model(CHAIN), Both(swap_op("Neg", "Abs")))


class TwiceInARow(Promise):
    """The output may be fed back in."""


class TwiceInARowContract(Contract, promise=TwiceInARow):
    def answer(self, feed, run):
        first = run(feed)
        return Run(feed, first), Run({}, {"y": first["y"] + 1}, carried={"x": "y"})

    def cases(self):
        return list(self.finder.first_of_each(Series(self.maker).groups()))


@pytest.mark.parametrize("step", [1, 2])
def test_a_new_promise_needs_one_contract_and_its_cases_hand_outputs_on(step):
    def promise(editable):
        editable.graph[0].name = "other"
        return TwiceInARow()

    counter = model("(float[N] x) => (float[N] y) { y = Add(x, step) }", step=np.float32(step))
    if step == 1:
        assert transform(counter, Edit(promise)).report.verdict == "verified"
    else:
        with pytest.raises(MismatchError):
            transform(counter, Edit(promise))
