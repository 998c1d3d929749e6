"""Recognises C functions from ctypes, cffi and Numba, without importing the last two."""

import ctypes
import sys
from typing import Any


def address_of(function: Any) -> int | None:
    """The address of a C function, or None for a Python function."""
    if isinstance(function, ctypes._CFuncPtr):  # type: ignore[attr-defined]  # noqa: SLF001 (ctypes documents it)
        return ctypes.cast(function, ctypes.c_void_p).value or 0
    if type(function).__name__ == "CFunc" and hasattr(function, "address"):
        return int(function.address)
    if (backend := sys.modules.get("_cffi_backend")) is None:
        return None
    ffi, library = backend.FFI(), getattr(function, "__self__", None)
    if isinstance(library, backend.Lib):  # compiled by cffi, and so wrapped as a Python builtin
        function = ffi.addressof(library, function.__name__)
    return int(ffi.cast("uintptr_t", function)) if isinstance(function, ffi.CData) else None


def argument_count(function: Any) -> int | None:
    """How many arguments a C function was declared with, if it was declared."""
    declared = getattr(getattr(function, "ctypes", function), "argtypes", None)
    if declared is None and (backend := sys.modules.get("_cffi_backend")):
        try:
            declared = backend.FFI().typeof(function).args
        except (TypeError, AttributeError):
            return None
    return None if declared is None else len(declared)


class _SymbolInfo(ctypes.Structure):
    _fields_ = (
        ("file", ctypes.c_char_p),
        ("base", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("address", ctypes.c_void_p),
    )


def library_of(address: int) -> tuple[bytes, int] | None:
    """The library file that holds an address, and the offset in it; None for JIT-compiled code."""
    info = _SymbolInfo()
    found = ctypes.CDLL(None).dladdr(ctypes.c_void_p(address), ctypes.byref(info))
    return (info.file, address - info.base) if found and info.file else None
