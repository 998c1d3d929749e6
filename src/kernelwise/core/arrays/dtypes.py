"""The dtype registry. The built-in types are its first entries."""

from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np

from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.errors import DTypeError
from kernelwise.core.system.locks import fork_safe_lock

boolean = np.dtype(np.bool_)
int8, int16, int32, int64 = map(np.dtype, ("int8", "int16", "int32", "int64"))
uint8, uint16, uint32, uint64 = map(np.dtype, ("uint8", "uint16", "uint32", "uint64"))
float16, float32, float64 = map(np.dtype, ("float16", "float32", "float64"))

INTEGERS: tuple[np.dtype, ...] = (int8, int16, int32, int64, uint8, uint16, uint32, uint64)
COMPLEX: tuple[np.dtype, ...] = (np.dtype(np.complex64), np.dtype(np.complex128))
UNSIGNED: dict[int, np.dtype] = {1: uint8, 2: uint16, 4: uint32, 8: uint64}
SIGNED: dict[int, np.dtype] = {1: int8, 2: int16, 4: int32, 8: int64}


@dataclass(frozen=True)
class DTypeInfo:
    """A registered dtype. `decode` and `encode` map its bits to and from a built-in dtype."""

    name: str
    dtype: np.dtype
    builtin: bool = field(default=False, repr=False)
    decode: Expr | None = field(default=None, repr=False)
    encode: Expr | None = field(default=None, repr=False)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize


_by_name = {
    d.name: DTypeInfo(d.name, d, True)
    for d in (boolean, *INTEGERS, float16, float32, float64, *COMPLEX)
}
_by_dtype = {info.dtype: info for info in _by_name.values()}
_lock = fork_safe_lock()


@cache
def bfloat16() -> np.dtype:
    """It is registered on first use, because importing ml_dtypes can take most of a second."""
    import ml_dtypes

    info = DTypeInfo("bfloat16", np.dtype(ml_dtypes.bfloat16), builtin=True)
    _by_name[info.name] = _by_dtype[info.dtype] = info
    return info.dtype


def is_bfloat16(dtype: object) -> bool:
    return isinstance(dtype, np.dtype) and dtype.type.__name__ == "bfloat16" and dtype == bfloat16()


def is_narrow_float(dtype: np.dtype) -> bool:
    return dtype == float16 or is_bfloat16(dtype)


def is_float(dtype: np.dtype) -> bool:
    return dtype in (float32, float64) or is_narrow_float(dtype)


def is_inexact(dtype: np.dtype) -> bool:
    """Whether it is one of NumPy's float or complex dtypes, or bfloat16, in either byte order."""
    return issubclass(dtype.type, np.inexact) or is_bfloat16(native(dtype))


def floats() -> tuple[np.dtype, ...]:
    return float16, bfloat16(), float32, float64


def reals() -> tuple[np.dtype, ...]:
    return boolean, *INTEGERS, *floats()


def native(dtype: np.dtype) -> np.dtype:
    """The dtype in this machine's byte order. A structured dtype is left as it is."""
    return dtype if dtype.isnative or dtype.fields else dtype.newbyteorder("=")


def lookup(dtype: np.dtype) -> DTypeInfo | None:
    return _by_dtype.get(bfloat16() if is_bfloat16(native(dtype)) else native(dtype))


def register(info: DTypeInfo) -> DTypeInfo:
    """Register a user's dtype. Registering the same one again changes nothing."""
    dtype = info.dtype
    if dtype.hasobject or dtype.itemsize == 0 or dtype.subdtype:
        raise DTypeError(f"register_dtype: {dtype} is not a fixed number of plain bytes")
    with _lock:
        known = dtype_info(info.name) or lookup(dtype)
        if known is not None and known != info:
            message = f"register_dtype: {known.name} is already registered, as {known.dtype}"
            if (known.name, known.dtype) == (info.name, dtype):
                message += ", with another decode or encode"
            raise DTypeError(message)
        try:
            meant = as_dtype(info.name)
        except DTypeError:
            meant = dtype
        if meant != dtype:
            raise DTypeError(f"register_dtype: to NumPy, {info.name!r} means {meant}")
        _by_name[info.name] = _by_dtype[dtype] = info
    return info


def dtype_info(dtype: Any) -> DTypeInfo | None:
    """The registry's entry for a name or a dtype, or None if there is none."""
    try:
        return lookup(as_dtype(dtype))
    except DTypeError:
        return None


def as_dtype(dtype: Any) -> np.dtype:
    """The dtype for a registered name, or for anything that NumPy takes as one."""
    if isinstance(dtype, str) and (dtype in _by_name or dtype == "bfloat16"):
        return _by_name[dtype].dtype if dtype in _by_name else bfloat16()
    try:
        if dtype is not None:
            return np.dtype(dtype)  # type: ignore[no-any-return]
    except (TypeError, ValueError, SyntaxError):
        pass
    known = ", ".join(sorted({*_by_name, "bfloat16"}))
    raise DTypeError(f"unknown dtype {dtype!r}; the registered ones are {known}")


def dtype_name(dtype: np.dtype) -> str:
    """The registered name, or else NumPy's. The two byte orders have different names."""
    info = _by_dtype.get(dtype)
    return info.name if info else str(dtype)


def working_dtype(dtype: np.dtype) -> np.dtype:
    """The dtype in which arithmetic on this one is done."""
    return float32 if is_narrow_float(dtype) else dtype


def finfo(dtype: np.dtype) -> Any:
    if not is_bfloat16(dtype):
        return np.finfo(dtype)
    import ml_dtypes

    return ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
