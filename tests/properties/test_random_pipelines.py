"""Random graphs through random pipelines, judged by ONNX Runtime with our verifier off."""

import random

import numpy as np
import onnx
import pytest
from builders import session
from random_graphs import RandomGraph, feeds

from onnx_gpt2_tools import RefusedError, transform
from onnx_gpt2_tools.passes.cleanup import MEMBERS


def pipeline(seed, opset):
    chance = random.Random(seed)
    names = ["cleanup", "cleanup", "fuse", "strip-dropout", *(kind.name for kind in MEMBERS)]
    passes = chance.choices(names, k=chance.randrange(3)) + ["cleanup"] * (chance.random() < 0.7)
    passes.insert(chance.randint(0, len(passes)), f"opset{chance.choice([max(opset, 11), 11, 13, 17, 21, 23])}")
    return passes


@pytest.mark.parametrize("seed", [*range(150), 160, 1277, 2320])  # the last three reshape an empty slice
def test_outputs_are_kept(seed):
    graph = RandomGraph(seed)
    original = graph.model()
    passes = pipeline(seed, graph.opset)
    result = transform(original, passes, verify=False).model
    onnx.checker.check_model(result, full_check=True)
    before, after, compared = session(original), session(result), 0
    for feed in feeds():
        try:
            expected = before.run(None, feed)
        except Exception:  # only feeds that the original runs on count
            continue
        for ours, theirs in zip(after.run(None, feed), expected, strict=True):
            scale = np.abs(theirs).max(initial=1)
            np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5 * scale, strict=True, err_msg=str(passes))
        compared += 1
    if not compared:
        pytest.skip("the random graph runs on no feed")


@pytest.mark.parametrize("seed", range(1000, 1040))
def test_cleanup_settles_and_raises_no_false_alarm(seed):
    try:
        once = transform(RandomGraph(seed).model(), "cleanup")
    except RefusedError as error:
        assert "runs on none of the generated feeds" in str(error)
        pytest.skip("the random graph runs on no feed")
    assert transform(once.model, "cleanup", verify=False).report.steps[0].verdict == "unchanged"
