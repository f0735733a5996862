import os
import tempfile

import pytest
from click.testing import CliRunner
from old_stack import reason_to_skip

from onnx_gpt2_tools.cli import cli
from onnx_gpt2_tools.runtime.builds import is_older_than
from onnx_gpt2_tools.runtime.process import NO_TELEMETRY
from onnx_gpt2_tools.verification.quality import timing

os.environ.update(NO_TELEMETRY)  # the tests use ONNX Runtime directly, too


@pytest.fixture
def command():
    """Runs `onnx-gpt2 ARGUMENTS` in this process. An exception that would print a traceback fails the test."""
    return lambda *arguments: CliRunner().invoke(cli, [str(each) for each in arguments], catch_exceptions=False)


@pytest.fixture(autouse=True)
def scratch(tmp_path_factory, monkeypatch):
    """The temporary folder, where reproducers and spilt weights go."""
    folder = tmp_path_factory.mktemp("scratch")
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.fixture(autouse=True)
def equal_times(monkeypatch):
    """No outcome may depend on time, so `int8` finds all models equally fast."""
    monkeypatch.setattr(timing, "fastest_runs", lambda models, feed, libraries: [1.0] * len(models))


def pytest_runtest_setup(item):
    if is_older_than(1, 32) and (reason := reason_to_skip(item.name)):
        pytest.skip(reason)
