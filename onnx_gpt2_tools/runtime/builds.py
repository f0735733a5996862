"""Which builds of ONNX Runtime are installed. They all unpack into one folder, so a second one spoils the first."""

from __future__ import annotations

import re
import warnings
from contextlib import suppress
from functools import cache
from importlib import metadata

PLAIN = "onnxruntime"
_OTHERS = "gpu openvino directml rocm migraphx qnn cann webgpu training"


@cache
def installed_builds() -> dict[str, str]:
    """The version of each, by the name that pip knows it under."""
    found = {}
    for name in (PLAIN, *(f"{PLAIN}-{kind}" for kind in _OTHERS.split())):
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def is_older_than(*release: int) -> bool:
    return any(tuple(map(int, re.findall(r"\d+", version))) < release for version in installed_builds().values())


@cache
def warn_of_clash() -> None:
    """Once in a process."""
    builds = installed_builds()
    if len(builds) > 1:
        wanted = next(name for name in builds if name != PLAIN)
        warnings.warn(
            f"{' and '.join(builds)} are both installed. One has overwritten the other, so an execution provider may "
            f"be gone. To repair it: pip uninstall -y {' '.join(builds)} && pip install {wanted}=={builds[wanted]}",
            stacklevel=1,
        )
