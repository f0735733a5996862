"""How much memory a worker may take, so that a greedy model fails by itself and takes nothing else down."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

_MEMBERSHIPS = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")


def memory_cap(weight_bytes: int) -> int | None:
    """Half of the memory, besides the weights, and never more than this process may have. None if there is no way."""
    try:
        import resource
    except ImportError:
        return None
    cap = _available() // 2 + weight_bytes
    own, _ = resource.getrlimit(resource.RLIMIT_DATA)
    return cap if own == resource.RLIM_INFINITY else min(cap, own)


@cache
def _available() -> int:
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([installed, *_container_limits()])


def _container_limits() -> Iterator[int]:
    for path in _limit_files():
        with suppress(OSError, ValueError):  # a group with no limit has no such file, or "max" in it
            yield int(path.read_text())


def _limit_files() -> Iterator[Path]:
    """Those of this process's control group and of all above it. A container may see its own as the top one."""
    memberships = _MEMBERSHIPS.read_text().splitlines() if _MEMBERSHIPS.exists() else []
    for line in memberships:
        _, controllers, name = line.split(":", 2)
        group = PurePosixPath(name).relative_to("/")
        for folder in (group, *group.parents):
            if not controllers:  # version 2 has one tree for them all
                yield _GROUPS / folder / "memory.max"
            elif "memory" in controllers.split(","):
                yield _GROUPS / "memory" / folder / "memory.limit_in_bytes"
