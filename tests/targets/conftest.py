import pytest


@pytest.fixture(autouse=True)
def quirky_is_installed(tmp_path_factory, monkeypatch):
    site = tmp_path_factory.mktemp("site")
    (site / "quirky-1.0.dist-info").mkdir()
    (site / "quirky-1.0.dist-info/METADATA").write_text("Name: quirky\nVersion: 1.0\n")
    (site / "quirky-1.0.dist-info/entry_points.txt").write_text(
        "[onnx_gpt2_tools.targets]\nquirky = quirky_runtime:Backend\n"
    )
    monkeypatch.syspath_prepend(site)
