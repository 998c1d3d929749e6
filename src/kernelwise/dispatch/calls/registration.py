"""The `kernel` decorator's work: it checks a definition, then registers all its kernels or none."""

import inspect
from collections.abc import Iterable, Mapping
from functools import partial
from itertools import product
from typing import Any

from kernelwise.core.arrays.dtypes import as_dtype
from kernelwise.core.errors import ArgumentError, ArgumentTypeError
from kernelwise.core.kernels.kernel import Kernel
from kernelwise.core.kernels.keys import KernelKey
from kernelwise.core.kernels.registry import Priority, Registry
from kernelwise.ops.definition import Op, shared_names
from kernelwise.tuning.select import candidates

_DEVICES = ("cpu", "cuda")


def _grid(params: Any) -> list[dict[str, Any]]:
    if not isinstance(params, Mapping):
        raise ArgumentTypeError(f"params must map each name to a list of values, not {params!r}")
    axes = {
        name: list(v) if isinstance(v, Iterable) and not isinstance(v, str) else [v]
        for name, v in params.items()
    }
    for name, values in axes.items():
        if not values:
            raise ArgumentError(f"param {name} has no values, so there would be no candidate")
    return [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]


def keys_for(
    op: Op, function: Any, name: str | None, dtypes: Any, device: str, layout: Any, params: Any
) -> list[KernelKey]:
    variant = getattr(function, "__name__", None) if name is None else name
    if variant is None:
        raise ArgumentError(f"{op.name}: {function!r} has no name of its own, so give it name=")
    if op.builtin and op.name in shared_names:
        raise ArgumentError(f"{op.name}: an op of your own has this name, and gets its kernels")
    if variant == "reference":
        raise ArgumentError(f"{op.name}: the name 'reference' belongs to the op itself")
    if device not in _DEVICES:
        raise ArgumentError(
            f"{op.name}: device must be one of {', '.join(_DEVICES)}, not {device!r}"
        )
    names = KernelKey(op.name, variant, dtypes).dtypes
    for dtype in names or ():
        as_dtype(dtype)
    grid = _grid({} if params is None else params)
    keys = [KernelKey(op.name, variant, names, device, layout, point) for point in grid]
    return list(dict.fromkeys(keys))


def _origin(function: Any) -> tuple[Any, Any]:
    """A function's identity in the source, and its code object, which is new if it is redefined."""
    inner = inspect.unwrap(getattr(function, "py_func", function))
    code = getattr(inner, "__code__", inner)
    name = getattr(inner, "__qualname__", getattr(inner, "__name__", None)) or type(inner)
    line = code.co_firstlineno if str(name).endswith("<lambda>") else None
    return (getattr(inner, "__module__", None), name, line), code


def _supersedes(function: Any, keys: frozenset[KernelKey], old: Kernel) -> bool:
    """Whether registering `function` under `keys` replaces an old kernel.

    A redefined function replaces all its old kernels, whatever their keys. A function that is
    registered twice, in a loop or by two decorators, replaces only the keys that it claims again.
    """
    if old.is_generated:
        return False
    (old_name, old_code), (new_name, new_code) = _origin(old.function), _origin(function)
    return old_name == new_name and (old.key in keys or old_code is not new_code)


def register(
    op: Op,
    function: Any,
    keys: list[KernelKey],
    traits: Mapping[str, Any],
    priority: Priority,
    registry: Registry,
) -> None:
    if not isinstance(registry, Registry):
        raise ArgumentTypeError(f"registry must be a Registry, not {registry!r}")
    kernels = [Kernel(key, function, **traits) for key in keys]
    if reason := candidates.mismatch(op, kernels[0]):
        raise ArgumentTypeError(f"{keys[0].variant} cannot be a kernel of {op.name}: {reason}")
    registry.define(kernels, priority, partial(_supersedes, function, frozenset(keys)))
