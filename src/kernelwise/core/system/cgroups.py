"""The limits that Linux's control groups, of version 1 or 2, put on this process."""

import math
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

_DEFAULT_MOUNT = "sys/fs/cgroup"
_VERSION_2 = ""  # version 2 has one hierarchy, which is listed with no controller name


class _Mount(NamedTuple):
    controllers: list[str]
    group: str  # the group at the mount point; a container often sees only its own
    folder: Path


def read_text(path: Path) -> str:
    """The text of a file in /proc or /sys, or "" if this system lacks the file."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _mounts(root: Path) -> list[_Mount]:
    """The cgroup mounts. If the mount table lists none, the default folder's names are used."""
    table = read_text(root / "proc/self/mountinfo")
    rows = re.findall(r"^(?:\S+ ){3}(\S+) /(\S*) .* - cgroup(2?) \S+ (\S+)", table, re.MULTILINE)
    return [
        _Mount([_VERSION_2] if unified else options.split(","), group, root / place)
        for group, place, unified, options in rows
    ] or [
        _Mount([_VERSION_2], "/", root / _DEFAULT_MOUNT),
        *(_Mount(each.name.split(","), "/", each) for each in (root / _DEFAULT_MOUNT).glob("*")),
    ]


def _folders(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's group and of its ancestors, whose limits also apply to it."""
    mounts = _mounts(root)
    for line in read_text(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        group = PurePosixPath(name)
        for wanted in {controller, _VERSION_2}.intersection(controllers.split(",")):
            for mount in mounts:
                if wanted in mount.controllers:
                    inside = group.is_relative_to(mount.group)
                    path = group.relative_to(mount.group if inside else group)
                    yield from (mount.folder / level for level in (path, *path.parents))


def cores(root: Path) -> float:
    """The tightest CPU quota in cores, or infinity if there is none."""
    quotas = [math.inf]
    for folder in _folders(root, "cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            text = " ".join(read_text(folder / name) for name in names)
            if limit := re.fullmatch(r"(\d+) ([1-9]\d*)", text):
                quotas.append(int(limit[1]) / int(limit[2]))
    return min(quotas)


def memory_bytes(root: Path) -> float:
    """The lowest limit beyond which the process is killed or throttled, or infinity."""
    names = ("memory.max", "memory.high", "memory.limit_in_bytes")
    texts = (read_text(folder / name) for folder in _folders(root, "memory") for name in names)
    return min((int(text) for text in texts if text.isdecimal()), default=math.inf)
