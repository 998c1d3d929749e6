"""Plans a call for more cores than the machine has, and simulates its schedule."""

import heapq
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest import mock

from kernelwise.backends.cpu.common.machine_model import machine
from kernelwise.core import settings
from kernelwise.core.kernels.plan import Launch
from kernelwise.core.system import hardware
from kernelwise.tuning.measure import runners


class Simulated(NamedTuple):
    """One launch. Its times are the cost model's."""

    label: str
    threads: int
    chunks: int
    serial: float  # seconds of work
    span: float  # seconds until its last chunk ends, if all units take equally long
    handover: float

    @property
    def balance(self) -> float:
        """The share of its threads' time in which they have work."""
        return self.serial / (self.threads * self.span)


@contextmanager
def cores(count: int) -> Iterator[None]:
    with mock.patch.object(hardware, "usable_cores", lambda: count):
        settings.set_thread_cap(count)
        try:
            with settings.config(threads=count, frozen=True):
                yield
        finally:
            settings.set_thread_cap(None)


def _simulate(label: str, launch: Launch) -> Simulated:
    """Each thread starts on its own share, and then takes the next chunk of another's."""
    count = min(launch.threads, launch.units)
    left = [launch.units // count + (n < launch.units % count) for n in range(count)]
    free, chunks, end = [(0, n) for n in range(count)], 0, 0
    while any(left):
        now, own = heapq.heappop(free)
        share = next(n % count for n in range(own, own + count) if left[n % count])
        taken = min(launch.chunk, left[share])
        left[share] -= taken
        chunks, end = chunks + 1, max(end, now + taken)
        heapq.heappush(free, (now + taken, own))
    span, handover = launch.seconds * end / launch.units, machine().handover_seconds(count)
    return Simulated(label, launch.threads, chunks, launch.seconds, span, handover * (count > 1))


def simulate(
    threads: int, function: Callable[..., Any], *args: Any, **options: Any
) -> list[Simulated]:
    """The launches of the kernels that the cost model chooses with this thread limit."""
    found, plan_for = [], runners.native_plan

    def record(task: Any, candidate: Any) -> Any:
        plan = plan_for(task, candidate)
        label = f"{candidate.key.variant}: {task.problem}"
        found.extend(_simulate(label, x) for x in plan.launches if x.units and x.seconds)
        return plan

    with cores(threads), mock.patch.object(runners, "native_plan", record):
        function(*args, **options)
    return found


def speedup(launches: list[Simulated]) -> float:
    """Over one thread, if memory and shared caches set no limit."""
    return sum(x.serial for x in launches) / sum(x.span + x.handover for x in launches)
