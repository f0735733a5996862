import pytest
from builders import inference_gpt2
from planted_faults import largest_effect, plant

from onnx_gpt2_tools import MismatchError, assert_equivalent


@pytest.fixture(scope="module")
def original():
    return inference_gpt2()


@pytest.mark.parametrize("seed", range(42))
def test_a_fault_is_caught_and_a_harmless_change_is_not(original, seed):
    _, faulty = plant(original, seed)
    effect = largest_effect(original, faulty)
    if effect > 1e-4:
        with pytest.raises(MismatchError):
            assert_equivalent(original, faulty)
    elif effect < 1e-6:
        assert assert_equivalent(original, faulty).verdict == "verified"
    else:
        pytest.skip("the effect is about the size of the tolerance, so either verdict is fair")
