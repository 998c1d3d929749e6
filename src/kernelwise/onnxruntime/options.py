"""`SessionOptions` and `RunOptions`. They record what is set, so that a fallback can replay it."""

from __future__ import annotations

import operator
import os
from collections.abc import Callable, Iterator
from enum import IntEnum
from typing import Any, ClassVar, Self
from weakref import WeakKeyDictionary

from kernelwise.onnxruntime import faults, real_package
from kernelwise.onnxruntime.ort_value import OrtValue, for_real

Call = tuple[str, tuple[Any, ...]]

# ONNX Runtime's own options do not show what their methods were given, so `install` records that.
real_calls: WeakKeyDictionary[Any, list[Call]] = WeakKeyDictionary()
# Each of these is refused when it is "1".
_REFUSED_ENTRIES = ("ep.context_enable", "session.disable_cpu_ep_fallback")


class _Choice(IntEnum):
    def __str__(self) -> str:
        return f"{type(self).__name__}.{self.name}"


class GraphOptimizationLevel(_Choice):
    """It has no effect, because a graph is always optimised."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(_Choice):
    """It has no effect, because steps run one after another."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(_Choice):
    """It has no effect."""

    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


def _converted(name: str, value: Any, default: Any) -> Any:
    kind = type(default)
    if isinstance(default, _Choice):
        if type(value).__name__ == kind.__name__:  # it may be ONNX Runtime's own
            return kind(int(value))
    elif kind is bool:
        if value is None or hasattr(value, "__bool__"):
            return bool(value)
    elif kind is int:
        if hasattr(value, "__index__"):
            return operator.index(value)
    elif isinstance(value, str | bytes):
        return value.decode() if isinstance(value, bytes) else value
    raise TypeError(f"{name} must be of type {kind.__name__}, not {value!r}")


class _Options:
    """The annotated class attributes of a subclass are its options, with their defaults."""

    _refused_methods: ClassVar[tuple[str, ...]]
    _calls: list[Call]
    _twin: Any = None  # ONNX Runtime's own options, after a fallback

    def __init__(self) -> None:
        vars(self)["_calls"] = []

    @classmethod
    def _defaults(cls) -> dict[str, Any]:
        own = next(base for base in cls.__mro__ if _Options in base.__bases__)
        return {name: getattr(own, name) for name in own.__annotations__}

    def __setattr__(self, name: str, value: Any) -> None:
        if name in (defaults := self._defaults()):
            value = _converted(name, value, defaults[name])
            if self._twin is not None:  # so that `terminate` stops a run that has begun
                self._set_on_twin(name, value)
        elif _Options in type(self).__bases__:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        vars(self)[name] = value

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_calls": [*self._calls], "_twin": None}

    def _record(self, method: str, *arguments: Any) -> None:
        self._calls.append((method, arguments))
        vars(self)["_twin"] = None

    def _add_entry(self, method: str, key: str, value: str) -> None:
        if not isinstance(key, str) or not isinstance(value, str):
            raise TypeError(f"{method} takes two strings, not {key!r} and {value!r}")
        if not key:
            raise RuntimeError(f"{method}: the key is empty")
        self._record(method, key, value)

    def _given(self, method: str) -> list[tuple[Any, ...]]:
        return [arguments for name, arguments in self._calls if name == method]

    def _entry(self, method: str, key: str) -> str:
        if key not in (entries := dict[str, str](self._given(method))):
            raise RuntimeError(f"{type(self).__name__} does not have configuration with key: {key}")
        return entries[key]

    def _set_on_twin(self, name: str, value: Any) -> None:
        if isinstance(value, _Choice):
            value = getattr(real_package.load(), type(value).__name__)(int(value))
        setattr(self._twin, name, value)

    def _as_real(self, class_name: str) -> Any:
        if self._twin is None:
            twin = getattr(real_package.load(), class_name)()
            for method, arguments in self._calls:
                getattr(twin, method)(*map(for_real, arguments))
            vars(self)["_twin"] = twin
            for name in self._defaults().keys() & vars(self).keys():
                self._set_on_twin(name, getattr(self, name))
        return self._twin

    def _refusals(self) -> Iterator[str]:
        return (method for method, _ in self._calls if method in self._refused_methods)


def _refused(method: str) -> Callable[..., None]:
    def record(self: _Options, *arguments: Any) -> None:
        """Only ONNX Runtime obeys this, so it leads to a fallback."""
        self._record(method, *arguments)

    return record


class SessionOptions(_Options):
    """The manual lists each option as obeyed, without effect on results, or refused."""

    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    inter_op_num_threads: int = 0
    intra_op_num_threads: int = 0
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    optimized_model_filepath: str = ""
    profile_file_prefix: str = "onnxruntime_profile_"
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True

    _refused_methods = (
        "add_external_initializers_from_files_in_memory",
        "add_provider",
        "add_provider_for_devices",
        "set_provider_selection_policy",
        "set_provider_selection_policy_delegate",
    )
    (
        add_external_initializers_from_files_in_memory,
        add_provider,
        add_provider_for_devices,
        set_provider_selection_policy,
        set_provider_selection_policy_delegate,
    ) = map(_refused, _refused_methods)

    def add_session_config_entry(self, key: str, value: str, /) -> None:
        self._add_entry("add_session_config_entry", key, value)

    def get_session_config_entry(self, key: str, /) -> str:
        return self._entry("add_session_config_entry", key)

    def add_free_dimension_override_by_name(self, name: str, size: int, /) -> None:
        self._record("add_free_dimension_override_by_name", name, operator.index(size))

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int, /) -> None:
        self._record("add_free_dimension_override_by_denotation", denotation, operator.index(size))

    def add_initializer(self, name: str, value: OrtValue, /) -> None:
        self._record("add_initializer", name, value)

    def add_external_initializers(self, names: list[str], values: list[OrtValue], /) -> None:
        if len(names) != len(values):
            raise RuntimeError(f"{len(names)} names were given for {len(values)} initializers")
        self._record("add_external_initializers", [*names], [*values])

    def register_custom_ops_library(self, path: str, /) -> None:
        """A model that uses one of the library's ops falls back. Any other does not need it."""
        if os.sep in path and not os.path.exists(path):
            raise faults.error("Fail", f"the library {path} doesn't exist")
        self._record("register_custom_ops_library", path)

    def has_providers(self) -> bool:
        return any(method.startswith("add_provider") for method, _ in self._calls)

    @classmethod
    def _copy_of(cls, given: Any) -> Self:
        """A session keeps the options as they were when it was made."""
        copy = cls()
        if isinstance(given, SessionOptions):
            vars(copy).update(given.__getstate__())
        elif real_package.is_own(given, "SessionOptions"):
            for name, default in cls._defaults().items():
                setattr(copy, name, getattr(given, name, default))
            vars(copy).update(_calls=[*real_calls.get(given, ())], _twin=given)
        elif given is not None:
            raise TypeError(f"sess_options must be SessionOptions or None, not {given!r}")
        return copy

    def _refusals(self) -> Iterator[str]:
        yield from super()._refusals()
        yield from (n for n in ("enable_profiling", "optimized_model_filepath") if getattr(self, n))
        entries = dict[str, str](self._given("add_session_config_entry"))
        yield from (key for key in _REFUSED_ENTRIES if entries.get(key) == "1")


class RunOptions(_Options):
    """`terminate` stops a run that has not begun. The rest have no effect on results."""

    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    only_execute_path_to_fetches: bool = False
    terminate: bool = False

    _refused_methods = ("add_active_adapter",)
    add_active_adapter = _refused("add_active_adapter")

    def add_run_config_entry(self, key: str, value: str, /) -> None:
        self._add_entry("add_run_config_entry", key, value)

    def get_run_config_entry(self, key: str, /) -> str:
        return self._entry("add_run_config_entry", key)


def refused_run_options(given: Any) -> list[str]:
    if isinstance(given, RunOptions):
        return [*given._refusals()]
    if not real_package.is_own(given, "RunOptions"):
        raise TypeError(f"run_options must be RunOptions or None, not {given!r}")
    return [method for method, _ in real_calls.get(given, ()) if method == "add_active_adapter"]
