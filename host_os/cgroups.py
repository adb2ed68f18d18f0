"""Reads the limits on memory and CPU time that Linux's control groups (cgroups) set, as in a container.

`root` is the folder that holds proc and sys. Only tests make it anything but /.
"""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple


class _Group(NamedTuple):
    folder: Path
    is_v1: bool


def _groups(root: Path, controller: str) -> Iterator[_Group]:
    """Yield this process's control group for `controller`, and each group above it."""
    listing = root / "proc/self/cgroup"
    if not listing.exists():
        return
    for line in listing.read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        # Version 1 has a hierarchy for each controller. Version 2 has one for all, whose line names none.
        is_v1 = controllers != ""
        if is_v1 and controller not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / controller if is_v1 else root / "sys/fs/cgroup"
        # Inside a container the mount is the group itself, and the longer paths do not exist.
        path = Path(group.lstrip("/"))
        for ancestor in (path, *path.parents):
            yield _Group(mount / ancestor, is_v1)


def _free_bytes(group: _Group) -> int:
    limit = int((group.folder / ("memory.limit_in_bytes" if group.is_v1 else "memory.max")).read_text())
    used = int((group.folder / ("memory.usage_in_bytes" if group.is_v1 else "memory.current")).read_text())
    # The page cache counts as used, but the kernel drops it when memory is needed.
    statistics = dict(map(str.split, (group.folder / "memory.stat").read_text().splitlines()))
    prefix = "total_" if group.is_v1 else ""
    page_cache = int(statistics[f"{prefix}active_file"]) + int(statistics[f"{prefix}inactive_file"])
    return max(0, limit - used + page_cache)


def memory_limits(root: Path) -> Iterator[int]:
    """Yield the bytes that are left in each control group that limits this process's memory."""
    for group in _groups(root, "memory"):
        # The group may not exist, or have no limit.
        with contextlib.suppress(OSError, ValueError, KeyError):
            yield _free_bytes(group)


def core_limits(root: Path) -> Iterator[int]:
    """Yield the number of cores that each control group's CPU quota can keep busy."""
    for group in _groups(root, "cpu"):
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if group.is_v1 else ("cpu.max",)
        # The group may not exist, or have no limit.
        with contextlib.suppress(OSError, ValueError):
            quota, period = (int(word) for name in files for word in (group.folder / name).read_text().split())
            if quota > 0:
                yield math.ceil(quota / period)
