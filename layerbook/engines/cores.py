"""How many cores this process may use: its affinity, and its container's CPU quota."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

_PROCESS = Path("/proc/self")


def cores() -> int:
    """The number of cores that this process may run on."""
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


def within_quota(threads: int) -> int:
    """So many threads, or fewer if the quota would not keep them running.

    Threads beyond the quota use it up early in each period, and then all of them are stopped. A
    fraction of a core earns a thread from one half up.
    """
    quota = _quota(_PROCESS)
    return threads if quota is None else min(threads, max(int(quota + 0.5), 1))


@cache
def _quota(process: Path) -> float | None:
    """The least quota, in cores, of the process's control groups and of those above them."""
    try:
        return min(filter(None, map(_own_quota, _groups(process))), default=None)
    except (OSError, ValueError):  # not Linux, or a sandbox that only imitates these files
        return None


def _groups(process: Path) -> Iterator[Path]:
    """The folders of the groups that limit the process's CPU time, in cgroup v1 and v2."""
    paths = {}
    for line in _lines(process / "cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _lines(process / "mountinfo"):
        mount, _, system = (part.split(" ") for part in line.partition(" - "))
        kind, options = system[0], system[-1].split(",")
        if kind in paths and (kind == "cgroup2" or "cpu" in options):
            root, folder = map(_unescaped, mount[3:5])
            # A container may see only its own part of the tree, mounted as if it were the whole.
            inside = paths[kind].is_relative_to(root) and ".." not in paths[kind].parts
            own = paths[kind].relative_to(root) if inside else PurePosixPath()
            yield from (Path(folder, each) for each in (own, *own.parents))


def _own_quota(group: Path) -> float | None:
    for names in ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]:
        with suppress(OSError, ValueError):  # with no limit, v2 says "max" and v1 says -1
            quota, period = map(int, " ".join((group / name).read_text() for name in names).split())
            return quota / period if quota > 0 and period > 0 else None
    return None


def _lines(file: Path) -> list[str]:
    return os.fsdecode(file.read_bytes()).splitlines()


def _unescaped(path: str) -> str:
    """Mountinfo writes a space as a backslash and its octal code."""
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), path)
