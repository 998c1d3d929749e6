"""Which of this process's hardware threads share a core or a cache."""

import os
from functools import lru_cache
from typing import NamedTuple

from kernelwise.core.system.cgroups import names_in, read_text


class Topology(NamedTuple):
    """How many distinct ones of each some hardware threads have."""

    cores: int
    l2_caches: int
    last_caches: int


def _members(listed: str) -> set[int]:
    """The numbers in a list such as `0-3,8`."""
    spans = (part.partition("-") for part in listed.split(",") if part)
    return {n for first, _, last in spans for n in range(int(first), int(last or first) + 1)}


@lru_cache(maxsize=8)
def read_topology(cpus: frozenset[int], root: str = "") -> Topology:
    """Where the system says nothing, each has its own core and L2, and all share the last cache."""
    folder = f"{root}/sys/devices/system/cpu/cpu"

    def count_groups(file: str | None, unknown: int) -> int:
        left, count = set(cpus), 0
        while left and file and (listed := read_text(f"{folder}{(cpu := min(left))}/{file}")):
            left, count = left - _members(listed) - {cpu}, count + 1
        return unknown if left else count

    caches = f"{folder}{min(cpus)}/cache"
    lists = {
        read_text(f"{caches}/{index}/level"): f"cache/{index}/shared_cpu_list"
        for index in names_in(caches)
    }
    cores = count_groups("topology/thread_siblings_list", len(cpus))
    l2_caches = count_groups(lists.get("2"), cores)
    return Topology(cores, l2_caches, count_groups(lists.get("3"), 1))


def topology_for(threads: int) -> Topology:
    """What so many threads get, given that the scheduler spreads them out."""
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(threads)
    return Topology(*(min(threads, count) for count in read_topology(frozenset(allowed))))
