import pytest
from families import FAMILIES
from planted_faults import largest_effect, plant

from onnx_gpt2_tools import MismatchError, assert_equivalent, transform


@pytest.fixture(scope="module", params=FAMILIES)
def family(request):
    return request.param()


def test_faults_that_show_on_the_familys_own_feeds_are_caught(family):
    faulty = (plant(family.model, seed)[1] for seed in range(12))
    plain = [model for model in faulty if (largest_effect(family, model) or 0) > 1e-4]
    assert len(plain) > 3
    for model in plain:
        with pytest.raises(MismatchError):
            assert_equivalent(family.model, model)


def test_our_passes_raise_no_alarm(family):
    result = transform(family.model, "opset23,fuse,opset13")
    assert result.report.verdict == "verified" and largest_effect(family, result.model) < 1e-5
