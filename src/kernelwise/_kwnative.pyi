"""The native core: call cache, plan runner, code loader, thread pool and output pool."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np

MAX_ARRAYS: int
STANDARD_FLOAT_MODE: int
FLUSH_SUBNORMALS: int
# Which Python numbers among a dispatcher's operands may vary from call to call within one plan.
VARY_NOTHING: int
VARY_FLOATS: int
VARY_NUMBERS: int
overrides: ContextVar[Any]
"""What `kw.config` has set for this thread or task. It is part of every call's key."""

class Code:
    """Maps a position-independent image as executable memory, until this object is freed."""

    def __init__(self, image: bytes | memoryview, /) -> None: ...
    @property
    def address(self) -> int:
        """Where the image's first byte is, which is its entry point."""
    @property
    def image(self) -> bytes: ...

class Program:
    """Runs launches over numbered slots: operands, constants, allocations, then a status word."""

    def __init__(
        self,
        operand_count: int,
        constants: tuple[np.ndarray | tuple[int, ...], ...],
        allocations: tuple[tuple[np.dtype, tuple[int, ...], tuple[int, ...]], ...],
        launches: tuple[tuple[Any, ...], ...],
        results: int | tuple[Any, ...],
        scalar_results: bool,
        formulas: Any = None,
        tallies: tuple[tuple[np.ndarray, tuple[int, int]], ...] = (),
        /,
    ) -> None: ...
    def __call__(self, *operands: Any) -> Any: ...
    description: tuple[Any, ...]  # the constructor's arguments

class ControlFlow:
    """Calls functions on registers, with branches and loops. See `runtime/control_flow.py`."""

    def __init__(
        self,
        input_count: int,
        register_count: int,
        steps: tuple[tuple[Any, ...], ...],
        results: tuple[int, ...],
        failure: Callable[[str, int, Any], Exception],
        /,
    ) -> None: ...
    def __call__(self, *inputs: Any) -> tuple[Any, ...]: ...

class Reads:
    """Reads values and checks them. See `runtime/reads.py`."""

    def __init__(self, reads: tuple[tuple[Any, ...], ...], /) -> None: ...
    def __call__(self, frame: dict[str, Any] = ..., /) -> list[Any] | None:
        """The values, or None if a check fails."""

class Entry:
    """A cached call: `target` is called with the arguments at the positions in `picks`.

    With `alignments`, it matches only arrays of exactly those alignments. Each tally pairs an int64
    array, which counts calls and elements, with the number of elements in one call. After the entry
    has run for `review_after` seconds (0 is never), `review(elapsed, fastest, *operands)` is
    called, and returns the next such interval, or None to have the call resolved again. A
    `general` entry serves every call of its kind for which `target` does not give NotImplemented.
    """

    def __init__(
        self,
        target: Callable[..., Any],
        picks: tuple[int, ...],
        alignments: tuple[int, ...],
        tallies: tuple[tuple[np.ndarray, int], ...],
        review: Callable[..., float | None] | None,
        review_after: float,
        general: bool = False,
        /,
    ) -> None: ...
    description: tuple[Any, ...]  # the constructor's arguments
    guards: tuple[Reads, ...]  # It serves no call while one of these fails.

class Dispatcher:
    """A callable with a cache of at most 1,024 exact entries and 256 general ones.

    A subclass defines `_resolve` for cache misses, and `_call_foreign` for operands that must be
    converted first. Both get all the arguments' values, and the names of the trailing keyword ones.
    So does `_call_unguarded`, which takes every call while one of the `_guards` fails.
    """

    _guards: tuple[Reads, ...]

    def __init__(
        self,
        operand_positions: int,
        operand_names: tuple[str, ...],
        out_position: int,
        run_time: int,
        /,
    ) -> None: ...
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...
    def _kind(self, values: tuple[Any, ...], names: tuple[str, ...], /) -> int | None: ...
    def _portable_key(
        self, values: tuple[Any, ...], names: tuple[str, ...], /
    ) -> tuple[bytes, bytes, tuple[Any, ...]] | None:
        """The call's kind and sizes, as any process has them, and the objects they leave out."""
    def _entry_count(self) -> int: ...

def alignment(array: np.ndarray, /) -> int:
    """The largest power of two, up to 64, that divides the array's address."""

def map_file(descriptor: int, size: int, populate: bool, /) -> np.ndarray:
    """The bytes of a file, read-only and shared with other processes. It may then be closed."""

def overlap(a: np.ndarray, b: np.ndarray, /) -> int:
    """0 if the arrays' byte ranges are disjoint, 1 if they start at one address, else 2."""

def set_keyed_type(kind: type, /) -> None:
    """Operands of exactly this type are arrays with a `shape` and `strides`, of the kind `key`."""

def evaluate(code: bytes, operands: tuple[Any, ...], /) -> list[int] | None:
    """The registers after the size formulas have run; None if a guard fails or one overflows."""

def run_routine(
    routine: tuple[Any, ...], frame: dict[str, Any], threads: int, /
) -> tuple[int, list[Any]] | None:
    """The last hand-over's number and values; None if a guard fails. See `runtime/routine.py`."""

def invalidate(keep_general: bool = False, /) -> None:
    """Empty every dispatcher's cache, or drop only the entries that serve one size."""

def cache_counts() -> tuple[int, int]:
    """Hits and misses since the process began."""

def swap_float_mode(mode: int, /) -> int:
    """Set this thread's floating-point mode, and return the previous one."""

def set_pool_capacity(size: int, /) -> None: ...
def pooled_bytes() -> int: ...
def swap_openmp(address: int) -> int:
    """This thread's launches run through that `GOMP_parallel`, or with 0 on our own threads."""

def worker_count() -> int: ...
def rest_workers() -> None:
    """Return once every worker thread sleeps."""
