"""Pickling of jit functions, users' ops and models.

Like a plain function, one that can be imported from its module is pickled by name. One in
`__main__` is pickled by name with pickle, and by value with cloudpickle. Any other is pickled as
the parts that it is made from.
"""

from __future__ import annotations

import os
import sys
from functools import reduce
from types import FunctionType
from typing import Any, Self
from weakref import WeakValueDictionary

from kernelwise.core.system.bounded_cache import BoundedCache
from kernelwise.core.system.locks import cached_property

MAX_RECEIVED = 16

# Dask and process pools unpickle a function for every task. Caching it avoids tracing and planning
# it each time.
_received: BoundedCache[str, PicklableFunction] = BoundedCache(MAX_RECEIVED)
_sent_by_name: WeakValueDictionary[str, PicklableFunction] = WeakValueDictionary()


def _goes_by_value(module: str) -> bool:
    """Whether cloudpickle would send this module's functions, and not just their names."""
    cloudpickle = sys.modules.get("cloudpickle")
    chosen = cloudpickle.list_registry_pickle_by_value() if cloudpickle else ()
    return any(f"{module}.".startswith(f"{name}.") for name in ("__main__", "__mp_main__", *chosen))


def _known_or_blank(cls: type[PicklableFunction], token: str) -> PicklableFunction:
    """The object that this process already has for the token, or a new one for `__setstate__`."""
    known = _sent_by_name.get(token) or _received.get(token)
    if known is None:
        known = cls.__new__(cls)
        known.pickle_token = token
    return known


class PicklableFunction:
    """A mixin that pickles a function object without its plans or compiled code."""

    __qualname__: str
    pickle_token: str | None = None  # identifies the original, if this object was unpickled
    _received_carrier: FunctionType | None = None  # the `_carrier` it came in, to pickle it again

    def _parts(self) -> tuple[Any, ...]:
        """The arguments from which `_assemble` rebuilds this object."""
        raise NotImplementedError

    def _assemble(self, *parts: Any) -> None:
        """Initialises a blank instance."""
        raise NotImplementedError

    def _version(self, parts: tuple[Any, ...]) -> str:
        """A digest that changes if a function or constant in use is redefined, as in notebooks."""
        from kernelwise.core.system import digests

        return digests.digest(parts)

    @cached_property
    def _serial(self) -> str:
        return os.urandom(16).hex()

    @cached_property
    def _carrier(self) -> FunctionType:
        """A plain function that holds the parts, and that pickle can find under this object's name.

        Each pickler applies its own rule for functions to it, and so chooses between name and
        value. `__reduce__` cannot make that choice, because it does not know which pickler is
        calling.
        """
        carrier = FunctionType((lambda: None).__code__, {"__name__": self.__module__})
        carrier.__qualname__ = f"{self.__qualname__}._carrier"
        vars(carrier)["parts"] = self._parts()
        return carrier

    def _is_found_by_name(self) -> bool:
        try:
            path = self.__qualname__.split(".")
            return reduce(getattr, path, sys.modules[self.__module__]) is self  # type: ignore[comparison-overlap]
        except (AttributeError, KeyError):
            return False

    def __reduce__(self) -> str | tuple[Any, ...]:
        named = self._is_found_by_name()
        if named and not _goes_by_value(self.__module__):
            return self.__qualname__
        if self.pickle_token is not None:
            state = self._received_carrier or self._parts()
            return _known_or_blank, (type(self), self.pickle_token), state
        parts = self._parts()
        token = self._serial + self._version(parts)
        if named:
            _sent_by_name[token] = self
            vars(self._carrier)["parts"] = parts
        # The parts are its state, not arguments, because a function may refer to itself.
        return _known_or_blank, (type(self), token), self._carrier if named else parts

    def __setstate__(self, state: Any) -> None:
        if "__name__" not in vars(self) and self.pickle_token is not None:
            self._assemble(*(state if isinstance(state, tuple) else state.parts))
            self._received_carrier = None if isinstance(state, tuple) else state
            _received.put(self.pickle_token, self)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: Any) -> Self:
        return self
