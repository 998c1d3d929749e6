"""Compiles a stretch of a function's statements, and runs the routine on its variables."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from types import CellType
from typing import Any, NamedTuple

import numpy as np

from kernelwise import _kwnative
from kernelwise.backends.cpu.nest.emit import ByRows, Nest, nest_kernel
from kernelwise.codegen.llvm import compiler as llvm
from kernelwise.codegen.targets import Target, host_target
from kernelwise.core import settings
from kernelwise.core.kernels.plan import PendingCode
from kernelwise.core.system.float_mode import in_standard_float_mode
from kernelwise.frontends.numpy.loops import integers
from kernelwise.frontends.numpy.loops.builder import Failure, RoutineBuilder
from kernelwise.frontends.numpy.loops.compiler import Compiler
from kernelwise.frontends.numpy.loops.hand_overs import Parcel
from kernelwise.frontends.numpy.loops.inputs import History, Inputs
from kernelwise.frontends.numpy.python import names
from kernelwise.frontends.numpy.python.interpreter import Join
from kernelwise.frontends.numpy.python.names import Names
from kernelwise.frontends.numpy.python.objects import Frame
from kernelwise.frontends.numpy.python.outside import Unsupported
from kernelwise.runtime import counters
from kernelwise.runtime.reads import MISSING
from kernelwise.runtime.routine import HandOver, Routine

BREAK, CONTINUE, RETRY = "break", "continue", "retry"
"""How statements may end. Otherwise it is None at their end, or a tuple of what they return."""

_RETURN = "return"
_NODE_NS = 40


class Context(NamedTuple):
    """What statements need to know of the function around them."""

    own: Names
    free: Names
    captured: Names
    namespace: dict[str, Any]
    file: str
    is_at_start: bool = False


class _Exit(NamedTuple):
    signal: str | None
    variables: list[str]
    parcel: Parcel  # the time spent, the variables' values and the result


class _TopFrame(Frame):
    """A variable that has not been assigned yet is an input."""

    inputs: Inputs

    def get(self, name: str) -> Any:
        is_input = name in self.own and name not in self.variables
        return self.inputs.variable(name) if is_input else super().get(name)


class _Ending(Join):
    def __init__(
        self, compiler: Compiler, statements: Sequence[ast.stmt], signal: str | None, live: Names
    ) -> None:
        self._compiler, self._statements = compiler, statements
        self._signal, self._live = signal, live

    def arrive(self, value: Any = None) -> None:
        k, top = self._compiler.k, self._compiler.top
        changed = sorted(top.variables.keys() & self._live)
        k.spend(_NODE_NS * sum(len(names.mentioned(x)) for x in self._statements))
        top.live, top.statement, values = self._live, None, [*map(top.get, changed), value]
        top.variables = {}
        try:
            parcel = Parcel(k, [*values, integers.atom(k.spent())])
        except Unsupported as error:
            # The statement that made such a value is the one to leave to Python.
            stuck = {name for name, x in zip(changed, values, strict=False) if not Parcel.takes(x)}
            error.node = next(
                (x for x in self._statements[::-1] if names.assigned(x) & stuck), None
            )
            raise
        k.hand_over(
            HandOver(tuple(parcel.forms), None), parcel.words, _Exit(self._signal, changed, parcel)
        )


def follow(
    statements: Sequence[ast.stmt],
    after: Names,
    at_jumps: Names,
    context: Context,
    frame: dict[str, CellType],
    history: History,
    target: Target,
) -> Compiler:
    """Emit the routine's code. It raises `Unsupported`, with the node that is the cause."""
    while True:
        k = RoutineBuilder(target.isa)
        inputs = Inputs(k, frame, context.own, history)

        def outer(name: str) -> Any:
            if name in context.free:
                return compiler.reader.variable(name)  # noqa: B023
            return compiler.global_value(context.namespace, name)  # noqa: B023

        top = _TopFrame(context.own, outer, context.file)
        compiler, top.inputs = Compiler(k, inputs, top), inputs
        top.live, top.at_jumps, top.captured = after, at_jumps, context.captured
        # A function that Python has made earlier may outlive the return, and read these.
        shared = names.NOTHING if context.is_at_start else context.captured
        top.returned = _Ending(compiler, statements, _RETURN, shared)
        ends = (
            _Ending(compiler, statements, x, at_jumps | context.captured) for x in (BREAK, CONTINUE)
        )
        top.loops.append((*ends,))  # type: ignore[arg-type]
        try:
            if compiler.block(statements):
                _Ending(compiler, statements, None, after | context.captured).arrive()
            return compiler
        except integers.Pin as pin:
            if not inputs.pin(pin.args):
                error = Unsupported("it needs the value of a size or an int before that is known")
                error.node, error.in_callee, error.place = pin.node, pin.in_callee, pin.place
                raise error from None


class Compiled:
    def __init__(self, compiler: Compiler, history: History, target: Target) -> None:
        k, inputs, self._target = compiler.k, compiler.reader, target
        self._nests = [nest for nest, _ in k.nests]
        self._meanings = [meaning for _, meaning in k.hand_overs]
        self.loops, self.operations = k.loops, k.operations
        self.passes = len({nest for nest, is_likely in k.nests if is_likely})
        with llvm.in_parallel(settings.current().threads):
            main = llvm.compiled_ir(k.module(), target)
            likely = {
                n: self._code(nest) for n, (nest, is_likely) in enumerate(k.nests) if is_likely
            }
        self._codes, self._kernels = [_ready(main)], np.zeros(len(k.nests) + 1, np.int64)
        for number, code in likely.items():
            self._keep(number, code)
        self._reads = _kwnative.Reads(tuple(inputs.reads))
        hand_overs = tuple(what for what, _ in k.hand_overs)
        self._routine = Routine(
            self._codes[0].address,
            self._reads,
            inputs.apart(),
            self._kernels,
            hand_overs,
            self._compile,
        )
        retries = [x for x in self._meanings if isinstance(x, Failure) and not x.error]
        self._saved = inputs.written() if any(x.undoes for x in retries) else []
        self._lists = [*inputs.appended.values()] if retries else []
        for path, value in inputs.seen.items():
            history.values.setdefault(path, []).append(value)
        counters.programs["chosen"] += 1

    def _code(self, nest: Nest | ByRows) -> Any:
        return llvm.compiled(nest_kernel, self._target, nest)

    def _keep(self, number: int, code: Any) -> None:
        self._codes.append(ready := _ready(code))
        self._kernels[number] = ready.address

    @in_standard_float_mode
    def _compile(self, number: int) -> None:
        self._keep(number, self._code(self._nests[number]))

    def _copies(self, frame: dict[str, CellType]) -> list[tuple[Any, Any]]:
        """What undoes the routine's effects, if Python has to run its statements after all."""
        values = self._reads(frame)
        if values is None:
            return []
        arrays = [(values[n], values[n].copy()) for n in self._saved if values[n].flags.writeable]
        return [*arrays, *((values[n], len(values[n])) for n in self._lists)]

    def run(self, frame: dict[str, CellType], threads: int) -> tuple[Any, int] | None:
        """How it ended, and NumPy's estimated nanoseconds. None if it is not for these values."""
        copies = self._copies(frame) if self._saved or self._lists else ()
        if (outcome := _kwnative.run_routine(self._routine, frame, threads)) is None:
            return None
        meaning, given = self._meanings[outcome[0]], outcome[1]
        if type(meaning) is _Exit:
            *values, result, ns = meaning.parcel.unpack(given)
            for name, value in zip(meaning.variables, values, strict=True) if values else ():
                if value is MISSING:
                    del frame[name].cell_contents
                else:
                    frame[name].cell_contents = value
            return (result,) if meaning.signal is _RETURN else meaning.signal, ns
        if meaning.error:
            message = [meaning.message.format(*given)] if meaning.message else []
            _raise_at(meaning.error(*message), *meaning.place)
        for changed, old in copies:
            if isinstance(changed, list):
                del changed[old:]
            else:
                changed[...] = old
        return RETRY, 0


def _raise_at(error: BaseException, file: str, line: int) -> None:
    """The traceback then shows the user's statement."""
    code = compile("\n" * (line - 1) + "raise error", file, "exec")
    exec(code.replace(co_name="<jit>"), {"error": error})


def _ready(code: Any) -> _kwnative.Code:
    return code.wait() if isinstance(code, PendingCode) else code


def target() -> Target:
    if (found := host_target()) is None:
        raise Unsupported("there are no kernels for this CPU")
    return found
