"""The limits that Linux's control groups, of version 1 or 2, put on this process."""

import math
import os
from collections.abc import Iterator
from functools import lru_cache

_DEFAULT_MOUNT = "sys/fs/cgroup"
_VERSION_2 = ""  # version 2 has one hierarchy, which is listed with no controller name


def read_text(path: str) -> str:
    """The text of a file in /proc or /sys, or "" if this system lacks the file."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.readall().decode(errors="replace").strip()
    except OSError:
        return ""


def names_in(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


@lru_cache(maxsize=1)
def _listed_mounts(table: str) -> list[tuple[list[str], str, str]]:
    mounts = []
    for line in table.splitlines():
        before, found, after = line.partition(" - cgroup")
        if found:
            (group, place), unified = before.split()[3:5], after.startswith("2")
            mounts.append(([_VERSION_2] if unified else after.split()[-1].split(","), group, place))
    return mounts


def _mounts(root: str) -> list[tuple[list[str], str, str]]:
    """Each mount's controllers, its group (a container often sees only its own) and its folder.

    If the mount table lists none, the default folder's names are used.
    """
    return _listed_mounts(read_text(f"{root}/proc/self/mountinfo")) or [
        ([_VERSION_2], "/", f"/{_DEFAULT_MOUNT}"),
        *(
            (n.split(","), "/", f"/{_DEFAULT_MOUNT}/{n}")
            for n in names_in(f"{root}/{_DEFAULT_MOUNT}")
        ),
    ]


def _folders(root: str, controller: str) -> Iterator[str]:
    """The folders of this process's group and of its ancestors, whose limits also apply to it."""
    mounts = _mounts(root)
    for line in read_text(f"{root}/proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        group = [*filter(None, name.split("/"))]
        for wanted in {controller, _VERSION_2}.intersection(controllers.split(",")):
            for mounted, top, folder in mounts:
                if wanted in mounted:
                    above = [*filter(None, top.split("/"))]
                    path = group[len(above) :] if group[: len(above)] == above else []
                    yield from (
                        "/".join([f"{root}{folder}", *path[:n]]) for n in range(len(path) + 1)
                    )


def cores(root: str) -> float:
    """The tightest CPU quota in cores, or infinity if there is none."""
    quotas = [math.inf]
    for folder in _folders(root, "cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            quota, _, period = " ".join(read_text(f"{folder}/{n}") for n in names).partition(" ")
            if quota.isdecimal() and period.isdecimal() and int(period):
                quotas.append(int(quota) / int(period))
    return min(quotas)


def memory_bytes(root: str) -> float:
    """The lowest limit beyond which the process is killed or throttled, or infinity."""
    names = ("memory.max", "memory.high", "memory.limit_in_bytes")
    texts = (read_text(f"{folder}/{name}") for folder in _folders(root, "memory") for name in names)
    return min((int(text) for text in texts if text.isdecimal()), default=math.inf)
