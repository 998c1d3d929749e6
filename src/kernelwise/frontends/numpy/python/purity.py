"""Which functions that cannot be looked into have no effect, and read only their arguments."""

import builtins
import functools
import itertools
import operator
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np

_TRUSTED = ("numpy", "scipy", "math", "cmath", "operator", "_operator", "ml_dtypes", "kernelwise")
_INTERPRETER = tuple(f"kernelwise.frontends.numpy.{name}." for name in ("python", "loops"))
_BUILTINS = """abs all any bin bool bytes chr complex dict divmod enumerate filter float format
frozenset hash hex int issubclass iter len list map max min next oct ord pow range repr reversed
round set slice sorted str sum tuple zip"""
_ITERTOOLS = "accumulate chain combinations islice pairwise permutations product repeat zip_longest"
_PURE = {id(getattr(builtins, name)) for name in _BUILTINS.split()}
_PURE |= {id(getattr(itertools, name)) for name in _ITERTOOLS.split()}
_PURE.add(id(functools.reduce))

# These do input or output, or use the process's state.
_NUMPY_EFFECTS = """array2string array_repr array_str dump errstate fromfile fromregex genfromtxt
get_printoptions getbufsize geterr geterrcall info load loadtxt memmap printoptions resize save
savetxt savez savez_compressed set_printoptions setbufsize seterr seterrcall setflags show_config
show_runtime tofile"""
_EFFECTS = {*_NUMPY_EFFECTS.split(), "attrgetter", "methodcaller", "call", "is_", "is_not"}
_PURE_MODULES = ("math", "cmath", "_operator", "numpy", "numpy.linalg", "numpy.fft", "ml_dtypes")
_VALUES = (int, float, complex, str, bytes, tuple, range, slice, frozenset, list, dict, set)
_CHANGES = (
    "add append clear discard extend insert pop popitem remove reverse setdefault sort update"
)
CHANGING_METHODS = frozenset(_CHANGES.split())
CHANGING_FUNCTIONS = frozenset(
    value for name, value in vars(operator).items() if name in ("setitem", "delitem", "iconcat")
)


def _package(name: object) -> str:
    return str(name).partition(".")[0]


def is_trusted(value: Any) -> bool:
    """Whether it is a module, a function or one of our objects, whose attributes nobody changes."""
    if isinstance(value, ModuleType):
        return _package(value.__name__) in _TRUSTED
    if id(value) in _PURE or _package(home := type(value).__module__) == "kernelwise":
        return id(value) in _PURE or not home.startswith(_INTERPRETER)
    if isinstance(value, np.finfo | np.iinfo):
        return True
    if isinstance(value, FunctionType):  # A wrapper may have taken another's `__module__`.
        return _package(value.__globals__.get("__name__")) in _TRUSTED
    is_function = callable(value) and not isinstance(value, MethodType | np.vectorize)
    is_bound = type(value) is BuiltinFunctionType and not isinstance(value.__self__, ModuleType)
    return is_function and not is_bound and _package(getattr(value, "__module__", "")) in _TRUSTED


def is_pure(function: Any) -> bool:
    """It may still write to an array or a container that it is given."""
    if id(function) in _PURE or isinstance(function, np.ufunc):
        return "(vectorized)" not in function.__name__  # `np.frompyfunc` calls Python.
    if getattr(function, "__name__", None) in _EFFECTS:
        return False
    if isinstance(function, MethodDescriptorType):
        return function.__objclass__ in (*_VALUES, np.ndarray)
    owner = getattr(function, "__self__", None)
    if owner is not None and not isinstance(owner, ModuleType):
        kinds = *_VALUES, np.ndarray, np.generic, np.dtype
        return isinstance(owner, kinds) or owner in _VALUES or is_pure(owner)
    module = str(getattr(function, "__module__", None))
    return module in _PURE_MODULES or module.startswith(
        ("numpy._core", "numpy.lib.stride_tricks", "numpy.lib.array_utils")
    )
