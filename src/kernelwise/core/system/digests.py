"""Digests of code and values, which are the same in every process until the code or value changes.

A function's digest covers its bytecode, defaults and closure, and the globals that it names. Moving
it in its file or editing a comment changes nothing. Native code that is in no file, and anything
too large to walk, gets a new digest in each process, so that no stored result is mistaken for its
own.
"""

import ctypes
import dis
import hashlib
import os
import re
import sys
import sysconfig
from collections.abc import Iterator
from functools import cache, partial
from importlib.machinery import PathFinder
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from kernelwise.core.system import c_functions

_MAX_PARTS = 200_000
_MAX_NESTED_SETS = 32  # each is walked by recursion
_ATOMS = (type(None), bool, int, float, complex, str, bytes, range, slice, np.generic, np.dtype)
# These attributes hold the source of a CuPy or Triton kernel. The others are caches, which change.
_GPU_SOURCES = {
    "cupy": (
        "code",
        "name",
        "operation",
        "preamble",
        "map_expr",
        "reduce_expr",
        "post_map_expr",
        "options",
    ),
    "triton": ("fn",),
}
_THIS_PROCESS = os.urandom(8).hex()


def of_text(text: str | bytes) -> str:
    data = text.encode(errors="backslashreplace") if isinstance(text, str) else text
    return hashlib.sha256(data).hexdigest()[:16]


def digest(value: Any) -> str:
    return of_text("\0".join(_Walker(iter(range(_MAX_PARTS))).parts(value)))


def _of_file(path: str | bytes) -> str:
    try:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return _THIS_PROCESS


@cache
def _library_folders() -> tuple[str, ...]:
    return tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def _name_and_version(value: Any, module: str | None) -> str:
    version = getattr(sys.modules.get((module or "").partition(".")[0]), "__version__", "")
    return f"{module}.{getattr(value, '__qualname__', '')} {version}"


def _elements(array: Any) -> list[Any]:
    """The contents of another library's array. Its repr will not do, as it omits most elements."""
    try:
        if hasattr(array, "detach"):  # a PyTorch tensor, which may have a dtype that NumPy lacks
            flat = array.detach().cpu().contiguous().reshape(-1)
            return [str(array.dtype), *array.shape, flat.view(sys.modules["torch"].uint8).numpy()]
        return [np.asarray(array.get() if hasattr(array, "get") else array)]
    except Exception:
        return [_THIS_PROCESS, id(array)]


def _global_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _global_names(constant)


def _imported_sources(code: CodeType) -> Iterator[str]:
    """Digests of the user's modules that the code imports when it runs, without importing them."""
    for name in (op.argval for op in dis.get_instructions(code) if op.opname == "IMPORT_NAME"):
        spec, parts = None, name.split(".")
        for depth in range(len(parts)):
            folders: list[str] | None = spec.submodule_search_locations or [] if spec else None
            if (spec := PathFinder.find_spec(parts[depth], folders)) is None:
                break
            if spec.origin and not spec.origin.startswith(_library_folders()):
                yield _of_file(spec.origin)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _imported_sources(constant)


class _Walker:
    """Flattens a value and everything that it refers to into a sequence of strings."""

    def __init__(self, budget: Iterator[int], enclosing_sets: tuple[int, ...] = ()) -> None:
        self._budget, self._enclosing_sets = budget, enclosing_sets
        self._seen: dict[int, tuple[int, Any]] = {}  # keeps values alive, so ids are not reused
        self._package: str | None = None

    def parts(self, root: Any) -> Iterator[str]:
        waiting = [root]
        for _ in self._budget if len(self._enclosing_sets) <= _MAX_NESTED_SETS else ():
            if not waiting:
                return
            value = waiting.pop()
            yield type(value).__name__
            if isinstance(value, _ATOMS):
                yield repr(value)
            elif id(value) in self._seen and not isinstance(value, tuple | frozenset):
                yield f"seen {self._seen[id(value)][0]}"
            else:
                if not isinstance(value, tuple | frozenset):  # Python may or may not share these
                    self._seen[id(value)] = len(self._seen), value
                waiting += reversed(self._contents(value))
        yield f"{_THIS_PROCESS} {id(root)}"

    def _contents(self, value: Any) -> list[Any]:
        if isinstance(value, tuple | list):
            return [len(value), *value]
        if isinstance(value, set | frozenset):
            if id(value) in self._enclosing_sets:  # one of its own members leads back to it
                return [self._enclosing_sets.index(id(value))]
            # A set's order varies, so each member is walked alone, and the digests are sorted.
            walker = partial(_Walker, self._budget, (*self._enclosing_sets, id(value)))
            return sorted(of_text("\0".join(walker().parts(member))) for member in value)
        if isinstance(value, dict):
            return list(value.items())
        if isinstance(value, np.ndarray):
            elements = value.tolist() if value.dtype.hasobject else of_text(value.tobytes())
            return [value.dtype, value.shape, elements]
        if isinstance(value, CodeType):
            return [value.co_code, value.co_names, value.co_varnames, *value.co_consts]
        if isinstance(value, FunctionType):
            return self._function_contents(value)
        if isinstance(value, MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, staticmethod | classmethod):
            return [value.__func__]
        if isinstance(value, property):
            return [value.fget]
        if isinstance(value, ModuleType):
            return [_name_and_version(value, value.__name__)]
        if isinstance(value, type):
            return self._class_contents(value)
        return self._object_contents(value)

    def _class_contents(self, cls: type) -> list[Any]:
        if self._is_library(cls.__module__):
            return [_name_and_version(cls, cls.__module__)]
        members = [
            item
            for item in vars(cls).items()
            if not item[0].startswith(("__", "_abc")) or isinstance(item[1], FunctionType)
        ]
        return [cls.__qualname__, *members, *cls.__bases__]

    def _function_contents(self, function: FunctionType) -> list[Any]:
        code, package = function.__code__, (function.__module__ or "").partition(".")[0]
        self._package = self._package or package
        if package != self._package and code.co_filename.startswith(_library_folders()):
            return [_name_and_version(function, function.__module__)]  # a library counts by version
        cells = []
        for cell in function.__closure__ or ():
            try:
                cells.append(cell.cell_contents)
            except ValueError:  # not assigned yet
                cells.append(None)
        names = list(dict.fromkeys(_global_names(code)))
        named = [function.__globals__[name] for name in names if name in function.__globals__]
        for module in [value for value in (*named, *cells) if isinstance(value, ModuleType)]:
            named += self._members(module, names)
        named += _imported_sources(code)
        return [code, function.__defaults__, function.__kwdefaults__, *cells, *named]

    def _members(self, module: ModuleType, names: list[str]) -> list[Any]:
        """The members that code names, as in `module.X`. A library's version covers its data."""
        members = [vars(module)[name] for name in names if name in vars(module)]
        if self._is_library(module.__name__):
            return [member for member in members if isinstance(member, FunctionType)]
        return members

    def _is_library(self, module: str) -> bool:
        source = getattr(sys.modules.get(module), "__file__", None) or ""
        package = module.partition(".")[0]
        installed = source.startswith(_library_folders()) or package in sys.stdlib_module_names
        return package == "kernelwise" or (installed and package != self._package)

    def _object_contents(self, value: Any) -> list[Any]:
        if isinstance(value, ctypes.CDLL):
            name = value._name  # noqa: SLF001 (ctypes documents it)
            return [_of_file(name) if name and os.path.exists(name) else name]
        for wrapped in ("py_func", "__wrapped__"):  # Numba's functions, and decorated ones
            if isinstance(inner := getattr(value, wrapped, None), FunctionType):
                return [inner, getattr(value, "targetoptions", None)]
        if hasattr(type(value), "__dlpack__"):
            return [type(value), *_elements(value)]
        package = type(value).__module__.partition(".")[0]
        if package in _GPU_SOURCES and any(hasattr(value, n) for n in _GPU_SOURCES[package]):
            return [type(value), *(getattr(value, n, None) for n in _GPU_SOURCES[package])]
        if (address := c_functions.address_of(value)) is not None:
            library = c_functions.library_of(address)
            return [_of_file(library[0]), library[1]] if library else [_THIS_PROCESS, address]
        if callable(value) and hasattr(value, "__name__"):  # built in, as a ufunc is
            return [_name_and_version(value, getattr(value, "__module__", None)), value.__name__]
        try:
            state = value.__getstate__()  # its attributes, slots too
        except Exception:
            state = None
        if state is None and repr(value) != object.__repr__(value):
            state = re.sub(r"0x[0-9a-f]{6,}", "", repr(value))  # such as a Decimal
        return [type(value), state]


def of_sources(module: str, packages: tuple[str, ...]) -> str:
    """A digest of a module's source and of all that it imports, transitively, from `packages`."""
    found, waiting = set(), [module]
    while waiting:
        name = waiting.pop()
        if name not in found and name.startswith(packages):
            found.add(name)
            for value in vars(sys.modules[name]).values():
                if isinstance(value, ModuleType):
                    waiting.append(value.__name__)
                else:
                    waiting.append(str(getattr(value, "__module__", "")))
    files = [Path(sys.modules[name].__file__ or "") for name in sorted(found)]
    return of_text(b"".join(file.read_bytes() for file in files))
