"""What `inspect` offers besides its remedy."""

import pytest
from builders import inference_gpt2, legacy_gpt2, model
from decoders import decoder

from onnx_gpt2_tools import inspect_model, transform
from onnx_gpt2_tools.adapters.sources import open_model
from onnx_gpt2_tools.inspection import advice, prescription
from onnx_gpt2_tools.inspection.advice import advise
from onnx_gpt2_tools.inspection.diagnosis import diagnose


def offered(proto):
    snapshot = open_model(proto)
    _, offers = advise(*diagnose(snapshot, []))
    return [",".join(offer.passes) for offer in offers if offer.kind != "newer-opset"]


def test_an_offer_comes_after_the_repairs_that_it_needs():
    repairs = "dropout,strip-dropout,attention-mask"
    assert offered(legacy_gpt2()) == [f"{repairs},add-cache", f"{repairs},skip-padding"]


def test_each_offer_works_and_is_then_not_made_again():
    static = transform(inference_gpt2(), "static-shapes:batch=1:sequence=8,optimize", verify=False).model
    assert offered(static) == ["dynamic-batch", "dynamic-length", "add-cache", "skip-padding"]
    assert offered(transform(static, "dynamic-batch,dynamic-length", verify=False).model) == [
        "add-cache",
        "skip-padding",
    ]
    assert offered(transform(static, "add-cache", verify=False).model) == ["dynamic-batch"]
    assert offered(transform(static, "add-cache,dynamic-batch", verify=False).model) == []


@pytest.mark.parametrize(
    "proto",
    [decoder(mask="bias = Identity(nought)"), model("(float[4, 3] x) => (float[4, 3] y) { y = Softmax<axis=0>(x) }")],
    ids=["an encoder", "rows that interact"],
)
def test_what_would_be_refused_is_not_offered(proto):
    assert offered(proto) == []


def test_other_sizes_of_picture_are_offered():
    fixed = model("(float[N, 3, 8, 8] x) => (float[N, 3, 1, 1] y) { y = GlobalAveragePool(x) }")
    assert offered(fixed) == ["dynamic-size"]
    assert offered(transform(fixed, "dynamic-size", verify=False).model) == []


def test_skipping_padding_is_offered_if_the_mask_keeps_it_from_the_outputs():
    assert "skip-padding" in offered(decoder(mask="padded"))
    assert "skip-padding" not in offered(transform(decoder(mask="padded"), "skip-padding", verify=False).model)
    assert "skip-padding" not in offered(decoder(mask="padded", after="out = ReduceMean(h, one)"))


def test_a_large_graph_is_offered_what_was_tried_after_optimize(monkeypatch):
    monkeypatch.setattr(advice, "_MANY_NODES", 100)
    offers = offered(inference_gpt2())
    assert offers == ["optimize,add-cache", "optimize,skip-padding"]
    for passes in offers:
        assert transform(inference_gpt2(1), passes).report.verdict == "verified"


def test_the_description_comes_before_any_trial(monkeypatch):
    events = []
    monkeypatch.setattr(prescription, "advise", lambda snapshot, findings: events.append("trials") or (findings, []))
    found = inspect_model(legacy_gpt2(1), described=events.append)
    description, later = events
    assert (later, description["architecture"]["name"]) == ("trials", "GPT-2")
    assert found.keys() - description.keys() == {"findings", "targets", "offers", "command"}
