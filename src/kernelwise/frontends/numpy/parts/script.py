"""Runs the calls of a function, and of those that it calls, in parts wherever that gains time."""

from __future__ import annotations

import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from functools import partial
from threading import get_ident
from time import perf_counter_ns
from types import CellType, FunctionType, MethodType
from typing import Any

import numpy as np

from kernelwise.core.errors import TraceError
from kernelwise.frontends.numpy.loops.compiled import Context
from kernelwise.frontends.numpy.parts import pieces, splitting
from kernelwise.frontends.numpy.parts.pieces import Cells
from kernelwise.frontends.numpy.parts.race import Backoff, Race
from kernelwise.frontends.numpy.parts.tree import Block, Savings, Stretch, Tree
from kernelwise.frontends.numpy.python import names, purity
from kernelwise.frontends.numpy.python.names import NOTHING
from kernelwise.frontends.numpy.python.objects import name_of
from kernelwise.frontends.numpy.syntax.source import definition_of

_MOST_SCRIPTS = 256
_STANDARD_LIBRARY = os.path.dirname(os.__file__)
_DEEPEST = 10  # calls that run in parts, each of which takes several of Python's frames
_CALL_NS = 4000  # what it costs to run a callee in parts
_NEED_A_FRAME = {"locals", "vars", "eval", "exec", "super", "_getframe", "currentframe"}
_NOT_PLAIN = 0x20 | 0x80 | 0x200  # the flags of a generator, a coroutine and an async generator

_depth = ContextVar("kernelwise.depth", default=0)


def _is_installed(function: Any, caller: dict[str, Any]) -> bool:
    """Whether it is another library's. Parts of such a function are seldom worth compiling."""
    name = str(getattr(function, "__module__", None))
    is_callers = name.partition(".")[0] == str(caller.get("__name__")).partition(".")[0]
    file = str(getattr(sys.modules.get(name), "__file__", ""))
    return not is_callers and (file.startswith(_STANDARD_LIBRARY) or "-packages" + os.sep in file)


def _kind(value: Any) -> Any:
    """Calls whose arguments are of the same kinds share a script."""
    if type(value) is np.ndarray:
        return value.dtype, value.ndim
    return value.__code__ if type(value) is FunctionType else type(value)


def _cells(function: FunctionType) -> Iterator[tuple[str, CellType]]:
    return zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)


class Script(Tree):
    def __init__(self, function: FunctionType, is_strict: bool, scripts: Scripts) -> None:
        super().__init__(function.__name__, is_strict, scripts)
        code, self._scripts = function.__code__, scripts
        self.code = code  # While it lives, no other code has its id.
        self.reason: str | None = None  # why it runs as it is written
        self.block = Block([])
        # A recursion's calls shrink from one depth to the next, so each depth is judged apart.
        self._depths = defaultdict[int, tuple[Backoff, Race]](lambda: (Backoff(), Race()))
        self._as_written_on = 0  # the thread that is in a call that runs as it is written
        if code.co_flags & _NOT_PLAIN or _NEED_A_FRAME & {*code.co_names}:
            self.reason = "it is a generator, or looks at its own frame"
        elif (node := definition_of(code, function.__globals__)) is None:
            self.reason = "its source cannot be found"
        elif sys.version_info >= (3, 12) and names.shadows_in_closure(node):
            # In a piece, Python would give the comprehension's closures the function's own cell.
            self.reason = "a comprehension's closures use the name of one of its variables"
        else:
            own, free = names.own_names(node), frozenset([*code.co_freevars, splitting.CALL_HOOK])
            self.context = Context(
                own, free, names.captured(node), function.__globals__, code.co_filename
            )
            self.body, self._binder = node.body, pieces.binder(node, code.co_filename)
            self._whole = Stretch(self, node.body, NOTHING, NOTHING)
            self.block, self._hook = Block([self._whole]), CellType(self._callee)
            is_simple = not (node.args.vararg or node.args.kwarg or node.args.kwonlyargs)
            self._parameters = code.co_varnames[: code.co_argcount] if is_simple else None
        if self.reason and is_strict:
            raise TraceError(f"{self.name}, line {code.co_firstlineno}: {self.reason}")

    def frame(self, function: FunctionType, args: Sequence[Any], kwargs: dict[str, Any]) -> Cells:
        listed = self._parameters
        if listed is not None and len(args) == len(listed) and not kwargs:
            frame: Cells = defaultdict(CellType, zip(listed, map(CellType, args), strict=True))
        else:
            bind = FunctionType(self._binder, function.__globals__, None, function.__defaults__)
            bind.__kwdefaults__, bind.__qualname__ = function.__kwdefaults__, function.__qualname__
            frame = defaultdict(CellType, _cells(bind(*args, **kwargs)))
        if function.__closure__:
            frame.update(_cells(function))
        frame[splitting.CALL_HOOK] = self._hook
        return frame

    @property
    def runs_as_written(self) -> bool:
        outermost = self._depths[min(self._depths, default=0)][1]
        return outermost.numpy_wins and not self._whole.routines

    def _callee(self, function: Any) -> Any:
        if _depth.get() >= _DEEPEST or _is_installed(function, self.context.namespace):
            return function

        def call(*args: Any, **kwargs: Any) -> Any:
            token = _depth.set(_depth.get() + 1)
            self.savings.gain -= _CALL_NS
            try:
                return self._scripts.call(function, args, kwargs)
            finally:
                _depth.reset(token)

        return call

    def _as_written(
        self, function: FunctionType, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        """If it calls itself through `jit`, those calls run as they are written too."""
        self._as_written_on = get_ident()
        try:
            return function(*args, **kwargs)
        finally:
            self._as_written_on = 0

    def run(self, function: FunctionType, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self.reason or self._as_written_on == get_ident():
            return function(*args, **kwargs)
        backoff, race = self._depths[_depth.get()]
        if backoff.is_waiting():
            return self._as_written(function, args, kwargs)
        whole, savings, start = self._whole, self.savings, perf_counter_ns()
        race = whole.race if whole.routines else race
        if not (whole.otherwise and whole.routines) and self.wants_numpy(race):
            result = self._as_written(function, args, kwargs)
            race.numpy_took(perf_counter_ns() - start)
            return result
        gain, routine_time = savings.gain, savings.routine_time
        if type(signal := whole.run(frame := self.frame(function, args, kwargs), start)) is Block:
            signal = signal.run(frame)
            if not whole.routines:  # NumPy gets a turn unless this seems twice as fast.
                saved = savings.gain - gain - (savings.routine_time - routine_time)
                race.routine_took(perf_counter_ns() - start, max(1, saved))
        backoff.note(savings.gain <= gain)
        return signal and signal[0]


class Scripts(Savings):
    """Those of one jit function, and of the functions that it calls."""

    def __init__(self, is_strict: bool) -> None:
        self._is_strict = is_strict
        self.all: dict[Any, Script] = {}

    def find(
        self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Script | None, Any, Sequence[Any], dict[str, Any]]:
        """The script for a call, and the plain function and the arguments that it comes to."""
        while type(function) is not FunctionType:
            if type(function) is MethodType:
                function, args = function.__func__, (function.__self__, *args)
            elif type(function) is partial:
                args, kwargs = (*function.args, *args), function.keywords | kwargs
                function = function.func
            elif type(type(function).__call__) is FunctionType and not purity.is_trusted(function):
                function, args = type(function).__call__, (function, *args)
            else:
                break
        if type(function) is not FunctionType or purity.is_trusted(function):
            return None, function, args, kwargs
        key = id(function.__code__), *map(_kind, args), *kwargs, *map(_kind, kwargs.values())
        if (script := self.all.get(key)) is None:
            if len(self.all) >= _MOST_SCRIPTS:
                self.all.clear()
            script = self.all[key] = Script(function, self._is_strict, self)
        return script, function, args, kwargs

    def call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        script, function, args, kwargs = self.find(function, args, kwargs)
        if not script and self._is_strict:
            raise TraceError(f"{name_of(function)} is a library's function, which is not compiled")
        return script.run(function, args, kwargs) if script else function(*args, **kwargs)

    def positional(self, function: Any, args: Sequence[Any]) -> Callable[..., Any] | None:
        """A quicker `call`, for arguments of just these kinds."""
        script, plain, _, kwargs = self.find(function, args, {})
        if script is None or plain is not function:
            return None

        def call(*args: Any) -> Any:
            is_same = function.__code__ is script.code
            return (script.run if is_same else self.call)(function, args, kwargs)

        return call
