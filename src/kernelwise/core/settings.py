"""The options. `config` overrides `set_config`, which overrides the environment."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import lru_cache
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypedDict, Unpack, get_args

from kernelwise import _kwnative
from kernelwise.core.arrays.devices import HOST, Device
from kernelwise.core.errors import ArgumentError, ArgumentTypeError
from kernelwise.core.kernels.registry import Registry, default_registry
from kernelwise.core.system import hardware

if TYPE_CHECKING:
    from kernelwise.core.arrays.layout_hint import LayoutHint
    from kernelwise.core.kernels.keys import KernelKey

Strategy: TypeAlias = Literal["adaptive", "throughput", "latency", "energy", "balanced"]


class Options(TypedDict, total=False):
    threads: int | None
    strategy: Strategy
    budget: float
    frozen: bool
    kernel: KernelKey | str | None
    validate: bool
    data_hints: Mapping[str, Any]
    registry: Registry
    auto_layout: bool
    layout_hints: Sequence[LayoutHint]
    offload: bool
    skip_padding: bool
    flush_subnormals: bool


class Settings:
    """Every option's value. Unchanged options give the same object, so caches can key on it."""

    threads: int
    strategy: Strategy = "adaptive"
    budget: float = 3.0
    frozen: bool = False
    kernel: KernelKey | str | None = None
    validate: bool = False
    data_hints: tuple[tuple[str, Any], ...] = ()
    registry: Registry = default_registry
    auto_layout: bool = True
    layout_hints: tuple[LayoutHint, ...] = ()
    offload: bool = False
    skip_padding: bool = False
    flush_subnormals: bool = True
    profiling: bool = False  # set by `profile`
    steady: bool = False  # set by a session: a call that has a program never stops to better it
    in_model: bool = False  # the graph that is being planned is a model, and not a jit function
    site: Device = HOST  # where a graph is being planned for; its steps have no arrays yet

    def __init__(self, threads: int, **options: Any) -> None:
        vars(self).update(options, threads=threads)


def _require(name: str, value: Any, kind: Any, expected: str) -> Any:
    if not isinstance(value, kind) or (isinstance(value, bool) and kind is not bool):
        raise ArgumentTypeError(f"{name} must be {expected}, not {value!r}")
    return value


def _threads(name: str, value: Any) -> int | None:
    if value is None:
        return None
    if _require(name, value, Integral, "a whole number") < 1:
        raise ArgumentError(f"{name} must be at least 1, not {value}")
    return int(value)


def _strategy(name: str, value: Any) -> Any:
    if not isinstance(value, str) or value not in get_args(Strategy):
        raise ArgumentError(f"{name} must be one of {', '.join(get_args(Strategy))}, not {value!r}")
    return value


def _budget(name: str, value: Any) -> float:
    if not _require(name, value, Real, "a number of seconds") >= 0:
        raise ArgumentError(f"{name} must be a number of seconds from 0, not {value}")
    return float(value)


def _flag(name: str, value: Any) -> Any:
    return _require(name, value, bool, "True or False")


def _kernel(name: str, value: Any) -> Any:
    from kernelwise.core.kernels.keys import KernelKey

    return _require(name, value, KernelKey | str | None, "a KernelKey or a glob")


def _hints(name: str, value: Any) -> tuple[tuple[str, Any], ...]:
    from kernelwise.core.kernels.keys import literal

    for hint in _require(name, value, Mapping, "a dict"):
        _require(f"each name in {name}", hint, str, "a string")
    return tuple((hint, literal(f"{name}[{hint!r}]", value[hint])) for hint in sorted(value))


def _layout_hints(name: str, value: Any) -> tuple[LayoutHint, ...]:
    from kernelwise.core.arrays.layout_hint import LayoutHint

    hints = _require(name, value, list | tuple, "a list of LayoutHint")
    return tuple(_require(f"each of {name}", hint, LayoutHint, "a LayoutHint") for hint in hints)


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "threads": _threads,
    "strategy": _strategy,
    "budget": _budget,
    "frozen": _flag,
    "validate": _flag,
    "data_hints": _hints,
    "auto_layout": _flag,
    "offload": _flag,
    "skip_padding": _flag,
    "flush_subnormals": _flag,
    "layout_hints": _layout_hints,
    "kernel": _kernel,
    "registry": lambda n, v: _require(n, v, Registry, "a Registry"),
}


def checked_options(options: Options) -> dict[str, Any]:
    for name in options:
        if name not in _CHECKS:
            raise ArgumentTypeError(
                f"unknown option {name!r}; the options are {', '.join(_CHECKS)}"
            )
    return {name: _CHECKS[name](name, value) for name, value in options.items()}


def _from_environment() -> dict[str, Any]:
    options: dict[str, Any] = {}
    if text := os.environ.get("KERNELWISE_NUM_THREADS", "").strip():
        if not text.isdecimal() or int(text) < 1:
            raise ArgumentError(
                f"KERNELWISE_NUM_THREADS must be a whole number from 1, not {text!r}"
            )
        options["threads"] = int(text)
    elif (text := os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()).isdecimal():
        options["threads"] = int(text) or None
    if text := os.environ.get("KERNELWISE_FROZEN", "").strip().lower():
        if text not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
            raise ArgumentError(f"KERNELWISE_FROZEN must be 1 or 0, not {text!r}")
        options["frozen"] = text in ("1", "true", "yes", "on")
    return options


class _Layer:
    """The options of one scope. Layers compare by identity, so the call cache needs no Python."""

    def __init__(self, items: tuple[tuple[str, Any], ...]) -> None:
        self.options = dict(items)


_interned_layer = lru_cache(maxsize=256)(_Layer)


def _extended(layer: _Layer | None, options: dict[str, Any]) -> _Layer:
    merged = (layer.options if layer else {}) | options
    return _interned_layer(tuple(sorted(merged.items())))


@lru_cache(maxsize=256)
def layer_with(outer: _Layer | None, options: tuple[tuple[str, Any], ...]) -> _Layer:
    """A value for `_kwnative.overrides`, for callers that cannot afford `scoped` on each call."""
    return _extended(outer, dict(options))


_process: _Layer | None = None
_thread_cap: int | None = None


@lru_cache(maxsize=256)
def _resolve(process: _Layer | None, scoped: _Layer | None, cap: int | None) -> Settings:
    options = _from_environment()
    for layer in (process, scoped):
        options |= layer.options if layer else {}
    cores = hardware.usable_cores()
    threads = min(options.pop("threads", None) or cores, cap or cores, cores)
    return Settings(threads, **options)


def current() -> Settings:
    return _resolve(_process, _kwnative.overrides.get(), _thread_cap)


def set_config(**options: Unpack[Options]) -> None:
    """Set options for the whole process."""
    global _process
    _process = _extended(_process, checked_options(options))
    _kwnative.invalidate()


def config(**options: Unpack[Options]) -> AbstractContextManager[None]:
    """Set options for this thread or task, within a `with` block."""
    return scoped(checked_options(options))


@contextmanager
def scoped(options: dict[str, Any]) -> Iterator[None]:
    """Like `config` without the checks, so it can also set the internal fields of `Settings`."""
    token = _kwnative.overrides.set(_extended(_kwnative.overrides.get(), options))
    try:
        yield
    finally:
        _kwnative.overrides.reset(token)


def thread_cap() -> int | None:
    return _thread_cap


def set_thread_cap(cap: int | None) -> None:
    """Limit the threads whatever the options say."""
    global _thread_cap
    _thread_cap = cap
    _kwnative.invalidate()


def _size_output_pool() -> None:
    _kwnative.set_pool_capacity(min(512 << 20, hardware.memory_bytes() // 16))


def reread_environment() -> None:
    """Read the environment variables, the usable cores and the memory limit again."""
    _size_output_pool()
    hardware.usable_cores.cache_clear()
    _resolve.cache_clear()
    _kwnative.invalidate()


_size_output_pool()
# Worker processes often pin themselves to a core, or set a limit, before their first call.
os.register_at_fork(after_in_child=reread_environment)
