"""Users' passes: the ones to copy, entry points, and the graphsurgeon adapter."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import pytest
from builders import as_text, decorated, floats, gpt2_feed, inference_gpt2, model, ops, run, saved

from onnx_gpt2_tools import MismatchError, SurgeonPass, transform
from onnx_gpt2_tools.storage import datafile

TO_COPY = sorted(Path(__file__).parents[2].glob("passes/*.py"))


@dataclass(frozen=True)
class Surgery(SurgeonPass):
    function: object

    def edit(self, graph, log):
        self.function(graph)

    def __str__(self):
        return "surgery"


def test_the_passes_to_copy_compose(tmp_path, command):
    loads = [word for path in TO_COPY for word in ("--load", path)]
    passes = "int32-inputs,last-token,rename:input_ids=tokens:logits=scores,cleanup"
    result = command(
        "transform",
        saved(inference_gpt2(), tmp_path / "in.onnx"),
        *loads,
        "--passes",
        passes,
        "-o",
        tmp_path / "out.onnx",
    )
    assert result.exit_code == 0, result.stderr
    feed = {name.replace("input_ids", "tokens"): array.astype(np.int32) for name, array in gpt2_feed().items()}
    np.testing.assert_allclose(
        run(tmp_path / "out.onnx", feed)[0], run(inference_gpt2(), gpt2_feed())[0][:, -1:], atol=1e-5
    )
    assert "last-token[:output=OUTPUT]" in command("passes", *loads).stdout


def test_a_pass_from_an_entry_point(tmp_path, monkeypatch):
    (tmp_path / "plugin_for_test.py").write_text(
        "from dataclasses import dataclass\nfrom onnx_gpt2_tools import Pass\n@dataclass(frozen=True)\n"
        "class Stamp(Pass):\n    times: int = 1\n    def apply(self, model, log):\n        model.doc_string = '!' * self.times\n"
    )
    (tmp_path / "plugin-1.dist-info").mkdir()
    (tmp_path / "plugin-1.dist-info/METADATA").write_text("Name: plugin\nVersion: 1\n")
    (tmp_path / "plugin-1.dist-info/entry_points.txt").write_text(
        "[onnx_gpt2_tools.passes]\nstamp = plugin_for_test:Stamp\npool = plugin_for_test:Stamp\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert transform(inference_gpt2(layers=1), "stamp:times=3").model.doc_string == "!!!"
    assert transform(inference_gpt2(layers=1), "pool").model.doc_string == "!"  # in the place of the built-in one


def test_a_round_trip_through_graphsurgeon_loses_nothing_and_reads_no_weight(tmp_path, monkeypatch):
    def rename(graph):
        graph.cleanup()
        graph.nodes[0].name = "renamed"

    path = saved(decorated(), tmp_path / "in.onnx")
    with monkeypatch.context() as patch:
        patch.setattr(datafile.Range, "view", lambda self: pytest.fail("a weight was read"))
        result = transform(path, Surgery(rename), verify=False)
    wanted = decorated()
    wanted.graph.node[0].name = "renamed"
    assert as_text(result.model) == as_text(wanted)


def test_graphsurgeon_passes_are_verified():
    def double(graph):
        graph.tensors()["w"].values *= 2

    with pytest.raises(MismatchError, match="surgery broke the model"):
        transform(decorated(), Surgery(double))


def test_graphsurgeons_own_sort_and_folding_work():
    def tidy(graph):
        graph.nodes.reverse()
        graph.toposort().fold_constants().cleanup()

    body = " ".join(f"v{index + 1} = Neg(v{index})" for index in range(700))
    proto = model(
        f"(float[N, 64] v0) => (float[N, 64] y) {{ {body} t = Transpose(w) y = MatMul(v700, t) }}", w=floats(64, 64)
    )
    assert ops(transform(proto, Surgery(tidy)).model) == {"Neg": 700, "MatMul": 1}


def test_a_gs_graph_is_a_model():
    graph = gs.import_onnx(inference_gpt2())
    graph.nodes.reverse()
    order = list(graph.nodes)
    result = transform(graph, "opset23,fuse").model
    onnx.checker.check_model(result, full_check=True)
    assert ops(result)["Attention"] == 2
    assert all(ours is theirs for ours, theirs in zip(graph.nodes, order, strict=True)) and graph.opset == 12
