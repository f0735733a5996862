"""Random graphs through random pipelines, judged by ONNX Runtime with our verifier off."""

import random

import numpy as np
import onnx
import pytest
from builders import Edit, session, skip_unless_installed
from random_graphs import EdgyGraph, RandomGraph, feeds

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
    if not compare(original, pipeline(seed, graph.opset)):
        pytest.skip("the random graph runs on no feed")


@pytest.mark.parametrize("seed", [*range(200), 1850, 2032])  # a NaN row beside twins; an empty pool
def test_outputs_are_kept_at_the_edges(seed):
    chance = random.Random(-seed)
    opset = f"opset{chance.choice([13, 17, 18, 21, 23, 25])}"
    passes = chance.choice([["cleanup"], [opset], [opset, "cleanup"], ["opset23", "fuse"], ["opset24", "fuse", opset]])
    skip_unless_installed(0, *(int(name[5:]) for name in passes if name.startswith("opset")))
    try:
        compared = compare(EdgyGraph(seed).model(), passes)
    except RefusedError as error:
        assert "last window that starts in the padding" in str(error)
        pytest.skip("the pool has no older form")
    if not compared:
        pytest.skip("the random graph runs on no feed")


def outcomes(model, optimised):
    """For each feed, the outputs or the error."""
    try:
        runner = session(model, optimised)
    except Exception as error:
        return [error for _ in feeds()]
    found = []
    for feed in feeds():
        try:
            found.append(runner.run(None, feed))
        except Exception as error:
            found.append(error)
    return found


def difference(ours, theirs):
    if isinstance(ours, Exception):
        return str(ours)
    for got, wanted in zip(ours, theirs, strict=True):
        scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
        if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
            return f"{got.dtype}{got.shape} instead of {wanted.dtype}{wanted.shape}"
        if not np.allclose(got, wanted, rtol=1e-5, atol=1e-5 * scale, equal_nan=True):
            return f"{got} instead of {wanted}"
    return None


def compare(original, passes):
    """A feed counts if the original runs on it; under the optimiser, if that leaves the original's outputs alone."""
    result = transform(original, passes, verify=False).model
    onnx.checker.check_model(result, full_check=True)
    expected = outcomes(original, optimised=False)
    runs = [index for index, outputs in enumerate(expected) if not isinstance(outputs, Exception)]
    optimised = outcomes(original, optimised=True)
    as_declared = [feed["x"].shape == feed["z"].shape for feed in feeds()]  # a default session relies on it
    steady = [index for index in runs if as_declared[index] and not difference(optimised[index], expected[index])]
    for is_optimised, indices in ((False, runs), (True, steady)):
        actual = outcomes(result, is_optimised) if indices else []
        for index in indices:
            fault = difference(actual[index], expected[index])
            assert not fault, f"{passes}, feed {index}, optimised={is_optimised}: {fault}"
    return len(runs)


@pytest.mark.parametrize("seed", range(1000, 1040))
def test_cleanup_settles_and_raises_no_false_alarm(seed):
    try:
        once = transform(RandomGraph(seed).model(), "cleanup")
    except RefusedError as error:
        assert "runs on none of the generated feeds" in str(error)
        pytest.skip("the random graph runs on no feed")
    assert transform(once.model, "cleanup", verify=False).report.steps[0].verdict == "unchanged"


@pytest.mark.parametrize("seed", range(60))
def test_passes_on_one_graph_give_what_they_give_one_by_one(seed):
    chance, original = random.Random(seed), (RandomGraph if seed % 2 else EdgyGraph)(seed).model()
    passes = chance.choices(["cleanup", "fuse", "dropout", "strip-dropout", "opset13", "opset18", "opset21"], k=4)
    try:
        apart = transform(original, [*passes, Edit(lambda model: None)], verify=False)  # it cannot share the graph
    except RefusedError:
        with pytest.raises(RefusedError):
            transform(original, passes, verify=False)
        return
    together = transform(original, passes, verify=False)
    assert together.model == apart.model
    for ours, theirs in zip(together.report.steps, apart.report.steps):
        assert (ours.verdict, ours.changes, ours.after) == (theirs.verdict, theirs.changes, theirs.after)
