"""A kernel's key, and the readable identifier that stands for it in reports and files."""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from types import MappingProxyType
from typing import Any

import numpy as np

from kernelwise.core.arrays.dtypes import as_dtype, dtype_name
from kernelwise.core.arrays.layouts import Layout
from kernelwise.core.errors import ArgumentError, ArgumentTypeError, DTypeError

_IDENTIFIER = re.compile(
    r"(?P<op>[^/]+)/(?P<variant>[^@]+)@(?P<device>[^\[:(]+)"
    r"(?:\[(?P<dtypes>[^\]]+)\])?(?::(?P<layout>\w+))?(?P<params>\(.+\))?",
    re.DOTALL,
)
_NAME = re.compile(r"[^\W\d]\w*")


class KernelKey:
    """What a kernel is registered under. Keys are equal if their identifiers are.

    `dtypes` is a set, kept sorted; None accepts any. `params` holds numbers, strings, bools, None
    and tuples of those.
    """

    __slots__ = ("device", "dtypes", "identifier", "layout", "op", "params", "variant")

    op: str
    variant: str
    dtypes: tuple[str, ...] | None
    device: str
    layout: str | None
    params: Mapping[str, Any]
    identifier: str
    """Such as `matmul/tiled@cpu[float32](tile=256)`."""

    def __init__(
        self,
        op: str,
        variant: str,
        dtypes: Iterable[Any] | None = None,
        device: str = "cpu",
        layout: str | Layout | None = None,
        params: Mapping[str, Any] | None = None,
    ) -> None:
        identifier = f"{_escaped('op', op)}/{_escaped('variant', variant)}"
        identifier += f"@{_escaped('device', device)}"
        names = None if dtypes is None else _dtype_names(dtypes)
        if names:
            identifier += f"[{','.join(_escaped('dtype', name) for name in names)}]"
        if layout is not None:
            layout = str(Layout(layout))
            identifier += f":{layout}"
        values = _checked_params(params)
        if values:
            identifier += f"({','.join(f'{name}={_as_source(v)}' for name, v in values.items())})"
        self._set(device, names, identifier, layout, op, MappingProxyType(values), variant)

    def _set(self, *fields: Any) -> None:
        for name, value in zip(self.__slots__, fields, strict=True):
            object.__setattr__(self, name, value)

    def with_op(self, op: str) -> KernelKey:
        """This key for another op. It must be fast: importing the package makes hundreds."""
        key = object.__new__(KernelKey)
        identifier = _escaped("op", op) + self.identifier[self.identifier.index("/") :]
        key._set(self.device, self.dtypes, identifier, self.layout, op, self.params, self.variant)
        return key

    @classmethod
    def parse(cls, identifier: str) -> KernelKey:
        """The key that has this identifier."""
        from urllib.parse import unquote

        parts = _IDENTIFIER.fullmatch(identifier) if isinstance(identifier, str) else None
        if not parts:
            raise ArgumentError(
                f"{identifier!r} is not a kernel identifier, such as 'matmul/tiled@cpu(tile=256)'"
            )
        dtypes = parts["dtypes"] and [unquote(name) for name in parts["dtypes"].split(",")]
        params = _parsed_params(parts["params"]) if parts["params"] else None
        op, variant, device = (unquote(parts[name]) for name in ("op", "variant", "device"))
        return cls(op, variant, dtypes, device, parts["layout"], params)

    @property
    def label(self) -> str:
        """The variant with its params: enough to tell one op's candidates apart in a table."""
        params = ", ".join(f"{name}={value!r}" for name, value in self.params.items())
        return f"{self.variant}({params})" if params else self.variant

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("a KernelKey cannot be changed")

    def __eq__(self, other: object) -> bool:
        return (
            self.identifier == other.identifier if isinstance(other, KernelKey) else NotImplemented
        )

    def __hash__(self) -> int:
        return hash(self.identifier)

    def __reduce__(self) -> tuple[Any, ...]:
        return KernelKey.parse, (self.identifier,)

    def __str__(self) -> str:
        return self.identifier

    def __repr__(self) -> str:
        return f"KernelKey.parse({self.identifier!r})"


def _escaped(field: str, text: object) -> str:
    if not isinstance(text, str):
        raise ArgumentTypeError(f"a kernel's {field} must be a string, not {text!r}")
    if not text:
        raise ArgumentError(f"a kernel's {field} must not be empty")
    return _percent_encoded(text)


@lru_cache(maxsize=1024)
def _percent_encoded(text: str) -> str:
    return re.sub(r"[%/@\[\]:(),\x00-\x20]", lambda match: f"%{ord(match[0]):02X}", text)


def _dtype_names(dtypes: Any) -> tuple[str, ...]:
    def name(dtype: Any) -> str:
        try:
            return dtype_name(as_dtype(dtype))
        except DTypeError:
            if isinstance(dtype, str):
                return dtype  # it may be registered later, or in another process
            raise

    single = isinstance(dtypes, str | type | np.dtype)
    names = tuple(sorted({name(dtype) for dtype in ([dtypes] if single else dtypes)}))
    if not names:
        raise ArgumentError("a kernel's dtypes must not be empty; None accepts any")
    return names


def _checked_params(params: Mapping[str, Any] | None) -> dict[str, Any]:
    if params is None:
        return {}
    if not isinstance(params, Mapping) or not all(isinstance(name, str) for name in params):
        raise ArgumentTypeError(f"a kernel's params must map names to values, not {params!r}")
    for name in params:
        if not _NAME.fullmatch(name):
            raise ArgumentError(f"a kernel's param must be named like an argument, not {name!r}")
    return {name: literal(f"param {name}", params[name]) for name in sorted(params)}


def literal(name: str, value: Any) -> Any:
    """Convert a value to a hashable form that can be written as a Python literal."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, tuple | list):
        return tuple(literal(name, item) for item in value)
    if type(value) not in (bool, int, float, str, type(None)) or value != value:
        raise ArgumentTypeError(
            f"{name} is {value!r}; expected a number, string, bool, None or a tuple of those"
        )
    return value


def _as_source(value: Any) -> str:
    if isinstance(value, tuple):
        return f"({','.join(map(_as_source, value))}{',' * (len(value) == 1)})"
    if isinstance(value, float) and math.isinf(value):
        return "1e999" if value > 0 else "-1e999"  # `inf` is not a literal
    return repr(value)


def _parsed_params(text: str) -> dict[str, Any]:
    # This rewrites `name=value` as a dict display, so that a name may be a Python keyword. String
    # literals are matched whole, so that an `=` inside one is left alone.
    tokens = r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")|(\w+)="""
    display = re.sub(tokens, lambda match: match[1] or f"{match[2]!r}:", text[1:-1])
    try:
        return dict(ast.literal_eval(f"{{{display}}}").items())
    except (ValueError, SyntaxError, TypeError, AttributeError, RecursionError, MemoryError):
        raise ArgumentError(f"{text!r} is not a kernel's params, such as '(tile=256)'") from None
