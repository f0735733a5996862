"""What a loss was measured with. Kernels differ between releases and processors, and so do their errors."""

from __future__ import annotations

import platform
import re
from contextlib import suppress
from functools import cache
from pathlib import Path

from .builds import installed_builds


def runtime_name() -> str:
    return " ".join(["ONNX Runtime", *dict.fromkeys(installed_builds().values())])


@cache
def processor_name() -> str:
    """As in AMD EPYC (x86_64)."""
    with suppress(OSError):  # Linux has it only there
        if name := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return f"{name[1].strip()} ({platform.machine()})"
    return platform.machine() or "an unknown processor"
